"""PyTorch exports a group normalisation as an InstanceNormalization between two reshapes."""

import re

import numpy as np
import onnx
import pytest

import castiron
from tests.compiler.ops.input_forms import normal

MODEL = """<ir_version: 8, opset_import: ["": 14]>
g (float[n, {channels}, h, w] x) => (float[n, {channels}, h, w] y)
<int64[3] groups = {{0, 2, -1}}, float[2] gain = {{2, 3}}, float[2] shift = {{-1, 1}}> {{
    merged = Reshape(x, groups)
    normalized = InstanceNormalization(merged, gain, shift)
    shape = Shape(x)
    y = Reshape(normalized, shape)
}}"""


def compiled(folder, channels):
    model = onnx.parser.parse_model(MODEL.format(channels=channels))
    castiron.compile(model, folder / "model.iron", target="host", dump=folder)
    return folder / "model.iron"


@pytest.mark.parametrize("channels", [2, 6, 3], ids=["one in each group", "several", "one is shared"])
def test_it_agrees_with_numpy(channels, tmp_path):
    x = normal(np.random.default_rng(0), 3, channels, 4, 19)
    merged = x.reshape(3, 2, -1).astype(np.float64)
    normalized = (merged - merged.mean(2, keepdims=True)) / np.sqrt(merged.var(2, keepdims=True) + 1e-5)
    expected = (normalized * [[2], [3]] + [[-1], [1]]).reshape(x.shape)
    with castiron.load(compiled(tmp_path, channels)) as model:
        np.testing.assert_allclose(model.run({"x": x})["y"], expected, atol=1e-5)


def test_no_vector_of_indices_is_divided(tmp_path):
    compiled(tmp_path, 6)
    (kernels,) = tmp_path.glob("*.kernels.txt")
    assert not re.search(r"int64x\d+ = (div|rem) ", kernels.read_text())
