"""Operators that change the type of elements."""

import math
from typing import Final

from castiron.compiler.graph import strings
from castiron.compiler.graph.node import Node, dtype_of
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.ops.registry import lowering
from castiron.format.dtypes import DType

_WITHOUT_NEGATIVE_ZERO: Final = (DType.float8_e4m3fnuz, DType.float8_e5m2fnuz)


@lowering("Cast")
def cast(node: Node, x: Tensor) -> Tensor:
    """Floats become strings of 8 digits, as in ONNX Runtime."""
    return _cast(node, x, dtype_of(node.attribute("to"), node.where))


@lowering("CastLike")
def cast_like(node: Node, x: Tensor, like: Tensor) -> Tensor:
    return _cast(node, x, like.dtype)


def _cast(node: Node, x: Tensor, dtype: DType) -> Tensor:
    if dtype is x.dtype:
        return x
    if DType.string in (x.dtype, dtype):
        return strings.cast(node, x, dtype)
    saturates = dtype.kind == "f" and dtype.bits == 8 and bool(node.attribute("saturate", 1))

    def convert(value: Value) -> Value:
        b = value.builder
        if dtype is DType.float8_e8m0fnu:
            return _power_of_two(value, node.choice("round_mode", "up", "down", "nearest"), saturates=saturates)
        if value.dtype.kind == "f" and dtype.kind != "f" and dtype.bits < 8:
            # ONNX leaves open what does not fit. Its cases expect 0, as ml_dtypes gives.
            low, high = (0, 2**dtype.bits) if dtype.kind == "u" else (-(2**dtype.bits) // 2, 2**dtype.bits // 2)
            value = b.select((value > low - 1) & (value < high), value, 0)
        if saturates:
            value = formats.narrowed(b, value)
            if node.opset < 24 and dtype in _WITHOUT_NEGATIVE_ZERO:
                value = b.select(abs(value) < math.inf, value, math.nan)
            value = formats.saturated(b, value, dtype)
        return formats.cast(b, value, dtype)

    return node.pointwise(convert, x, dtype=dtype)


def _power_of_two(value: Value, mode: str, *, saturates: bool) -> Value:
    """ONNX leaves negative numbers open. Their sign is dropped, as in its reference."""
    b, least, most = value.builder, 2.0**-127, 2.0**127
    size = abs(formats.narrowed(b, value))
    if saturates:
        size = b.minimum(b.maximum(size, least), most)
    # The least power is a subnormal float32, so what lies near it is rounded at twice its size.
    is_tiny = size < 2 * least
    bits = b.bitcast(b.select(is_tiny, size * 2, size), DType.uint32)
    rounded = b.bitcast((bits + {"up": 0x7FFFFF, "down": 0, "nearest": 0x400000}[mode]) & 0x7F800000, size.dtype)
    return b.select((size >= least) & (size <= most), b.select(is_tiny, rounded * 0.5, rounded), math.nan)


@lowering("BitCast")
def bit_cast(node: Node, x: Tensor) -> Tensor:
    """A NaN of 16 bits or fewer may lose its payload, and a boolean's bits are 0 or 1."""
    dtype = node.dtype("to")
    if dtype.bits != x.dtype.bits:
        node.fail(f"{x.dtype} and {dtype} differ in width", "use a type with as many bits")

    def reinterpret(value: Value) -> Value:
        b = value.builder
        return formats.decode(b, b.bitcast(formats.encode(b, value, x.dtype), formats.storage_type(dtype)), dtype)

    return node.pointwise(reinterpret, x, dtype=dtype)
