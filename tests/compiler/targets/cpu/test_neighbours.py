import numpy as np
import pytest

from tests.compiler.targets.cpu.small_models import Compiled, assert_close, convolved, model_of, normal


@pytest.mark.parametrize(
    ("channels", "multiplier", "kernel", "strides", "dilations"),
    [
        (21, 1, (3, 3), [1, 1], [1, 1]),
        (32, 1, (5, 7), [2, 2], [1, 2]),
        (3, 3, (1, 4), [1, 3], [1, 1]),
        (20, 1, (2, 11), [1, 1], [1, 1]),  # too long a row to unroll
    ],
)
def test_depthwise_convolution(tmp_path, target, channels, multiplier, kernel, strides, dilations):
    rng, pads = np.random.default_rng(channels), [2, 6, 2, 6]
    weights = normal(rng, channels * multiplier, 1, *kernel)
    graph = f"""g (float[n, {channels}, h, w] x) => (float[n, ?, ?, ?] y) {{
        c = Conv<group = {channels}, pads = {pads}, strides = {strides}, dilations = {dilations}>(x, weights)
        y = Relu(c) }}"""
    compiled = Compiled(tmp_path, model_of(graph, weights=weights), target)
    assert "neighbours" in compiled.kernels
    for size in [(0, 3, 3), *((2, rng.integers(1, 9), width) for width in range(1, 34))]:
        x = normal(rng, size[0], channels, *size[1:])
        assert_close(compiled.run(x=x), np.maximum(convolved(x, weights, strides, pads, dilations, channels), 0))


def test_a_maximum_keeps_nan_in_its_own_windows(tmp_path, target):
    graph = "g (float[1, 5, 4, w] x) => (float[1, 5, 2, ?] y) { y = MaxPool<kernel_shape = [3, 3]>(x) }"
    x = normal(np.random.default_rng(0), 1, 5, 4, 21)
    x[0, 2, 1, 9] = np.nan
    expected = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3)).max((4, 5))
    np.testing.assert_array_equal(Compiled(tmp_path, model_of(graph), target).run(x=x), expected)


@pytest.mark.parametrize(("name", "dtype"), [("double", np.float64), ("int32", np.int32), ("int64", np.int64)])
def test_products_of_other_types(tmp_path, target, name, dtype):
    rng = np.random.default_rng(1)
    graph = f"g ({name}[m, k] x, {name}[k, n] w) => ({name}[m, n] y) {{ y = MatMul(x, w) }}"
    compiled = Compiled(tmp_path, model_of(graph), target)
    assert compiled.kernels == ["neighbours"]
    for rows, depth, columns in [(0, 3, 3), (9, 0, 5), *rng.integers(1, 50, (20, 3))]:
        x, w = (rng.integers(-1000, 1000, shape).astype(dtype) for shape in ((rows, depth), (depth, columns)))
        np.testing.assert_array_equal(compiled.run(x=x, w=w), x @ w)


@pytest.mark.parametrize(
    ("width", "op", "function"), [("w", "Tanh", np.tanh), ("w", "Abs", np.abs), (11, "Abs", np.abs)]
)
def test_an_epilogue_over_many_channels_that_overwrites_its_operand(tmp_path, width, op, function):
    """The last two blocks of a row compute some of the same results, which must be stored just once."""
    rng = np.random.default_rng(0)
    weights, other = normal(rng, 2, 203, 1, 3, 3)
    graph = f"""g (float[1, 3, {width}, 203] x) => (float[1, 1, ?, 203] y) {{
        t = Transpose<perm = [0, 3, 1, 2]>(x)  a = Conv<group = 203, pads = [1, 1, 1, 1]>(t, weights)
        c = Conv<group = 203, pads = [1, 1, 1, 1]>(t, other)  e = {op}(c)  s = Add(e, a)
        d = Conv<group = 203>(s, weights)  y = Transpose<perm = [0, 2, 3, 1]>(d) }}"""
    compiled = Compiled(tmp_path, model_of(graph, weights=weights, other=other))
    assert "\n      at [" in (tmp_path / "dump" / "stages.txt").read_text()
    for size in (3, 8, 13) if width == "w" else (width,):
        x = normal(rng, 1, 3, size, 203)
        a, c = (convolved(x.transpose(0, 3, 1, 2), w, pads=(1, 1, 1, 1), group=203) for w in (weights, other))
        assert_close(compiled.run(x=x), convolved(function(c) + a, weights, group=203).transpose(0, 2, 3, 1))
