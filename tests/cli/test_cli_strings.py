"""Strings and maps on the command line."""

import numpy as np
import onnx
import pytest

import castiron
from tests.cli.commandline import invoke, report
from tests.compiler.ops.ml.against import ml, model_of, strings

INPUTS = ["-i", 'x=["é", "a=b"]', "-i", 'counts={"2": 1.5}']


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strings")
    nodes = [
        ml("StringConcat", ["x", "x"], domain=""),
        ml("DictVectorizer", ["counts"], ["row"], int64_vocabulary=[1, 2]),
        ml("ZipMap", ["row"], classlabels_strings=["p", "q"]),
    ]
    onnx.save(model_of(nodes, {"x": strings("a"), "counts": {1: 1.0}}), folder / "model.onnx")
    castiron.compile(folder / "model.onnx", folder / "model.iron", target="host")
    return folder / "model.iron", folder / "model.onnx"


def test_they_are_given_as_json_and_shown(files):
    outputs = report("run", files[0], *INPUTS)["outputs"]
    assert outputs["out0"] == {"dtype": "string", "shape": [2], "values": ["éé", "a=ba=b"]}
    assert (outputs["out1"]["values"], outputs["out1.keys"]["values"]) == ([[0, 1.5]], ["p", "q"])
    assert "'plain textplain text'" in invoke("run", files[0], "-i", "x=plain text", "--make-up")
    assert "sequence(map(string, float32))" in invoke("inspect", files[0])


def test_they_go_through_files(files, tmp_path):
    np.save(tmp_path / "x.npy", ["é", "a=b"])
    (tmp_path / "counts.json").write_text('{"2": 1.5}\n')
    invoke("run", files[0], *INPUTS, "-o", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["out0"].tolist() == ["éé", "a=ba=b"]
    given = ["-i", f"@{tmp_path}/x.npy", "-i", f"@{tmp_path}/counts.json"]
    invoke("run", files[0], *given, "--expect", f"@{tmp_path}/out.npz")


@pytest.mark.parametrize(
    ("expected", "detail"),
    [('out0=["éé", "b"]', "'a=ba=b' at [1], not 'b'"), ('out1=[{"p": 0, "r": 1.5}]', "'q' at [1], not 'r'")],
)
def test_differences_are_reported(files, expected, detail):
    assert detail in invoke("run", files[0], *INPUTS, "--expect", expected, status=1)


def test_they_are_compared_with_onnx_runtime(files):
    assert "out1.keys" in invoke("compare", *files)


def test_bad_json_is_explained(files):
    assert "write JSON" in invoke("run", files[0], "-i", 'counts={"two": 1}', "--make-up", status=1)
