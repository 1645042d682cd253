"""Builds the pure part of a kernel, folding what is constant and keeping what is symbolic as an expression."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, Final

import numpy as np

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.ir import Instruction, Number, Value
from castiron.compiler.kernel_ir.operations import compute
from castiron.compiler.symbolic import Atom, Expr, Operation, Size, Symbol
from castiron.format.dtypes import DType

BOOL: Final = DType.bool
INDEX: Final = DType.int64

_MOST_TERMS: Final = 16  # of an expression that stands for a model's own arithmetic

_COMPARISONS: Final[Mapping[str, Callable[[Expr, Expr], Expr]]] = {
    "eq": symbolic.equal,
    "ne": symbolic.unequal,
    "lt": symbolic.less,
    "le": lambda a, b: symbolic.at_least(b, a),
}
_ON_INTEGERS: Final[Mapping[str, Callable[[Expr, Expr], Expr]]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    **_COMPARISONS,
}
_ON_CONDITIONS: Final[Mapping[str, Callable[[Expr, Expr], Expr]]] = {
    "and": symbolic.minimum,
    "or": symbolic.maximum,
    "xor": symbolic.unequal,
    **_COMPARISONS,
}


@cache
def integer_range(dtype: DType) -> tuple[int, int]:
    if dtype is BOOL:
        return 0, 1
    return (0, 2**dtype.bits - 1) if dtype.kind == "u" else (-(2 ** (dtype.bits - 1)), 2 ** (dtype.bits - 1) - 1)


@symbolic.remembered
def _rounded(double: bytes, dtype: DType) -> float:
    """It takes the number's bytes, since 0.0 and -0.0 are equal as keys."""
    return float(compute("convert", dtype, np.frombuffer(double)[0]))


@symbolic.remembered
def _wrapped(number: int, dtype: DType) -> tuple[int, Expr]:
    low, high = integer_range(dtype)
    wrapped = (number - low) % (high - low + 1) + low
    return wrapped, symbolic.expr(wrapped)


def _is_within(value: Expr, dtype: DType) -> bool:
    """Whether a number of 64 bits is known to be one of this type as well."""
    low, high = integer_range(dtype)
    return dtype is not DType.uint64 and low <= value.low and value.high <= high


def _is_plain_quotient(value: Expr, divisor: Expr) -> bool:
    return isinstance(value.atom, Operation) and value.atom.kind == "floordiv" and value.atom.operands[1] == divisor


