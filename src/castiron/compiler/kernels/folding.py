"""Finds the elements of small tensors in terms of sizes, so that a model's shape arithmetic needs no kernel.

A model's integers wrap around, and expressions do not. An element whose expression is right only if nothing wraps
carries that assumption. Where it becomes a size the host checks the assumption, and as data a kernel computes it.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Final, NamedTuple

import numpy as np

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.ir import Number, Value
from castiron.compiler.kernels import views
from castiron.compiler.kernels.constants import SMALL, evaluate, every_index
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Constant, Pointwise, Reduction, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.symbolic import Expr
from castiron.format.dtypes import DType

_LOOKS: Final = 256  # how many tensors one element's folding may look into
_DEEPEST: Final = 40  # operations inside one another in a size; whatever walks them recurses
_MOST_ASSUMPTIONS: Final = 64  # of one element; beyond that it is treated as data
# The check of an int64 must itself stay within 64 bits.
_CHECKED_RANGES: Final = {DType.int32: (-(2**31), 2**31 - 1), DType.int64: (-(2**62), 2**62), DType.bool: (0, 1)}


class Assumption(NamedTuple):
    condition: Expr
    cause: str  # of the error where it does not hold, with {} for `value`
    value: Expr


class Known(NamedTuple):
    value: Expr | float
    assumptions: tuple[Assumption, ...]


class _AssumedSizes(Pointwise):
    """Remembers the elements that were found, so that the next node's folding need not look further back."""

    def __init__(self, source: Tensor, elements: Mapping[tuple[int, ...], Known]) -> None:
        super().__init__(source.dtype, source.shape, source.load)
        self.elements = elements


def _has_small_factors(value: Expr, limit: int) -> bool:
    return value.constant is not None or all(abs(factor) < limit for _, factor in value.terms)


@lru_cache(1 << 14)
def _has_small_operands(value: Expr) -> bool:
    return all(
        symbolic.stays_in_64_bits(each)
        or (each.constant is None and _has_small_factors(each, 2**32) and _has_small_operands(each))
        for each in symbolic.operands_in(value)
    )


def _is_like_a_size(value: Expr, dtype: DType) -> bool:
    """Large factors and powers are the marks of a hash, which means to wrap."""
    has_powers = any(len(set(atoms)) < len(atoms) for atoms, _ in value.terms)
    return not has_powers and _has_small_factors(value, 2 ** (dtype.bits // 2)) and _has_small_operands(value)


class _Folding(Trace):
    """Looks through small tensors, and unrolls small reductions."""

    def __init__(self) -> None:
        super().__init__(lambda tensor: self._may_look())
        self.assumptions: dict[Assumption, None] = {}
        self._looks = 0
        self._depth = 0

    def _may_look(self) -> bool:
        self._looks += 1
        return self._looks < _LOOKS and self._depth < 32

    def _assumes_fit(self, value: Expr, dtype: DType) -> bool:
        if dtype not in _CHECKED_RANGES or not _is_like_a_size(value, dtype):
            return False
        low, high = _CHECKED_RANGES[dtype]
        cause = f"a size is computed from the number {{}}, which is too large for {dtype} arithmetic"
        conditions = symbolic.at_least(value, low), symbolic.at_least(high, value)
        self.assumptions.update({Assumption(each, cause, value): None for each in conditions if each != 1})
        return True

    def _assumes_nonzero(self, divisor: Expr) -> bool:
        self.assumptions[Assumption(symbolic.unequal(divisor, 0), "a size is divided by {}", divisor)] = None
        return True

    def remainder(self, a: Number, b: Number, *, floored: bool = False) -> Value:
        """The remainder of a large int32 product is a hash too, so it is left to a kernel."""
        if self.assumptions and isinstance(a, Value) and a.dtype is DType.int32 and a.expr is not None:
            is_large = not _has_small_factors(a.expr, 2**8) or any(len(atoms) > 1 for atoms, _ in a.expr.terms)
            a = self.computed(a) if is_large else a
        return super().remainder(a, b, floored=floored)

    def _read_anew(self, tensor: Tensor, index: Index) -> Value:
        if isinstance(tensor, _AssumedSizes) and all(i.constant is not None for i in index):
            known = tensor.elements.get(tuple(map(int, index)))
            if known is not None and isinstance(known.value, Expr):
                self.assumptions.update(dict.fromkeys(known.assumptions))
                return self.fitting(known.value, formats.compute_type(tensor.dtype))
        self._depth += 1
        if (
            isinstance(tensor, Reduction)
            and symbolic.product(tensor.extents).constant in range(SMALL)
            and self._may_look()
        ):
            value = tensor.identity(self)
            for position in every_index([size.constant or 0 for size in tensor.extents]):
                value = tensor.combine(value, tensor.term(self, index, tuple(map(symbolic.expr, position))))
        else:
            value = super()._read_anew(tensor, index)
        self._depth -= 1
        return value


@lru_cache(1 << 14)
def _depth(value: Expr) -> int:
    return max((1 + _depth(each) for each in symbolic.operands_in(value)), default=0)


def is_too_deep(value: Expr) -> bool:
    """Whether it must be treated as data, so that the next expression starts afresh."""
    return _depth(value) > _DEEPEST


def known_element(tensor: Tensor, index: tuple[int, ...]) -> Known | None:
    """An integer or a boolean in terms of sizes, or a constant float, if the element is one."""
    b = _Folding()
    value, assumptions = tensor.load(b, index), tuple(b.assumptions)
    if any(each.op == "check" for each in b.body) or len(assumptions) > _MOST_ASSUMPTIONS:
        return None
    if any(b.depends_on_data(each.value) for each in assumptions):
        return None
    if value.expr is None:
        return None if value.constant is None else Known(value.constant, assumptions)
    return None if b.depends_on_data(value.expr) or is_too_deep(value.expr) else Known(value.expr, assumptions)


def folded(tensor: Tensor) -> Tensor:
    """A small tensor as a constant or a table of sizes, if it is one."""
    shape = tensor.static_shape
    if shape is None or math.prod(shape) > SMALL or not isinstance(tensor, Pointwise | Reduction):
        return tensor
    if tensor.constant_size is not None:
        return Constant.of(np.array(evaluate(tensor)), tensor.dtype)
    elements = {}
    for index in every_index(shape):
        element = known_element(tensor, index)
        if element is None:
            return tensor
        elements[index] = element
    if any(each.assumptions for each in elements.values()):
        return _AssumedSizes(tensor, elements)
    values = [each.value for each in elements.values()]
    numbers = [each.constant if isinstance(each, Expr) else each for each in values]
    if None not in numbers:
        with np.errstate(all="ignore"):
            return Constant.of(np.array(numbers, formats.compute_type(tensor.dtype).numpy).reshape(shape), tensor.dtype)
    sizes = [each for each in values if isinstance(each, Expr)]
    return (
        views.vector(sizes, tensor.dtype, shape)
        if tensor.dtype.bits >= 8 and tensor.dtype not in (DType.uint64, DType.string)
        else tensor
    )
