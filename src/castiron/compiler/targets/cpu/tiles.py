"""The register-blocked heart of every product."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.builder import Builder, Variable
from castiron.compiler.kernel_ir.ir import Function, Value
from castiron.compiler.symbolic import INT64_MAX, Expr, Size
from castiron.compiler.targets.cpu import dots
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.panels import F32, PANEL, Packing, Right, widened_steps
from castiron.format.dtypes import DType
from castiron.format.levels import Level


@dataclass(frozen=True)
class Tile:
    rows: int
    panels: int

    @property
    def columns(self) -> int:
        return self.panels * PANEL


# By (lanes, registers): the sums, one step of the panels and one broadcast value all stay in registers.
# More than 8 rows would run out of the general registers that point at them.
_TILES: Final[Mapping[tuple[int, int], tuple[Tile, ...]]] = {
    (16, 32): (Tile(8, 3), Tile(6, 4)),
    (8, 16): (Tile(6, 1),),
    (4, 32): (Tile(6, 1),),
    (4, 16): (Tile(2, 1),),
}
# Without an instruction for bytes, each operand takes two registers.
_WIDENING_TILES: Final[Mapping[tuple[int, int], tuple[Tile, ...]]] = {
    (16, 32): (Tile(6, 3), Tile(8, 2)),
    (8, 16): (Tile(4, 1),),
    (4, 32): (Tile(4, 1),),
    (4, 16): (Tile(2, 1),),
}


def choose_tile(level: Level, columns: Expr, packing: Packing = Packing.float32) -> Tile:
    widens = packing is Packing.int8 and not level.multiplies_bytes
    tiles = (_WIDENING_TILES if widens else _TILES)[level.lanes, level.registers]
    if columns.constant is None:
        return tiles[-1]
    panels = max(-(-columns.constant // PANEL), 1)
    if panels < tiles[0].panels:
        return Tile(tiles[0].rows, panels)
    # A narrow tile at the edge is slower than a full one.
    return min(tiles, key=lambda tile: -panels % tile.panels / tile.panels)


@dataclass(frozen=True)
class Left:
    """Row r of a tile is `segments` runs of `length` neighbouring values, from base + rows[r] on."""

    base: Value
    rows: Value
    length: Size
    segments: Size = 1
    segment_stride: Size = 0


@dataclass(frozen=True)
class Ahead:
    """Panels to fetch meanwhile. Every two steps, the place in each moves on by `step` words."""

    panels: Value
    stride: Size
    step: Size
    is_urgent: bool = False  # each panel is used just once, so the next must arrive as fast as this one is read


@dataclass(frozen=True)
class Sums:
    start: Value
    stride: Size
    accumulate: Size  # whether they are added to, or replaced


def multiply(
    b: Task, tile: Tile, size: tuple[Expr, Expr], left: Left, right: Right, sums: Sums, ahead: Ahead | None = None
) -> None:
    """sums (+)= left @ right, for `size` rows and panels: at least 1, and at most the tile's."""
    height, width = size
    heights = range(max(height.low, 1), min(height.high, tile.rows) + 1)
    lines_ahead = 0 if ahead is None else 2 if ahead.is_urgent and not right.packing.is_narrow else 1
    ahead = ahead or Ahead(right.panels, 0, 0)
    for panels in range(max(width.low, 1), min(width.high, tile.panels) + 1):
        if symbolic.equal(width, panels) == 0:
            continue
        with b.when(symbolic.equal(width, panels)):
            b.call(
                _routine(b.level, heights, panels, right.packing, left.segments != 1, lines_ahead),
                *(left.base, left.rows, right.panels, sums.start, ahead.panels),
                *(height, left.length, left.segments, left.segment_stride),
                *(right.stride, sums.stride, sums.accumulate, ahead.stride, ahead.step),
            )


