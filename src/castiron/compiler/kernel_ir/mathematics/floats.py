"""The parts of a float, and the operations on them that lose nothing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Final

from castiron.compiler.kernel_ir.builder import Builder
from castiron.compiler.kernel_ir.ir import Value
from castiron.format.dtypes import DType


@dataclass(frozen=True)
class Format:
    mantissa: int  # the bits that are stored
    bias: int
    integer: DType  # of the same width

    @property
    def shifter(self) -> float:
        """Adding this rounds to a whole number, which ends up in the sum's low bits."""
        return 1.5 * 2.0**self.mantissa


FORMATS: Final[Mapping[DType, Format]] = {
    DType.float32: Format(23, 127, DType.int32),
    DType.float64: Format(52, 1023, DType.int64),
}


def builder_of(x: Value) -> Builder:
    assert isinstance(x.builder, Builder)
    return x.builder


def bits_of(x: Value) -> Value:
    return x.builder.bitcast(x, FORMATS[x.dtype].integer)


def sign_bit(x: Value) -> Value:
    return bits_of(x) & (1 << (x.dtype.bits - 1))


def times_sign(x: Value, sign: Value) -> Value:
    """x, negated where `sign` is negative or -0."""
    return x.builder.bitcast(bits_of(x) ^ sign_bit(sign), x.dtype)


def copysign(x: Value, sign: Value) -> Value:
    return times_sign(abs(x), sign)


def sqrt(x: Value) -> Value:
    return x.builder.apply("sqrt", x)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = x.builder.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = x.builder.fma(result, x, coefficient)
    return result


def in_parts(number: Fraction, *widths: int) -> list[float]:
    """Positive floats that add up to `number`: one with each of these numbers of bits, and then the rest."""
    parts = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        parts.append(float(number // unit * unit))
        number %= unit
    return [*parts, float(number)]


def power_of_two(exponent: Value, dtype: DType) -> Value:
    """It must be a normal number."""
    form = FORMATS[dtype]
    return exponent.builder.bitcast((exponent + form.bias) << form.mantissa, dtype)


def scaled(x: Value, exponent: Value) -> Value:
    """x times a power of two that may itself be out of range."""
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def as_integers(x: Value) -> tuple[Value, Value]:
    """(m, e) such that a finite |x| is m 2^e."""
    b, form, bits = x.builder, FORMATS[x.dtype], bits_of(abs(x))
    biased = b.maximum(bits >> form.mantissa, 1)
    return bits - ((biased - 1) << form.mantissa), biased - (form.bias + form.mantissa)


def exact_sum(large: Value, small: Value) -> tuple[Value, Value]:
    """The rounded sum and its error. `large` must be 0, or at least as large as `small`."""
    total = large + small
    return total, small - (total - large)


def exact_product(x: Value, y: Value) -> tuple[Value, Value]:
    """The rounded product and its error, after Dekker, since not every target fuses `fma`."""
    b, product = x.builder, x * y
    upper_half = -1 << (FORMATS[x.dtype].mantissa + 2) // 2
    x_high, y_high = (b.bitcast(bits_of(each) & upper_half, x.dtype) for each in (x, y))
    x_low, y_low = x - x_high, y - y_high
    error = b.fma(x_high, y_high, -product)
    return product, b.fma(x_low, y_low, b.fma(x_low, y_high, b.fma(x_high, y_low, error)))


def remainder(x: Value, y: Value, *, floored: bool = False) -> Value:
    """Exact, by long division. It has the sign of x, or that of y if `floored`."""
    b, form = builder_of(x), FORMATS[x.dtype]
    (dividend, high), (divisor, low) = as_integers(x), as_integers(y)
    dividend, divisor, gap = (b.convert(each, DType.uint64) for each in (dividend, divisor, b.maximum(high - low, 0)))
    rest, places_left = b.variable(b.remainder(dividend, divisor)), b.variable(gap)
    with b.repeat_while(lambda: b.any(places_left.get() > 0)):
        places = b.minimum(places_left.get(), 63 - form.mantissa)
        rest.set(b.remainder(rest.get() << places, divisor))
        places_left.set(places_left.get() - places)
    size = scaled(b.convert(b.convert(rest.get(), form.integer), x.dtype), low)
    result = b.select(abs(x) < abs(y), x, times_sign(size, x))
    if floored:
        result = copysign(b.select(result.ne(0) & sign_bit(x).ne(sign_bit(y)), result + y, result), y)
    return b.select((abs(x) < math.inf) & (abs(y) > 0), result, math.nan)
