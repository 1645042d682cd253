"""The logarithm, and the functions that are made from it."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Final

from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernel_ir.mathematics.coefficients import ATANH, ATANH_TAIL
from castiron.compiler.kernel_ir.mathematics.exponentials import exp_of_sum, log_2_in_parts
from castiron.compiler.kernel_ir.mathematics.floats import (
    FORMATS,
    bits_of,
    exact_product,
    exact_sum,
    in_parts,
    polynomial,
    sqrt,
    times_sign,
)
from castiron.format.dtypes import DType


def _reduced(x: Value) -> tuple[Value, Value]:
    """(k, f) such that a positive finite x is 2^k (1 + f), with 1 + f between √½ and √2."""
    b, form = x.builder, FORMATS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - form.bias)
    bits = bits_of(b.select(is_subnormal, x * 2.0**form.mantissa, x))
    exponent = (bits - bits_of(b.constant(math.sqrt(0.5), x.dtype))) >> form.mantissa
    k = b.convert(b.convert(exponent, DType.int32), x.dtype)
    return b.select(is_subnormal, k - form.mantissa, k), b.bitcast(bits - (exponent << form.mantissa), x.dtype) - 1


def _with_special_cases(x: Value, logarithm: Value) -> Value:
    b = x.builder
    return b.select(x.eq(0), -math.inf, b.select(x < 0, math.nan, b.select(x < math.inf, logarithm, x)))


def _log_plus(x: Value, tail: Value | None = None) -> Value:
    # log(1 + f) is 2 atanh(s), with s = f / (2 + f). Its largest term, f, is exact, so it is added last.
    b, (k, f), (high, low) = x.builder, _reduced(x), log_2_in_parts(x.dtype)
    s, half_square = f / (2 + f), f * f * 0.5
    series = b.fma(s * s, polynomial(s * s, [2 * each for each in ATANH[x.dtype]]), half_square)
    small = b.fma(s, series, k * low if tail is None else b.fma(k, low, tail))
    return _with_special_cases(x, b.fma(k, high, f - (half_square - small)))


def log(x: Value) -> Value:
    return _log_plus(x)


def log1p(x: Value) -> Value:
    total = 1 + x
    return x.builder.select(total.eq(1), x, _log_plus(total, (x - (total - 1)) / total))


def _log1p_unless_huge(x: Value, argument: Value) -> Value:
    """Where x² might overflow, log(2 x) is as good as the function that the caller wants."""
    b, is_huge = x.builder, x > 2.0 ** (FORMATS[x.dtype].mantissa + 2)
    logarithm = log1p(b.select(is_huge, x, argument))
    return b.select(is_huge, logarithm + math.log(2), logarithm)


def asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    return times_sign(_log1p_unless_huge(size, size + square / (1 + sqrt(1 + square))), x)


def acosh(x: Value) -> Value:
    excess = x - 1
    return x.builder.select(x < 1, math.nan, _log1p_unless_huge(x, excess + sqrt(excess * (x + 1))))


def atanh(x: Value) -> Value:
    return times_sign(log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x)


def _precise_log(x: Value) -> tuple[Value, Value]:
    """As the sum of two floats, since a power magnifies the error of its logarithm up to a thousand times."""
    b, (k, f) = x.builder, _reduced(x)
    divisor, divisor_low = exact_sum(b.constant(2, x.dtype), f)
    s = f / divisor
    back, back_low = exact_product(s, divisor)
    s_low = (f - back - back_low - s * divisor_low) / divisor
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(s, square)
    cube_low = b.fma(square * 3, s_low, b.fma(s, square_low, cube_low))
    third, third_low = in_parts(Fraction(1, 3), FORMATS[x.dtype].mantissa)
    term, term_low = exact_product(cube, b.constant(third, x.dtype))
    term_low = b.fma(cube, third_low, b.fma(cube_low, third, term_low))
    half, half_low = exact_sum(s, term)
    half_low += s_low + b.fma(cube * square, polynomial(square, ATANH_TAIL[x.dtype]), term_low)
    high, low = log_2_in_parts(x.dtype)
    total, total_low = exact_sum(k * high, half * 2)
    return exact_sum(total, b.fma(k, low, b.fma(half_low, 2, total_low)))


def _root(x: Value) -> Value:
    """Unlike sqrt, a power of -0 or of minus infinity is positive."""
    return x.builder.select(x.eq(-math.inf), math.inf, abs(sqrt(x)))


_SHORT_POWERS: Final[Mapping[float | None, Callable[[Value], Value]]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / x / x,
    0.5: _root,
    -0.5: lambda x: 1 / _root(x),
}


def power(x: Value, y: Value) -> Value:
    if y.constant in _SHORT_POWERS:
        return _SHORT_POWERS[y.constant](x)
    b, size = x.builder, abs(x)
    logarithm, logarithm_low = _precise_log(size)
    product, product_low = exact_product(y, _with_special_cases(size, logarithm))
    result = b.select(size.eq(1) & y.eq(y), 1, exp_of_sum(product, b.fma(y, logarithm_low, product_low)))
    is_whole = b.apply("floor", y).eq(y)
    is_odd = is_whole & b.apply("floor", y * 0.5).ne(y * 0.5)
    result = b.select((x < 0) & (size < math.inf) & ~is_whole, math.nan, result)
    return b.select(x.eq(1) | y.eq(0), 1, b.select(is_odd, times_sign(result, x), result))
