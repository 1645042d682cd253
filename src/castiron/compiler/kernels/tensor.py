"""The basic kinds of tensor: a shape, and a way to get the element at an index.

Making one computes nothing. Which are kept in memory, and which are computed where they are read, is decided
once the whole graph is known.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Final, Literal, TypeAlias

import numpy as np

from castiron.compiler.host.plan import Slot
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.arithmetic import integer_range
from castiron.compiler.kernel_ir.builder import Builder
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.kernels.fusion import Element, KernelBuilder, Tensor
from castiron.compiler.kernels.indexing import Index, Shape, any_index
from castiron.compiler.kernels.layout import order_after
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.symbolic import Size, expr
from castiron.format.dtypes import DType

__all__ = ["Combiner", "Constant", "External", "Pointwise", "Reduction", "Tensor"]

Combiner: TypeAlias = Literal["sum", "product", "max", "min"]

_FOLDING_FLOOR: Final = 1 << 18
_FOLDING_GROWTH: Final = 16


class Constant(Tensor):
    def __init__(self, dtype: DType, shape: Iterable[int], produce: Callable[[], Array]) -> None:
        super().__init__(dtype, shape)
        self.produce = produce
        self.constant_size = int(self.size)

    def known_at(self, index: Index) -> float | None:
        if any(i.constant is None for i in index):
            return None
        if not all(0 <= int(i) < int(size) for i, size in zip(index, self.shape, strict=True)):
            return 0  # an index out of range is masked off, or comes after a check that fails
        number: float = self.produce()[tuple(map(int, index))].astype(formats.compute_type(self.dtype).numpy).item()
        return number

    @staticmethod
    def of(values: object, dtype: DType) -> Constant:
        array = np.asarray(values, dtype.numpy)
        return Constant(dtype, array.shape, lambda: array)


class External(Tensor):
    """One that the VM holds: an input, or the result of a call, a branch or a loop."""

    def __init__(self, dtype: DType, shape: Iterable[Size], slot: Slot) -> None:
        super().__init__(dtype, shape)
        self.slot = slot


class Pointwise(Tensor):
    """An index function. With an `order` it is always stored, in that layout."""

    def __init__(
        self, dtype: DType, shape: Iterable[Size], element: Element, order: Iterable[int] | None = None
    ) -> None:
        super().__init__(dtype, shape, order)
        self.index = any_index(self.shape)
        trace = self.define(element, is_pinned=order is not None)
        if order is None:
            self.order = order_after(trace, self.index)

    def define(self, element: Element, *, is_pinned: bool = False) -> Trace:
        """A pass may call this again, with another way to the same elements."""
        self.element: Element = element
        self.is_pinned = is_pinned
        trace = Trace()
        result = element(trace, self.index)
        assert result.dtype is formats.compute_type(self.dtype), f"a {self.dtype} tensor's element is {result.dtype}"
        self.reads = tuple(trace.reads)
        self.cost = trace.cost(result)
        copies = [read for read, value in trace.reads.items() if value is result and not read.masked]
        self.is_view = len(copies) == len(self.reads) == 1 and not self.cost and not self.is_pinned
        self.constant_size = _constant_size(self, self.index, trace, result)
        return trace

    def key(self) -> Hashable:
        """A kernel sees nothing but the index function, whatever else a subclass remembers."""
        return self.dtype, self.shape, self.order

    def traced(self, b: KernelBuilder, index: Index) -> Value:
        return self.element(b, index)


class Reduction(Tensor):
    """Combines `term(b, index, position)` over every position below `extents`."""

    incidental = Tensor.incidental | {"term"}

    def __init__(
        self,
        dtype: DType,
        shape: Iterable[Size],
        extents: Iterable[Size],
        combiner: Combiner,
        term: Callable[[KernelBuilder, Index, Index], Value],
    ) -> None:
        super().__init__(formats.compute_type(dtype), shape)
        self.extents: Shape = tuple(map(expr, extents))
        self.combiner = combiner
        self.term = term
        self.index, self.position = any_index(self.shape), any_index(self.extents, "r")
        trace = Trace()
        result = term(trace, self.index, self.position)
        assert result.dtype is self.dtype
        self.reads = tuple(trace.reads)
        self.cost = trace.cost(result) + 1
        self.order = order_after(trace, self.index)
        self.constant_size = _constant_size(self, self.index + self.position, trace, result, self.extents)

    def traced(self, b: KernelBuilder, index: Index) -> Value:
        return b.opaque("reduce", self.dtype, self.term(b, index, self.position))

    def identity(self, b: Builder) -> Value:
        low, high = (-math.inf, math.inf) if self.dtype.kind == "f" else integer_range(self.dtype)
        return b.constant({"sum": 0, "product": 1, "max": low, "min": high}[self.combiner], self.dtype)

    def combine(self, total: Value, term: Value) -> Value:
        b = total.builder
        if self.combiner == "sum":
            if term.producer is not None and term.producer.op == "mul":
                return b.fma(term.producer.operands[0], term.producer.operands[1], total)
            return total + term
        return (
            total * term
            if self.combiner == "product"
            else (b.maximum if self.combiner == "max" else b.minimum)(total, term)
        )


def _constant_size(tensor: Tensor, index: Index, trace: Trace, result: Value, extents: Shape = ()) -> int | None:
    sizes = [read.tensor.constant_size for read in tensor.reads]
    if None in sizes or any(size.constant is None for size in tensor.shape + extents):
        return None
    if any(each.bodies or each.op in ("check", "variable") for each in trace.body):
        return None
    if trace.sizes_used(result).difference(i.atom for i in index):
        return None
    # A small model must not be able to ask for an enormous constant.
    largest = max(filter(None, sizes), default=0)
    work = math.prod(max(int(size), 1) for size in tensor.shape + extents)  # an empty tensor's other axes count too
    return largest if work <= max(_FOLDING_FLOOR, _FOLDING_GROWTH * largest) else None
