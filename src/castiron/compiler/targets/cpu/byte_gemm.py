"""The CPU schedule of a product of bytes on x86 without VNNI. A task has a block of rows and a few tiles of columns:

    for each block of the depth:
        find the largest left value at each of its indices
        for each tile of columns:
            plan which steps of its panels cannot saturate, and if few are safe, widen both operands to 16 bits
            for each band of rows:
                sums += left[rows, block] @ right[block, columns], and after the last block, the epilogue

A plan decides only how fast the sums come. They are exact under any plan, so they do not depend on the tasks' rows.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.builder import Variable
from castiron.compiler.schedule.schedule import Unit
from castiron.compiler.symbolic import Expr, ceildiv, minimum
from castiron.compiler.targets.cpu.byte_tiles import Plans
from castiron.compiler.targets.cpu.gemm import ROW_BLOCK, GemmKernel
from castiron.compiler.targets.cpu.micro_kernels import Tile
from castiron.compiler.targets.cpu.partition import Partition
from castiron.compiler.targets.cpu.strips import MOST_PANELS, SUMS_ROW, each_strip, steps_of
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.cpu.tiles import Ahead, Left, Sums
from castiron.compiler.targets.cpu.widened_bytes import Widened
from castiron.compiler.targets.panels import PANEL, Right
from castiron.format.dtypes import DType
from castiron.format.levels import Level

_USUAL_PANELS: Final = 4  # in a tile of columns
_FEWEST_ROWS: Final = 12  # that repay a plan, or the widening of the weights
_BAND: Final = 24  # rows, whose sums stay in the first cache until their epilogue
_TILES_PER_TASK: Final = 4  # where the sums must be kept from one block of the depth to the next


def suits(level: Level) -> bool:
    return level.architecture == "x86_64" and not level.has_vnni


class ByteGemmKernel(GemmKernel):
    def __init__(self, b: Task, unit: Unit, weights: Blob | None) -> None:
        super().__init__(b, unit, weights)
        self.register_tile = Tile(self.register_tile.rows, 1)
        self.tile = Tile(self.register_tile.rows, self._tile_panels())
        is_whole_images = math.gcd(*(factor for _, factor in self.rows.terms)) >= _FEWEST_ROWS
        self.has_few_rows = symbolic.ZERO if is_whole_images else symbolic.less(self.rows, _FEWEST_ROWS)
        self.tiles_per_task = _TILES_PER_TASK
        self.plans = Plans(b, self.tile.panels, self.block_steps)
        self.widened = Widened(b, _BAND, self.tile.panels, self.block_steps)

    def _tile_panels(self) -> int:
        """A band is widened for each tile, and an epilogue gains from long runs of columns."""
        panels = ceildiv(self.product.columns, PANEL).high
        return max(panels, 1) if panels <= MOST_PANELS else _USUAL_PANELS

    def build(self) -> Expr:
        """Gives the number of tasks."""
        b, tile = self.b, self.tile
        most_tiles = None if self.depth.blocks == 1 else self.tiles_per_task
        part = self.begin(Partition.by_columns(b, self.product, tile, self.rows, ROW_BLOCK, most_tiles))
        row_offsets, count = self._row_offsets(part.rows), part.rows.count
        all_sums = b.scratch(self.micro.accumulator, self.tiles_per_task * ROW_BLOCK * SUMS_ROW)
        with b.loop(self.depth.blocks) as number:
            block, is_last = self.depth.block(number), symbolic.equal(number, self.depth.blocks - 1)
            left = Left(self._left(block, part.rows), row_offsets, block.length, block.segments, block.segment_stride)
            widens = b.variable(b.constant(False, DType.bool))
            for _ in self._only_if(1 - self.has_few_rows):
                self.plans.measure(left, count)
            with part.column_tiles() as column_tile:
                right, width = self._right(column_tile, block), part.width(column_tile)
                ahead = self._upcoming(column_tile, block, is_last) or Ahead(right.panels, right.stride, 0)
                for _ in self._only_if(1 - self.has_few_rows):
                    self._prepare(left, right, width, widens)
                with b.loop(ceildiv(count, _BAND)) as band:
                    row, height = band * _BAND, b.named(minimum(count - band * _BAND, _BAND), _BAND + 1)
                    place = 0 if self.depth.blocks == 1 else (column_tile - part.first_tile) * ROW_BLOCK + row
                    sums = Sums(b.offset(all_sums, place * SUMS_ROW), SUMS_ROW, accumulate=number)
                    for _ in self._only_if(self.has_few_rows):
                        self._multiply_by_halves(width, left, right, sums, ahead)
                    for _ in self._only_if(1 - self.has_few_rows):
                        self._multiply_band(row, (height, width), left, right, sums, ahead, widens)
                    with b.when(is_last):
                        self.epilogue(part.rows.first + row, height, column_tile, sums.start, SUMS_ROW)
        return part.tasks

    def _only_if(self, condition: Expr) -> Iterator[None]:
        """A branch, whose routines are not even built if it is never taken."""
        if condition != 0:
            with self.b.when(condition):
                yield

    def _prepare(self, left: Left, right: Right, width: Expr, widens: Variable) -> None:
        """If a whole tile of columns has too few safe steps, the next ones are taken to be like it."""
        b = self.b
        with b.when(~widens.get()):
            widens.set(True)
            for panel, strip in each_strip(b, width):
                widens.set(widens.get() & b.condition(self.plans.make(strip, panel, left, right)))
        with b.when(widens.get()), b.loop(width) as panel:
            self.widened.set_panel(panel, right.from_panel(b, panel).panels, steps_of(left))

    def _multiply_band(
        self, row: Expr, size: tuple[Expr, Expr], left: Left, right: Right, sums: Sums, ahead: Ahead, widens: Variable
    ) -> None:
        b, (height, width), steps = self.b, size, steps_of(left)
        left = replace(left, rows=b.offset(left.rows, row))
        with b.when(widens.get()):
            self.widened.set_rows(left, height)
        for panel, strip in each_strip(b, width):
            own = (
                sums.from_panel(b, panel),
                strip.share(b, ahead.from_panel(b, panel), steps, self.part.rows.count, row),
            )
            with b.when(widens.get()):
                self.widened.multiply(strip, panel, height, steps, *own)
            with b.otherwise():
                self.plans.multiply(strip, panel, left, height, right, *own)

    def _multiply_by_halves(self, width: Expr, left: Left, right: Right, sums: Sums, ahead: Ahead) -> None:
        b = self.b
        with self.part.rows.each_tile() as (number, row, height):
            own = replace(left, rows=b.offset(left.rows, row))
            results = replace(sums, start=b.offset(sums.start, row * sums.stride))
            start = b.offset(ahead.panels, number * (steps_of(left) // 2) * ahead.step)
            self.multiply_in_registers(
                (height, width), own, right, results, replace(ahead, panels=start, is_urgent=True)
            )
