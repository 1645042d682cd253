"""Operators that sort or filter, and so have results whose size may depend on the data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import reductions, views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index, unflatten
from castiron.compiler.kernels.procedure import Output, Phase, Procedure
from castiron.compiler.kernels.tensor import Constant, Pointwise, Tensor
from castiron.compiler.ops.registry import lowering
from castiron.compiler.ops.scans import Lines
from castiron.compiler.symbolic import ZERO, Expr, Size
from castiron.format.dtypes import DType


@dataclass(frozen=True)
class Heap:
    """Indices in one row of `items`. As a heap, it has on top the one that all the others precede."""

    b: KernelBuilder
    items: Output
    row: Index
    precedes: Callable[[Expr, Expr], Value]

    def get(self, place: Size) -> Expr:
        return self.b.index(self.items.load(self.b, (*self.row, place)))

    def put(self, place: Size, item: Size) -> None:
        self.items.store(self.b, (*self.row, place), self.b.integer(item))

    def sink(self, item: Expr, start: Expr, count: Expr) -> None:
        """Puts `item` in place of the one at `start`, and moves it down as far as it belongs."""
        b = self.b
        place, end = b.variable(b.integer(start)), b.variable(b.integer(count))
        with b.repeat_while(lambda: place.get() * 2 + 1 < end.get()):
            parent = b.index(place.get())
            left, right = 2 * parent + 1, symbolic.minimum(2 * parent + 2, count - 1)
            later = b.index(b.select(self.precedes(self.get(left), self.get(right)), b.integer(right), b.integer(left)))
            child = self.get(later)
            with b.when(self.precedes(item, child)):
                self.put(parent, child)
                place.set(b.integer(later))
            with b.otherwise():
                end.set(0)
        self.put(b.index(place.get()), item)

    def build(self, count: Expr) -> None:
        with self.b.loop(count // 2) as i:
            place = count // 2 - 1 - i
            self.sink(self.get(place), place, count)

    def sort(self, count: Expr) -> None:
        """Turns a heap into a sorted row."""
        with self.b.loop(symbolic.maximum(count - 1, 0)) as i:
            last = count - 1 - i
            item = self.get(last)
            self.put(last, self.get(0))
            self.sink(item, ZERO, last)


def _leading(
    rows: Index, length: Expr, count: Expr, precedes: Callable[[KernelBuilder, Index, Expr, Expr], Value]
) -> Tensor:
    """For each row, the `count` indices below `length` that come first, in order."""
    order = Output(DType.int64, (*rows, count))

    def select(b: KernelBuilder, row: Index) -> None:
        heap = Heap(b, order, row, lambda i, j: precedes(b, row, i, j))
        with b.when(symbolic.at_least(count, 1)):
            with b.loop(count) as i:
                heap.put(i, i)
            heap.build(count)
            with b.loop(length, count) as i, b.when(heap.precedes(i, heap.get(0))):
                heap.sink(i, ZERO, count)
            heap.sort(count)

    Procedure([order], Phase(rows, select))
    return order


def is_below(a: Value, b: Value) -> Value:
    """As in numpy's sort, NaN is above everything else."""
    if a.dtype is DType.bool:
        return ~a & b
    return (a < b) | (b.ne(b) & a.eq(a)) if a.dtype.kind == "f" else a < b


def in_order(b: KernelBuilder, first: Value, second: Value, i: Expr, j: Expr) -> Value:
    """Whether `first` is below `second`, or level with it while i is below j."""
    return is_below(first, second) | (~is_below(second, first) & b.condition(symbolic.less(i, j)))


def _at(b: KernelBuilder, table: Tensor, *index: Size) -> Expr:
    return b.index(table.load(b, index))


def true_positions(node: Node, mask: Tensor) -> Tensor:
    """The row-major positions of a tensor's nonzero elements."""
    if (known := node.constant(mask)) is not None:
        return Constant.of(np.flatnonzero(known), DType.int64)
    flat = views.reshape(mask, [mask.size])
    # Stored, so that counting and listing cannot disagree.
    flags = Pointwise(DType.bool, flat.shape, lambda b, index: b.convert(flat.load(b, index), DType.bool), order=[0])
    total = reductions.reduce(views.converted(flags, DType.int64), [0], "sum")
    (count,) = node.scope.integers(total, node.where, low=0)
    positions = Output(DType.int64, [count])

    def collect(b: KernelBuilder, index: Index) -> None:
        found = b.variable(b.integer(0))
        with b.loop(mask.size) as i, b.when(flags.load(b, [i])):
            positions.store(b, [b.index(found.get())], b.integer(i))
            found.set(found.get() + 1)

    Procedure([positions], Phase([1], collect))
    return positions