@cache
def _routine(
    level: Level, heights: range, panels: int, packing: Packing, is_segmented: bool, lines_ahead: int
) -> Function:
    b = Builder()
    b.converts_half = level.converts_half
    types = (DType.uint8 if packing is Packing.int8 else F32, INDEX, *[packing.word] * 3)
    base, rows, weights, result, upcoming = (b.parameter(n, dtype, is_pointer=True) for n, dtype in enumerate(types))
    height, length, segments, segment_stride, stride, result_stride, accumulate, ahead_stride, ahead_step = (
        b.index(b.parameter(("size", position)), below=INT64_MAX) for position in range(9)
    )
    left = Left(base, rows, length, segments if is_segmented else 1, segment_stride)
    right, ahead = Right(weights, stride, packing), Ahead(upcoming, ahead_stride, ahead_step)
    for count in heights:
        with b.when(symbolic.equal(height, count)):
            registers = _Registers(b, level, Tile(count, panels), packing)
            registers.multiply(left, right, ahead, lines_ahead)
            registers.store(Sums(result, result_stride, accumulate))
    kind = f"{packing.name}{'_segmented' * is_segmented}_ahead{lines_ahead}"
    return b.finish(f"tile_{heights.start}to{heights.stop - 1}x{panels * PANEL}_{kind}")


class _Registers:
    """The sums of one tile."""

    def __init__(self, b: Builder, level: Level, tile: Tile, packing: Packing) -> None:
        self.b, self.level, self.tile, self.packing = b, level, tile, packing
        zero = b.constant(0, packing.word)
        self.sums: list[list[Variable]] = [
            [b.variable(zero, PANEL) for _ in range(tile.panels)] for _ in range(tile.rows)
        ]

    def multiply(self, left: Left, right: Right, ahead: Ahead, lines_ahead: int) -> None:
        b, packing, panels = self.b, self.packing, range(self.tile.panels)
        steps = symbolic.expr(left.length) // packing.step
        with b.loop(left.segments) as segment:
            base = b.offset(left.base, segment * left.segment_stride)
            starts = [b.offset(base, b.index(b.load_vector(left.rows, row, 1))) for row in range(self.tile.rows)]
            first = segment * left.length * packing.words
            sources = [b.offset(right.panels, first + panel * right.stride) for panel in panels]

            def columns(step: Expr) -> list[Value]:
                return [b.load_vector(source, step * PANEL, PANEL) for source in sources]

            with b.loop(steps // 2) as pair:
                place = (segment * (steps // 2) + pair) * ahead.step
                for panel in panels:
                    for line in range(lines_ahead):
                        b.prefetch(ahead.panels, place + panel * ahead.stride + line * PANEL, level=2)
                widened = [widened_steps(b, packing, each, pair * PANEL) for each in sources if packing.is_narrow]
                for half in (0, 1):
                    self._step(starts, pair * 2 + half, [each[half] for each in widened] or columns(pair * 2 + half))
            if not packing.is_narrow:
                with b.when(steps % 2):
                    self._step(starts, steps - 1, columns(steps - 1))

    def _step(self, starts: Sequence[Value], step: Expr, columns: Sequence[Value]) -> None:
        b, count = self.b, self.packing.step
        for start, row in zip(starts, self.sums, strict=True):
            factor = b.bitcast(b.load_vector(start, step * count, count), self.packing.word)
            for total, column in zip(row, columns, strict=True):
                if self.packing is Packing.int8:
                    total.set(dots.add_byte_products(b, self.level, total.get(), b.splat(factor, PANEL), column))
                else:
                    total.set(b.fma(factor, column, total.get()))

    def store(self, sums: Sums) -> None:
        b = self.b
        places = [
            (total, symbolic.expr(sums.stride) * row + panel * PANEL)
            for row, totals in enumerate(self.sums)
            for panel, total in enumerate(totals)
        ]
        with b.when(symbolic.unequal(sums.accumulate, 0)):
            for total, place in places:
                total.set(total.get() + b.load_vector(sums.start, place, PANEL))
        for total, place in places:
            b.store_vector(sums.start, place, total.get())
