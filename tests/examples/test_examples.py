"""The programs in examples/."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_exec_builder(capsys):
    example = runpy.run_path(EXAMPLES / "exec_builder.py", run_name="__main__")
    values, vectors = np.linalg.eig(example["LINKS"])
    steady = vectors[:, values.real.argmax()].real
    assert capsys.readouterr().out.endswith(f"{(steady / steady.sum()).round(4)}\n")


def test_custom_operator(capsys):
    runpy.run_path(EXAMPLES / "custom_operator.py", run_name="__main__")
    assert capsys.readouterr().out == "outliers: [ 57. -40.]\n"


@pytest.mark.slow
def test_semantic_search_with_minilm(tmp_path):
    assert "skillet" in run(tmp_path, "semantic_search.py", "How do I look after a pan?").splitlines()[0]
    assert "Vienna" in run(tmp_path, "semantic_search.py", "getting to Austria by rail").splitlines()[0]


def test_classical_pipeline(capsys):
    runpy.run_path(EXAMPLES / "classical_pipeline.py", run_name="__main__")
    assert capsys.readouterr().out == "setosa: 100%\nvirginica: 100%\n"
