"""Exact products of bytes by vpmaddubsw, on x86 without VNNI.

That instruction adds two products in 16 bits, and saturates. Real operands seldom come near the limit, and a bound
shows where they cannot: the largest left value at each depth index, times a column's positive weights, and times its
negative ones. So each panel gets a plan for a task's rows. The plan adds as many steps in 16 bits as the bound allows,
and takes a step by halves where the bound fails even for one.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.builder import Builder
from castiron.compiler.kernel_ir.ir import Function, Value
from castiron.compiler.symbolic import INT64_MAX, Expr, Size, expr
from castiron.compiler.targets.cpu.micro_kernels import byte_pair_products, choose_micro_kernel, pair_products
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.cpu.tiles import Ahead, Left, Sums
from castiron.compiler.targets.panels import PANEL
from castiron.format.dtypes import DType
from castiron.format.levels import Level

_U8, _I16, _I32 = DType.uint8, DType.int16, DType.int32
_STEP: Final = 4  # bytes
_LIMIT: Final = 2**15 - 1
_HEADROOM: Final = _LIMIT * 6 // 10  # of a bound, below which twice as many steps are likely to be safe too

# A plan is its number of runs, whether widening would be faster, and then the runs. A run is its offsets in a left row
# and in the panel, its number of steps, and how many of them are added together in 16 bits, or 0 if they go by halves.
_HEADER, _RUN = 2, 4
# Instructions for a step of one tile, by how many steps are added together, beyond what widened operands take.
_STEP_COSTS: Final = {8: -22, 4: -20, 2: -15, 1: -8, 0: 20}
_RUN_COST: Final = 40
_HOPELESS_COST: Final = 300  # at which the planning stops


class Plans:
    """A task's scratch memory for so many panels, of a block of at most so many steps."""

    def __init__(self, b: Task, panels: int, steps: int) -> None:
        self.b, self._stride = b, _HEADER + _RUN * steps
        self._peaks = b.scratch(_U8, steps * _STEP)
        self._plans = b.scratch(INDEX, panels * self._stride)

    def measure(self, left: Left, rows: Expr) -> None:
        """Finds the largest value at each depth index of a block."""
        sizes = rows, left.length, left.segments, left.segment_stride
        self.b.call(_peaks(self.b.level), left.base, left.rows, self._peaks, *sizes)

    def make(self, number: Expr, left: Left, panel: Value) -> Expr:
        """Gives whether widened operands would be faster."""
        sizes = expr(left.length) // _STEP, left.segments, left.segment_stride
        self.b.call(_planner(self.b.level), self._peaks, panel, self._plan(number), *sizes)
        return symbolic.unequal(_size_at(self.b, self._plan(number), 1), 0)

    def multiply(self, number: Expr, left: Left, rows: Expr, panel: Value, sums: Sums, ahead: Ahead) -> None:
        """sums (+)= left @ panel, for any number of the rows that were measured."""
        pointers = left.base, left.rows, panel, self._plan(number), sums.start, ahead.panels
        self.b.call(
            _planned_product(self.b.level, int(expr(sums.stride))), *pointers, rows, sums.accumulate, ahead.step
        )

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
            for step, lanes in _pieces(b, length, (b.level.lanes, 4, 2, 1)):
                words = b.bitcast(b.load_vector(left.base, start + step * _STEP, lanes * _STEP), DType.uint16)
                for half, values in enumerate((words & 0xFF, words >> 8)):
                    place = row * self._row_words + (half * left.segments + segment) * length + step
                    b.store_vector(self._rows, place, b.bitcast(values, _I32))

    def multiply(self, number: Expr, rows: Expr, steps: Expr, sums: Sums, ahead: Ahead) -> None:
        b, routine = self.b, _widened_product(self.b.level, self._row_words, int(expr(sums.stride)))
        panel = b.offset(self._panels, number * self._panel_words)
        b.call(routine, self._rows, panel, sums.start, ahead.panels, rows, steps, sums.accumulate, ahead.step)


def steps_of(left: Left) -> Expr:
    return expr(left.length) // _STEP * left.segments


def tile_heights(level: Level) -> tuple[int, ...]:
    """The first one's sums take twelve registers, or its rows all the general ones. The others are for what is left."""
    return {4: (3, 1), 8: (6, 2, 1), 16: (8, 2, 1)}[level.lanes]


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


