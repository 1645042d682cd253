"""Quantization, against numpy's 64-bit integers: without VNNI, ONNX Runtime's own products saturate."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import castiron
from tests.compiler.ops.input_forms import (
    Call,
    Form,
    build,
    check,
    form_of,
    integers,
    normal,
    ours,
    pick,
    seeds,
    theirs,
)

SIGNS = list(itertools.product([np.uint8, np.int8], repeat=2))
CONTRIB = {"domain": "com.microsoft"}


def codes(rng, dtype, *shape):
    """Half of them are at the ends of the range, where a saturating instruction goes wrong."""
    limits = np.iinfo(dtype)
    return rng.integers(limits.min - 128, limits.max + 129, shape).clip(limits.min, limits.max).astype(dtype)


def scales(rng, *shape):
    return rng.uniform(0.01, 0.02, shape).astype(np.float32)


def centred(values, zero):
    return values.astype(np.int64) - (0 if zero is None else zero)


def requantized(sums, factor, zero):
    limits = np.iinfo(zero.dtype)
    return (np.rint(sums.astype(np.float32) * factor) + zero).clip(limits.min, limits.max).astype(zero.dtype)


def exact_convolution(x, weights, attributes):
    """These sums stay below 2 ** 24, so floats hold them."""
    return theirs(Call("Conv", [x.astype(np.float32), weights.astype(np.float32)], attributes))[0].astype(np.int64)


def by_filter(values, rank):
    return values.reshape(-1, *[1] * (rank - 1))


def random_convolution(rng, seed):
    x_type, weights_type = SIGNS[seed % 4]
    spatial, (groups, channels, filters) = (
        pick(rng, 1, 2, 2),
        [(1, 5, 19), (2, 3, 4), (6, 1, 1), (3, 1, 2)][seed // 2 % 4],
    )
    x = codes(rng, x_type, 2, groups * channels, *integers(rng, 5, 9, spatial))
    weights = codes(rng, weights_type, groups * filters, channels, *integers(rng, 1, 3, spatial))
    attributes = {name: integers(rng, 1, 2, spatial) for name in ("strides", "dilations")}
    attributes |= {"group": groups, "pads": integers(rng, 0, 2, 2 * spatial)}
    x_zero, weights_zero = codes(rng, x_type), codes(rng, weights_type, *pick(rng, (), weights.shape[:1]))
    sums = exact_convolution(centred(x, x_zero), centred(weights, by_filter(weights_zero, x.ndim)), attributes)
    return x, weights, x_zero, weights_zero, attributes, sums


@pytest.mark.parametrize("seed", seeds(8))
def test_matmul_integer(seed):
    rng = np.random.default_rng(seed)
    (a_type, b_type), (rows, depth, columns) = SIGNS[seed % 4], integers(rng, 1, 70, 3)
    a_batch, b_batch = pick(rng, ((), ()), ((2,), ()), ((2, 1), (3,)))
    a, b = codes(rng, a_type, *a_batch, rows, depth), codes(rng, b_type, *b_batch, depth, columns)
    a_zero = pick(rng, None, codes(rng, a_type), codes(rng, a_type, *a_batch, rows, 1))
    b_zero = pick(rng, None, codes(rng, b_type), codes(rng, b_type, columns), codes(rng, b_type, *b_batch, 1, columns))
    expected = centred(a, a_zero) @ centred(b, b_zero)
    check(Call("MatMulInteger", [a, b, a_zero, b_zero]), form_of(seed), [expected])


@pytest.mark.parametrize(("a_shape", "b_shape"), [((5,), (5, 3)), ((3, 5), (5,)), ((0, 5), (5, 3)), ((2, 0), (0, 3))])
def test_matmul_integer_of_vectors_and_of_nothing(a_shape, b_shape):
    rng = np.random.default_rng(0)
    a, b, zero = codes(rng, np.int8, *a_shape), codes(rng, np.int8, *b_shape), np.int8(7)
    check(Call("MatMulInteger", [a, b, zero, zero]), Form.dynamic, [centred(a, zero) @ centred(b, zero)])


def test_a_vector_of_zero_points_on_the_left_is_one_for_each_row():
    rng = np.random.default_rng(0)
    a, b, zero = codes(rng, np.uint8, 4, 4), codes(rng, np.int8, 4, 4), codes(rng, np.uint8, 4)
    check(Call("MatMulInteger", [a, b, zero]), expected=[centred(a, zero[:, None]) @ b])


@pytest.mark.parametrize("seed", seeds(4))
def test_quantized_matmul(seed):
    rng = np.random.default_rng(seed)
    (a_type, b_type), (rows, depth, columns) = SIGNS[seed % 4], integers(rng, 1, 40, 3)
    each = pick(rng, (), (columns,))
    a, a_scale, a_zero = codes(rng, a_type, 2, rows, depth), scales(rng), codes(rng, a_type)
    b, b_scale, b_zero = codes(rng, b_type, depth, columns), scales(rng, *each), codes(rng, b_type, *each)
    scale, zero = scales(rng) * 30, codes(rng, a_type)
    expected = requantized(centred(a, a_zero) @ centred(b, b_zero), a_scale * b_scale / scale, zero)
    check(Call("QLinearMatMul", [a, a_scale, a_zero, b, b_scale, b_zero, scale, zero]), form_of(seed), [expected])


@pytest.mark.parametrize("seed", seeds(8))
def test_convolution_integer(seed):
    *inputs, attributes, sums = random_convolution(np.random.default_rng(seed), seed)
    check(Call("ConvInteger", inputs, attributes), form_of(seed), [sums])


@pytest.mark.parametrize("seed", seeds(3))
def test_quantized_convolution(seed):
    rng = np.random.default_rng(seed)
    x, weights, x_zero, weights_zero, attributes, sums = random_convolution(rng, seed)
    x_scale, weights_scale, scale = scales(rng), scales(rng, *weights_zero.shape), scales(rng) * 30
    bias, zero = rng.integers(-9999, 9999, len(weights), np.int32), codes(rng, x.dtype)
    factor = x_scale * by_filter(weights_scale, x.ndim - 1) / scale
    expected = requantized(sums + by_filter(bias, x.ndim - 1), factor, zero)
    inputs = [x, x_scale, x_zero, weights, weights_scale, weights_zero, scale, zero, bias]
    check(Call("QLinearConv", inputs, attributes), form_of(seed), [expected])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_quantizing_rounds_to_even_before_the_zero_point_and_saturates(dtype):
    x = np.array([-np.inf, -1e30, -3e9, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 3e9, 1e30, np.inf], np.float32)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    expected = np.array([low] * 3 + [3, 3, 5, 5, 7, 7] + [high] * 3, dtype)
    check(Call("QuantizeLinear", [x, np.float32(1), dtype(5)]), Form.dynamic, [expected])


@pytest.mark.parametrize("seed", seeds(6))
def test_scales_along_axes_and_in_blocks(seed):
    rng = np.random.default_rng(seed)
    shape, axis, block = integers(rng, 2, 21, 3), pick(rng, 0, 1, -1), pick(rng, 0, 4)
    sizes = list(shape) if block else [shape[axis]]
    if block:
        sizes[axis] = -(-shape[axis] // block)
    dtype = pick(rng, np.uint8, np.int8, np.int16)
    op, x = ("QuantizeLinear", normal(rng, *shape)) if seed % 2 else ("DequantizeLinear", codes(rng, dtype, *shape))
    call = Call(op, [x, scales(rng, *sizes), codes(rng, dtype, *sizes)], {"axis": axis, "block_size": block}, opset=21)
    check(call, form_of(seed), ReferenceEvaluator(build(call)[0]).run(None, build(call)[1]), tolerance=0)


@pytest.mark.parametrize(("shape", "shift"), [((3, 5, 41), 0), ((77,), 9), ((2, 9), -9), ((), 0)])
def test_dynamic_quantization(shape, shift):
    x = normal(np.random.default_rng(0), *shape) + np.float32(shift)
    check(Call("DynamicQuantizeLinear", [x], outputs=3), Form.dynamic, tolerance=0)


@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (3, 0)])
def test_dynamic_quantization_of_no_range(shape):
    call = Call("DynamicQuantizeLinear", [np.zeros(shape, np.float32)], outputs=3)
    check(call, Form.dynamic, [np.zeros(shape, np.uint8), np.float32(1), np.uint8(0)])


def test_quantized_layers_of_onnx_runtime():
    """Weights of 7 bits, which ONNX Runtime multiplies correctly on every CPU."""
    rng = np.random.default_rng(0)
    a, b = codes(rng, np.uint8, 5, 21), codes(rng, np.int8, 21, 24) // 2
    a_scale, b_scale, a_zero, b_zero = scales(rng), scales(rng, 24), np.uint8(99), codes(rng, np.int8, 24) // 9
    bias, result = normal(rng, 24), [np.float32(0.37), np.uint8(120)]
    check(Call("DynamicQuantizeMatMul", [normal(rng, 2, 5, 21), b, b_scale, b_zero, bias], CONTRIB))
    check(Call("MatMulIntegerToFloat", [a, b, a_scale, b_scale, a_zero, b_zero, bias], CONTRIB))
    product = [a, a_scale, a_zero, b.T.copy(), b_scale, b_zero, rng.integers(-999, 999, 24, np.int32)]
    for inputs in (product, product + result):
        check(Call("QGemm", inputs, CONTRIB | {"transB": 1, "alpha": 0.5}))
    inputs = [a[None], b, bias, a_scale, b_scale / 9, np.array([4], np.int32), a_zero, b_zero]
    check(Call("QAttention", inputs, CONTRIB | {"num_heads": 2}))
    for op in ("QLinearAdd", "QLinearMul"):
        check(Call(op, [a, a_scale, a_zero, a[0], scales(rng), np.uint8(3), *result], CONTRIB))
    check(Call("QLinearSigmoid", [a, a_scale, a_zero, scales(rng), np.uint8(3)], CONTRIB))
    check(Call("QLinearGlobalAveragePool", [a.reshape(1, 5, 3, 7), a_scale, a_zero, scales(rng), a_zero], CONTRIB))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_layers_that_quantize_their_result_again(dtype):
    rng = np.random.default_rng(0)
    a, b = ([codes(rng, dtype, 2, 5, 6, 7), scales(rng), dtype(zero)] for zero in (99, 3))
    result, pool = [np.float32(0.0213), dtype(77)], CONTRIB | {"kernel_shape": [2, 3], "pads": [1, 0, 1, 1]}
    check(Call("QLinearAveragePool", a + result, pool | {"strides": [2, 1]}), Form.dynamic)
    check(Call("QLinearAveragePool", a + result, pool | {"channels_last": 1, "count_include_pad": 1}))
    check(Call("QLinearLeakyRelu", a + result, CONTRIB | {"alpha": 0.2}))
    check(Call("QLinearConcat", result + a + b, CONTRIB | {"axis": -3}, data=0), Form.channels_last)
    check(Call("QLinearWhere", [rng.random((6, 7)) < 0.5, *a, *b, *result], CONTRIB))
    probabilities = [np.float32(1 / 256), dtype(np.iinfo(dtype).min)]
    for opset in (11, 13):
        check(Call("QLinearSoftmax", a + probabilities, CONTRIB | {"axis": 2, "opset": opset}))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("b_shape", "first", "second"),
    [
        *(((16, 8), shape, ()) for shape in [(8,), (1, 8), (8, 1), (1, 1), (2, 8, 8)]),
        *(((16, 8), (1,), shape) for shape in [(8, 1), (1, 8), (2, 1, 1)]),
        ((16, 8), (8,), (8, 1)),
        ((2, 16, 8), (2, 1, 8), ()),
        ((2, 16, 8), (), (8,)),
    ],
)
def test_scales_in_either_order_are_broadcast_to_the_product(b_shape, first, second, has_bias):
    """The product is square, so a scale would also fit along the wrong axis."""
    rng = np.random.default_rng(0)
    a, b, bias = codes(rng, np.uint8, 2, 8, 16), codes(rng, np.int8, *b_shape) // 2, [normal(rng, 8)] * has_bias
    inputs = [a, b, scales(rng, *first), scales(rng, *second), np.uint8(9), None, *bias]
    check(Call("MatMulIntegerToFloat", inputs, CONTRIB), Form.dynamic)
    check(Call("DynamicQuantizeMatMul", [normal(rng, *a.shape), b, scales(rng, *first), None, *bias], CONTRIB))


def test_one_file_takes_scales_of_any_length(tmp_path):
    """Which scale is for the columns, and so whether it multiplies the bias, is then known only at run time."""
    rng = np.random.default_rng(0)
    a, b = codes(rng, np.uint8, 8, 16), codes(rng, np.int8, 16, 8) // 2
    call = Call("MatMulIntegerToFloat", [a, b, scales(rng, 8), scales(rng, 8), None, None, normal(rng, 8)], CONTRIB)
    model, feeds = build(call, Form.channels_last)
    for position in (2, 3):
        model.graph.input[position].type.tensor_type.shape.dim[0].dim_param = f"length{position}"
    castiron.compile(model, tmp_path / "model.iron", target="host")
    with castiron.load(tmp_path / "model.iron") as loaded:
        for lengths in [(1, 8), (8, 1), (8, 8), (1, 1)]:
            call.inputs[2:4] = feeds["in2"], feeds["in3"] = [scales(rng, length) for length in lengths]
            np.testing.assert_allclose(loaded.run(feeds)["out0"], theirs(call)[0], 1e-5, 1e-5)


def test_a_vector_times_matrices_with_scales_for_their_columns():
    rng = np.random.default_rng(0)
    inputs = [codes(rng, np.uint8, 16), codes(rng, np.int8, 2, 16, 8) // 2, scales(rng), scales(rng, 2, 1, 8)]
    check(Call("MatMulIntegerToFloat", inputs, CONTRIB))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("opset", "scale"), [(11, 1 / 256), (13, 1 / 255), (13, 0.0073)])
def test_quantized_softmax_takes_the_last_axis_and_whole_steps(opset, scale, dtype):
    x, result = codes(np.random.default_rng(0), dtype, 2, 5, 7), [np.float32(scale), dtype(np.iinfo(dtype).min)]
    check(Call("QLinearSoftmax", [x, np.float32(0.05), dtype(3), *result], CONTRIB | {"opset": opset}))


@pytest.mark.parametrize("counts_padding", [0, 1])
@pytest.mark.parametrize("padding", [{}, {"pads": [1, 0, 1, 0]}, {"auto_pad": "VALID"}, {"auto_pad": "SAME_LOWER"}])
def test_quantized_average_pool_with_ceil_mode(padding, counts_padding):
    """The scales make many ties, and the zero point is odd."""
    x, parameters = codes(np.random.default_rng(0), np.uint8, 2, 3, 6, 7), [np.float32(0.5), np.uint8(3)]
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": counts_padding}
    check(Call("QLinearAveragePool", [x, *parameters, *parameters], CONTRIB | window | padding), Form.dynamic)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("op", "scale"), [("QLinearAdd", 1), ("QLinearMul", 16)])
def test_quantized_arithmetic_rounds_after_adding_the_zero_point(op, scale, dtype):
    rng = np.random.default_rng(0)
    a, b = ([codes(rng, dtype, 32, 32) // 2, np.float32(0.5), dtype(zero)] for zero in (3, 2))
    check(Call(op, [*a, *b, np.float32(scale), dtype(5)], CONTRIB))


@pytest.mark.parametrize("shape", [(2,), (2, 20)])
def test_an_lstm_of_quantized_weights(shape):
    rng = np.random.default_rng(0)
    x, others = normal(rng, 4, 3, 7), [normal(rng, 2, 40), None, *normal(rng, 2, 2, 3, 5), None]
    weights = [codes(rng, np.int8, 2, depth, 20) // 2 for depth in (7, 5)]
    parameters = [(scales(rng, *shape), np.zeros(shape, np.int8)) for _ in weights]
    floats = [(each * scale.reshape(2, 1, -1)).mT.copy() for each, (scale, _) in zip(weights, parameters, strict=True)]
    attributes = {"direction": "bidirectional", "hidden_size": 5}
    call = Call("DynamicQuantizeLSTM", [x, *weights, *others, *parameters[0], *parameters[1]], CONTRIB | attributes, 3)
    check(call, Form.dynamic, theirs(Call("LSTM", [x, *floats, *others], attributes, 3)))
    check(call, tolerance=0.05)  # ONNX Runtime rounds the input and each state to 8 bits


def few_bits_call(rng, bits, rows, depth, columns, block=32, zeros=None):
    blocks = -(-depth // block)
    weights = rng.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8)
    inputs = [normal(rng, 1, rows, depth), weights, scales(rng, columns, blocks), None, None, normal(rng, columns)]
    if zeros is np.uint8:
        inputs[3] = rng.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
    elif zeros is np.float32:
        inputs[3] = rng.uniform(0, 15, (columns, blocks)).astype(np.float32)
    return Call("MatMulNBits", inputs, CONTRIB | {"K": depth, "N": columns, "bits": bits, "block_size": block})


@pytest.mark.parametrize("seed", seeds(6))
def test_matmul_of_few_bits(seed):
    rng = np.random.default_rng(seed)
    bits, zeros = [(4, None), (8, np.uint8), (4, np.uint8), (2, None), (4, np.float32), (8, None), (2, np.uint8)][
        seed % 7
    ]
    sizes = pick(rng, 1, 2, 19), pick(rng, 17, 96, 203, 800), pick(rng, 1, 16, 37, 100)
    check(few_bits_call(rng, bits, *sizes, pick(rng, 16, 32, 128), zeros), form_of(seed))


@pytest.mark.parametrize(("bits", "zeros"), [(4, np.float32), (8, np.uint8), (2, None)])
def test_one_file_multiplies_few_bits_by_any_number_of_rows(bits, zeros, tmp_path):
    rng = np.random.default_rng(0)
    call = few_bits_call(rng, bits, 1, 203, 37, zeros=zeros)
    castiron.compile(build(call, Form.dynamic)[0], tmp_path / "model.iron", target="host")
    with castiron.load(tmp_path / "model.iron") as model:
        for rows in [(1, 1), (3, 1), (2, 2), (0, 5), (3, 7)]:
            call.inputs[0] = normal(rng, *rows, 203)
            np.testing.assert_allclose(model.run({"in0": call.inputs[0]})["out0"], theirs(call)[0], atol=1e-4 * bits)


@pytest.mark.parametrize(
    ("rows", "zeros", "form"), [(1, np.uint8, Form.fixed), (9, None, Form.dynamic), (5, np.float32, Form.channels_last)]
)
def test_g_idx_names_the_block_of_each_input(rows, zeros, form):
    rng = np.random.default_rng(0)
    call = few_bits_call(rng, 4, rows, 128, 37, zeros=zeros)
    call.inputs[4] = rng.permutation(128).astype(np.int32) // 32
    unpacked = Call(call.op, list(call.inputs), call.attributes)
    if zeros is np.uint8:  # ONNX Runtime ignores packed zero points beside g_idx
        unpacked.inputs[3] = np.stack([call.inputs[3] & 15, call.inputs[3] >> 4], -1).reshape(37, 4).astype(np.float32)
    check(call, form, theirs(unpacked))
    call.inputs[4][5] = 4
    with pytest.raises(castiron.RunError, match="g_idx"):
        ours(call, form)


def test_weights_of_few_bits_stay_small(tmp_path):
    model, _ = build(few_bits_call(np.random.default_rng(0), 4, 1, 1024, 1024), Form.dynamic)
    castiron.compile(model, tmp_path / "model.iron", target="host")
    assert (tmp_path / "model.iron").stat().st_size < 1.25 * model.ByteSize()


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (4, True), (8, True)])
def test_gather_of_few_bits(bits, has_zeros):
    rng = np.random.default_rng(0)
    zeros = [codes(rng, np.uint8, 7, 4 * bits // 8)] * has_zeros
    inputs = [codes(rng, np.uint8, 7, 8 * bits), np.array([[6, 0], [-2, 3]]), scales(rng, 7, 4), *zeros]
    check(Call("GatherBlockQuantized", inputs, CONTRIB | {"bits": bits, "block_size": 16}, data=2))


GGUF = "q4_0 q4_1 q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs tq2_0 mxfp4 q1_0 q2_0"


@pytest.mark.parametrize("name", GGUF.split())
def test_gguf_format(name):
    from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

    elements, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[f"gguf:{name}"]]
    data = np.random.default_rng(0).integers(0, 256, 6 * size, np.uint8)
    call = Call("DequantizePacked", [data], {"format": f"gguf:{name}", "shape": [3, 2 * elements]}, opset=29)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(build(call)[0]).run(None, {"in0": data})
    np.testing.assert_array_equal(ours(call)[0], expected)


def run_dequantized(tmp_path, text, x, **constants):
    """Our result, and that of ONNX's reference."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape))
    castiron.compile(model, tmp_path / "model.iron", target="host")
    with castiron.load(tmp_path / "model.iron") as loaded:
        return loaded.run({"x": x})["y"], ReferenceEvaluator(model).run(None, {"x": x})[0]


