"""Conversions between floats and quantized numbers."""

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.ir import Number, Value
from castiron.compiler.kernels import byte_functions, reductions, views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.quantized import Codes, Dequantized, Flipped
from castiron.compiler.kernels.tensor import Combiner, Pointwise, Tensor
from castiron.compiler.ops.contrib import expect_attributes
from castiron.compiler.ops.registry import lowering
from castiron.compiler.ops.slicing import replaced, with_parts
from castiron.format.dtypes import DType


def for_all(node: Node, parameter: Tensor, rank: int) -> Tensor:
    """One scale or zero point for a whole tensor of this rank."""
    return views.reshape(node.scalar(parameter), [1] * rank)


def along(node: Node, parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """One scale or zero point for each index along an axis of `x`, or one for all."""
    if parameter.size == 1:
        return for_all(node, parameter, x.rank)
    node.require_rank(parameter, 1, 1)
    axis = node.axis(axis, x.rank)
    return views.reshape(
        node.broadcast_to(parameter, [x.shape[axis]]), replaced([symbolic.ONE] * x.rank, axis, x.shape[axis])
    )


def _laid_over(node: Node, parameter: Tensor, x: Tensor) -> Tensor:
    """A scale or a zero point as the attributes place it, with x's rank, and its sizes or 1."""
    axis, block = node.attribute("axis", 1), node.attribute("block_size", 0)
    if block < 0:
        node.fail(f"block_size is {block}, which is negative")
    is_scalar_in_effect = parameter.rank == 1 and not -x.rank <= axis < x.rank and parameter.size.constant is None
    if parameter.size == 1 or is_scalar_in_effect:
        return for_all(node, parameter, x.rank)
    if not block:
        return along(node, parameter, x, axis)
    axis = node.axis(axis, x.rank)
    node.require_shape(parameter, replaced(x.shape, axis, symbolic.ceildiv(x.shape[axis], block)), "a blocked input")
    return views.view(parameter, x.shape, lambda index: replaced(index, axis, index[axis] // block))


def _saturated(value: Value, low: Number, high: Number) -> Value:
    """NaN becomes `low`."""
    b = value.builder
    value = b.select(value > low, value, low)
    return b.select(value < high, value, high)


def quantized(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Integers, from floats that have been divided by their scale. `zero` has their rank, and their sizes or 1."""
    # Signed bytes are made as unsigned ones, which is how a product wants its left operand.
    made, shift = (DType.uint8, 128) if dtype is DType.int8 else (dtype, 0)
    codes = Codes.of(steps, zero)

    def element(b: KernelBuilder, index: Index) -> Value:
        return b.nearest(steps.load(b, index), codes.zero.load(b, index) + shift, made)

    formula = Pointwise(made, steps.shape, element)
    result = byte_functions.simplified(formula) if made is DType.uint8 else formula
    return Flipped(result) if shift else result


@lowering("QuantizeLinear")
def quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = node.dtype("output_dtype", DType.uint8 if zero is None else zero.dtype)
    if zero is not None and zero.dtype is not dtype:
        node.fail(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    if dtype.kind == "b" or dtype.bits > (8 if dtype.kind == "f" else 16) or dtype is DType.float8_e8m0fnu:
        node.fail(f"it cannot quantize to {dtype}")
    is_usual_scale = scale.dtype.kind == "f" and scale.dtype.bits >= 16
    precision = node.dtype("precision", scale.dtype if is_usual_scale else DType.float32)
    if precision.kind != "f":
        node.fail(f"precision is {precision}, where a floating-point type is needed")
    if (
        dtype.bits == 8
        and dtype.kind != "f"
        and len(x.contents) > 1
        and all(p.size == 1 for p in (scale, zero or scale))
    ):
        return _quantized_parts(node, x, scale, zero, dtype)
    scales, zeros = _laid_over(node, scale, x), None if zero is None else _laid_over(node, zero, x)

    def divided(b: KernelBuilder, index: Index) -> Value:
        value, step = (formats.cast(b, each.load(b, index), precision) for each in (x, scales))
        return formats.cast(b, value / step, precision)

    steps = Pointwise(formats.compute_type(precision), x.shape, divided)
    if dtype.kind != "f":
        return quantized(steps, zeros, dtype)

    def element(b: KernelBuilder, index: Index) -> Value:
        value = b.convert(steps.load(b, index), DType.float32)
        if zeros is not None:
            value += zeros.load(b, index)
        if node.attribute("saturate", 1):
            value = formats.saturated(b, value, dtype)
        return formats.cast(b, value, dtype)

    return Pointwise(dtype, x.shape, element)


def _quantized_parts(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """A concatenation of bytes, so that each part can be written in place by the kernel that makes it."""
    parts = [Codes.of(quantize(node, each.tensor, scale, zero), None).as_type(DType.uint8) for each in x.contents]
    result = with_parts(x, [each.values for each in parts])
    return result if dtype is DType.uint8 else Flipped(result)


@lowering("DequantizeLinear")
def dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = node.dtype("output_dtype", scale.dtype)
    if dtype.kind != "f" or dtype.bits < 16:
        node.fail(f"it cannot give {dtype}", "set output_dtype to float, float16 or bfloat16")
    scales, zeros = _laid_over(node, scale, x), None if zero is None else _laid_over(node, zero, x)
    if x.dtype.kind != "f" and x.dtype.bits <= 16:
        return Dequantized(dtype, Codes.of(x, zeros), scales)
    wide = formats.compute_type(dtype)

    def element(b: KernelBuilder, index: Index) -> Value:
        value = b.convert(x.load(b, index), wide)
        if zeros is not None:
            value -= b.convert(zeros.load(b, index), wide)
        return value * b.convert(scales.load(b, index), wide)

    return Pointwise(dtype, x.shape, element)


@lowering("com.microsoft.QuantizeLinear")
def contrib_quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    expect_attributes(node, axis=int)
    node.require_kind("f", x, scale)
    return quantize(node, x, scale, zero)


@lowering("com.microsoft.DequantizeLinear")
def contrib_dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    expect_attributes(node, axis=int)
    node.require_kind("iu", x)
    node.require_same_type(x, *filter(None, [zero]))
    return dequantize(node, x, scale, zero)


@lowering("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Tensor) -> list[Tensor]:
    def extreme(combiner: Combiner) -> Tensor:
        """Row by row at first, which threads can share, and which fuses with what made the rows."""
        rows = reductions.reduce(x, x.order[-1:], combiner) if x.rank > 1 else x
        return node.scalar(reductions.reduce(rows, range(x.rank), combiner))

    def scale_of(least: Value, most: Value) -> Value:
        b = least.builder
        span = b.maximum(most, 0) - b.minimum(least, 0)
        return b.select(span.eq(0), 1, span / 255)

    def zero_of(least: Value, step: Value) -> Value:
        b = least.builder
        return b.convert(b.apply("rint", _saturated(0 - b.minimum(least, 0) / step, 0, 255)), DType.uint8)

    lowest = extreme("min")
    scale = node.pointwise(scale_of, lowest, extreme("max"))
    zero = node.pointwise(zero_of, lowest, scale, dtype=DType.uint8)
    steps = node.pointwise(lambda value, step: value / step, x, scale)
    return [quantized(steps, for_all(node, zero, x.rank), DType.uint8), scale, zero]
