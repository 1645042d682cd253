"""A float of 16 bits has one value, whoever reads it."""

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

from tests.compiler.ops.one_node import run

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def results(name, outputs, body, x):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 22]>
        g ({name}[n, 1, k] x) => ({outputs})
        <int64[1] last = {{2}}, int64[1] one = {{1}}, int64[1, 1, 1] at = {{0}}, int64[6] sides = {{0, 0, 1, 0, 0, 1}}>
        {{ p = Softmax(x) {body} }}""")
    return run(model, {"x": x})


def logits(name):
    return np.random.default_rng(0).standard_normal((9, 1, 50)).astype(TYPES[name])


PEAKS = [
    "top = ReduceMax(p, last)",
    "top = GlobalMaxPool(p)",
    "top = MaxPool<kernel_shape = [50]>(p)",
    "top, where = TopK(p, one)",
    "five = Concat<axis = 2>(p, p, p, p, p) top = ReduceMax(five, last)",
    "e = GatherElements<axis = 2>(p, at) same = ScatterElements<axis = 2>(p, at, e) top = ReduceMax(same, last)",
    "negated = Neg(p) least = ReduceMin(negated, last) top = Abs(least)",
    "padded = Pad(p, sides) top = ReduceMax(padded, last)",
]


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("peak", PEAKS)
def test_a_maximum_equals_one_of_its_terms(name, peak):
    x = logits(name)
    (p,) = results(name, "p", "", x)
    best, top = results(name, "best, top", f"{peak} best = Equal(p, top)", x)
    np.testing.assert_array_equal(top, p.max(2, keepdims=True))
    np.testing.assert_array_equal(best, p == top)


@pytest.mark.parametrize("name", TYPES)
def test_arithmetic_reads_what_the_caller_gets(name):
    body = "flat = Flatten(p) back = Unsqueeze(flat, one) gap = Sub(p, back) wide = Cast<to = 1>(p) twice = Mul(p, p)"
    flat, gap, wide, twice = results(name, "flat, gap, wide, twice", body, logits(name))
    assert not gap.any()
    np.testing.assert_array_equal(wide[:, 0], flat.astype(np.float32))
    np.testing.assert_array_equal(twice[:, 0], flat * flat)


def test_a_cast_to_the_same_type_gives_the_same_value():
    _, gap = results("float16", "same, gap", "same = Cast<to = 10>(p) gap = Sub(p, same)", logits("float16"))
    assert not gap.any()


def test_a_branch_reads_the_same_value():
    body = """size = Size(x) is_filled = Cast<to = 9>(size)
        q = If(is_filled) <then_branch = a () => (r) { r = Identity(p) }, else_branch = b () => (s) { s = Neg(p) }>
        gap = Sub(p, q)"""
    assert not results("float16", "gap", body, logits("float16"))[0].any()


@pytest.mark.parametrize("between", ["Identity(square)", "Cast<to = 10>(square)", "Add(square, nothing)"])
def test_a_chain_of_arithmetic_keeps_the_range_of_float32(between):
    body = f"""square = Mul(x, x)  nothing = CastLike(at, square)  same = {between}
        mean = ReduceMean(same, last)  y = Sqrt(mean)"""
    x = np.full((2, 1, 4), 300, np.float16)  # its square is past the largest float16
    (norm,) = results("float16", "y", body, x)
    np.testing.assert_array_equal(norm, x[..., :1])