DEQUANTIZED = """g (uint8[] x) => (float[] y) {{
    a = DequantizeLinear<axis = {x_axis}>(x, x_scale, x_zero)
    b = DequantizeLinear<axis = {axis}>(w, w_scale, w_zero)
    {product}
}}"""


@pytest.mark.parametrize(
    ("product", "x_shape", "w_shape", "axis"),
    [
        ("y = MatMul(a, b)", (3, 2000), (2000, 5), 1),
        ("y = Gemm<transB = 1>(a, b)", (3, 2000), (5, 2000), 0),
        ("t = Transpose(b) y = MatMul(a, t)", (3, 2000), (5, 2000), 0),
        ("y = Conv(a, b)", (3, 1000, 2), (5, 1000, 2), 0),
    ],
)
def test_a_product_of_dequantized_operands_is_exact(tmp_path, product, x_shape, w_shape, axis):
    """A sum in float32 would round at nearly every step, once past 2 ** 24."""
    rng = np.random.default_rng(0)
    x, w = rng.integers(100, 128, x_shape, np.int8), rng.integers(200, 256, w_shape, np.uint8)
    w_scale, w_zero = np.float32(2) ** np.arange(5, dtype=np.float32), np.arange(5, dtype=np.uint8)
    text = DEQUANTIZED.format(x_axis=0, axis=axis, product=product)
    y, _ = run_dequantized(
        tmp_path, text, x, x_scale=np.float32(1), x_zero=np.int8(-90), w=w, w_scale=w_scale, w_zero=w_zero
    )
    sums = centred(x, -90).reshape(3, -1) @ centred(np.moveaxis(w, axis, 0).reshape(5, -1).T, w_zero)
    np.testing.assert_array_equal(y.reshape(3, 5), sums.astype(np.float32) * w_scale)


