"""Exact products of quantized operands.

Targets multiply uint8 by int8 and nothing else. Other signs are flipped, and zero points are taken out afterwards:
the sum of (a - p) (b - q) is the sum of a b, less p times the sum of (b - q), less q times the sum of a.
Each function is given the ordinary product to build on, because that product asks here first.
"""

from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import quantized, reductions, views
from castiron.compiler.kernels.quantized import Codes, Scaled
from castiron.compiler.kernels.tensor import Tensor
from castiron.format.dtypes import DType

MatMul: TypeAlias = Callable[[Node, Tensor, Tensor], Tensor]
Convolve: TypeAlias = Callable[[Node, Tensor, Tensor, Tensor | None], Tensor]

_DEEPEST_EXACT_SUM: Final = (2**31 - 1) // 255**2
_DEEPEST_EXACT_FLOAT_SUM: Final = 2**24 // 255**2


def matmul(node: Node, a: Codes, b: Codes, multiply: MatMul) -> Tensor:
    """Of operands of rank 2 or more, whose zero points do not vary along the depth."""
    a, b = a.as_type(DType.uint8), b.as_type(DType.int8)
    result = multiply(node, a.values, b.values)
    if not _is_zero(node, a.zero):
        result = _less_product(node, result, a.zero, _sum(b.centred(), [b.values.rank - 2]))
    if not _is_zero(node, b.zero):
        result = _less_product(node, result, b.zero, _sum(a.values, [a.values.rank - 1]))
    return result


def convolution(node: Node, x: Codes, weights: Codes, convolve: Convolve) -> Tensor:
    """The input has one zero point, and the weights at most one for each filter. The sums are int32 or float32."""
    groups, rank = node.attribute("group", 1), x.values.rank
    if groups > 1 and weights.values.shape[1] == 1:  # too shallow for a matrix product
        return _depthwise(node, x, weights, convolve)
    x, weights = x.as_type(DType.uint8), weights.as_type(DType.int8)
    if x.values.is_row_major and x.values.cost and x.values.shape[1] != 1:
        # It is quantized in vectors along its rows, before its bytes are moved one by one to where channels are last.
        x = Codes(views.copy(x.values), x.zero)
    padding = views.converted(node.scalar(x.zero), DType.uint8)
    result = convolve(node, x.values, weights.values, padding)
    if not _is_zero(node, x.zero):
        result = _less_product(node, result, x.zero, _by_channel(_sum(weights.centred(), range(1, rank))))
    if not _is_zero(node, weights.zero):
        ones = views.filled(DType.int8, (groups, *weights.values.shape[1:]), 1)
        sums, per_group = convolve(node, x.values, ones, padding), result.shape[1] // groups
        by_filter = views.view(sums, result.shape, lambda i: (i[0], i[1] // per_group, *i[2:]))
        result = _less_product(node, result, _by_channel(weights.zero), by_filter)
    return result


def _depthwise(node: Node, x: Codes, weights: Codes, convolve: Convolve) -> Tensor:
    """The input stays in bytes. A float32 holds a short sum exactly, and adds a product in one instruction."""
    is_short = symbolic.product(weights.values.shape[1:]).high <= _DEEPEST_EXACT_FLOAT_SUM
    x, dtype = x.as_type(DType.uint8), DType.float32 if is_short else DType.int32
    padding = views.converted(node.scalar(x.zero), DType.uint8)
    result = convolve(node, x.values, views.converted(weights.centred(), dtype), padding)
    if _is_zero(node, x.zero):
        return result
    sums = _by_channel(_sum(weights.centred(), range(1, x.values.rank)))
    return _less_product(node, result, views.converted(x.zero, dtype), views.converted(sums, dtype))


def dequantized_matmul(node: Node, a: Tensor, b: Tensor, multiply: MatMul) -> Tensor | None:
    """a @ b through integers, if both were dequantized in a way that allows it."""
    operands = _operands(a, [a.rank - 1], b, [b.rank - 2])
    if operands is None:
        return None
    left, right = operands
    return rescaled(node, matmul(node, left.codes, right.codes, multiply), left.scale, right.scale)


def dequantized_convolution(node: Node, x: Tensor, weights: Tensor, convolve: Convolve) -> Tensor | None:
    operands = _operands(x, range(x.rank), weights, range(1, weights.rank))
    if operands is None:
        return None
    source, filters = operands
    sums = convolution(node, source.codes, filters.codes, convolve)
    return rescaled(node, sums, source.scale, _by_channel(filters.scale))


def rescaled(node: Node, sums: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Integer sums times both operands' scales, as float32."""
    first, second = (views.converted(scale, DType.float32) for scale in (first, second))
    return _with_product(node, Value.__mul__, views.converted(sums, DType.float32), first, second)


def _operands(a: Tensor, a_axes: Sequence[int], b: Tensor, depth: Sequence[int]) -> tuple[Scaled, Scaled] | None:
    """Their parts, if each is quantized in one way along the given axes, and no sum can overflow."""
    if a.dtype.kind != "f" or formats.compute_type(a.dtype) is not DType.float32:
        return None
    if symbolic.product(b.shape[axis] for axis in depth).high > _DEEPEST_EXACT_SUM:
        return None
    left, right = quantized.recognise(a), quantized.recognise(b)
    if left is None or right is None:
        return None
    for parts, axes in ((left, a_axes), (right, depth)):
        if any(each.shape[axis] != 1 for each in (parts.scale, parts.codes.zero) for axis in axes):
            return None
    return left, right


def _is_zero(node: Node, zero: Tensor) -> bool:
    known = node.constant(zero)
    return known is not None and not known.any()


def _sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reductions.reduce(views.converted(x, DType.int32), axes, "sum")


def _less_product(node: Node, total: Tensor, zero: Tensor, sums: Tensor) -> Tensor:
    return _with_product(node, Value.__sub__, total, zero, sums)


def _with_product(node: Node, combine: Callable[[Value, Value], Value], x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A product of constants is taken at compile time. Any other is not worth a kernel of its own."""
    if a.constant_size is not None and b.constant_size is not None:
        return node.pointwise(combine, x, node.pointwise(Value.__mul__, a, b))
    return node.pointwise(lambda value, first, second: combine(value, first * second), x, a, b)


def _by_channel(by_filter: Tensor) -> Tensor:
    """From the axes of a convolution's weights to those of its result."""
    return views.transpose(by_filter, (1, 0, *range(2, by_filter.rank)))
