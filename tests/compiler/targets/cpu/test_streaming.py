"""Reductions and scans that read a matrix once, in the order of its memory."""

import numpy as np
import pytest

from castiron.format.levels import LEVELS
from tests.compiler.targets.cpu.small_models import Compiled, assert_close, model_of, normal
from tests.machine import RUNNABLE

SHAPES = ((0, 40), (40, 0), (1, 1), (3, 70), (259, 33), (515, 2100))


@pytest.mark.parametrize("is_transposed", [0, 1])
def test_a_vector_times_a_fed_matrix(tmp_path, target, is_transposed):
    rng, axes = np.random.default_rng(0), "n, k" if is_transposed else "k, n"
    graph = f"g (float[m, k] x, float[{axes}] w, float[n] c) => (y) {{ y = Gemm<transB = {is_transposed}>(x, w, c) }}"
    compiled = Compiled(tmp_path, model_of(graph), target)
    assert compiled.kernels == ["vector", "product"]
    for rows, (depth, columns) in ((rows, shape) for rows in (0, 1, 2) for shape in SHAPES):
        x, w, c = normal(rng, rows, depth), normal(rng, depth, columns), normal(rng, columns)
        found = [compiled.run(threads, x=x, w=w.T.copy() if is_transposed else w, c=c) for threads in (1, 3)]
        assert_close(found[0], x.astype(np.float64) @ w + c)
        np.testing.assert_array_equal(*found)


@pytest.mark.parametrize(
    ("rows", "is_fed", "kernel"), [(1, True, "vector"), (2, True, "product"), (1, False, "product")]
)
def test_weights_and_more_rows_keep_their_tiles(tmp_path, rows, is_fed, kernel):
    graph = f"g (float[{rows}, 64] x {', float[64, 64] w' * is_fed}) => (y) {{ y = MatMul(x, w) }}"
    weights = {} if is_fed else {"w": normal(np.random.default_rng(1), 64, 64)}
    assert Compiled(tmp_path, model_of(graph, **weights)).kernels == [kernel]


@pytest.mark.parametrize(("op", "expected"), [("ReduceSum", np.sum), ("ReduceMax", np.max)])
def test_down_columns(tmp_path, op, expected):
    graph = f"g (float[2, r, c] x) => (y) <int64[1] axes = {{1}}> {{ y = {op}<keepdims = 0>(x, axes) }}"
    compiled = Compiled(tmp_path, model_of(graph))
    assert compiled.kernels == ["columns"]
    for shape in SHAPES[1:]:
        x = normal(np.random.default_rng(2), 2, *shape)
        x.flat[7::5003] = np.nan
        np.testing.assert_allclose(compiled.run(x=x), expected(x.astype(np.float64), 1), atol=1e-4)


@pytest.mark.parametrize(("shape", "kernel"), [("8, 500", "reduction"), ("500, 8", "reduction"), ("32, 32", "columns")])
def test_few_rows_or_columns_stay_in_registers(tmp_path, shape, kernel):
    graph = f"g (float[{shape}] x) => (y) <int64[1] axes = {{0}}> {{ y = ReduceSum(x, axes) }}"
    assert Compiled(tmp_path, model_of(graph)).kernels == [kernel]


@pytest.mark.parametrize("length", [255, 1031, 9001])
def test_long_rows_have_several_totals(tmp_path, length):
    graph = f"g (float[3, {length}] x) => (s, m) <int64[1] a = {{1}}> {{ s = ReduceSum(x, a) m = ReduceMax(x, a) }}"
    compiled, x = Compiled(tmp_path, model_of(graph)), -1 - normal(np.random.default_rng(3), 3, length) ** 2
    x[2, -1] = np.nan
    sums, peaks = compiled.run(x=x)
    assert (f"float32x{4 * LEVELS[RUNNABLE[0]].lanes}" in compiled.text) == (length > 255)
    np.testing.assert_allclose(sums, x.sum(1, np.float64, keepdims=True), 1e-6)
    np.testing.assert_array_equal(peaks, x.max(1, keepdims=True))


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_running_sums_down_columns(tmp_path, exclusive, reverse):
    graph = f"""g (int32[2, r, c] x) => (y) <int64 axis = {{1}}> {{
        y = CumSum<exclusive = {exclusive}, reverse = {reverse}>(x, axis) }}"""
    compiled, step = Compiled(tmp_path, model_of(graph)), -1 if reverse else 1
    for shape in SHAPES:
        x = np.random.default_rng(4).integers(-9, 9, (2, *shape), np.int32)
        np.testing.assert_array_equal(compiled.run(x=x), x[:, ::step].cumsum(1)[:, ::step] - exclusive * x)