@pytest.mark.parametrize(
    ("product", "x_shape", "x_axis", "w_shape", "axis"),
    [
        ("y = MatMul(a, b)", (20, 20), 1, (20, 20), 1),
        ("y = MatMul(a, b)", (20, 20), 0, (20, 20), 0),
        ("y = MatMul(a, b)", (20, 20), 0, (20, 20), 1),
        ("y = Gemm<transA = 1, transB = 1>(a, b)", (20, 20), 0, (20, 20), 1),
        ("y = Conv<pads = [1, 1]>(a, b)", (2, 8, 9), 1, (8, 8, 3), 0),
        ("y = Conv<pads = [1, 1]>(a, b)", (1, 8, 19), 0, (8, 8, 3), 1),
        ("y = Conv<pads = [2, 1]>(a, b)", (1, 8, 19), 0, (8, 8, 3), 0),
        ("y = MatMul(a, b)", (1, 40000), 0, (40000, 1), 1),  # the sum would overflow 32 bits
    ],
)
def test_dequantized_products_look_at_axes_and_depth(tmp_path, product, x_shape, x_axis, w_shape, axis):
    rng = np.random.default_rng(0)
    x, w = rng.integers(245, 256, x_shape, np.uint8), rng.integers(245, 256, w_shape, np.uint8)
    constants = {"w": w}
    for name, count in (("x", x_shape[x_axis]), ("w", w_shape[axis])):
        constants |= {f"{name}_scale": scales(rng, count), f"{name}_zero": rng.integers(1, 9, count, np.uint8)}
    y, expected = run_dequantized(
        tmp_path, DEQUANTIZED.format(x_axis=x_axis, axis=axis, product=product), x, **constants
    )
    np.testing.assert_allclose(y, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Call("QuantizeLinear", [np.ones((2, 3), np.float32), np.ones(2, np.float32)]), "cannot be broadcast"),
        (
            Call("DequantizeLinear", [np.ones((2, 9), np.int8), np.ones((2, 2), np.float32)], {"block_size": 4}),
            "axis 1",
        ),
        (Call("MatMulInteger", [np.ones((2, 3), np.uint8), np.ones((3, 4), np.int8), np.ones((2, 3), np.uint8)]), "3"),
        (Call("DequantizePacked", [np.ones(17, np.uint8)], {"format": "gguf:q4_0", "shape": [32]}, opset=29), "18"),
    ],
)
def test_parameters_of_the_wrong_size_are_refused(call, message):
    with pytest.raises(castiron.CompileError, match=message):
        ours(call)
