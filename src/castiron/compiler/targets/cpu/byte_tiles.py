"""Exact products of bytes by vpmaddubsw, on x86 without VNNI.

That instruction adds two products in 16 bits, and saturates. Real operands seldom come near the limit, and a bound
shows where they cannot: the largest left value at each depth index, times a column's positive weights, and times its
negative ones. So each panel gets a plan for a task's rows. It takes the safe steps by vpmaddubsw, and the others by
halves. Where the bound holds for two steps together, they are added in 16 bits too.
"""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.builder import Builder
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
# A plan is its number of runs, how many steps it adds in 16 bits, and then the runs. A run is its offset in a left row,
# its offset in the panel, its safe pairs of steps, and the steps after those that go by halves.
_HEADER, _RUN = 2, 4
_FEWEST_ROWS: Final = 6  # finding the bounds costs as much as it saves on four rows
# If more than one pair of steps in so many is unsafe, it is faster to add fewer steps in 16 bits.
_RAREST_UNSAFE: Final = {2: 8, 1: 2}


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
        self.b.call(_product(self.b.level), *pointers, rows, sums.stride, sums.accumulate)

    def _plan(self, number: Expr) -> Value:
        return self.b.offset(self._plans, number * self._stride)


def tile_rows(level: Level) -> int:
    """Their sums take eight registers."""
    return 8 * level.lanes // PANEL


def _parameters(b: Builder, pointers: Sequence[DType], sizes: int) -> tuple[list[Value], list[Expr]]:
    return (
        [b.parameter(position, dtype, is_pointer=True) for position, dtype in enumerate(pointers)],
        [b.index(b.parameter(("size", position)), below=INT64_MAX) for position in range(sizes)],
    )


def _size_at(b: Builder, table: Value, offset: Size) -> Expr:
    return b.index(b.load_vector(table, offset, 1), below=INT64_MAX)


def _word(b: Builder, level: Level, row: Value, step: Size) -> Value:
    """One step of a left row, in every lane."""
    return b.splat(b.bitcast(b.load_vector(row, step * _STEP, _STEP), _I32), level.lanes)


def _registers(b: Builder, level: Level, panel: Value, step: Size) -> list[Value]:
    return [b.load_vector(panel, step * PANEL + first, level.lanes) for first in range(0, PANEL, level.lanes)]


