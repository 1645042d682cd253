"""Pools that are taken axis by axis, against whole windows in numpy."""

import numpy as np
import pytest
from onnx import helper

from tests.compiler.ops.one_node import loaded, model_of
from tests.compiler.targets.cpu import small_models
from tests.compiler.targets.cpu.small_models import Compiled, normal

WINDOWS = {
    "small": {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 1]},
    "grouped": {"kernel_shape": [9, 14], "pads": [4, 7, 3, 0]},
    "grouped twice": {"kernel_shape": [1, 39], "strides": [1, 3], "dilations": [1, 2], "pads": [0, 38, 0, 38]},
    "long and apart": {"kernel_shape": [10, 11], "strides": [7, 11], "pads": [5, 5, 5, 5]},
}


def windows_of(x, fill, kernel_shape, pads, strides=(1, 1), dilations=(1, 1)):
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, 0), pads[::2], pads[1::2]), constant_values=fill)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel_shape, dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))
    return windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]


def check_pools(window, layout, target="host", **options):
    nodes = [
        helper.make_node("Transpose", ["x"], ["t"], perm=layout),
        helper.make_node("MaxPool", ["t"], ["peaks"], **window),
        helper.make_node("AveragePool", ["t"], ["means"], **window),
    ]
    rng = np.random.default_rng(0)
    model = model_of(nodes, {"x": normal(rng, 1, 1, 1, 1)}, dynamic=True)
    del model.graph.output[0]
    with loaded(model, target, **options) as compiled:
        for shape in ((1, 1, 4, 9), (2, 3, 23, 50), (0, 2, 9, 9), (1, 17, 12, 33)):
            x = normal(rng, *shape)
            x.flat[100::1009], x.flat[500::1013] = np.nan, np.inf  # each must reach its own windows only
            peaks, means = compiled.run({"x": x.transpose(np.argsort(layout)).copy()}).values()
            np.testing.assert_array_equal(peaks, windows_of(x, -np.inf, **window).max((4, 5)))
            sums, counts = (windows_of(each, 0, **window).sum((4, 5)) for each in (x, np.ones_like(x)))
            np.testing.assert_allclose(means, sums / counts, atol=1e-6)


@pytest.mark.parametrize("name", WINDOWS)
def test_channels_first(name):
    check_pools(WINDOWS[name], [0, 1, 2, 3])


def test_channels_last():
    check_pools(WINDOWS["grouped"], [0, 3, 1, 2])


@pytest.mark.parametrize(
    ("shape", "attributes", "is_whole"),
    [
        ("1, 20, 20, 16", "kernel_shape = [3, 3], strides = [2, 2]", True),
        ("1, 20, 20, 3", "kernel_shape = [3, 3], strides = [2, 2]", False),
        ("1, 20, 20, 16", "kernel_shape = [5, 5]", False),
        ("1, 7, 7, 16", "kernel_shape = [7, 7]", True),
        ("1, 9, 9, 3", "kernel_shape = [1, 2], dilations = [1, 1000000000], pads = [0, 1000000000, 0, 0]", True),
    ],
)
def test_windows_stay_whole_where_passes_would_cost_more(tmp_path, shape, attributes, is_whole):
    graph = f"g (float[{shape}] x) => (y) {{ t = Transpose<perm = [0, 3, 1, 2]>(x) y = MaxPool<{attributes}>(t) }}"
    Compiled(tmp_path, small_models.model_of(graph))
    assert ("Reduction" in (tmp_path / "dump" / "stages.txt").read_text()) == is_whole
