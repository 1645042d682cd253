import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.compiler.targets.cpu.small_models import Compiled, assert_close, convolved, model_of, normal


@pytest.mark.parametrize(
    ("order", "is_in_registers"), [((2, 1, 0), True), ((0, 2, 1), True), ((1, 2, 0), True), ((1, 0, 2), False)]
)
def test_transposition_at_random_shapes(tmp_path, target, order, is_in_registers):
    rng = np.random.default_rng(0)
    graph = f"g (float[a, b, c] x) => (float[?, ?, ?] y) {{ t = Transpose<perm = {list(order)}>(x) y = Neg(t) }}"
    compiled = Compiled(tmp_path, model_of(graph), target)
    assert ("transpose_by" in compiled.text) == is_in_registers
    for shape in [(2, 0, 5), (1, 1, 1), (2, 130, 270), *rng.integers(1, 40, (12, 3))]:
        x = normal(rng, *shape)
        np.testing.assert_array_equal(compiled.run(x=x), -x.transpose(order))


def test_product_with_a_transposed_input(tmp_path, target):
    rng = np.random.default_rng(1)
    graph = "g (float[m, k] x, float[n, k] w) => (float[m, n] y) { y = Gemm<transB = 1>(x, w) }"
    compiled = Compiled(tmp_path, model_of(graph), target)
    assert "transpose_by" in compiled.text
    for rows, depth, columns in [(3, 0, 3), (1, 1, 1), *rng.integers(1, (30, 900, 150), (15, 3))]:
        x, w = normal(rng, rows, depth), normal(rng, columns, depth)
        assert_close(compiled.run(x=x, w=w), x.astype(np.float64) @ w.T)


@pytest.mark.parametrize(("filters", "is_apart"), [(40, True), (4, False)])
def test_many_channels_are_transposed_apart_from_their_product(tmp_path, filters, is_apart):
    rng = np.random.default_rng(2)
    weights, x = normal(rng, filters, 3, 2, 2), normal(rng, 2, 3, 9, 21)
    graph = "g (float[n, 3, h, w] x) => (float[n, ?, ?, ?] y) { c = Conv(x, weights) y = Relu(c) }"
    compiled = Compiled(tmp_path, model_of(graph, weights=weights))
    assert compiled.kernels[-1] == ("pointwise" if is_apart else "product")
    assert_close(compiled.run(x=x), np.maximum(convolved(x, weights), 0))


def test_a_resizing_between_convolutions_keeps_their_layout(tmp_path):
    rng = np.random.default_rng(3)
    first, second, x = normal(rng, 32, 3, 1, 1), normal(rng, 2, 32, 2, 2), normal(rng, 1, 3, 5, 7)
    graph = """g (float[n, 3, h, w] x) => (float[n, ?, ?, ?] y) <float[4] scales = {1, 1, 1.5, 1.5}> {
        c = Conv(x, first)
        r = Resize<mode = "linear">(c, , scales)
        y = Conv(r, second)
    }"""
    model = model_of(graph, first=first, second=second)
    compiled = Compiled(tmp_path, model)
    assert "transpose_by" not in compiled.text
    assert_close(compiled.run(x=x), ReferenceEvaluator(model).run(None, {"x": x})[0])


@pytest.mark.parametrize("name", ["uint8", "int16", "int64", "bool"])
def test_other_types(tmp_path, target, name):
    compiled = Compiled(tmp_path, model_of(f"g ({name}[a, b] x) => (y) {{ y = Transpose(x) }}"), target)
    assert ("transpose_by" in compiled.text) == (name != "bool")
    for shape in [(0, 5), (1, 1), (16, 32), (130, 277)]:
        x = np.random.default_rng(4).integers(0, 99, shape).astype(name)
        np.testing.assert_array_equal(compiled.run(x=x), x.T)
