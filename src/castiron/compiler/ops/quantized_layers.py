"""Products, convolutions and recurrent layers whose inputs are quantized."""

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernels import views
from castiron.compiler.kernels.quantized import Codes, Dequantized, without_constant_axes
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.ops import integer_products
from castiron.compiler.ops.contrib import expect_attributes, require_bytes, require_floats
from castiron.compiler.ops.convolution import convolve
from castiron.compiler.ops.matmul import wide_matmul
from castiron.compiler.ops.quantization import along, dynamic_quantize, for_all, quantized
from castiron.compiler.ops.recurrent import recurrent
from castiron.compiler.ops.registry import lowering
from castiron.compiler.ops.slicing import replaced
from castiron.compiler.symbolic import Expr
from castiron.format.dtypes import DType

F32 = DType.float32


class _Operand:
    """One side of a matrix product, as a matrix even if it is a vector. `depth` is -1 on the left, -2 on the right."""

    def __init__(self, node: Node, x: Tensor, zero: Tensor | None, depth: int) -> None:
        node.require_rank(x, 1)
        require_bytes(node, x)
        node.require_same_type(x, *filter(None, [zero]))
        self._node, self._depth, self.is_vector = node, depth, x.rank == 1
        self._matrix = views.reshape(x, (1, *x.shape) if depth == -1 else (*x.shape, 1)) if self.is_vector else x
        self.codes = Codes.of(self._matrix, None if zero is None else self.spread(zero))

    def spread(self, parameter: Tensor) -> Tensor:
        """A scale or a zero point: one for all, or one for each row on the left and each column on the right."""
        node, x = self._node, self._matrix
        if parameter.rank <= 1:
            return along(node, parameter, x, -3 - self._depth)
        full = node.broadcast_to(parameter, replaced(x.shape, x.rank + self._depth, 1))
        return without_constant_axes(full.dtype, full.shape, full.load)


def _without_added_axes(product: Tensor, a: _Operand, b: _Operand) -> Tensor:
    *batch, rows, columns = product.shape
    return views.reshape(product, [*batch, *[rows] * (not a.is_vector), *[columns] * (not b.is_vector)])


