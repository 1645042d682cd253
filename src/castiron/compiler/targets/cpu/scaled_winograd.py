"""Winograd's convolution with its sixteen products taken in 16-bit integers."""

from typing import Final

from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.schedule.commands import Blobs
from castiron.compiler.schedule.schedule import Unit
from castiron.compiler.symbolic import ONE, Expr, ceildiv, equal, minimum, select
from castiron.compiler.targets.cpu import scaled_weights
from castiron.compiler.targets.cpu.depth import Depth
from castiron.compiler.targets.cpu.micro_kernels import choose_micro_kernel
from castiron.compiler.targets.cpu.partition import Partition
from castiron.compiler.targets.cpu.scaled_rows import GROUP, ScaledRows
from castiron.compiler.targets.cpu.scaled_weights import ScaledWeights, padded, panel_words
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.cpu.tiles import Ahead, Left, Sums, register_tiles, row_table
from castiron.compiler.targets.cpu.winograd import PLACES, Patches, transformed_weights
from castiron.compiler.targets.panels import PANEL, Right
from castiron.format.dtypes import DType

_LONGEST_BLOCK: Final = 128  # half the usual, since the transforms make the error two thirds larger
_FEWEST_FILTERS: Final = 24  # fewer do not repay the conversion
_FEWEST_PATCHES: Final = 24  # that are worth a pass over all the weights
_MOST_PATCHES: Final = 36  # more gain nothing, and take more scratch memory


class Weights(ScaledWeights):
    """Their depth is [place, channel], and each place has the same blocks."""


def _depth_of(product: Contraction) -> Depth:
    return Depth([(product.depth[-1], ONE)], _LONGEST_BLOCK)


def packed(blobs: Blobs, product: Contraction) -> Weights | None:
    def make() -> Weights | None:
        blob = scaled_weights.packed(blobs, product, _depth_of(product).sizes * PLACES, transformed_weights)
        return None if blob is None else Weights(**vars(blob))

    if int(product.columns) < _FEWEST_FILTERS:
        return None
    return blobs.in_layout(product.rhs, ("scaled winograd", len(product.batch)), make)


class ScaledWinogradKernel(Patches):
    """A value that is not finite spoils only its places' scales, and through them the results whose windows hold it."""

    def __init__(self, b: Task, unit: Unit, product: Contraction, weights: Weights) -> None:
        self.micro, self.weights, self.depth = choose_micro_kernel(b.level, DType.int16), weights, _depth_of(product)
        super().__init__(b, unit, self.micro.tile(b.level, product.columns), _MOST_PATCHES, GROUP)
        self.left = ScaledRows(b, self.block, weights.blocks)
        self.place_codes = sum(map(padded, self.depth.sizes))

    def build(self) -> Expr:
        """Gives the number of tasks."""
        b, tile, stride, blocks = self.b, self.tile, self.weights.panel_words, len(self.depth.sizes)
        self.part = part = Partition.by_rows(b, self.product, tile, self.patches, self.block, _FEWEST_PATCHES)
        own = b.offset(
            b.parameter(self.weights, DType.int32, is_pointer=True), part.batch_number * self.weights.shape[1]
        )
        self._convert(own)
        panels, place_words = b.offset(own, self.weights.panels_start), panel_words(self.depth.sizes)
        share = b.named(ceildiv(2 * PANEL, part.rows.tiles))
        with part.column_tiles() as column_tile:
            with b.loop(PLACES) as place, part.rows.each_tile() as (number, row, height):
                start = b.offset(panels, column_tile * tile.panels * stride + place * place_words)
                upcoming = select(equal(place, PLACES - 1), tile.panels * stride - place * place_words, place_words)
                ahead = Ahead(b.offset(start, upcoming + number * share * (place_words // (2 * PANEL))), stride, share)
                sums = Sums(b.offset(self.sums, place * self.sums_place + row * tile.columns), tile.columns, 0)
                own_blocks = (place * blocks, blocks, place * self.place_codes)
                with register_tiles(b, self.register_tile, part.width(column_tile)) as (panel, width):
                    right = Right(start, stride)
                    operands = right.from_panel(b, panel), sums.from_panel(b, panel), ahead.from_panel(b, panel)
                    self.left.multiply(self.micro, self.register_tile, (height, width), row, *operands, own_blocks)
            with b.loop(part.rows.count) as slot:
                self.transform_sums(column_tile, slot)
                self.epilogue(column_tile, slot)
        return part.tasks

    def _convert(self, equalisers: Value) -> None:
        b, rows, offsets = self.b, self.part.rows, row_table(self.b, GROUP, self.input_row)
        with b.loop(ceildiv(rows.count, GROUP)) as group:
            count = b.named(minimum(rows.count - group * GROUP, GROUP), GROUP + 1)
            with b.loop(count) as row:
                self.transform_inputs(group * GROUP + row, row)
            with b.loop(PLACES) as place, b.loop(self.depth.blocks) as number:
                block = self.depth.block(number)
                left = Left(b.offset(self.inputs, place * self.input_place + block.start), offsets, block.length)
                own = b.offset(equalisers, place * self.channels + block.start)
                ordinal, start = place * self.depth.blocks + number, place * self.place_codes + block.start
                self.left.convert(left, own, group * GROUP, count, ordinal, start)