@cache
def _peaks(level: Level) -> Function:
    b = Builder()
    (base, offsets, peaks), (rows, length, segments, segment_stride) = _parameters(b, (_U8, INDEX, _U8), 4)
    done = symbolic.ZERO
    for width in (16 * level.lanes, 16, _STEP):
        with b.loop(segments) as segment, b.loop(length // width, done // width) as piece:
            start, peak = segment * segment_stride + piece * width, b.variable(b.constant(0, _U8), width)
            with b.loop(rows) as row:
                peak.set(b.maximum(peak.get(), b.load_vector(base, _size_at(b, offsets, row) + start, width)))
            b.store_vector(peaks, segment * length + piece * width, peak.get())
        done = length // width * width
    return b.finish("byte_peaks")


def _may_saturate(b: Builder, level: Level, peaks: Value, panel: Value, first: Expr, together: int) -> Value:
    """Whether a sum of 16 bits may reach a limit in this pair of steps. The bounds saturate too, and so never wrap."""

    def add(x: Value, y: Value) -> Value:
        return b.pure("intrinsic", _I16, x.lanes, [x, y], f"llvm.sadd.sat.v{x.lanes}i16")

    extremes = []
    for side in (b.maximum, b.minimum):
        one, other = (
            [
                byte_pair_products(b, level, _word(b, level, peaks, step), side(b.bitcast(weights, DType.int8), 0))
                for weights in _registers(b, level, panel, step)
            ]
            for step in (first, first + 1)
        )
        extremes.append(reduce(side, map(add if together == 2 else side, one, other)))
    highest, lowest = extremes
    return b.any(b.maximum(highest, lowest ^ -1).eq(2**15 - 1))


@cache
def _planner(level: Level) -> Function:
    b = Builder()
    (peaks, panel, plan), (rows, steps, segments, segment_stride) = _parameters(b, (_U8, _I32, INDEX), 4)
    runs, unsafe, start = (b.variable(b.constant(0, INDEX)) for _ in range(3))
    pairs, is_open = steps // 2, b.variable(b.condition(symbolic.at_least(rows, _FEWEST_ROWS)))
    is_made = b.variable(b.constant(False, DType.bool))

    def add_run(segment: Expr, stop: Size, by_halves: Size) -> None:
        first, place = b.index(start.get(), below=INT64_MAX), _HEADER + b.index(runs.get(), below=INT64_MAX) * _RUN
        offsets = segment * segment_stride + 2 * first * _STEP, (segment * steps + 2 * first) * PANEL
        for position, value in enumerate((*offsets, stop - first, by_halves)):
            b.store_vector(plan, place + position, b.integer(value))
        runs.set(runs.get() + 1)

    for together, rarest in _RAREST_UNSAFE.items():
        with b.when(is_open.get() & ~is_made.get()):
            most = b.integer(pairs * segments // rarest)
            runs.set(0)
            unsafe.set(0)
            with b.loop(segments) as segment:
                start.set(0)
                with (
                    b.loop(pairs) as pair,
                    b.when(unsafe.get() <= most),
                    b.when(_may_saturate(b, level, peaks, panel, segment * steps + 2 * pair, together)),
                ):
                    add_run(segment, pair, 2)
                    start.set(b.integer(pair + 1))
                    unsafe.set(unsafe.get() + 1)
                add_run(segment, pairs, steps % 2)
            b.store_vector(plan, 1, b.integer(together))
            is_made.set(unsafe.get() <= most)
    with b.when(~is_made.get()):
        runs.set(0)
        start.set(0)
        b.store_vector(plan, 1, b.integer(1))
        with b.loop(segments) as segment:
            add_run(segment, 0, steps)
    b.store_vector(plan, 0, runs.get())
    return b.finish("byte_plan")


@cache
def _product(level: Level) -> Function:
    b, tallest, by_halves = Builder(), tile_rows(level), choose_micro_kernel(level, _U8).step
    (base, offsets, panel, plan, result), (rows, stride, accumulate) = _parameters(
        b, (_U8, INDEX, _I32, INDEX, _I32), 3
    )
    runs, together = _size_at(b, plan, 0), _size_at(b, plan, 1)
    ones = b.splat(b.constant(1, _I16), 2 * level.lanes)

    def multiply(first: Expr, height: int) -> None:
        columns = range(0, PANEL, level.lanes)
        sums = [[b.variable(b.constant(0, _I32), level.lanes) for _ in columns] for _ in range(height)]
        starts = [_size_at(b, offsets, first + row) for row in range(height)]

        def add_safe_steps(lefts: Sequence[Value], right: Value, steps: Sequence[Expr]) -> None:
            weights = [_registers(b, level, right, step) for step in steps]
            for left, totals in zip(lefts, sums, strict=True):
                words = [_word(b, level, left, step) for step in steps]
                for total, *own in zip(totals, *weights, strict=True):
                    short = reduce(
                        Value.__add__, (byte_pair_products(b, level, *each) for each in zip(words, own, strict=True))
                    )
                    total.set(b.pure("settle", _I32, level.lanes, [total.get() + pair_products(b, level, short, ones)]))

        with b.loop(runs) as run:
            left_offset, right_offset, pairs, others = (
                _size_at(b, plan, _HEADER + run * _RUN + i) for i in range(_RUN)
            )
            lefts, right = [b.offset(base, start + left_offset) for start in starts], b.offset(panel, right_offset)
            with b.when(symbolic.equal(together, 2)), b.loop(pairs) as pair:
                add_safe_steps(lefts, right, (2 * pair, 2 * pair + 1))
            with b.otherwise(), b.loop(pairs) as pair:
                add_safe_steps(lefts, right, (2 * pair,))
                add_safe_steps(lefts, right, (2 * pair + 1,))
            with b.loop(2 * pairs + others, 2 * pairs) as step:
                weights = _registers(b, level, right, step)
                for left, totals in zip(lefts, sums, strict=True):
                    word = _word(b, level, left, step)
                    for total, own in zip(totals, weights, strict=True):
                        total.set(by_halves(b, level, total.get(), word, own))
        places = [
            (total, (first + row) * stride + column)
            for row, totals in enumerate(sums)
            for total, column in zip(totals, columns, strict=True)
        ]
        with b.when(symbolic.unequal(accumulate, 0)):
            for total, place in places:
                total.set(total.get() + b.load_vector(result, place, level.lanes))
        for total, place in places:
            b.store_vector(result, place, total.get())

    with b.loop(rows // tallest) as tile:
        multiply(tile * tallest, tallest)
    with b.loop(rows, rows // tallest * tallest) as row:
        multiply(row, 1)
    return b.finish("byte_tiles")
