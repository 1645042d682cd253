"""The exponential, and the functions that are made from it."""

import math
from typing import Final

from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernel_ir.mathematics.coefficients import ERF, ERFC, EXP, EXP2, LOG_2
from castiron.compiler.kernel_ir.mathematics.floats import FORMATS, bits_of, in_parts, polynomial, scaled, times_sign
from castiron.format.dtypes import DType

_SATURATED: Final = 40.0  # exp(-40) vanishes beside 1 in every type


def log_2_in_parts(dtype: DType) -> list[float]:
    """The first part's product with any exponent is exact."""
    form = FORMATS[dtype]
    return in_parts(LOG_2, form.mantissa - form.bias.bit_length())


def _reduced(x: Value) -> tuple[Value, Value]:
    """x as n log(2) + r. Gives r, and an integer whose low bits are n plus the exponent's bias."""
    b, form = x.builder, FORMATS[x.dtype]
    high, low = log_2_in_parts(x.dtype)
    shifted = b.fma(x, 1 / math.log(2), form.shifter + form.bias)
    n = shifted - (form.shifter + form.bias)
    return b.fma(n, -low, b.fma(n, -high, x)), bits_of(shifted)


def _power(biased: Value, dtype: DType) -> Value:
    return biased.builder.bitcast(biased << FORMATS[dtype].mantissa, dtype)


def exp_of_sum(x: Value, tail: Value | None = None, *, halved: bool = False) -> Value:
    """exp(x + tail), where `tail` is far below 1."""
    b, form = x.builder, FORMATS[x.dtype]
    vanishes, overflows = x < -(form.bias + form.mantissa + 1) * math.log(2), x > (form.bias + 3) * math.log(2)
    # Underflow is slow on some processors, and masks are full of large negative numbers.
    rest, biased = _reduced(b.select(vanishes, 0, x))
    near_one = polynomial(rest if tail is None else rest + tail, (1, 1, *EXP[x.dtype]))
    result = scaled(near_one, biased - bits_of(b.constant(form.shifter + form.bias + halved, x.dtype)))
    return b.select(vanishes, 0, b.select(overflows, math.inf, result))


def exp(x: Value) -> Value:
    return exp_of_sum(x)


def exp_nonpositive(x: Value) -> Value:
    """A shorter exp, of what is at most 0 or NaN. It gives 0 rather than a subnormal, which would be slow to use."""
    rest, biased = _reduced(x)
    result = polynomial(rest, (1, 1, *EXP[x.dtype])) * _power(biased, x.dtype)
    return x.builder.select(x < math.ceil((1 - FORMATS[x.dtype].bias) * math.log(2)), 0, result)


def _moderate_expm1(x: Value) -> Value:
    """For |x| up to `_SATURATED`."""
    b = x.builder
    rest, biased = _reduced(x)
    power = _power(biased, x.dtype)
    return b.fma(b.fma(rest * rest, polynomial(rest, EXP[x.dtype]), rest), power, power - 1)


def expm1(x: Value) -> Value:
    b = x.builder
    return b.select(x > _SATURATED, exp(x), b.select(x.eq(0), x, _moderate_expm1(b.maximum(x, -_SATURATED))))


def sigmoid(x: Value) -> Value:
    small = exp_nonpositive(-abs(x))
    return x.builder.select(x > 0, 1, small) / (1 + small)


def tanh(x: Value) -> Value:
    growth = _moderate_expm1(x.builder.minimum(abs(x) * 2, _SATURATED))
    return times_sign(growth / (growth + 2), x)


def sinh(x: Value) -> Value:
    size = abs(x)
    growth = _moderate_expm1(size)
    moderate = (growth + growth / (growth + 1)) * 0.5
    return times_sign(x.builder.select(size > _SATURATED, exp_of_sum(size, halved=True), moderate), x)


def cosh(x: Value) -> Value:
    half = exp_of_sum(abs(x), halved=True)
    return half + 0.25 / half


def erf(x: Value) -> Value:
    b = x.builder
    size = b.minimum(abs(x), 4 if x.dtype is DType.float32 else 6)
    return times_sign(abs(_moderate_expm1(b.fma(size, polynomial(size, ERF[x.dtype]), -size))), x)


def one_plus_erf(x: Value) -> Value:
    """The heart of GELU. The sum needs no small erf's last bits, so this takes two thirds of the arithmetic."""
    b, form = x.builder, FORMATS[x.dtype]
    limit = 4 if x.dtype is DType.float32 else 6
    size = b.select(abs(x) > limit, limit, abs(x))
    slope = polynomial(size, ERFC[x.dtype])
    shifted = b.fma(size, slope, form.shifter + form.bias)
    rest = b.fma(size, slope, form.shifter + form.bias - shifted)
    minus_power = polynomial(rest, [-each for each in (1, *EXP2[x.dtype])])
    return times_sign(b.fma(minus_power, _power(bits_of(shifted), x.dtype), 1), x) + 1