class Arithmetic:
    converts_half = False  # whether the target has instructions for float16 conversions

    def __init__(self) -> None:
        self.body: list[Instruction] = []
        self._known: dict[Hashable, Any] = {}  # what the enclosing blocks have already computed

    def emit(self, op: str, operands: Sequence[Value], result: Value | None = None, detail: Any = None) -> Instruction:
        instruction = Instruction(op, result, tuple(map(self.computed, operands)), detail)
        if result is not None:
            result.producer = instruction
        self.body.append(instruction)
        return instruction

    def pure(self, op: str, dtype: DType, lanes: int, operands: Sequence[Value], detail: Hashable = None) -> Value:
        return self._once(op, dtype, lanes, tuple(map(self.computed, operands)), detail)

    def _once(self, op: str, dtype: DType, lanes: int, operands: tuple[Value, ...], detail: Hashable = None) -> Value:
        """`pure`, for operands that are computed already. Most of a compile's instructions come through here."""
        key: tuple[Hashable, ...] = (op, dtype, detail)
        for value in operands:
            key += (value,) if value.constant is None else (repr(value.constant), value.dtype, value.lanes)
        result: Value | None = self._known.get(key)
        if result is None:
            result = self._known[key] = Value(self, dtype, lanes, None, None, op == "offset")
            result.producer = Instruction(op, result, operands, detail)
            self.body.append(result.producer)
        return result

    def constant(self, number: float, dtype: DType) -> Value:
        if dtype.kind == "f":
            return Value(self, dtype, 1, _rounded(struct.pack("d", number), dtype))
        return Value(self, dtype, 1, *_wrapped(int(number), dtype))

    def integer(self, value: Size, dtype: DType = INDEX) -> Value:
        value = symbolic.expr(value)
        if value.constant is not None:
            return self.constant(value.constant, dtype)
        if dtype is INDEX or _is_within(value, dtype) or self._assumes_fit(value, dtype):
            return Value(self, dtype, expr=value)
        return self._lanewise("convert", dtype, [self.integer(value)])

    def fitting(self, value: Expr, dtype: DType) -> Value:
        """An integer that the caller promises is a number of this type."""
        return Value(self, dtype, expr=value) if value.constant is None else self.constant(value.constant, dtype)

    def _unwrapped(self, result: Expr, dtype: DType) -> Value | None:
        """The result of an operation in this type as an expression, unless it might have wrapped around."""
        if result.constant is not None:
            return self.constant(result.constant, dtype)
        if len(result.terms) > _MOST_TERMS:
            return None
        is_known = symbolic.stays_in_64_bits(result) and _is_within(result, dtype)
        return Value(self, dtype, expr=result) if is_known or self._assumes_fit(result, dtype) else None

    def _assumes_fit(self, value: Expr, dtype: DType) -> bool:
        """Whether the host will check that `value` is a number of this type. Nothing is assumed in a kernel."""
        return False

    def _assumes_nonzero(self, divisor: Expr) -> bool:
        """Whether the host will check that a divisor is not 0."""
        return False

    def condition(self, value: Expr | Value) -> Value:
        return value if isinstance(value, Value) else self.integer(value, BOOL)

    def _values(self, numbers: Sequence[Number]) -> list[Value]:
        dtype = None
        for number in numbers:
            if isinstance(number, Value):
                assert dtype is None or dtype is number.dtype, f"{dtype} meets {number.dtype}"
                dtype = number.dtype
        assert dtype is not None
        return [number if isinstance(number, Value) else self.constant(number, dtype) for number in numbers]

    def splat(self, value: Value, lanes: int) -> Value:
        value = self.computed(value)
        if value.lanes == lanes:
            return value
        assert value.lanes == 1
        if value.constant is not None:
            return Value(self, value.dtype, lanes, value.constant)
        return self._once("splat", value.dtype, lanes, (value,), lanes)

    def _lanewise(self, op: str, dtype: DType, operands: Sequence[Value]) -> Value:
        computed, lanes, is_constant = tuple(map(self.computed, operands)), 1, True
        for value in computed:
            lanes = value.lanes if value.lanes > lanes else lanes
            is_constant = is_constant and value.constant is not None
        if is_constant:
            folded = compute(op, dtype, *(np.asarray(value.constant, value.dtype.numpy) for value in computed))
            return self.splat(self.constant(folded.item(), dtype), lanes)
        if lanes > 1:
            computed = tuple([value if value.lanes == lanes else self.splat(value, lanes) for value in computed])
        return self._once(op, dtype, lanes, computed)

    def apply(self, op: str, *numbers: Number) -> Value:
        """Any operation of the IR whose operands have one type."""
        operands = self._values(numbers)
        first, last = operands[0], operands[-1]
        dtype = BOOL if op in _COMPARISONS else first.dtype
        rule = (_ON_CONDITIONS if first.dtype is BOOL else _ON_INTEGERS).get(op)
        if rule and first.expr is not None and last.expr is not None:
            result = self._unwrapped(rule(first.expr, last.expr), dtype)
            if result is not None:
                return result
        if dtype is BOOL and op in ("and", "or"):
            for known, other in ((first, last), (last, first)):
                if known.constant is not None:
                    return other if known.constant == (op == "and") else known
        return self._lanewise(op, dtype, operands)

    def fma(self, a: Number, b: Number, c: Number) -> Value:
        """a * b + c, rounded once where the target can. Nothing else is ever contracted."""
        x, y, z = self._values((a, b, c))
        return self.apply("fma", x, y, z) if x.dtype.kind == "f" else x * y + z

    def select(self, condition: Value | Expr, if_true: Number, if_false: Number) -> Value:
        condition = self.condition(condition)
        a, b = self._values((if_true, if_false))
        if condition.constant is not None:
            return a if condition.constant else b
        if condition.expr is not None and a.expr is not None and b.expr is not None and a.dtype is not DType.uint64:
            return Value(self, a.dtype, expr=symbolic.select(condition.expr, a.expr, b.expr)) if a.expr != b.expr else a
        return self._lanewise("select", a.dtype, [condition, a, b])

    def maximum(self, a: Number, b: Number) -> Value:
        """NaN if either is."""
        return self._extreme(symbolic.maximum, operator.lt, a, b)

    def minimum(self, a: Number, b: Number) -> Value:
        return self._extreme(symbolic.minimum, operator.gt, a, b)

    def _extreme(self, rule: Callable[..., Expr], loses: Callable[..., Value], *numbers: Number) -> Value:
        a, b = self._values(numbers)
        if a.expr is not None and b.expr is not None and a.dtype is not DType.uint64:
            result = self._unwrapped(rule(a.expr, b.expr), a.dtype)
            if result is not None:
                return result
        if a.constant is not None:
            a, b = b, a
        return self.select(loses(a, b) | b.ne(b) if a.dtype.kind == "f" else loses(a, b), b, a)

    def divide(self, a: Number, b: Number) -> Value:
        """Integers truncate toward zero. As in numpy, a / 0 is 0 and the least integer / -1 wraps."""
        x, y = self._values((a, b))
        if x.dtype.kind == "f":
            return self.apply("div", x, y)
        if x.expr is not None and y.expr is not None and y.expr.low >= 0 and x.dtype.kind == "i":
            result = self._unwrapped(self._truncated(x.expr, y.expr), x.dtype)
            if result is not None:
                return result
        flips = y.eq(-1) & (x.dtype.kind == "i")
        quotient = self.apply("div", x, self.select(y.eq(0) | flips, 1, y))
        return self.select(y.eq(0), 0, self.select(flips, -x, quotient))

    def _truncated(self, x: Expr, divisor: Expr) -> Expr:
        """The quotient, for a divisor that is not negative."""
        quotient = x // divisor
        if x.low < 0:
            quotient = symbolic.select(symbolic.less(x, 0), -(-x // divisor), quotient)
        # Algebra cancels n // n to 1, which is not the quotient where n is 0.
        cancels = divisor.low == 0 and quotient != 0 and not _is_plain_quotient(x // divisor, divisor)
        if cancels and not self._assumes_nonzero(divisor):
            return symbolic.select(symbolic.equal(divisor, 0), 0, quotient)
        return quotient

    def remainder(self, a: Number, b: Number, *, floored: bool = False) -> Value:
        """Of integers: with the dividend's sign, or the divisor's if `floored`. It is 0 for a divisor of 0."""
        x, y = self._values((a, b))
        if (
            x.expr is not None
            and y.expr is not None
            and x.dtype.kind == "i"
            and (floored or min(x.expr.low, y.expr.low) >= 0)
        ):
            result = self._unwrapped(x.expr % y.expr, x.dtype)
            if result is not None:
                return result
        rest = self.apply("rem", x, self.select(y.eq(0) | (y.eq(-1) & (x.dtype.kind == "i")), 1, y))
        return self.select(rest.ne(0) & ((rest ^ y) < 0), rest + y, rest) if floored else rest

    def convert(self, value: Value, dtype: DType) -> Value:
        """Between the types that values have. `formats.cast` also rounds to the narrower ones."""
        if value.dtype is dtype:
            return value
        if dtype is BOOL:
            return value.ne(0)
        if dtype.kind != "f" and value.expr is not None:
            return self.integer(value.expr, dtype)
        if value.dtype.kind == "f" and dtype.kind != "f" and dtype.bits < 32:
            value = self.convert(value, DType.int32)  # so that it wraps, as in numpy
        return self._lanewise("convert", dtype, [value])

    def bitcast(self, value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        value = self.computed(value)
        if value.dtype.bits == dtype.bits:
            return self._lanewise("bitcast", dtype, [value])
        return self.pure("bitcast", dtype, value.lanes * value.dtype.bits // dtype.bits, [value])

    def shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        """The given lanes of a and b laid end to end."""
        return self.pure("shuffle", a.dtype, len(lanes), [a, b], tuple(lanes))

    def fold_lanes(self, value: Value, lanes: int, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines a vector's halves until it has no more than so many lanes."""
        value = self.computed(value)
        while value.lanes > lanes:
            half = value.lanes // 2
            value = combine(*(self.shuffle(value, value, range(start, start + half)) for start in (0, half)))
        return value

    def across_lanes(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines a vector's lanes into one scalar."""
        value = self.fold_lanes(value, 2, combine)
        if value.lanes == 1:
            return value
        return combine(*(self.pure("extract", value.dtype, 1, [value], lane) for lane in (0, 1)))

    def any(self, mask: Value) -> Value:
        mask = self.computed(mask)
        return self.pure("any", BOOL, 1, [mask]) if mask.lanes > 1 else mask

    def computed(self, value: Value) -> Value:
        """`value` as the result of instructions, or as a constant."""
        if value.expr is None or value.constant is not None:
            return value
        number = self._expand(value.expr)
        if value.dtype is INDEX and number.constant is None:
            return number
        if value.dtype is not BOOL:
            return (
                self.convert(number, value.dtype)
                if number.constant is None
                else self.constant(number.constant, value.dtype)
            )
        return self._is_true(number)

    def _is_true(self, number: Value) -> Value:
        producer = number.producer
        if producer is not None and producer.op == "convert" and producer.operands[0].dtype is BOOL:
            return producer.operands[0]
        return self._raw("ne", number, 0)

    def _raw(self, op: str, *numbers: Number) -> Value:
        """Like `apply`, but never back into an expression."""
        operands = self._values(numbers)
        return self._lanewise(op, BOOL if op in _COMPARISONS else operands[0].dtype, operands)

    def _expand(self, value: Expr) -> Value:
        if value.constant is not None:
            return self.constant(value.constant, INDEX)
        result: Value | None = self._known.get(value)
        if result is None:
            result = self._known[value] = self._expand_anew(value)
        return result

    def _expand_anew(self, value: Expr) -> Value:
        if value.atom is not None:
            return self._atom(value.atom)
        if value.low == 0 and value.high == 1 and (negated := 1 - value).atom is not None:
            return self._lanewise("convert", INDEX, [self._raw("xor", self._is_true(self._expand(negated)), 1)])
        terms = []
        for atoms, factor in value.terms:
            factors = [self._expand(atom.expr) for atom in atoms]
            if factor != 1 or not atoms:
                factors.append(self.constant(factor, INDEX))
            terms.append(self._chain("mul", factors))
        return self._chain("add", terms)

    def _chain(self, op: str, values: list[Value]) -> Value:
        if len(values) == 1:
            return values[0]
        result, *others = sorted(values, key=lambda value: (value.lanes, value.constant is not None))
        for other in others:
            result = self._lanewise(op, result.dtype, (result, other))
        return result

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Symbol):
            raise NotImplementedError("a subclass binds symbols")
        assert isinstance(atom, Operation)
        operands = [self._expand(operand) for operand in atom.operands]
        a, b = operands[0], operands[-1]
        if atom.kind in ("floordiv", "mod"):
            return self._floored(atom, a, b)
        if atom.kind == "select":
            return self._lanewise("select", INDEX, [self._is_true(a), *operands[1:]])
        if atom.kind in ("zero", "nonnegative"):
            truth = self._raw("eq", a, 0) if atom.kind == "zero" else self._raw("le", 0, a)
        elif all(operand.low >= 0 and operand.high <= 1 for operand in atom.operands):
            truth = self._chain("and" if atom.kind == "min" else "or", [self._is_true(each) for each in operands])
        else:
            for b in operands[1:]:
                a = self._lanewise(
                    "select", INDEX, [self._raw("lt", a, b), *((a, b) if atom.kind == "min" else (b, a))]
                )
            return a
        return self._lanewise("convert", INDEX, [truth])

    def _floored(self, atom: Operation, a: Value, b: Value) -> Value:
        def pick(condition: Value, *choices: Number) -> Value:
            return self._lanewise("select", INDEX, [condition, *self._values(choices)])

        numerator, divisor = atom.operands
        op = "div" if atom.kind == "floordiv" else "rem"
        if divisor.low <= 0:
            by_zero = self._raw("eq", b, 0)
            a, b = pick(by_zero, 0, a), pick(by_zero, 1, b)
        if numerator.low >= 0 and divisor.low >= 0:
            unsigned = (self._lanewise("convert", DType.uint64, [each]) for each in (a, b))
            return self._lanewise("convert", INDEX, [self._raw(op, *unsigned)])
        if divisor.low < 0:  # the least integer / -1 would trap
            flips = self._raw("eq", b, -1)
            a, b = pick(flips, self._raw("sub", 0, a), a), pick(flips, 1, b)
        rest = self._raw("rem", a, b)
        rounded_up = self._raw("and", self._raw("ne", rest, 0), self._raw("lt", self._raw("xor", rest, b), 0))
        result = self._raw(op, a, b)
        return pick(rounded_up, self._raw("add", result, -1 if op == "div" else b), result)
