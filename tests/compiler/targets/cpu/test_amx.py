import dataclasses

import ml_dtypes
import numpy as np
import pytest

import castiron
from castiron.compiler.targets.llvm.objects import compile_object
from castiron.format.levels import LEVELS, Level
from castiron.runtime.cpu.features import missing_features
from tests.compiler.targets.cpu.emulated_amx import emulated
from tests.compiler.targets.cpu.small_models import Compiled, assert_close, convolved, model_of, normal

AMX = "x86-64-amx"
PRODUCT = "g (float[n, 300] x) => (float[n, 75] y) { y = MatMul(x, w) }"


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.slow)])
def amx(request, monkeypatch):
    if request.param == "real":
        if missing_features(LEVELS[AMX].features):
            pytest.skip("this CPU has no AMX")
        return
    host = next(level for level in LEVELS.values() if level.is_proven and not missing_features(level.features))
    monkeypatch.setitem(LEVELS, AMX, dataclasses.replace(host, name=AMX))
    monkeypatch.setattr(Level, "has_tiles", property(lambda level: level.name.startswith(AMX)))
    monkeypatch.setattr(
        "castiron.compiler.targets.cpu.target._object_of", lambda text, level: compile_object(emulated(text), level)
    )


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("highest", 0, 5e-7), ("high", 1e-6, 1e-5), ("medium", 1e-4, 5e-3)]
)
def test_each_precision_has_its_error(tmp_path, amx, precision, least, most):
    rng = np.random.default_rng(0)
    weights = normal(rng, 300, 75)
    compiled = Compiled(tmp_path, model_of(PRODUCT, w=weights), AMX, precision=precision)
    for rows in (9, 32, 77, 250):
        x = normal(rng, rows, 300)
        expected = x.astype(np.float64) @ weights
        assert least < np.abs(compiled.run(x=x) - expected).max() / np.abs(expected).max() < most
    assert_close(compiled.run(x=x[:2]), expected[:2])  # few rows go through the vector registers


def test_weights_that_are_bfloat16_take_one_part(tmp_path, amx):
    rng = np.random.default_rng(1)
    weights, x = normal(rng, 300, 75).astype(ml_dtypes.bfloat16).astype(np.float32), normal(rng, 40, 300)
    compiled = Compiled(tmp_path, model_of(PRODUCT, w=weights), AMX)
    assert "amx_uint16_3x1" in compiled.text
    assert_close(compiled.run(x=x), x.astype(np.float64) @ weights)


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_infinities_and_nans_keep_their_meaning(tmp_path, amx, precision):
    weights, x = np.full((300, 75), 0.5, np.float32), np.ones((70, 300), np.float32)
    x[0, 5], x[33, 299], x[60, 7] = np.inf, -np.inf, np.finfo(np.float32).max
    x.view(np.uint32)[30, 0] = 0x7FFFFFFF
    compiled = Compiled(tmp_path, model_of(PRODUCT, w=weights), AMX, precision=precision)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(compiled.run(x=x), x.astype(np.float64) @ weights, rtol=1e-6)


@pytest.mark.parametrize("transposed", [0, 1])
def test_inputs_at_random_shapes(tmp_path, amx, transposed):
    rng = np.random.default_rng(2)
    graph = f"g (float[m, k] x, float[?, ?] w) => (float[m, n] y) {{ y = Gemm<transB = {transposed}>(x, w) }}"
    compiled = Compiled(tmp_path, model_of(graph), AMX)
    for _ in range(20):
        rows, depth, columns = rng.integers(0, 300, 3) // rng.choice([1, 1, 40], 3)
        x, w = normal(rng, rows, depth), normal(rng, depth, columns)
        assert_close(compiled.run(x=x, w=w.T if transposed else w), x.astype(np.float64) @ w)


def test_convolution(tmp_path, amx):
    rng = np.random.default_rng(3)
    weights, x = normal(rng, 40, 7, 5, 5), normal(rng, 2, 7, 13, 11)
    graph = "g (float[n, 7, h, w] x) => (float[n, 40, ?, ?] y) { y = Conv(x, weights) }"
    assert_close(Compiled(tmp_path, model_of(graph, weights=weights), AMX).run(x=x), convolved(x, weights))


@pytest.mark.parametrize("depth", [7, 1100])
def test_products_of_bytes_are_exact(tmp_path, amx, depth):
    rng = np.random.default_rng(4)
    w = rng.integers(-128, 128, (depth, 50), np.int8)
    graph = f"g (uint8[n, {depth}] x) => (int32[n, 50] y) {{ y = MatMulInteger(x, w) }}"
    compiled = Compiled(tmp_path, model_of(graph, w=w), AMX)
    for rows in (3, 45):
        x = rng.integers(0, 256, (rows, depth), np.uint8)
        np.testing.assert_array_equal(compiled.run(x=x), x.astype(np.int32) @ w)


def test_it_compiles_to_tile_instructions_and_only_when_named(tmp_path):
    model, tdpbf16ps = model_of(PRODUCT, w=normal(np.random.default_rng(5), 300, 75)), bytes.fromhex("c4e24a5cc4")
    for target in (AMX, "host", None):
        castiron.compile(model, tmp_path / "model.iron", target=target)
        assert (tdpbf16ps in (tmp_path / "model.iron").read_bytes()) == (target == AMX)
