"""What lies between a DequantizeLinear and a QuantizeLinear, for every byte."""

import re

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.compiler.targets.cpu.small_models import Compiled, convolved, model_of

SILU = "g = Sigmoid(a) h = QuantizeLinear(g, fine, zero) k = DequantizeLinear(h, fine, zero) r = Mul(a, k)"


def run_chain(folder, chain, dtype=np.uint8, target="host", result_scale=0.0173, **constants):
    """Checks it against ONNX's reference. Each column of the input has all 256 values."""
    name = np.dtype(dtype).name
    graph = f"""g ({name}[n, 45] x, {name}[n, 45] other) => ({name}[p, q] y) {{
        a = DequantizeLinear(x, scale, zero) {chain} y = QuantizeLinear(r, result_scale, zero) }}"""
    scales = {"scale": 0.0371, "fine": 0.0079, "result_scale": result_scale}
    constants |= {name: np.array(value, np.float32) for name, value in scales.items()}
    model = model_of(graph, zero=np.array(101, dtype), **constants)
    x = (np.arange(256)[:, None] + 7 * np.arange(45)).astype(dtype)
    compiled, feeds = Compiled(folder, model, target), {"x": x, "other": x[::-1].copy()}
    np.testing.assert_array_equal(compiled.run(**feeds), ReferenceEvaluator(model).run(None, feeds)[0])
    return compiled


def divides(compiled):
    return bool(re.search(r"float32.* div |div .*float32", compiled.text))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("chain", [SILU, "t = Transpose(a) r = Tanh(t)"])
def test_a_function_of_one_byte_is_a_table(tmp_path, target, chain, dtype):
    assert not divides(run_chain(tmp_path, chain, dtype, target))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("scale", [0.0371, 0.0374])
def test_bytes_are_only_moved_if_no_value_would_change(tmp_path, scale, dtype):
    compiled = run_chain(tmp_path, "r, s = Split<axis = 1, num_outputs = 2>(a)", dtype, result_scale=scale)
    assert bool(re.search("gather|pshuf", compiled.text)) == (scale != 0.0371)


@pytest.mark.parametrize(
    "chain",
    [
        "b = DequantizeLinear(other, scale, zero) s = Add(a, b) r = Tanh(s)",
        "s = Mul(a, columns) r = Tanh(s)",
        "b, c, d = Split<axis = 1, num_outputs = 3>(a) s = Sub(b, c) r = Tanh(s)",
        "s = Pad(a, pads) r = Sigmoid(s)",
        "s = Trilu(a) r = Sigmoid(s)",
        "n = Shape<end = 1>(a) f = Cast<to = 1>(n) s = Div(a, f) r = Tanh(s)",
    ],
)
def test_what_depends_on_more_than_one_byte_is_computed(tmp_path, chain):
    constants = {"columns": np.linspace(-1, 1, 45, dtype=np.float32), "pads": np.array([0, 1, 0, 2])}
    assert divides(run_chain(tmp_path, chain, **constants))


@pytest.mark.parametrize(("side", "multiplier"), [(3, 1), (16, 1), (17, 1), (3, 9)])
def test_depthwise_sums_are_exact_on_both_sides_of_24_bits(tmp_path, side, multiplier):
    rng = np.random.default_rng(side)
    x = rng.choice(np.uint8([0, 254] + [255] * 200), (1, 11, 21, 30))
    w = rng.choice(np.int8([126] + [127] * 50), (11 * multiplier, 1, side, side))
    graph = """g (uint8[1, 11, 21, 30] x, uint8 z) => (int32[1, c, h, v] y) {
        y = ConvInteger<group = 11, pads = [1, 1, 1, 1]>(x, w, z, w_zero) }"""
    compiled = Compiled(tmp_path, model_of(graph, w=w, w_zero=np.array(-128, np.int8)))
    for zero in (0, 3, 255):
        expected = convolved(x.astype(int) - zero, w.astype(int) + 128, pads=(1, 1, 1, 1), group=11)
        np.testing.assert_array_equal(compiled.run(x=x, z=np.array(zero, np.uint8)), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_concatenation_is_quantized_part_by_part(tmp_path, dtype):
    chain = "t = Tanh(a) b = DequantizeLinear(other, fine, zero) c = Concat<axis = 1>(t, b) r = Concat<axis = 1>(a, c)"
    assert not divides(run_chain(tmp_path, chain, dtype))


@pytest.mark.parametrize("columns", [1, 4, 8, 16, 32, 77])
def test_every_width_of_vector_rounds_and_saturates_alike(tmp_path, target, columns):
    graph = f"""g (float[n, {columns}] x) => (uint8[n, {columns}] y) {{ y = QuantizeLinear(x, scale, zero) }}"""
    zero = np.resize(np.uint8([7, 0, 255, 128, 1]), columns)
    compiled = Compiled(tmp_path, model_of(graph, scale=np.ones(columns, np.float32), zero=zero), target)
    sizes = np.float32([0.5, 1.5, 2.5, 7.5, 127.5, 247.5, 254.5, 255.5, 256, 4e4, 7e4, 2**31, 1e30, np.inf])
    x = np.random.default_rng(0).choice([*sizes, *-sizes, np.float32("nan")], (200, columns))
    np.testing.assert_array_equal(compiled.run(x=x), np.nan_to_num((np.rint(x) + zero).clip(0, 255)))
