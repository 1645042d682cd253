"""Each file in cases/ has a small model, and after it the dumps that are expected of it.

To write the dumps anew, run `python -m tests.compiler.schedule.test_cases`, and read the difference.
"""

import re
import tempfile
from pathlib import Path

import onnx.parser
import pytest

import castiron

CASES = sorted(Path(__file__).with_name("cases").glob("*.txt"))


def with_dumps(case):
    model, *parts = re.split(r"^--- (.*)\n", case, flags=re.MULTILINE)
    parsed = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>\n' + model)
    with tempfile.TemporaryDirectory() as folder:
        castiron.compile(parsed, Path(folder, "model.iron"), target="x86-64-v3", dump=folder)
        return model + "".join(f"--- {name}\n{Path(folder, name).read_text()}" for name in parts[::2])


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    assert with_dumps(path.read_text()) == path.read_text()


if __name__ == "__main__":
    for each in CASES:
        each.write_text(with_dumps(each.read_text()))
