"""Exact products of bytes by vpmaddubsw, on x86 without VNNI.

That instruction adds two products in 16 bits, and saturates. Real operands seldom come near the limit, and a bound
shows where they cannot: the largest left value at each depth index, times a column's positive weights, and times its
negative ones. So each panel gets a plan for a task's rows. It takes the safe steps by vpmaddubsw, and the others by
halves. Where the bound holds for two or four steps together, they are added in 16 bits too.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial, reduce
from typing import Final, TypeAlias

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.builder import Builder, Variable
from castiron.compiler.kernel_ir.ir import Function, Value
from castiron.compiler.symbolic import INT64_MAX, Expr, Size, expr
from castiron.compiler.targets.cpu.micro_kernels import byte_pair_products, choose_micro_kernel, pair_products
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.cpu.tiles import Left, Sums
from castiron.compiler.targets.panels import PANEL
from castiron.format.dtypes import DType
from castiron.format.levels import Level

_U8, _I16, _I32 = DType.uint8, DType.int16, DType.int32
_STEP: Final = 4  # bytes
# A plan is its number of runs, how many steps it adds in 16 bits (0 if too few are safe), and then the runs. A run is
# its offsets in a left row and in the panel, its safe groups of steps, and the steps after those that go by halves.
_HEADER, _RUN = 2, 4
_FEWEST_ROWS: Final = 6  # finding the bounds costs as much as it saves on four rows
# If more than one group of steps in so many is unsafe, it is faster to add fewer steps in 16 bits.
_RAREST_UNSAFE: Final = {4: 8, 2: 8, 1: 3}

_Sums: TypeAlias = list[list[Variable]]  # each row's registers


class Plans:
    """A task's scratch memory for so many panels, of a block of at most so many steps."""

    def __init__(self, b: Task, panels: int, steps: int) -> None:
        self.b, self._stride = b, _HEADER + _RUN * (steps + 1)
        self._peaks = b.scratch(_U8, steps * _STEP)
        self._plans = b.scratch(INDEX, panels * self._stride)

    def measure(self, left: Left, rows: Expr) -> None:
        """Finds the largest value at each depth index of a block."""
        with self.b.when(symbolic.at_least(rows, _FEWEST_ROWS)):
            sizes = rows, left.length, left.segments, left.segment_stride
            self.b.call(_peaks(self.b.level), left.base, left.rows, self._peaks, *sizes)

    def make(self, number: Expr, left: Left, rows: Expr, panel: Value) -> None:
        sizes = rows, expr(left.length) // _STEP, left.segments, left.segment_stride
        self.b.call(_planner(self.b.level), self._peaks, panel, self._plan(number), *sizes)

    def multiply(self, number: Expr, left: Left, rows: Expr, panel: Value, sums: Sums) -> None:
        """sums (+)= left @ panel, for any number of the rows that were measured."""
        pointers = left.base, left.rows, panel, self._plan(number), sums.start
        self.b.call(_planned_product(self.b.level), *pointers, rows, sums.stride, sums.accumulate)

    def gave_up(self, number: Expr) -> Expr:
        """Whether it takes every step by halves."""
        return symbolic.equal(_size_at(self.b, self._plan(number), 1), 0)

    def _plan(self, number: Expr) -> Value:
        return self.b.offset(self._plans, number * self._stride)


class Widened:
    """Both operands as 16-bit integers, for so many rows and panels of a block of at most so many steps.

    The even bytes of all steps come first, and then the odd ones, since that takes no shuffles.
    """

    def __init__(self, b: Task, rows: int, panels: int, steps: int) -> None:
        self.b, self._row_words, self._panel_words = b, 2 * steps + PANEL, 2 * steps * PANEL
        self._rows = b.scratch(_I32, rows * self._row_words)
        self._panels = b.scratch(_I32, panels * self._panel_words)

    def set_panel(self, number: Expr, panel: Value, steps: Expr) -> None:
        b, copy = self.b, self.b.offset(self._panels, number * self._panel_words)
        with b.loop(steps) as step:
            words = b.bitcast(b.load_vector(panel, step * PANEL, PANEL), _I16)
            for half, values in enumerate((words << 8 >> 8, words >> 8)):
                b.store_vector(copy, (half * steps + step) * PANEL, b.bitcast(values, _I32))

    def set_rows(self, left: Left, rows: Expr) -> None:
        b, length = self.b, expr(left.length) // _STEP
        with b.loops((rows, left.segments)) as (row, segment):
            start = _size_at(b, left.rows, row) + segment * left.segment_stride
            for step, lanes in _pieces(b, length, (b.level.lanes, 2, 1)):
                words = b.bitcast(b.load_vector(left.base, start + step * _STEP, lanes * _STEP), DType.uint16)
                for half, values in enumerate((words & 0xFF, words >> 8)):
                    place = row * self._row_words + (half * left.segments + segment) * length + step
                    b.store_vector(self._rows, place, b.bitcast(values, _I32))

    def multiply(self, number: Expr, rows: Expr, steps: Expr, sums: Sums) -> None:
        b, routine = self.b, _widened_product(self.b.level, self._row_words)
        panel = b.offset(self._panels, number * self._panel_words)
        b.call(routine, self._rows, panel, sums.start, rows, steps, sums.stride, sums.accumulate)


