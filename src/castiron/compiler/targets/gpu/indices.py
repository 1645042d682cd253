"""Index arithmetic in 32 bits wherever ranges allow it: a GPU takes several instructions for 64."""

from collections.abc import Sequence
from typing import Final

from castiron.compiler.kernel_ir.arithmetic import BOOL, INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.symbolic import Expr, Operation
from castiron.compiler.targets.stage_builder import StageBuilder
from castiron.format.dtypes import DType

SHORT: Final = DType.int32
_LIMIT: Final = 2**31
_NEVER_OVERFLOW: Final = frozenset({"eq", "ne", "lt", "le", "select"})


def unwidened(value: Value) -> Value:
    """The int32 that `value` was converted from, or else `value`."""
    producer = value.producer
    if producer is not None and producer.op == "convert" and producer.operands[0].dtype is SHORT:
        return producer.operands[0]
    return value


def is_short(value: Value) -> bool:
    return abs(value.constant) < _LIMIT if value.constant is not None else unwidened(value).dtype is SHORT


def _fits(value: Expr) -> bool:
    return value.low > -_LIMIT and value.high < _LIMIT


class ShortIndices(StageBuilder):
    """Indices keep their type. One that fits is computed as an int32 and widened, which its users see through."""

    def _short(self, value: Value) -> Value:
        value = unwidened(value)
        return value if value.dtype is SHORT else super()._lanewise("convert", SHORT, [value])

    def _wide(self, value: Value) -> Value:
        return super()._lanewise("convert", INDEX, [value])

    def _lanewise(self, op: str, dtype: DType, operands: Sequence[Value]) -> Value:
        operands = [self.computed(value) for value in operands]
        indices = [value for value in operands if value.dtype is INDEX]
        if op not in _NEVER_OVERFLOW or not indices or not all(map(is_short, indices)):
            return super()._lanewise(op, dtype, operands)
        operands = [self._short(value) if value.dtype is INDEX else value for value in operands]
        if dtype is BOOL:
            return super()._lanewise(op, BOOL, operands)
        return self._wide(super()._lanewise(op, SHORT, operands))

    def _expand_anew(self, value: Expr) -> Value:
        if not _fits(value) or (value.low, value.high) == (0, 1):  # conditions are made of booleans
            return super()._expand_anew(value)
        if value.atom is not None:
            return self._wide(self._short(super()._expand_anew(value)))
        # Terms may wrap, since their sum does not.
        terms = []
        for atoms, factor in value.terms:
            factors = [self._short(self._expand(atom.expr)) for atom in atoms]
            factors += [self.constant(factor, SHORT)] * (factor != 1 or not atoms)
            terms.append(self._chain("mul", factors))
        return self._wide(self._chain("add", terms))

    def _floored(self, atom: Operation, a: Value, b: Value) -> Value:
        numerator, divisor = atom.operands
        if numerator.low < 0 or divisor.low <= 0 or not (_fits(numerator) and _fits(divisor)):
            return super()._floored(atom, a, b)
        unsigned = [self.bitcast(self._short(each), DType.uint32) for each in (a, b)]
        result = self._raw("div" if atom.kind == "floordiv" else "rem", *unsigned)
        return self._wide(self.bitcast(result, SHORT))