def _bound(b: Builder, level: Level, peaks: Value, panel: Value, first: Expr, count: Expr) -> Value:
    """On the size of any 16-bit sum of these steps, in each lane. It saturates too, and so never wraps."""
    sides, zero = (b.maximum, b.minimum), b.constant(0, _I16)
    bounds = [[b.variable(zero, 2 * level.lanes) for _ in range(PANEL // level.lanes)] for _ in sides]
    with b.loop(first + count, first) as step:
        peak, weights = _word(b, level, peaks, step), _registers(b, level, panel, step)
        for side, totals in zip(sides, bounds, strict=True):
            for total, own in zip(totals, weights, strict=True):
                terms = [total.get(), byte_pair_products(b, level, peak, side(b.bitcast(own, DType.int8), 0))]
                total.set(b.pure("intrinsic", _I16, 2 * level.lanes, terms, f"llvm.sadd.sat.v{2 * level.lanes}i16"))
    highest, lowest = (reduce(side, (each.get() for each in own)) for side, own in zip(sides, bounds, strict=True))
    return b.maximum(highest, lowest ^ -1)


@cache
def _planner(level: Level) -> Function:
    """It tries a number of steps, halves that where they are not safe, and doubles it where there is room."""
    b, most = Builder(), max(_STEP_COSTS)
    (peaks, panel, plan), (steps, segments, segment_stride) = _parameters(b, (_U8, _I32, INDEX), 3)
    runs, cost, done, tried, latest = (b.variable(b.constant(0, INDEX)) for _ in range(5))

    def append(segment: Expr, count: Value, together: Value) -> None:
        first = b.index(done.get(), below=INT64_MAX)
        with b.when(done.get().eq(0) | together.ne(latest.get())):
            place = _HEADER + b.index(runs.get(), below=INT64_MAX) * _RUN
            offsets = segment * segment_stride + first * _STEP, (segment * steps + first) * PANEL
            for position, value in enumerate((*offsets, symbolic.ZERO, b.index(together))):
                b.store_vector(plan, place + position, b.integer(value))
            runs.set(runs.get() + 1)
            cost.set(cost.get() + b.select(done.get().eq(0), b.constant(0, INDEX), _RUN_COST))
        place = _HEADER + b.index(runs.get() - 1, below=INT64_MAX) * _RUN + 2
        b.store_vector(plan, place, b.load_vector(plan, place, 1) + count)
        each = reduce(lambda rest, n: b.select(together.eq(n), _STEP_COSTS[n], rest), _STEP_COSTS, count)
        cost.set(cost.get() + count * each)
        done.set(done.get() + count)
        latest.set(together)

    def goes_on() -> Value:
        return (done.get() < b.integer(steps)) & (cost.get() < _HOPELESS_COST)

    tried.set(most)
    with b.loop(segments) as segment:
        done.set(0)
        with b.repeat_while(goes_on):
            left, count = b.integer(steps) - done.get(), tried.get()
            for _ in range(most.bit_length() - 1):
                count = b.select(count > left, count >> 1, count)
            first = segment * steps + b.index(done.get(), below=INT64_MAX)
            bound = _bound(b, level, peaks, panel, first, b.index(count, below=INT64_MAX))
            is_safe = ~b.any(bound.eq(_LIMIT))
            with b.when(is_safe | count.eq(1)):
                append(segment, count, b.select(is_safe, count, 0))
                tried.set(b.select(b.any(bound > _HEADROOM), tried.get(), b.minimum(tried.get() * 2, most)))
            with b.otherwise():
                tried.set(count >> 1)
        with b.when(done.get() < b.integer(steps)):
            append(segment, b.integer(steps) - done.get(), b.constant(0, INDEX))
    b.store_vector(plan, 0, runs.get())
    b.store_vector(plan, 1, b.convert(cost.get() > 0, INDEX))
    return b.finish("byte_plan")


def _places(level: Level, height: int, stride: int) -> list[range]:
    """Of the registers of each row's sums."""
    return [range(row * stride, row * stride + PANEL, level.lanes) for row in range(height)]


def _fetcher(b: Builder, ahead: Value, share: Expr) -> Callable[[], None]:
    """Each call fetches a line, `share` words after the one before."""
    fetched = b.variable(b.constant(0, INDEX))

    def fetch() -> None:
        b.prefetch(ahead, b.index(fetched.get()), level=2)
        fetched.set(fetched.get() + b.integer(share))

    return fetch


def _add_safe_steps(
    b: Builder, level: Level, sums: Value, stride: int, lefts: Sequence[Value], right: Value, steps: Sequence[Expr]
) -> None:
    """The registers hold the sums of 16 bits, so those of 32 bits are in memory."""
    shorts: dict[int, Value] = {}
    for step in steps:
        weights = _registers(b, level, right, step)
        for left, places in zip(lefts, _places(level, len(lefts), stride), strict=True):
            word = _word(b, level, left, step)
            for place, own in zip(places, weights, strict=True):
                products = byte_pair_products(b, level, word, own)
                total = shorts[place] + products if place in shorts else products
                shorts[place] = b.pure("settle", _I16, total.lanes, [total])
    for place, short in shorts.items():
        products = pair_products(b, level, short, b.splat(b.constant(1, _I16), short.lanes))
        b.store_vector(sums, place, b.load_vector(sums, place, level.lanes) + products)


def _add_by_halves(
    b: Builder, level: Level, sums: Value, stride: int, lefts: Sequence[Value], right: Value, step: Expr
) -> None:
    micro, weights = choose_micro_kernel(level, _U8), _registers(b, level, right, step)
    for left, places in zip(lefts, _places(level, len(lefts), stride), strict=True):
        word = _word(b, level, left, step)
        for place, own in zip(places, weights, strict=True):
            b.store_vector(sums, place, micro.step(b, level, b.load_vector(sums, place, level.lanes), word, own))


@cache
def _planned_product(level: Level, stride: int) -> Function:
    b = Builder()
    pointers, (rows, accumulate, share) = _parameters(b, (_U8, INDEX, _I32, INDEX, _I32, _I32), 3)
    base, offsets, panel, plan, result, ahead = pointers
    fetch = _fetcher(b, ahead, share)
    with b.when(symbolic.equal(accumulate, 0)), b.loop(rows) as row:
        b.store_vector(result, row * stride, b.splat(b.constant(0, _I32), PANEL))
    for first, height in _pieces(b, rows, tile_heights(level)):
        sums = b.offset(result, first * stride)
        with b.loop(_size_at(b, plan, 0)) as run:
            in_row, in_panel, steps, together = (_size_at(b, plan, _HEADER + run * _RUN + i) for i in range(_RUN))
            lefts = [b.offset(base, _size_at(b, offsets, first + row) + in_row) for row in range(height)]
            right = b.offset(panel, in_panel)
            for count in filter(None, _STEP_COSTS):
                with b.when(symbolic.equal(together, count)), b.loop(steps // count) as group:
                    for _ in range(0, count, 2):
                        fetch()
                    _add_safe_steps(b, level, sums, stride, lefts, right, [group * count + i for i in range(count)])
            with b.when(symbolic.equal(together, 0)), b.loop(steps) as step:
                _add_by_halves(b, level, sums, stride, lefts, right, step)
    return b.finish("byte_tiles")


@cache
def _widened_product(level: Level, row_words: int, stride: int) -> Function:
    b, micro = Builder(), choose_micro_kernel(level, _I16)
    (base, panel, result, ahead), (rows, pairs, accumulate, share) = _parameters(b, [_I32] * 4, 4)
    fetch = _fetcher(b, ahead, symbolic.ceildiv(share, 2))  # A pair here is one step of bytes.
    for first, height in _pieces(b, rows, tile_heights(level)):
        places, start = _places(level, height, stride), b.offset(result, first * stride)
        sums = {place: b.variable(b.constant(0, _I32), level.lanes) for row in places for place in row}
        with b.loop(pairs) as pair:
            fetch()
            for step in (2 * pair, 2 * pair + 1):
                weights = _registers(b, level, panel, step)
                for row, own_places in enumerate(places):
                    word = _word(b, level, b.offset(base, (first + row) * row_words), step)
                    for place, own in zip(own_places, weights, strict=True):
                        sums[place].set(micro.step(b, level, sums[place].get(), word, own))
        with b.when(symbolic.unequal(accumulate, 0)):
            for place, total in sums.items():
                total.set(total.get() + b.load_vector(start, place, level.lanes))
        for place, total in sums.items():
            b.store_vector(start, place, total.get())
    return b.finish("widened_byte_tiles")
