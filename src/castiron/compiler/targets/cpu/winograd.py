"""3 x 3 convolutions by Winograd's F(2 x 2, 3 x 3), which takes 16 products for a patch of four results, not 36.

Larger patches would save more. This one lets no input reach a result outside its window, and makes the weights less
than twice as large. A task transforms a block of patches into its scratch memory, multiplies at each of the 16 places,
and transforms back, so that nothing in between leaves the cache.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Final

import numpy as np

from castiron.compiler import symbolic
from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.kernels import constants
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.indexing import Index, any_index, unflatten
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.schedule.commands import Blobs
from castiron.compiler.schedule.schedule import Unit
from castiron.compiler.symbolic import Expr, Size, Symbol, ceildiv, minimum, select
from castiron.compiler.targets import weights
from castiron.compiler.targets.cpu import tiles
from castiron.compiler.targets.cpu.gemm import epilogue_ways
from castiron.compiler.targets.cpu.micro_kernels import FMA, Tile
from castiron.compiler.targets.cpu.partition import Partition, Rows
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.cpu.tiles import Ahead, Left, Sums, register_tiles
from castiron.compiler.targets.panels import F32, PANEL, Packing, Right
from castiron.format.dtypes import DType

PLACES: Final = 16
_CHANNELS: Final = range(16, 1025)  # fewer do not repay the transforms, and more would not stay in cache
_FEWEST_WEIGHTS: Final = 1024  # channels times filters
_FEWEST_RESULTS: Final = 36  # in an image; below that, the time goes into reading the larger weights
_BLOCK_VALUES: Final = 1 << 14  # patches times channels in a task, whose transforms then fit the second cache
_MOST_PATCHES: Final = 36  # more gain nothing, and take more scratch memory
_MOST_PANELS: Final = 2  # in a tile, since its sums are kept for all sixteen places
_LARGEST: Final = 2.0**50  # products of values up to this, and their sums, cannot overflow
_CHANCE: Final = 128  # times as many small weights as an even spread has; trained ones stay well below that


def applies(product: Contraction, stored: Collection[Tensor]) -> bool:
    """Whether the left operand is the 3 x 3 windows of an image, with strides of 1, and the gain is clear."""
    if product.dtype is not F32 or len(product.rows) < 2 or [size.constant for size in product.depth[:-1]] != [3, 3]:
        return False
    channels, filters = int(product.depth[-1]), int(product.columns)
    if channels not in _CHANNELS or filters < PANEL or channels * filters < _FEWEST_WEIGHTS:
        return False
    if symbolic.product(product.rows[-2:]).high < _FEWEST_RESULTS:
        return False
    trace, index = Trace(lambda tensor: tensor not in stored), any_index(product.lhs.shape)
    value = product.lhs.load(trace, index)
    if list(trace.reads.values()) != [value] or (read := next(iter(trace.reads))).masked:
        return False
    offset = read.tensor.offset(read.index)
    row, column, down, across = (i.atom for i in index[-5:-1])
    return all(
        isinstance(a, Symbol)
        and isinstance(b, Symbol)
        and offset == offset.substitute({a: a.expr + b.expr, b: symbolic.ZERO})
        for a, b in ((row, down), (column, across))
    ) and _suits(constants.evaluate(product.rhs))


def _suits(windows: Array) -> bool:
    """The transforms mix a window's nine weights, so each takes on the rounding error of the largest.

    That is harmless among weights of one size. But one that is zero, or was made tiny, is there to keep an input out,
    and a large input would get past it. So there must be no zero, and no more small weights than chance gives.
    """
    sizes = np.abs(windows, dtype=np.float32)
    largest = sizes.max(axis=(-4, -3), keepdims=True)
    if not largest.max() <= _LARGEST:
        return False
    shares = np.divide(sizes, largest, out=np.ones_like(sizes), where=largest > 0)
    small = np.sort(shares[shares < 1 / _CHANCE])
    return bool((small * (_CHANCE * shares.size) >= np.arange(1, small.size + 1)).all())


class TransformedWeights(Blob):
    """Panels with a depth of [place, channel]."""


def packed(blobs: Blobs, product: Contraction) -> Blob:
    blob = weights.in_panels(product, PLACES * int(product.depth[-1]), Packing.float32, transformed_weights)
    return blobs.in_layout(product.rhs, ("winograd", len(product.batch)), lambda: TransformedWeights(**vars(blob)))


def transformed_weights(windows: Array) -> Array:
    """From [..., 3, 3, channels, filters] to [..., 4, 4, channels, filters], rounded once."""
    result = windows.astype(np.float64, order="C")
    for axis, dtype in ((-4, np.float64), (-3, np.float32)):
        first, middle, last = np.moveaxis(result, axis, 0)
        result = np.empty((*result.shape[:axis], 4, *result.shape[axis + 1 :]), dtype)
        places, ends = np.moveaxis(result, axis, 0), first + last
        places[0], places[1], places[2], places[3] = first, (ends + middle) * 0.5, (ends - middle) * 0.5, last
    return result


def _both_ways(line: Callable[..., Sequence[Value]], square: Sequence[Sequence[Value]]) -> list[Value]:
    """Transforms the rows and then the columns. The result is flat, row by row."""
    columns = [line(*column) for column in zip(*(line(*row) for row in square), strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


class Patches:
    """The transforms of a task's patches, and its epilogue, whichever arithmetic multiplies in between."""

    part: Partition

    def __init__(self, b: Task, unit: Unit, tile: Tile, block: int, staged: int) -> None:
        """A task has up to `block` patches, and `inputs` holds the transforms of `staged` ones."""
        product = unit.producer
        assert isinstance(product, Contraction)
        self.b, self.unit, self.product, self.register_tile, self.block = b, unit, product, tile, block
        self.tile = tile = tile.widened(min(int(product.columns) // PANEL, _MOST_PANELS))
        *images, self.height, self.width = product.rows
        self.grid = (*images, ceildiv(self.height, 2), ceildiv(self.width, 2))
        self.patches, self.channels = symbolic.product(self.grid), int(product.depth[-1])
        # An odd number of cache lines between rows, and between places, spreads them over the sets.
        self.input_row = (math.ceil(self.channels / PANEL) | 1) * PANEL
        self.input_place: Size = (staged | 1) * self.input_row
        self.sums_place = block * tile.columns + PANEL
        self.sums = b.scratch(F32, PLACES * self.sums_place)
        self.results = b.scratch(F32, 4 * tile.columns)
        self.inputs = b.scratch(F32, PLACES * (staged | 1) * self.input_row)

    def _corner(self, slot: Expr) -> Index:
        """The index of a patch's first result, without its column."""
        patch = self.b.named(self.part.rows.first + slot, self.patches)
        *images, down, across = (
            self.b.named(i, n) for i, n in zip(unflatten(patch, self.grid), self.grid, strict=True)
        )
        return (*self.part.batch, *images, 2 * down, 2 * across)

    def _neighbour(self, corner: Index, down: Size, across: Size) -> Index:
        """Past an odd edge, this repeats the last result, which is then not stored."""
        *outer, top, left = corner
        return (*outer, minimum(top + down, self.height - 1), minimum(left + across, self.width - 1))

    def transform_inputs(self, slot: Expr, staged: Expr) -> Value:
        """Gives whether the patch has a value that is too large for the transforms."""
        b, corner = self.b, self._corner(slot)
        is_huge = b.variable(b.constant(False, DType.bool), b.width)

        def transform(channel: Expr) -> None:
            square = [
                [
                    self.product.lhs.load(b, (*self._neighbour(corner, i // 3, j // 3), min(i, 2), min(j, 2), channel))
                    for j in range(4)
                ]
                for i in range(4)
            ]
            peak = b.constant(0, F32)
            for value in itertools.chain(*square):
                peak = b.select(abs(value) > peak, abs(value), peak)  # a NaN spreads just as in the plain sum
            is_huge.set(is_huge.get() | b.where_running(peak > _LARGEST, False))
            for place, value in enumerate(_both_ways(lambda p, q, r, s: (p - r, q + r, r - q, q - s), square)):
                b.store(self.inputs, place * self.input_place + staged * self.input_row + channel, value)

        b.for_each(self.channels, transform)
        return b.any(is_huge.get())

    def transform_sums(self, column_tile: Expr, slot: Expr) -> None:
        b = self.b
        with b.loop(self.part.width(column_tile) * (PANEL // b.width)) as vector:
            start = slot * self.tile.columns + vector * b.width
            square = [
                [b.load_vector(self.sums, (4 * i + j) * self.sums_place + start, b.width) for j in range(4)]
                for i in range(4)
            ]
            for position, value in enumerate(_both_ways(lambda p, q, r, s: (p + (q + r), q - r - s), square)):
                b.store_vector(self.results, position * self.tile.columns + vector * b.width, value)

    def epilogue(self, column_tile: Expr, slot: Expr) -> None:
        b, first = self.b, column_tile * self.tile.columns
        *outer, top, left = self._corner(slot)
        with (
            b.loop(minimum(top + 2, self.height), top, below=self.height) as row,
            b.loop(minimum(left + 2, self.width), left, below=self.width) as across,
        ):

            def finish(column: Expr) -> None:
                position = 2 * (row - top) + across - left
                value = b.load(self.results, position * self.tile.columns + column - first)
                self.unit.store(b, (*outer, row, across, column), value)

            b.for_each_interleaved(
                epilogue_ways(b, self.unit, self.tile), self.product.columns, finish, first, self.tile.columns
            )


class WinogradKernel(Patches):
    def __init__(self, b: Task, unit: Unit, product: Contraction, transformed: Blob) -> None:
        block = min(_BLOCK_VALUES // int(product.depth[-1]), _MOST_PATCHES)
        super().__init__(b, unit, FMA.tile(b.level, product.columns), block, block)
        self.weights, self.panel_stride = b.parameter(transformed, F32, is_pointer=True), PLACES * self.channels * PANEL

    def build(self) -> Expr:
        """Gives the number of tasks."""
        b = self.b
        self.part = part = Partition.by_columns(
            b, self.product, self.tile, self.patches, self.block, tiles_per_task=None
        )
        # A task with few patches leaves the end of its scratch memory untouched, which then costs nothing.
        self.input_place = b.named((part.rows.count // 2 * 2 + 1) * self.input_row)
        row_offsets = b.scratch(INDEX, self.block)
        has_huge = b.scratch(DType.uint8, self.block)
        with b.loop(part.rows.count) as slot:
            b.store(row_offsets, slot, b.integer(slot * self.input_row))
            b.store(has_huge, slot, b.convert(self.transform_inputs(slot, slot), DType.uint8))
        with part.column_tiles() as column_tile:
            self._multiply(column_tile, part.rows, row_offsets)
            with b.loop(part.rows.count) as slot:
                with b.when(b.load(has_huge, slot).ne(0)), b.rarely("plain_results"):
                    self._plain_results(column_tile, slot)
                with b.otherwise():
                    self.transform_sums(column_tile, slot)
                self.epilogue(column_tile, slot)
        return part.tasks

    def _weights_at(self, column_tile: Expr, place: Size) -> Value:
        offset = self.part.first_panel(column_tile) * self.panel_stride + place * self.channels * PANEL
        return self.b.offset(self.weights, offset)

    def _multiply(self, column_tile: Expr, rows: Rows, row_offsets: Value) -> None:
        b = self.b
        step = b.named(ceildiv(2 * PANEL, rows.tiles))
        with b.loop(PLACES) as place:
            right = Right(self._weights_at(column_tile, place), self.panel_stride)
            is_last = symbolic.equal(place, PLACES - 1)
            next_tile = select(is_last, (column_tile + 1) % self.part.all_column_tiles, column_tile)
            upcoming = self._weights_at(next_tile, select(is_last, 0, place + 1))
            with rows.each_tile() as (number, row, height):
                left = Left(b.offset(self.inputs, place * self.input_place), b.offset(row_offsets, row), self.channels)
                start = b.offset(self.sums, place * self.sums_place + row * self.tile.columns)
                sums = Sums(start, self.tile.columns, accumulate=0)
                ahead = Ahead(b.offset(upcoming, number * (self.channels // 2) * step), self.panel_stride, step)
                with register_tiles(b, self.register_tile, self.part.width(column_tile)) as (panel, width):
                    own = right.from_panel(b, panel), sums.from_panel(b, panel), ahead.from_panel(b, panel)
                    tiles.multiply(b, FMA, self.register_tile, (height, width), left, *own)

    def _plain_results(self, column_tile: Expr, slot: Expr) -> None:
        """Where the transforms would take one infinity from another. The weights are transformed back."""
        b, corner = self.b, self._corner(slot)
        with b.loops((2, 2, self.part.width(column_tile))) as (down, across, panel):
            total = b.variable(b.constant(0, F32), PANEL)
            with b.loop(self.channels) as channel:
                start = panel * self.panel_stride + channel * PANEL
                square = [
                    [b.load_vector(self._weights_at(column_tile, 4 * i + j), start, PANEL) for j in range(4)]
                    for i in range(4)
                ]
                for tap, weight in enumerate(_both_ways(lambda p, q, r, s: (p, q - r, s), square)):
                    value = self.product.lhs.load(b, (*self._neighbour(corner, down, across), *divmod(tap, 3), channel))
                    total.set(b.fma(value, weight, total.get()))
            b.store_vector(self.results, (2 * down + across) * self.tile.columns + panel * PANEL, total.get())
