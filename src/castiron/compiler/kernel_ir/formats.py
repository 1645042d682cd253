"""Types that exist only in memory. Kernels compute with a wider type, and convert as they load and store."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from castiron.compiler.kernel_ir.arithmetic import Arithmetic
from castiron.compiler.kernel_ir.ir import Value
from castiron.format.dtypes import DType

F32: Final = DType.float32
U32: Final = DType.uint32


@dataclass(frozen=True)
class _Minifloat:
    """Codes are without the sign. A format without a NaN saturates."""

    mantissa: int
    bias: int
    largest: int
    nan: int | None = None
    infinity: int | None = None


_MINIFLOATS: Final[Mapping[DType, _Minifloat]] = {
    DType.float16: _Minifloat(10, 15, 0x7BFF, 0x7E00, 0x7C00),
    DType.float8_e4m3fn: _Minifloat(3, 7, 0x7E, 0x7F),
    DType.float8_e4m3fnuz: _Minifloat(3, 8, 0x7F, 0x80),  # NaN takes the place of -0
    DType.float8_e5m2: _Minifloat(2, 15, 0x7B, 0x7E, 0x7C),
    DType.float8_e5m2fnuz: _Minifloat(2, 16, 0x7F, 0x80),
    DType.float6_e2m3fn: _Minifloat(3, 1, 0x1F),
    DType.float6_e3m2fn: _Minifloat(2, 3, 0x1F),
    DType.float4_e2m1fn: _Minifloat(1, 1, 0x7),
}


def compute_type(dtype: DType) -> DType:
    """The type of the values that stand for a tensor's elements."""
    if dtype is DType.string:
        return U32
    if dtype.kind == "f":
        return dtype if dtype.bits >= 32 else F32
    return dtype if dtype.bits >= 8 else DType.int8 if dtype.kind == "i" else DType.uint8


def storage_type(dtype: DType) -> DType:
    """The type that loads and stores move."""
    return dtype if compute_type(dtype) is dtype and dtype is not DType.bool else DType[f"uint{8 * dtype.itemsize}"]


def decode(b: Arithmetic, stored: Value, dtype: DType) -> Value:
    if stored.dtype is dtype or dtype is DType.string:
        return stored
    if dtype is DType.bool:
        return stored.ne(0)
    if dtype.kind != "f":
        return _wrap(b, stored, dtype)
    if dtype is DType.float16 and b.converts_half:
        return b.convert(b.bitcast(stored, dtype), F32)
    code = b.convert(stored, U32)
    if dtype is DType.bfloat16:
        return b.bitcast(code << 16, F32)
    if dtype is DType.float8_e8m0fnu:
        return b.select(code.eq(0xFF), math.nan, b.select(code.eq(0), 2.0**-127, b.bitcast(code << 23, F32)))
    form, sign = _MINIFLOATS[dtype], 1 << (dtype.bits - 1)
    size = code & (sign - 1)
    normal = b.bitcast((size << (23 - form.mantissa)) + ((127 - form.bias) << 23), F32)
    subnormal = b.convert(b.bitcast(size, DType.int32), F32) * 2.0 ** (1 - form.bias - form.mantissa)
    value = b.select(size < (1 << form.mantissa), subnormal, normal)
    if form.nan is not None:
        value = b.select(code.eq(sign) if form.nan == sign else size > form.largest, math.nan, value)
    if form.infinity is not None:
        value = b.select(size.eq(form.infinity), math.inf, value)
    return b.select((code & sign).ne(0), -value, value)


def encode(b: Arithmetic, value: Value, dtype: DType) -> Value:
    """Rounds to nearest, ties to even."""
    stored = storage_type(dtype)
    if stored is dtype or dtype is DType.string:
        return value
    if dtype.kind != "f":
        return b.convert(value, stored) & ((1 << dtype.bits) - 1)
    if dtype is DType.float16 and b.converts_half:
        return b.bitcast(b.convert(value, dtype), stored)
    bits = b.bitcast(value, U32)
    if dtype is DType.bfloat16:
        return b.convert(b.select(value.ne(value), 0x7FC0, _shift_rounding(bits, 16)), stored)
    if dtype is DType.float8_e8m0fnu:
        exponent = b.select(bits <= 0x400000, 0, (bits + 0x400000) >> 23)
        return b.convert(b.select((value > 0) & (exponent < 0xFF), exponent, 0xFF), stored)
    form, sign = _MINIFLOATS[dtype], 1 << (dtype.bits - 1)
    normal = _shift_rounding((bits & 0x7FFFFFFF) - ((127 - form.bias) << 23), 23 - form.mantissa)
    # Adding a number whose last place is the format's least step makes the processor round.
    magic = b.constant(2.0 ** (24 - form.bias - form.mantissa), F32)
    subnormal = b.bitcast(abs(value) + magic, U32) - b.bitcast(magic, U32)
    code = b.select(abs(value) < 2.0 ** (1 - form.bias), subnormal, normal)
    code = b.select(code > form.largest, form.infinity or form.nan or form.largest, code)
    negative = (bits >> 31).ne(0) & code.ne(0) if form.nan == sign else (bits >> 31).ne(0)
    code = b.select(negative, code | sign, code)
    return b.convert(b.select(value.ne(value), form.nan or sign, code), stored)


def cast(b: Arithmetic, value: Value, dtype: DType) -> Value:
    """What `value` is after it has been stored as `dtype`."""
    if compute_type(dtype) is dtype:
        return b.convert(value, dtype)
    wide = narrowed(b, value) if dtype.kind == "f" else b.convert(value, compute_type(dtype))
    return decode(b, encode(b, wide, dtype), dtype)


def narrowed(b: Arithmetic, value: Value) -> Value:
    """A float32 that rounds to a narrower type as `value` itself would: an inexact one gets an odd last bit."""
    near = b.convert(value, F32)
    if value.dtype is F32 or value.dtype.bits < 32:
        return near
    back, bits = b.convert(near, value.dtype), b.bitcast(near, U32)
    odd = b.select((back > value) ^ (value < 0), bits - 1, bits) | 1
    return b.select(back.eq(value), near, b.bitcast(odd, F32))


def saturated(b: Arithmetic, value: Value, dtype: DType) -> Value:
    """A float32, brought within the finite range of one of the small signed floats."""
    largest = decode(b, b.constant(_MINIFLOATS[dtype].largest, storage_type(dtype)), dtype)
    return b.minimum(b.maximum(value, -largest), largest)


def _shift_rounding(bits: Value, places: int) -> Value:
    return (bits + ((1 << (places - 1)) - 1) + ((bits >> places) & 1)) >> places


def _wrap(b: Arithmetic, value: Value, dtype: DType) -> Value:
    spare = 8 - dtype.bits
    return (b.convert(value, compute_type(dtype)) << spare) >> spare
