"""CPU schedules for index functions, reductions and rows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.builder import Variable
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index, any_index, unflatten
from castiron.compiler.kernels.layout import full_index, long_shape
from castiron.compiler.kernels.procedure import Phase
from castiron.compiler.kernels.tensor import Pointwise, Reduction, Tensor
from castiron.compiler.schedule.schedule import Stage, Unit
from castiron.compiler.symbolic import Expr, Operation, Size, Symbol, ceildiv, expr, maximum, minimum
from castiron.compiler.targets.cpu import transposes
from castiron.compiler.targets.cpu.accesses import Accesses
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.panels import F32, PANEL
from castiron.format.dtypes import DType

Body = Callable[[KernelBuilder, Index], object]

_GRAIN: Final = 8192  # elements in a task: a microsecond or two, which dwarfs the cost of claiming it
_FEW: Final = 4  # elements, such as a pixel's colours, for which a gather or a masked store costs more than it saves
_SQUARES: Final = 8  # along each side of a transposed block, whose rows then stay in cache on both sides
_COSTLY: Final = ("fma", "div", "sqrt", "for", "while")
_SHORTEST_PERIOD: Final = 16  # elements, which then fill most of their vectors
_CHEAP_TERM: Final = 3  # instructions
_LONG_ROW: Final = 8  # vectors of several registers
SUM_BLOCK: Final = 256  # terms that one lane adds up in a row, which bounds the rounding error of long sums


class Axes:
    """A loop nest in which neighbouring axes are one loop wherever that saves the body from dividing."""

    def __init__(self, b: KernelBuilder, shape: Sequence[Size], body: Body) -> None:
        self._shape = tuple(map(expr, shape))
        index, trace = any_index(self._shape, "a"), Accesses(b)
        result = body(trace, index)
        if isinstance(result, Value):
            trace.computed(result)
        self._offsets, self._index = [offset for _, offset in trace.offsets], index
        self.is_cheap = all(each.op not in _COSTLY for each in trace.body)
        used = {each for key in trace.parameters if isinstance(key, Expr) for each in key.symbols}

        def slopes(axis: int) -> list[Expr] | None:
            variable = index[axis].atom
            assert isinstance(variable, Symbol)
            lines = [offset.linear_in(variable) for _, offset in trace.offsets]
            return None if variable in used or None in lines else [line[1] for line in lines if line]

        self._groups: list[list[int]] = []
        outer = None
        for axis in (axis for axis, size in enumerate(self._shape) if size != 1):
            inner = slopes(axis)
            if inner is not None and outer == [slope * self._shape[axis] for slope in inner]:
                self._groups[-1].append(axis)
            else:
                self._groups.append([axis])
            outer = inner
        self.strided = [trace.strided(index[group[-1]]) for group in self._groups]
        self.ways = trace.ways(index[self._groups[-1][-1]]) if self._groups and trace.writes_bytes else 1
        self.extents = [symbolic.product(self._shape[axis] for axis in group) for group in self._groups]

    def period(self) -> Expr | None:
        """A length after which an access starts over along the last axis, as that of a Tile does."""
        atoms = (atom for offset in self._offsets for atoms, _ in offset.terms for atom in atoms)
        for atom in atoms:
            if isinstance(atom, Operation) and atom.kind == "mod" and atom.operands[:1] == self._index[-1:]:
                period = atom.operands[1]
                if period.high >= _SHORTEST_PERIOD and self._shape[-1] // period * period == self._shape[-1]:
                    return period
        return None

    def index(self, counters: Sequence[Expr]) -> Index:
        found: dict[int, Expr] = {}
        for group, counter in zip(self._groups, counters, strict=True):
            found.update(zip(group, unflatten(counter, [self._shape[axis] for axis in group]), strict=True))
        return tuple(found.get(axis, symbolic.ZERO) for axis in range(len(self._shape)))


def spread(b: Task, task: Expr, shape: Sequence[Expr], work: Size, body: Callable[[Index], object]) -> Expr:
    """Gives each task a run of the indices of `shape`, at each of which there is `work` to do."""
    if not shape:
        body(())
        return symbolic.ONE
    count, per_task = symbolic.product(shape), maximum(_GRAIN // maximum(work, 1), 1)
    *outer_shape, inner = shape
    first = task * per_task
    stop = minimum(first + per_task, count)
    if not outer_shape:
        with b.loop(stop, first, below=inner) as i:
            body((i,))
    else:
        with b.loop(ceildiv(stop, inner), first // inner, below=symbolic.product(outer_shape)) as outer:
            start, end = maximum(first - outer * inner, 0), minimum(stop - outer * inner, inner)
            index = unflatten(outer, outer_shape)
            for each in index:  # a division cannot leave a loop by itself if it stands in a branch
                b.computed(b.integer(each))
            with b.loop(end, start, below=inner) as i:
                body((*index, i))
    return ceildiv(count, per_task)


def elementwise(b: Task, shape: Sequence[Size], body: Body, work: Size = 1) -> Expr:
    """Runs `body` at every index, with vectors along the last axis."""
    axes = Axes(b, shape, body)
    if not axes.extents:
        body(b, axes.index(()))
        return symbolic.ONE
    *rows, length = axes.extents
    if rows and length.high <= _FEW and (axes.strided[-1] or axes.is_cheap):

        def one_by_one(row: Index) -> None:
            with b.loop(length) as i:
                body(b, axes.index((*row, i)))

        return spread(b, b.number, rows, length * work, one_by_one)
    widest = max(b.width, 16) * axes.ways
    piece = maximum(_GRAIN // widest // maximum(work, 1), 1) * widest

    def run(row: Index, *part: Expr) -> None:
        b.for_each_interleaved(axes.ways, length, lambda i: body(b, axes.index((*row, i))), *part)

    if length.high <= piece.low:
        return spread(b, b.number, rows, length * work, run)
    pieces = ceildiv(length, piece)
    return pieces * spread(
        b, b.number // pieces, rows, length * work, lambda row: run(row, b.number % pieces * piece, piece)
    )


def phase(b: Task, step: Phase, outputs: Sequence[Tensor]) -> Expr:
    b.writes = outputs
    if step.is_light:
        return _light_phase(b, step)
    step.body(b, unflatten(b.number, step.shape))
    return symbolic.product(step.shape)


def _light_phase(b: Task, step: Phase) -> Expr:
    """A body that walks down columns takes wide vectors if there are enough, to use whole lines of the cache."""
    trace, wide = Accesses(b), 4 * b.width
    step.body(trace, any_index(tuple(map(expr, step.shape))))
    walks = bool(step.shape) and any(each.op == "for" for each in trace.body)
    is_wide, tasks = symbolic.at_least(step.shape[-1], wide) if walks else symbolic.ZERO, symbolic.ZERO
    for condition, extent in ((is_wide, wide), (1 - is_wide, 0)):
        if condition != 0:
            with b.when(condition), b.widened(extent):
                tasks += condition * elementwise(b, step.shape, step.body)
    return tasks


def _store_element(b: KernelBuilder, long_index: Index, unit: Unit) -> None:
    assert isinstance(unit.producer, Pointwise)
    index = full_index(unit.producer, long_index)
    unit.store(b, index, unit.producer.element(b, index))


def pointwise(b: Task, unit: Unit) -> Expr:
    tensor, body = unit.producer, partial(_store_element, unit=unit)
    axes = Axes(b, long_shape(tensor), body)
    if tensor.dtype is not DType.bool and len(axes.extents) > 1:
        # The store is strided along every loop but the last, and the transposition takes care of that one.
        along = min(reversed(range(len(axes.extents) - 1)), key=axes.strided.__getitem__)
        if axes.strided[along] <= axes.strided[-1] and min(axes.extents[along].high, axes.extents[-1].high) > _FEW:
            return _transposing(b, unit, axes, along)
    if (period := axes.period()) is None:
        return elementwise(b, long_shape(tensor), body)
    *rows, length = long_shape(tensor)  # As two loops, the last axis needs no remainder.
    return elementwise(b, (*rows, length // period, period), lambda b, i: body(b, (*i[:-2], i[-2] * period + i[-1])))


def _transposing(b: Task, unit: Unit, axes: Axes, along: int) -> Expr:
    """The reads run along one loop, and the stores along the last."""
    tensor, (*outer, length) = unit.producer, axes.extents
    assert isinstance(tensor, Pointwise)
    width, panel = outer.pop(along), b.scratch(formats.compute_type(tensor.dtype), PANEL * PANEL)
    if b.width > 1 and panel.dtype.itemsize < F32.itemsize:
        b.width = PANEL  # a row of a square fits one register

    def transpose(others: Index, top: Expr, left: Expr) -> None:
        def at(last: Expr, i: Expr) -> Index:
            return full_index(tensor, axes.index((*others[:along], i, *others[along:], last)))

        transposes.square(b, (length, width), (top, left), lambda last, i: tensor.element(b, at(last, i)), panel)
        with b.loop(minimum(left + PANEL, width), left, below=width) as i:

            def store(last: Expr) -> None:
                unit.store(b, at(last, i), b.load(panel, (i - left) * PANEL + last - top))

            b.for_each(length, store, top, PANEL)

    def run(block: Index) -> None:
        def squares(number: Expr, size: Expr) -> AbstractContextManager[Expr]:
            count = ceildiv(size, PANEL)
            return b.loop(minimum((number + 1) * _SQUARES, count), number * _SQUARES, below=count)

        with squares(block[-2], width) as across, squares(block[-1], length) as down:
            transpose(block[:-2], down * PANEL, across * PANEL)

    side = _SQUARES * PANEL
    work = minimum(width, side) * minimum(length, side)
    return spread(b, b.number, (*outer, ceildiv(width, side), ceildiv(length, side)), work, run)


def _accumulate(b: KernelBuilder, reduction: Reduction, index: Index, lanes: int | None) -> Value:
    """With `lanes`, the terms are taken that many at a time, and the result is still a vector."""
    axes = Axes(b, reduction.extents, lambda b, position: reduction.term(b, index, position))
    *outer, length = axes.extents or [symbolic.ONE]
    identity = reduction.identity(b)

    def add_terms(total: Variable, counters: Index, first: Size = 0, count: Size | None = None) -> None:
        def add(i: Expr) -> None:
            term = reduction.term(b, index, axes.index((*counters, i)[: len(axes.extents)]))
            before = total.get()
            after = reduction.combine(before, term)
            total.set(b.where_running(after, before) if lanes else after)

        if lanes and length != 1:
            b.for_each(length, add, first, count)
        else:
            with b.loop(length if count is None else minimum(length, expr(first) + count), first, below=length) as i:
                add(i)

    block = SUM_BLOCK * (16 if lanes else 1)
    total = b.variable(identity, lanes if length != 1 else None)
    with b.loops(outer) as counters:
        if (
            reduction.combiner != "sum"
            or reduction.dtype.kind != "f"
            or symbolic.product(reduction.extents).high <= block
        ):
            add_terms(total, counters)
        else:
            with b.loop(ceildiv(length, block)) as step:
                part = b.variable(identity, total.cell.lanes)
                add_terms(part, counters, step * block, block)
                total.set(total.get() + part.get())
    return total.get()


def reduce_row(b: KernelBuilder, reduction: Reduction, index: Index) -> Value:
    """One result, from vectors of its terms."""
    trace = Accesses(b)
    is_cheap = trace.cost(reduction.term(trace, reduction.index, reduction.position)) <= _CHEAP_TERM
    # One total would wait for itself. A short row is spared that, since the processor overlaps it with the next.
    with b.widened(reduction.extents[-1] // _LONG_ROW if is_cheap else 0):
        return b.across_lanes(_accumulate(b, reduction, index, b.width), reduction.combine)


def across_results(b: Task, unit: Unit, reduction: Reduction) -> Expr:
    """A reduction in which each lane has a result of its own."""

    def body(b: KernelBuilder, long_index: Index) -> None:
        index = full_index(reduction, long_index)
        unit.store(b, index, _accumulate(b, reduction, index, None))

    return elementwise(b, long_shape(reduction), body, symbolic.product(reduction.extents))


def row_by_row(b: Task, stage: Stage) -> Expr:
    rows = stage.rows
    assert rows is not None

    def body(b: KernelBuilder, row: Index) -> None:
        for unit in stage.units:
            if isinstance(unit.producer, Reduction):
                index = full_index(unit.producer, row)
                unit.store(b, index, reduce_row(b, unit.producer, index))
            else:
                _store_row(b, unit, row)

    lengths = (unit.producer.extents for unit in stage.units if isinstance(unit.producer, Reduction))
    return spread(b, b.number, rows, symbolic.total(map(symbolic.product, lengths)), lambda row: body(b, row))


def _store_row(b: KernelBuilder, unit: Unit, row: Index) -> None:
    axes = Axes(b, long_shape(unit.producer)[len(row) :], lambda b, rest: _store_element(b, (*row, *rest), unit))
    if not axes.extents:
        _store_element(b, row, unit)
        return
    with b.loops(axes.extents[:-1]) as outer:
        b.for_each(axes.extents[-1], lambda i: _store_element(b, (*row, *axes.index((*outer, i))), unit))
