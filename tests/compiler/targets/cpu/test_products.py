import ml_dtypes
import numpy as np
import pytest

from tests.compiler.targets.cpu.small_models import Compiled, assert_close, convolved, model_of, normal

ROWS = (0, 1, 2, 7, 8, 9, 33, 250)


@pytest.mark.parametrize(("depth", "columns"), [(1, 2), (37, 50), (800, 215), (300, 1), (70, 3)])
def test_product_with_weights(tmp_path, target, depth, columns):
    rng = np.random.default_rng(depth)
    weights, bias = normal(rng, depth, columns), normal(rng, columns)
    graph = f"g (float[n, {depth}] x) => (float[n, {columns}] y) {{ p = MatMul(x, w) s = Add(p, c) y = Relu(s) }}"
    compiled = Compiled(tmp_path, model_of(graph, w=weights, c=bias), target)
    assert compiled.kernels == ["rows" if columns in (1, 3) else "product"]
    for rows in ROWS:
        x = normal(rng, rows, depth)
        assert_close(compiled.run(x=x), np.maximum(x.astype(np.float64) @ weights + bias, 0))


def test_product_of_inputs_at_random_shapes(tmp_path, target):
    rng = np.random.default_rng(0)
    graph = "g (float[b, m, k] x, float[b, k, n] w) => (float[b, m, n] y) { y = MatMul(x, w) }"
    compiled = Compiled(tmp_path, model_of(graph), target)
    for _ in range(40):
        batch, rows, depth, columns = rng.integers(0, (4, 300, 900, 220)) // rng.choice([1, 1, 20], 4)
        x, w = normal(rng, batch, rows, depth), normal(rng, batch, depth, columns)
        assert_close(compiled.run(x=x, w=w), x.astype(np.float64) @ w)


@pytest.mark.parametrize("narrow", [ml_dtypes.bfloat16, np.float16])
def test_weights_are_narrowed_only_where_nothing_is_lost(tmp_path, target, narrow):
    rng = np.random.default_rng(1)
    exact = normal(rng, 500, 300).astype(narrow).astype(np.float32)
    inexact = exact.copy()
    inexact[-1, -1] = np.nextafter(exact[-1, -1], np.inf)
    sizes = []
    for weights in (exact, inexact):
        graph = "g (float[n, 500] x) => (float[n, 300] y) { y = MatMul(x, w) }"
        compiled = Compiled(tmp_path, model_of(graph, w=weights), target)
        sizes.append(compiled.path.stat().st_size)
        for rows in (1, 5, 500):
            np.testing.assert_array_equal(compiled.run(x=np.eye(500, dtype=np.float32)[-rows:]), weights[-rows:])
    assert sizes[1] - sizes[0] > 0.4 * exact.nbytes


@pytest.mark.parametrize("order", [1, -1])
def test_weights_of_which_one_part_fits_bfloat16_and_another_float16(tmp_path, order):
    weights = np.ones((1024, 512), np.float32)
    weights[0, :2], weights[-1, -1] = (2.0**17, 2.0**-30), 1 + 2.0**-10
    weights = weights[::order].copy()
    compiled = Compiled(tmp_path, model_of("g (float[n, 1024] x) => (y) { y = MatMul(x, w) }", w=weights))
    np.testing.assert_array_equal(compiled.run(x=np.eye(1024, dtype=np.float32)[[0, -1]]), weights[[0, -1]])


def test_bits_do_not_depend_on_threads(tmp_path):
    rng = np.random.default_rng(2)
    graph = "g (float[n, 900] x) => (float[n, 200] y) { y = MatMul(x, w) }"
    compiled, x = Compiled(tmp_path, model_of(graph, w=normal(rng, 900, 200))), normal(rng, 130, 900)
    for threads in (2, 3, 7):
        np.testing.assert_array_equal(compiled.run(threads, x=x), compiled.run(1, x=x))


@pytest.mark.parametrize("seed", range(4))
def test_convolution_at_random_shapes(tmp_path, target, seed):
    rng = np.random.default_rng(seed)
    group = int(rng.choice([1, 1, 3]))
    channels, filters = rng.choice([3, 20, 150]), rng.choice([5, 48, 70])
    kernel, pads = rng.integers(1, 5, 2), rng.integers(0, 3, 4).tolist()
    strides, dilations = rng.integers(1, 3, (2, 2)).tolist()
    weights = normal(rng, filters * group, channels, *kernel)
    graph = f"""g (float[n, {channels * group}, h, w] x) => (float[n, ?, ?, ?] y) {{
        y = Conv<group = {group}, pads = {pads}, strides = {strides}, dilations = {dilations}>(x, weights) }}"""
    compiled = Compiled(tmp_path, model_of(graph, weights=weights), target)
    for _ in range(3):
        x = normal(rng, rng.integers(1, 3), channels * group, *rng.integers(7, 22, 2))
        assert_close(compiled.run(x=x), convolved(x, weights, strides, pads, dilations, group))


@pytest.mark.parametrize(("depth", "columns"), [(3, 5), (64, 48), (1702, 100)])
@pytest.mark.parametrize("has_weights", [True, False])
def test_products_of_bytes_are_exact(tmp_path, monkeypatch, target, depth, columns, has_weights):
    rng = np.random.default_rng(depth)
    w = rng.integers(-128, 128, (depth, columns), np.int8)
    w[:, 0], w[:, 1] = -128, 127  # with the first row of x, these would saturate 16 bits
    weights, feeds = ({"w": w}, {}) if has_weights else ({}, {"w": w})
    inputs = f"uint8[n, {depth}] x" + f", int8[{depth}, {columns}] w" * len(feeds)
    graph = f"g ({inputs}) => (int32[n, {columns}] y) {{ y = MatMulInteger(x, w) }}"
    compiled = Compiled(tmp_path, model_of(graph, **weights), target)
    for forced in (None, target):  # with VNNI where this CPU has it, and without
        if forced:
            monkeypatch.setenv("CASTIRON_TARGET", forced)
        for rows in (1, 7, 250):
            x = rng.integers(0, 256, (rows, depth), np.uint8)
            x[0] = 255
            np.testing.assert_array_equal(compiled.run(x=x, **feeds), x.astype(np.int32) @ w)