def _requantized(node: Node, sums: Tensor, first: Tensor, second: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Integer sums of operands with the scales `first` and `second`, quantized anew."""
    require_bytes(node, zero)
    scales = (views.converted(each, F32) for each in (first, second, node.scalar(scale)))
    factor = node.pointwise(lambda a, b, c: a * b / c, *scales)
    steps = node.pointwise(lambda total, by: total.builder.convert(total, F32) * by, sums, factor, dtype=F32)
    return quantized(steps, for_all(node, zero, sums.rank), zero.dtype)


def _plus(node: Node, x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    node.require_same_type(x, bias)
    return node.pointwise(lambda a, b: a + b, x, node.broadcast_to(bias, x.shape))


@lowering("MatMulInteger")
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    left, right = _Operand(node, a, a_zero, -1), _Operand(node, b, b_zero, -2)
    return _without_added_axes(integer_products.matmul(node, left.codes, right.codes, wide_matmul), left, right)


@lowering("QLinearMatMul")
def quantized_matmul(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    """Takes int8 and uint8, but no float8."""
    left, right = _Operand(node, a, a_zero, -1), _Operand(node, b, b_zero, -2)
    sums = integer_products.matmul(node, left.codes, right.codes, wide_matmul)
    result = _requantized(node, sums, left.spread(a_scale), right.spread(b_scale), scale, zero)
    return _without_added_axes(result, left, right)


@lowering("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The scales may come in either order. As in ONNX Runtime, a scale for each row also multiplies the bias."""
    expect_attributes(node)
    bias = _as_row(bias)
    if a_scale.rank == 1:
        are_swapped = 1 - _is_single(a_scale)
    else:
        are_swapped = symbolic.unequal(a_scale.shape[-1], 1) if a_scale.rank else symbolic.ZERO
    if b_scale.rank > 1:
        are_swapped = symbolic.select(_is_single(a_scale), symbolic.unequal(b_scale.shape[-2], 1), are_swapped)
    for scale, is_for_b in ((a_scale, are_swapped), (b_scale, 1 - are_swapped)):
        bias = _scaled_bias(node, bias, scale, symbolic.select(is_for_b, _suits_columns(scale, b), _is_single(scale)))
    return float_product(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _is_single(scale: Tensor) -> Expr:
    return symbolic.equal(scale.size, 1) if scale.rank <= 1 else symbolic.ZERO


def _suits_columns(scale: Tensor, b: Tensor) -> Expr:
    """Whether it is one scale for all of b, or one for each column of each of its matrices."""
    if b.rank < 2 or scale.rank not in ((1, 2) if b.rank == 2 else (b.rank,)):
        return _is_single(scale)
    wanted = replaced(b.shape, b.rank - 2, 1)[-scale.rank :]
    return symbolic.any_of((_is_single(scale), symbolic.all_of(map(symbolic.equal, scale.shape, wanted))))


def _scaled_bias(node: Node, bias: Tensor | None, scale: Tensor, comes_first: Expr) -> Tensor | None:
    """ONNX Runtime applies a scale that its product cannot take to the finished result, bias and all."""
    if bias is None or comes_first == 1:
        return bias
    require_floats(node, bias, scale)
    return node.pointwise(lambda value, by: value * by.builder.select(comes_first, 1, by), bias, scale)


def _as_row(bias: Tensor | None) -> Tensor | None:
    return bias and views.reshape(bias, [bias.size])


def float_product(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None,
    b_zero: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """An integer product, in the type of its scales, which are broadcast to the result."""
    node.require_kind("f", a_scale, b_scale)
    left, right = _Operand(node, a, a_zero, -1), _Operand(node, b, b_zero, -2)
    sums = _without_added_axes(integer_products.matmul(node, left.codes, right.codes, wide_matmul), left, right)

    def spread(scale: Tensor) -> Tensor:
        if left.is_vector and scale.rank == b.rank > 1:  # the result has no axis for rows
            scale = _without_added_axes(right.spread(scale), left, right)
        return node.broadcast_to(node.scalar(scale) if scale.size == 1 else scale, sums.shape)

    product = integer_products.rescaled(node, sums, spread(a_scale), spread(b_scale))
    return _plus(node, views.converted(product, a_scale.dtype), bias)


@lowering("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    node: Node, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    expect_attributes(node)
    if a.dtype is not F32:
        node.fail(f"its first input is {a.dtype}, where float32 is needed")
    codes, a_scale, a_zero = dynamic_quantize(node, a)
    bias = _scaled_bias(node, _as_row(bias), b_scale, _suits_columns(b_scale, b))
    return float_product(node, codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@lowering("com.microsoft.QGemm")
def quantized_gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
) -> Tensor:
    expect_attributes(node, alpha=float, transA=int, transB=int)
    node.require_rank(a, 2, 2)
    node.require_rank(b, 2, 2)
    node.require_kind("f", a_scale, b_scale, *filter(None, [scale]))
    a, b = (views.transpose(x, (1, 0)) if node.attribute(flag, 0) else x for x, flag in ((a, "transA"), (b, "transB")))
    left, right = _Operand(node, a, a_zero, -1), _Operand(node, b, b_zero, -2)
    sums = _plus(node, integer_products.matmul(node, left.codes, right.codes, wide_matmul), bias)
    alpha = node.attribute("alpha", 1.0)
    first, second = node.pointwise(lambda value: value * alpha, left.spread(a_scale)), right.spread(b_scale)
    if scale is None and zero is None:
        return integer_products.rescaled(node, sums, first, second)
    if scale is None or zero is None:
        node.fail("it has only one of the result's scale and zero point")
    return _requantized(node, sums, first, second, scale, zero)


@lowering("ConvInteger")
def convolution_integer(
    node: Node, x: Tensor, weights: Tensor, x_zero: Tensor | None = None, weights_zero: Tensor | None = None
) -> Tensor:
    node.require_rank(x, 3)
    node.require_rank(weights, x.rank, x.rank)
    source = Codes.of(x, None if x_zero is None else for_all(node, x_zero, x.rank))
    filters = Codes.of(weights, None if weights_zero is None else along(node, weights_zero, weights, 0))
    return views.converted(integer_products.convolution(node, source, filters, convolve), DType.int32)


@lowering("QLinearConv")
def quantized_convolution(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    weights_scale: Tensor,
    weights_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    sums = convolution_integer(node, x, weights, x_zero, weights_zero)
    if bias is not None:
        node.require_shape(bias, [sums.shape[1]], "the bias")
        sums = _plus(node, sums, along(node, bias, sums, 1))
    return _requantized(node, sums, node.scalar(x_scale), along(node, weights_scale, sums, 1), scale, zero)


@lowering("com.microsoft.DynamicQuantizeLSTM")
def quantized_lstm(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    state: Tensor | None,
    cell: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
) -> list[Tensor]:
    """It is an LSTM of the dequantized weights: the input and the state are not quantized."""
    lists = dict.fromkeys(("activation_alpha", "activation_beta"), list[float])
    expect_attributes(
        node, activations=list[str], clip=float, direction=str, hidden_size=int, input_forget=int, **lists
    )

    def dequantized(weights: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        node.require_rank(weights, 3, 3)
        require_bytes(node, weights)
        node.require_same_type(weights, zero)
        node.require_kind("f", scale)
        by_gate = views.transpose(weights, (0, 2, 1))

        def spread(parameter: Tensor) -> Tensor:
            """One for each direction, or for each of its gates' units."""
            node.require_rank(parameter, 1, 2)
            return node.broadcast_to(
                views.reshape(parameter, [*parameter.shape, *[1] * (3 - parameter.rank)]), by_gate.shape
            )

        return Dequantized(F32, Codes.of(by_gate, spread(zero)), spread(scale))

    w, r = dequantized(w, w_scale, w_zero), dequantized(r, r_scale, r_zero)
    return recurrent(node, x, w, r, bias, lengths, state, cell, peepholes)
