"""The operators of com.microsoft that dequantize their inputs, compute in floats, and quantize the result."""

from collections.abc import Callable

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir import mathematics
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import reductions, views
from castiron.compiler.kernels.quantized import Codes, Dequantized
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.ops import activations
from castiron.compiler.ops.contrib import expect_attributes, require_bytes
from castiron.compiler.ops.quantization import for_all, quantized
from castiron.compiler.ops.registry import lowering
from castiron.compiler.ops.slicing import concat
from castiron.compiler.ops.windows import average_pool, window_sums
from castiron.format.dtypes import DType


def _as_floats(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    require_bytes(node, x)
    node.require_kind("f", scale)
    node.require_same_type(x, *filter(None, [zero]))
    codes = Codes.of(x, None if zero is None else for_all(node, zero, x.rank))
    return Dequantized(DType.float32, codes, for_all(node, scale, x.rank))


def _as_codes(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    node.require_kind("f", scale)
    node.require_same_type(like, *filter(None, [zero]))
    steps = node.pointwise(lambda value, step: value / step, x, views.converted(node.scalar(scale), DType.float32))
    return quantized(steps, None if zero is None else for_all(node, zero, x.rank), like.dtype)


def _as_codes_rounded_last(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    """Some kernels add the zero point before they round, so an odd one sends a tie the other way."""
    if zero is None:
        return _as_codes(node, x, scale, zero, like)
    node.require_kind("f", scale)
    node.require_same_type(like, zero)
    parameters = (views.converted(node.scalar(each), DType.float32) for each in (scale, zero))
    return quantized(node.pointwise(lambda value, step, start: value / step + start, x, *parameters), None, like.dtype)


@lowering("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def quantized_arithmetic(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    expect_attributes(node)
    combine: Callable[[Value, Value], Value] = Value.__add__ if node.op == "QLinearAdd" else Value.__mul__
    result = node.pointwise(combine, _as_floats(node, a, a_scale, a_zero), _as_floats(node, b, b_scale, b_zero))
    return _as_codes_rounded_last(node, result, scale, zero, a)


@lowering("com.microsoft.QLinearSigmoid")
def quantized_sigmoid(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    expect_attributes(node)
    return _as_codes(node, node.pointwise(mathematics.sigmoid, _as_floats(node, x, x_scale, x_zero)), scale, zero, x)


@lowering("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_average_pool(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    expect_attributes(node, channels_last=int)
    node.require_rank(x, 3)
    axes = range(1, x.rank - 1) if node.attribute("channels_last", 0) else range(2, x.rank)
    return _as_codes(node, reductions.mean(_as_floats(node, x, x_scale, x_zero), axes), scale, zero, x)


@lowering("com.microsoft.QLinearAveragePool")
def quantized_average_pool(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    lists = dict.fromkeys(("kernel_shape", "pads", "strides"), list[int])
    expect_attributes(node, auto_pad=str, ceil_mode=int, channels_last=int, count_include_pad=int, **lists)
    node.require_rank(x, 3)
    axes = [0, x.rank - 1, *range(1, x.rank - 1)] if node.attribute("channels_last", 0) else list(range(x.rank))
    floats = views.transpose(_as_floats(node, x, x_scale, x_zero), axes)
    if node.attribute("count_include_pad", 0):
        # Unlike AveragePool, it also counts what ceil_mode lets a window cover beyond the padding.
        sums, window = window_sums(node, floats)
        pooled = node.pointwise(lambda total: total / int(symbolic.product(window.kernel)), sums)
    else:
        pooled = average_pool(node, floats)
    result = views.transpose(pooled, [axes.index(axis) for axis in range(x.rank)])
    return _as_codes_rounded_last(node, result, scale, zero, x)


@lowering("com.microsoft.QLinearLeakyRelu")
def quantized_leaky_relu(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    expect_attributes(node, alpha=float)
    alpha = node.attribute("alpha", 0.01)
    result = node.pointwise(lambda value: activations.leaky_relu(value, alpha), _as_floats(node, x, x_scale, x_zero))
    return _as_codes(node, result, scale, zero, x)


@lowering("com.microsoft.QLinearSoftmax")
def quantized_softmax(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor
) -> Tensor:
    expect_attributes(node, axis=int, opset=int)
    node.require_kind("f", scale)
    node.require_same_type(x, zero)
    axis = node.axis(node.attribute("axis", -1), x.rank)
    axes = range(axis, x.rank if node.attribute("opset") < 13 else axis + 1)
    probabilities = reductions.Softmax(_as_floats(node, x, x_scale, x_zero), axes)
    # The kernel multiplies by a whole number of steps.
    step = views.converted(node.scalar(scale), DType.float32)
    steps = node.pointwise(lambda value, by: value * by.builder.apply("floor", 1 / by), probabilities, step)
    return quantized(steps, for_all(node, zero, x.rank), x.dtype)


@lowering("com.microsoft.QLinearConcat")
def quantized_concat(node: Node, scale: Tensor, zero: Tensor, *inputs: Tensor | None) -> Tensor:
    expect_attributes(node, axis=int)
    given = [x for x in inputs if x is not None]
    if not given or len(given) != len(inputs) or len(given) % 3:
        node.fail("each of its parts must come with a scale and a zero point")
    parts = (_as_floats(node, *given[first : first + 3]) for first in range(0, len(given), 3))
    return concat(node, *(_as_codes(node, part, scale, zero, given[0]) for part in parts))


@lowering("com.microsoft.QLinearWhere")
def quantized_where(
    node: Node,
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    expect_attributes(node)
    node.require_kind("b", condition)
    sides = _as_floats(node, a, a_scale, a_zero), _as_floats(node, b, b_scale, b_zero)
    chosen = node.pointwise(lambda yes, no, truth: truth.builder.select(truth, yes, no), *sides, condition)
    return _as_codes(node, chosen, scale, zero, a)
