"""The CPU schedule of a product of bytes on x86 without VNNI. A task has a block of rows and a few tiles of columns:

    for each block of the depth:
        find the largest left value at each of its indices
        for each tile of columns:
            plan which steps of its panels cannot saturate, and if few are safe, widen both operands to 16 bits
            for each band of rows:
                sums += left[rows, block] @ right[block, columns], and after the last block, the epilogue

A plan decides only how fast the sums come. They are exact under any plan, so they do not depend on the tasks' rows.
"""

from dataclasses import replace
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.builder import Variable
from castiron.compiler.schedule.schedule import Unit
from castiron.compiler.symbolic import Expr, ceildiv, minimum
from castiron.compiler.targets.cpu import prefetch
from castiron.compiler.targets.cpu.byte_tiles import Plans, Widened, tile_heights
from castiron.compiler.targets.cpu.gemm import ROW_BLOCK, GemmKernel
from castiron.compiler.targets.cpu.micro_kernels import Tile
from castiron.compiler.targets.cpu.partition import Partition
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.cpu.tiles import Left, Sums
from castiron.compiler.targets.panels import PANEL, Right
from castiron.format.dtypes import DType
from castiron.format.levels import Level

_USUAL_PANELS, _MOST_PANELS = 4, 6  # in a tile of columns
_SUMS_ROW: Final = (_MOST_PANELS + 1) * PANEL  # the same for all products, which can then share their routines
_FEWEST_WIDENED_ROWS: Final = 12  # that repay the widening of the weights
_BAND: Final = 24  # rows, whose sums stay in the first cache until their epilogue
_TILES_PER_TASK: Final = 4  # where the sums must be kept from one block of the depth to the next
_MOST_FETCHED: Final = 64 * PANEL  # words at once, which a core can wait for without stopping


def suits(level: Level) -> bool:
    return level.architecture == "x86_64" and not level.has_vnni


class ByteGemmKernel(GemmKernel):
    def __init__(self, b: Task, unit: Unit, weights: Blob | None) -> None:
        super().__init__(b, unit, weights)
        self.tile = self.register_tile = Tile(tile_heights(b.level)[0], self._tile_panels())
        self.tiles_per_task = _TILES_PER_TASK
        self.plans = Plans(b, self.tile.panels, self.block_steps)
        self.widened = Widened(b, _BAND, self.tile.panels, self.block_steps)

    def _tile_panels(self) -> int:
        """A band is widened for each tile, and an epilogue gains from long runs of columns."""
        panels = ceildiv(self.product.columns, PANEL).high
        return max(panels, 1) if panels <= _MOST_PANELS else _USUAL_PANELS

    def build(self) -> Expr:
        """Gives the number of tasks."""
        b, tile = self.b, self.tile
        most_tiles = None if self.depth.blocks == 1 else self.tiles_per_task
        part = self.begin(Partition.by_columns(b, self.product, tile, self.rows, ROW_BLOCK, most_tiles))
        row_offsets, count = self._row_offsets(part.rows), part.rows.count
        all_sums = b.scratch(self.micro.accumulator, self.tiles_per_task * ROW_BLOCK * _SUMS_ROW)
        bands = b.named(ceildiv(count, _BAND))
        with b.loop(self.depth.blocks) as number:
            block, is_last = self.depth.block(number), symbolic.equal(number, self.depth.blocks - 1)
            left = Left(self._left(block, part.rows), row_offsets, block.length, block.segments, block.segment_stride)
            self.plans.measure(left, count)
            steps, widens = block.size // self.micro.depth, b.variable(b.constant(False, DType.bool))
            share = b.named(minimum(ceildiv(steps, bands) * PANEL, _MOST_FETCHED))
            with part.column_tiles() as column_tile:
                right, width = self._right(column_tile, block), part.width(column_tile)
                upcoming = self._upcoming(column_tile, block, is_last)
                self._prepare(left, right, width, steps, widens)
                with b.loop(bands) as band:
                    row, height = band * _BAND, b.named(minimum(count - band * _BAND, _BAND), _BAND + 1)
                    place = 0 if self.depth.blocks == 1 else (column_tile - part.first_tile) * ROW_BLOCK + row
                    sums = Sums(b.offset(all_sums, place * _SUMS_ROW), _SUMS_ROW, accumulate=number)
                    own = replace(left, rows=b.offset(row_offsets, row))
                    with b.when(widens.get()):
                        self.widened.set_rows(own, height)
                    with b.loop(width) as panel:
                        if upcoming:
                            prefetch.fetch_run(b, upcoming.from_panel(b, panel).panels, band * share, share)
                        weights, results = right.from_panel(b, panel).panels, sums.from_panel(b, panel)
                        with b.when(widens.get()):
                            self.widened.multiply(panel, height, steps, results)
                        with b.otherwise():
                            self.plans.multiply(panel, own, height, weights, results)
                    with b.when(is_last):
                        self.epilogue(part.rows.first + row, height, column_tile, sums.start, _SUMS_ROW)
        return part.tasks

    def _prepare(self, left: Left, right: Right, width: Expr, steps: Expr, widens: Variable) -> None:
        """If a whole tile of columns has too few safe steps, the next ones are taken to be like it."""
        b, rows = self.b, self.part.rows.count
        with b.when(~widens.get()):
            widens.set(b.condition(symbolic.at_least(rows, _FEWEST_WIDENED_ROWS)))
            with b.loop(width) as panel:
                is_slow = self.plans.make(panel, left, rows, right.from_panel(b, panel).panels)
                widens.set(widens.get() & b.condition(is_slow))
        with b.when(widens.get()), b.loop(width) as panel:
            self.widened.set_panel(panel, right.from_panel(b, panel).panels, steps)