def tile_rows(level: Level) -> int:
    """Their sums take eight registers."""
    return 8 * level.lanes // PANEL


def _parameters(b: Builder, pointers: Sequence[DType], sizes: int) -> tuple[list[Value], list[Expr]]:
    return (
        [b.parameter(position, dtype, is_pointer=True) for position, dtype in enumerate(pointers)],
        [b.index(b.parameter(("size", position)), below=INT64_MAX) for position in range(sizes)],
    )


def _pieces(b: Builder, extent: Expr, sizes: Sequence[int]) -> Iterator[tuple[Expr, int]]:
    """Loops that cover an extent with pieces of these sizes, each a multiple of the next. Gives their starts too."""
    done = symbolic.ZERO
    for size in sizes:
        if extent // size != done // size:
            with b.loop(extent // size, done // size) as number:
                yield number * size, size
        done = extent // size * size


def _size_at(b: Builder, table: Value, offset: Size) -> Expr:
    return b.index(b.load_vector(table, offset, 1), below=INT64_MAX)


def _word(b: Builder, level: Level, row: Value, step: Size) -> Value:
    """One step of a left row, in every lane."""
    count = _STEP // row.dtype.itemsize
    return b.splat(b.bitcast(b.load_vector(row, step * count, count), _I32), level.lanes)


def _registers(b: Builder, level: Level, panel: Value, step: Size) -> list[Value]:
    return [b.load_vector(panel, step * PANEL + first, level.lanes) for first in range(0, PANEL, level.lanes)]


@cache
def _peaks(level: Level) -> Function:
    b = Builder()
    (base, offsets, peaks), (rows, length, segments, segment_stride) = _parameters(b, (_U8, INDEX, _U8), 4)
    with b.loop(segments) as segment:
        for first, width in _pieces(b, length, (16 * level.lanes, 16, _STEP)):
            start, peak = segment * segment_stride + first, b.variable(b.constant(0, _U8), width)
            with b.loop(rows) as row:
                peak.set(b.maximum(peak.get(), b.load_vector(base, _size_at(b, offsets, row) + start, width)))
            b.store_vector(peaks, segment * length + first, peak.get())
    return b.finish("byte_peaks")


def _group_size(together: int) -> int:
    """So many steps are checked at once, and make one round of a loop."""
    return max(together, 2)


def _group(first: Expr, together: int) -> list[Expr]:
    return [first + step for step in range(_group_size(together))]


def _may_saturate(b: Builder, level: Level, peaks: Value, panel: Value, first: Expr, together: int) -> Value:
    """Whether a sum of 16 bits may reach a limit in this group of steps. The bounds saturate too, and so never wrap."""

    def add(x: Value, y: Value) -> Value:
        return b.pure("intrinsic", _I16, x.lanes, [x, y], f"llvm.sadd.sat.v{x.lanes}i16")

    extremes = []
    for side in (b.maximum, b.minimum):
        bounds = (
            [
                byte_pair_products(b, level, _word(b, level, peaks, step), side(b.bitcast(weights, DType.int8), 0))
                for weights in _registers(b, level, panel, step)
            ]
            for step in _group(first, together)
        )
        extremes.append(reduce(side, (reduce(add if together > 1 else side, each) for each in zip(*bounds, strict=True))))
    highest, lowest = extremes
    return b.any(b.maximum(highest, lowest ^ -1).eq(2**15 - 1))


@cache
def _planner(level: Level) -> Function:
    b = Builder()
    (peaks, panel, plan), (rows, steps, segments, segment_stride) = _parameters(b, (_U8, _I32, INDEX), 4)
    runs, unsafe, start = (b.variable(b.constant(0, INDEX)) for _ in range(3))
    is_made = b.variable(b.constant(False, DType.bool))

    def add_run(segment: Expr, groups: Size, by_halves: Size) -> None:
        first, place = b.index(start.get(), below=INT64_MAX), _HEADER + b.index(runs.get(), below=INT64_MAX) * _RUN
        offsets = segment * segment_stride + first * _STEP, (segment * steps + first) * PANEL
        for position, value in enumerate((*offsets, groups, by_halves)):
            b.store_vector(plan, place + position, b.integer(value))
        runs.set(runs.get() + 1)

    for together, rarest in _RAREST_UNSAFE.items():
        size = _group_size(together)
        groups, is_worth = steps // size, symbolic.at_least(rows, _FEWEST_ROWS) * symbolic.at_least(steps, size)
        with b.when(b.condition(is_worth) & ~is_made.get()):
            most = b.integer(groups * segments // rarest)
            runs.set(0)
            unsafe.set(0)
            with b.loop(segments) as segment:
                start.set(0)
                with (
                    b.loop(groups) as group,
                    b.when(unsafe.get() <= most),
                    b.when(_may_saturate(b, level, peaks, panel, segment * steps + group * size, together)),
                ):
                    add_run(segment, group - b.index(start.get(), below=INT64_MAX) // size, size)
                    start.set(b.integer((group + 1) * size))
                    unsafe.set(unsafe.get() + 1)
                add_run(segment, groups - b.index(start.get(), below=INT64_MAX) // size, steps % size)
            b.store_vector(plan, 1, b.integer(together))
            is_made.set(unsafe.get() <= most)
    with b.when(~is_made.get()):
        runs.set(0)
        start.set(0)
        b.store_vector(plan, 1, b.integer(0))
        with b.loop(segments) as segment:
            add_run(segment, 0, steps)
    b.store_vector(plan, 0, runs.get())
    return b.finish("byte_plan")


def _each_tile(
    b: Builder, level: Level, heights: Sequence[int], rows: Expr, result: Sums
) -> Iterator[tuple[Expr, _Sums]]:
    """Loops that cover the rows with tiles of these heights. Once the caller has added to a tile, it is stored."""
    columns = range(0, PANEL, level.lanes)
    for first, height in _pieces(b, rows, heights):
        sums = [[b.variable(b.constant(0, _I32), level.lanes) for _ in columns] for _ in range(height)]
        yield first, sums
        places = [
            (total, (first + row) * result.stride + column)
            for row, totals in enumerate(sums)
            for total, column in zip(totals, columns, strict=True)
        ]
        with b.when(symbolic.unequal(result.accumulate, 0)):
            for total, place in places:
                total.set(total.get() + b.load_vector(result.start, place, level.lanes))
        for total, place in places:
            b.store_vector(result.start, place, total.get())


def _add_step(
    b: Builder, level: Level, dtype: DType, sums: _Sums, lefts: Sequence[Value], right: Value, step: Expr
) -> None:
    """By the level's micro-kernel for left operands of this type."""
    micro = choose_micro_kernel(level, dtype)
    weights = _registers(b, level, right, step)
    for left, totals in zip(lefts, sums, strict=True):
        word = _word(b, level, left, step)
        for total, own in zip(totals, weights, strict=True):
            total.set(micro.step(b, level, total.get(), word, own))


def _add_safe_steps(b: Builder, level: Level, sums: _Sums, lefts: Sequence[Value], right: Value, *steps: Expr) -> None:
    ones = b.splat(b.constant(1, _I16), 2 * level.lanes)
    for row, (left, totals) in enumerate(zip(lefts, sums, strict=True)):
        if row == 0 or len(steps) > 2:  # Those of more steps do not fit the registers, so each row reads them anew.
            weights = [_registers(b, level, right, step) for step in steps]
        words = [_word(b, level, left, step) for step in steps]
        for total, *own in zip(totals, *weights, strict=True):
            short = reduce(Value.__add__, map(partial(byte_pair_products, b, level), words, own))
            total.set(b.pure("settle", _I32, level.lanes, [total.get() + pair_products(b, level, short, ones)]))


@cache
def _planned_product(level: Level) -> Function:
    b = Builder()
    (base, offsets, panel, plan, result), (rows, *sizes) = _parameters(b, (_U8, INDEX, _I32, INDEX, _I32), 3)
    runs, together = _size_at(b, plan, 0), _size_at(b, plan, 1)
    for first, sums in _each_tile(b, level, (tile_rows(level), 1), rows, Sums(result, *sizes)):
        starts = [_size_at(b, offsets, first + row) for row in range(len(sums))]
        with b.loop(runs) as run:
            in_row, in_panel, groups, others = (_size_at(b, plan, _HEADER + run * _RUN + i) for i in range(_RUN))
            lefts, right = [b.offset(base, start + in_row) for start in starts], b.offset(panel, in_panel)
            for count in _RAREST_UNSAFE:
                with b.when(symbolic.equal(together, count)), b.loop(groups) as group:
                    steps = _group(group * _group_size(count), count)
                    for start in range(0, len(steps), count):
                        _add_safe_steps(b, level, sums, lefts, right, *steps[start : start + count])
            done = groups * symbolic.maximum(together, 2)
            with b.loop(done + others, done) as step:
                _add_step(b, level, _U8, sums, lefts, right, step)
    return b.finish("byte_tiles")


@cache
def _widened_product(level: Level, row_words: int) -> Function:
    b = Builder()
    (base, panel, result), (rows, pairs, *sizes) = _parameters(b, (_I32, _I32, _I32), 4)
    heights = tile_rows(level) * 3 // 2, 1  # without the halves' temporaries, more sums fit
    for first, sums in _each_tile(b, level, heights, rows, Sums(result, *sizes)):
        lefts = [b.offset(base, (first + row) * row_words) for row in range(len(sums))]
        with b.loop(pairs) as pair:
            for half in (0, 1):
                _add_step(b, level, _I16, sums, lefts, panel, 2 * pair + half)
    return b.finish("widened_byte_tiles")
