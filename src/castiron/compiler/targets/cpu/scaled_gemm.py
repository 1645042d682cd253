"""The CPU schedule of a float product that is taken in 16-bit integers. A task has a block of rows and some columns:

    convert the rows, through the whole depth
    for each tile of columns:
        for each tile of rows:
            sums = left[rows] @ right[columns], and the epilogue

Both operands are half their size, so the second cache feeds the registers fast enough, and the depth needs no blocks
but those of the scales.
"""

from collections.abc import Collection
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.schedule.commands import Blobs
from castiron.compiler.schedule.schedule import Unit
from castiron.compiler.symbolic import INT64_MAX, Expr, ceildiv, expr, minimum
from castiron.compiler.targets import weights
from castiron.compiler.targets.cpu import scaled_weights
from castiron.compiler.targets.cpu.depth import Depth, InPlace, in_place
from castiron.compiler.targets.cpu.gemm import ROW_BLOCK, Gemm
from castiron.compiler.targets.cpu.micro_kernels import choose_micro_kernel
from castiron.compiler.targets.cpu.partition import Partition
from castiron.compiler.targets.cpu.scaled_rows import GROUP, ScaledRows
from castiron.compiler.targets.cpu.scaled_weights import ScaledWeights
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.cpu.tiles import Ahead, Left, Sums, register_tiles
from castiron.compiler.targets.panels import F32, PANEL, Right
from castiron.format.dtypes import DType

_DEPTHS: Final = range(32, 1 << 15)  # a shallower product does not repay the scales, nor a deeper one's rows the cache
_FEWEST_COLUMNS: Final = 24  # converting a value costs as much as multiplying it with ten columns saves
_SHORTEST_RUN: Final = 8  # of neighbours that are converted where they are
_BLOCK_CODES: Final = 1 << 17  # in a task: half of the second cache
_FEWEST_ROWS: Final = 24  # that are worth a pass over all the weights


def _depth_of(product: Contraction, stored: Collection[Tensor], longest: int) -> tuple[InPlace | None, Depth]:
    source = in_place(product, stored, F32, 1)
    if source and int(source.axes[-1][0]) >= _SHORTEST_RUN:
        return source, Depth(source.axes, longest)
    return None, Depth([(symbolic.product(product.depth), symbolic.ONE)], longest)


def packed(blobs: Blobs, product: Contraction, stored: Collection[Tensor]) -> ScaledWeights | None:
    """None if the product is faster in float32, or needs its accuracy."""
    if int(symbolic.product(product.depth)) not in _DEPTHS or int(product.columns) < _FEWEST_COLUMNS:
        return None
    # TF32 keeps float16 weights exact. A convolution's input often lies far from zero, which magnifies their rounding.
    if len(product.depth) > 1 and weights.packed(blobs, product).dtype is DType.float16:
        return None
    _, depth = _depth_of(product, stored, scaled_weights.longest_block(blobs, product))
    return scaled_weights.packed(blobs, product, depth.sizes)


class ScaledGemmKernel(Gemm):
    def __init__(self, b: Task, unit: Unit, scaled: ScaledWeights) -> None:
        super().__init__(b, unit, choose_micro_kernel(b.level, DType.int16))
        self.weights = scaled
        self.widen_tile(expr(4 * scaled.panel_words))
        self.in_place, self.depth = _depth_of(self.product, b.stored, scaled.longest_block)
        self.row_block = min(max(_BLOCK_CODES // sum(scaled.blocks), _FEWEST_ROWS), ROW_BLOCK)
        self.left = ScaledRows(b, self.row_block, scaled.blocks)

    def build(self) -> Expr:
        """Gives the number of tasks."""
        b, tile, stride = self.b, self.tile, self.weights.panel_words
        part = self.begin(Partition.by_rows(b, self.product, tile, self.rows, self.row_block, _FEWEST_ROWS))
        own = b.offset(
            b.parameter(self.weights, DType.int32, is_pointer=True), part.batch_number * self.weights.shape[1]
        )
        self._convert(own)
        panels = b.offset(own, self.weights.panels_start)
        sums = Sums(b.scratch(F32, tile.rows * tile.columns), tile.columns, accumulate=0)
        # The row tiles share the fetching of the next tile of columns.
        share = b.named(ceildiv(2 * PANEL, part.rows.tiles))
        with part.column_tiles() as column_tile:
            right = Right(b.offset(panels, column_tile * tile.panels * stride), stride)
            upcoming = b.offset(panels, (column_tile + 1) % part.all_column_tiles * tile.panels * stride)
            with part.rows.each_tile() as (number, row, height):
                ahead = Ahead(b.offset(upcoming, number * share * (stride // (2 * PANEL))), stride, share)
                self.fetch_for_epilogue(part.rows.first + row, height, column_tile)
                with register_tiles(b, self.register_tile, part.width(column_tile)) as (panel, width):
                    operands = right.from_panel(b, panel), sums.from_panel(b, panel), ahead.from_panel(b, panel)
                    self.left.multiply(self.micro, self.register_tile, (height, width), row, *operands)
                self.epilogue(part.rows.first + row, height, column_tile, sums.start)
        return part.tasks

    def _convert(self, equalisers: Value) -> None:
        b, rows, source = self.b, self.part.rows, self.in_place
        offsets, copied_row = b.scratch(INDEX, GROUP), self.weights.longest_block + PANEL
        base = b.pointer(source.tensor) if source else b.scratch(F32, GROUP * copied_row)
        with b.loop(ceildiv(rows.count, GROUP)) as group:
            first, count = rows.first + group * GROUP, b.named(minimum(rows.count - group * GROUP, GROUP), GROUP + 1)
            with b.loop(first + count, first, below=self.rows) as row:
                offset = source.row_offset(self.row(row)) if source else (row - first) * copied_row
                b.store(offsets, row - first, b.integer(symbolic.without_remainders(offset)))
            done = b.variable(b.constant(0, INDEX))
            with b.loop(self.depth.blocks) as number:
                block, start = self.depth.block(number), b.index(done.get(), below=INT64_MAX)
                if not source:
                    self.copy_left(base, copied_row, first, count, block.start, self.depth.piece)
                at = b.offset(base, block.offset if source else 0)
                left = Left(at, offsets, block.length, block.segments, block.segment_stride)
                length = self.left.convert(left, b.offset(equalisers, block.start), group * GROUP, count, number, start)
                done.set(b.integer(start + length))