@lowering("TopK")
def top_k(node: Node, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    """The results are always sorted. NaN counts as the largest value."""
    lines = Lines.along(node, x.shape, node.attribute("axis", -1))
    outer, length, inner = lines.sizes
    count = node.size(node.attribute("k") if k is None else node.integer(k), "k")
    node.require(symbolic.at_least(length, count), "k is {}, but the axis has only {} elements", count, length)
    keys, largest = views.transpose(views.reshape(x, lines.sizes), [0, 2, 1]), node.attribute("largest", 1)

    def precedes(b: KernelBuilder, row: Index, i: Expr, j: Expr) -> Value:
        first, second = keys.load(b, (*row, i)), keys.load(b, (*row, j))
        return in_order(b, second, first, i, j) if largest else in_order(b, first, second, i, j)

    order = _leading((outer, inner), length, count, precedes)
    values = Pointwise(x.dtype, order.shape, lambda b, index: keys.load(b, (*index[:2], _at(b, order, *index))))
    return [views.reshape(views.transpose(each, [0, 2, 1]), lines.resized(count)) for each in (values, order)]


@lowering("NonZero")
def non_zero(node: Node, x: Tensor) -> Tensor:
    """A scalar gives no rows, as specified; ONNX Runtime gives one."""
    positions = true_positions(node, x)

    def element(b: KernelBuilder, index: Index) -> Value:
        result = ZERO
        for axis, i in enumerate(unflatten(b.index(positions.load(b, index[1:]), below=x.size), x.shape)):
            result = symbolic.select(symbolic.equal(index[0], axis), i, result)
        return b.integer(result)

    return Pointwise(DType.int64, (x.rank, positions.size), element)


def _taken(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    def element(b: KernelBuilder, index: Index) -> Value:
        return x.load(b, (*index[:axis], _at(b, positions, index[axis]), *index[axis + 1 :]))

    return Pointwise(x.dtype, (*x.shape[:axis], positions.size, *x.shape[axis + 1 :]), element)


def _flat_unless_axis(node: Node, x: Tensor) -> tuple[Tensor, int]:
    axis = node.attribute("axis", None)
    return (views.reshape(x, [x.size]), 0) if axis is None else (x, node.axis(axis, x.rank))


@lowering("Compress")
def compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    """A condition that is longer than the axis is cut to its length."""
    node.require_rank(condition, 1, 1)
    x, axis = _flat_unless_axis(node, x)
    usable = views.view(condition, [symbolic.minimum(condition.size, x.shape[axis])], lambda index: index)
    return _taken(x, axis, true_positions(node, usable))


def _first_difference(b: KernelBuilder, slices: Tensor, i: Expr, j: Expr) -> tuple[Value, Value]:
    """(whether slice i is below slice j, whether it is above) in lexicographic order, for [outer, length, inner]."""
    outer, _, inner = slices.shape
    place = b.variable(b.integer(0))
    below, above = b.variable(b.constant(0, DType.bool)), b.variable(b.constant(0, DType.bool))
    with b.repeat_while(lambda: (place.get() < b.integer(outer * inner)) & ~(below.get() | above.get())):
        row, column = unflatten(b.index(place.get(), below=outer * inner), (outer, inner))
        first, second = slices.load(b, (row, i, column)), slices.load(b, (row, j, column))
        below.set(is_below(first, second))
        above.set(is_below(second, first))
        place.set(place.get() + 1)
    return below.get(), above.get()


@lowering("Unique")
def unique(node: Node, x: Tensor) -> list[Tensor]:
    """All NaNs count as one value."""
    x, axis = _flat_unless_axis(node, x)
    slices, length = views.reshape(x, Lines.along(node, x.shape, axis).sizes), x.shape[axis]

    def precedes(b: KernelBuilder, row: Index, i: Expr, j: Expr) -> Value:
        below, above = _first_difference(b, slices, i, j)
        return below | (~above & b.condition(symbolic.less(i, j)))

    order = _leading((), length, length, precedes)

    def starts_run(b: KernelBuilder, index: Index) -> Value:
        previous = _at(b, order, symbolic.maximum(index[0] - 1, 0))
        return _first_difference(b, slices, previous, _at(b, order, *index))[0] | b.condition(
            symbolic.equal(index[0], 0)
        )

    starts = true_positions(node, Pointwise(DType.bool, [length], starts_run))

    def run_length(b: KernelBuilder, index: Index) -> Value:
        following = index[0] + 1
        end = b.choose(
            symbolic.less(following, runs), lambda: sorted_starts.load(b, [following]), lambda: b.integer(length)
        )
        return end - sorted_starts.load(b, index)

    sorted_starts, runs = starts, starts.size
    counts: Tensor = Pointwise(DType.int64, [runs], run_length)
    firsts = _taken(order, 0, starts)
    if not node.attribute("sorted", 1):
        appearance = _leading((), runs, runs, lambda b, row, i, j: firsts.load(b, [i]) < firsts.load(b, [j]))
        starts, counts = _taken(starts, 0, appearance), _taken(counts, 0, appearance)
    inverse, indices = Output(DType.int64, [length]), _taken(order, 0, starts)

    def label(b: KernelBuilder, run: Index) -> None:
        with b.loop(_at(b, counts, *run)) as i:
            inverse.store(b, [_at(b, order, _at(b, starts, *run) + i)], b.integer(run[0]))

    Procedure([inverse], Phase([runs], label))
    return [_taken(x, axis, indices), indices, inverse, counts]
