"""The circular functions, for arguments of any size, and their inverses."""

import math
from collections.abc import Callable, Sequence
from typing import Final

from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernel_ir.mathematics.coefficients import ASIN, ATAN, COS, SIN, TWO_OVER_PI
from castiron.compiler.kernel_ir.mathematics.floats import (
    FORMATS,
    as_integers,
    bits_of,
    builder_of,
    in_parts,
    polynomial,
    sqrt,
    times_sign,
)
from castiron.format.dtypes import DType

_DIGIT: Final = 24  # bits, so that a digit is exact as a float32, and sums of products fit 64 bits
_DIGIT_MASK: Final = 2**_DIGIT - 1
_DIGITS_OF_A_TURN: Final = {DType.float32: 4, DType.float64: 8}
_NEAR: Final = {DType.float32: 12, DType.float64: 23}  # an angle up to 2 to this power takes the short reduction


def _odd_series(x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    return x.builder.fma(x * square, polynomial(square, coefficients), x)


def _reduce_near(x: Value) -> tuple[Value, Value]:
    """A positive x as whole quarter turns, of which only the low bits count, and an angle. After Cody and Waite."""
    b, form = x.builder, FORMATS[x.dtype]
    shifted = b.fma(x, 2 / math.pi, form.shifter)
    for part in in_parts(1 / TWO_OVER_PI, *[form.mantissa + 1 - _NEAR[x.dtype]] * 3):
        x = b.fma(shifted - form.shifter, -part, x)
    return bits_of(shifted), x


def _digits_of_two_over_pi(exponent: Value, dtype: DType) -> list[Value]:
    """Those that decide the angle of an integer times 2^exponent, least first. Higher ones only add whole turns."""
    b, form, count = exponent.builder, FORMATS[dtype], _DIGITS_OF_A_TURN[dtype]
    highest = form.bias - form.mantissa
    table = int(TWO_OVER_PI * 2 ** (highest + count * _DIGIT - 2))
    places = b.convert(b.maximum(highest - exponent, 0), DType.uint32)
    skipped, shift = places / _DIGIT, b.convert(b.remainder(places, _DIGIT), DType.int64)
    steps = ((form.bias - _NEAR[dtype]) // _DIGIT).bit_length()
    digits = [b.constant(table >> place * _DIGIT & _DIGIT_MASK, DType.int64) for place in range(count + 2**steps)]
    for step in reversed(range(steps)):
        skips = (skipped & 2**step).ne(0)
        digits = [b.select(skips, later, digit) for digit, later in zip(digits, digits[2**step :], strict=False)]
    return [((digits[place + 1] << _DIGIT | digits[place]) >> shift) & _DIGIT_MASK for place in range(count)]


def _reduce_far(x: Value) -> tuple[Value, Value]:
    """The same for a large x, in fixed point. After Payne and Hanek."""
    b, form = x.builder, FORMATS[x.dtype]
    mantissa, exponent = as_integers(x)
    factors = [b.convert(mantissa >> place, DType.int64) & _DIGIT_MASK for place in range(0, form.mantissa, _DIGIT)]
    digits = _digits_of_two_over_pi(exponent, x.dtype)
    turn, total = [], b.constant(0, DType.int64)
    for place in range(len(digits)):
        for factor, digit in zip(factors, digits[place::-1], strict=False):
            total += factor * digit
        turn.append(total & _DIGIT_MASK)
        total >>= _DIGIT
    quarter = 2 ** (_DIGIT - 2)
    quarters = (turn[-1] + quarter // 2) >> (_DIGIT - 2)
    turn[-1] -= quarters * quarter
    fraction = b.constant(0, x.dtype)
    for place, digit in enumerate(reversed(turn)):  # from the top, so that what cancels does so exactly
        fraction = b.fma(b.convert(b.convert(digit, DType.int32), x.dtype), 2.0 ** (-place * _DIGIT), fraction)
    return b.convert(quarters, form.integer), fraction * (math.pi / 2 / quarter)


def _circular(x: Value, function: Callable[[Value, Value, Value], Value]) -> Value:
    """`function` of the quarter turns in |x|, and of the sine and cosine of what is left."""
    b, size = builder_of(x), abs(x)
    is_far = (size > 2 ** _NEAR[x.dtype]) & (size < math.inf)

    def finish(quarters: Value, angle: Value) -> Value:
        square = angle * angle
        return function(quarters, _odd_series(angle, square, SIN[x.dtype]), polynomial(square, (1, *COS[x.dtype])))

    def mixed() -> Value:
        return finish(*(b.select(is_far, *pair) for pair in zip(_reduce_far(size), _reduce_near(size), strict=True)))

    return b.choose(b.any(is_far), mixed, lambda: finish(*_reduce_near(size)))


def _turned_sine(quarters: Value, sine: Value, cosine: Value) -> Value:
    b = sine.builder
    value = b.select((quarters & 1).eq(0), sine, cosine)
    return b.select((quarters & 2).eq(0), value, -value)


def _turned_tangent(quarters: Value, sine: Value, cosine: Value) -> Value:
    b, is_even = sine.builder, (quarters & 1).eq(0)
    return b.select(is_even, sine, -cosine) / b.select(is_even, cosine, sine)


def sin(x: Value) -> Value:
    return times_sign(_circular(x, _turned_sine), x)


def cos(x: Value) -> Value:
    return _circular(x, lambda quarters, sine, cosine: _turned_sine(quarters + 1, sine, cosine))


def tan(x: Value) -> Value:
    return times_sign(_circular(x, _turned_tangent), x)


def _arcsine(size: Value) -> tuple[Value, Value]:
    """Whether `size` is above a half; and half of its arccosine if so, or else its arcsine."""
    b, is_steep = size.builder, size > 0.5
    square = b.select(is_steep, (1 - size) * 0.5, size * size)
    return is_steep, _odd_series(b.select(is_steep, sqrt(square), size), square, ASIN[size.dtype])


def asin(x: Value) -> Value:
    is_steep, angle = _arcsine(abs(x))
    return times_sign(x.builder.select(is_steep, math.pi / 2 - angle * 2, angle), x)


def acos(x: Value) -> Value:
    b, (is_steep, angle) = x.builder, _arcsine(abs(x))
    return b.select(is_steep, b.select(x > 0, angle * 2, math.pi - angle * 2), math.pi / 2 - times_sign(angle, x))


def atan(x: Value) -> Value:
    b, is_steep = x.builder, abs(x) > 1
    slope = b.select(is_steep, 1 / abs(x), abs(x))
    angle = _odd_series(slope, slope * slope, ATAN[x.dtype])
    return times_sign(b.select(is_steep, math.pi / 2 - angle, angle), x)
