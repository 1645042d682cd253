import numpy as np
import pytest

from benchmarks import operators


def test_it_reports_the_cases_that_match(capsys):
    operators.main(["^TopK-5$", "--seconds", "0.001", "--symbolic"])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert [row.split()[1] for row in rows[2:]] == ["TopK-5"]


def test_results_that_differ_fail_the_run(monkeypatch):
    class Wrong:
        def run(self, outputs, feeds):
            return [np.abs(feeds["x0"])]

    monkeypatch.setattr(operators, "peer_session", lambda model, threads: Wrong())
    with pytest.raises(SystemExit, match=r"differ.*Relu"):
        operators.main(["^Relu$", "--seconds", "0.001"])
