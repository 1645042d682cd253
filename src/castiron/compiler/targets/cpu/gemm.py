"""The CPU schedule of a Contraction. A task has a block of rows and a few tiles of columns:

    for each block of the depth:
        for each tile of columns:
            for each tile of rows:
                sums += left[rows, block] @ right[block, columns], and after the last block, the epilogue

The left operand is read where it is, through a table of row offsets,
so a convolution needs no im2col buffer. While one block of weights is in use, the next is being fetched.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index, any_index, unflatten
from castiron.compiler.schedule.schedule import Unit
from castiron.compiler.symbolic import Expr, ceildiv, select
from castiron.compiler.targets.cpu import prefetch, tiles, transposes
from castiron.compiler.targets.cpu.accesses import Accesses
from castiron.compiler.targets.cpu.depth import Depth, DepthBlock, in_place
from castiron.compiler.targets.cpu.micro_kernels import MicroKernel, Tile, choose_micro_kernel
from castiron.compiler.targets.cpu.partition import Partition, Rows
from castiron.compiler.targets.cpu.row_indices import RowIndices
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.cpu.tiles import Ahead, Left, Sums, register_tiles
from castiron.compiler.targets.panels import F32, PANEL, Packing, Right, widened_steps
from castiron.format.dtypes import DType

# One block of the left operand and the task's sums then share the second cache.
ROW_BLOCK: Final = 240
_COLUMN_BLOCK: Final = 192
_WIDE_TILE_BYTES: Final = 50 << 10  # of weights, which then mostly stay in the first cache


class Gemm:
    """What every schedule of a product has: its rows, its left operand and its epilogue."""

    part: Partition

    def __init__(self, b: Task, unit: Unit, micro: MicroKernel) -> None:
        product = unit.producer
        assert isinstance(product, Contraction)
        self.b, self.unit, self.product, self.micro = b, unit, product, micro
        self.rows, self.true_depth = symbolic.product(product.rows), symbolic.product(product.depth)
        self.tile = self.register_tile = micro.tile(b.level, product.columns)

    def widen_tile(self, panel_bytes: Expr) -> None:
        """Lets a row tile go past several panels before its epilogue, which gains from longer runs of columns."""
        self.tile = self.tile.widened(
            min(_WIDE_TILE_BYTES // max(panel_bytes.high, 1), self.product.columns.low // PANEL)
        )

    def begin(self, part: Partition) -> Partition:
        """Takes the task's share, which has at most ROW_BLOCK rows."""
        self.part, self._indices = part, RowIndices(self.b, self.unit, part.rows, ROW_BLOCK)
        return part

    def row(self, row: Expr) -> Index:
        return (*self.part.batch, *self._indices.of(row))

    def copy_left(self, copy: Value, stride: int, first: Expr, count: Expr, start: Expr, length: Expr) -> None:
        """Computes a block of a left operand that cannot be read in place."""
        b = self.b
        with b.loop(first + count, first, below=self.rows) as row:
            index = self.row(row)

            def stage(k: Expr) -> None:
                value = self.product.lhs.load(b, (*index, *unflatten(k, self.product.depth)))
                b.store(copy, (row - first) * stride + k - start, value)

            # Bytes that are left over in the last step meet zeros on the right.
            b.for_each(self.true_depth, stage, start, length)

    def _members(self, column_tile: Expr) -> Iterator[tuple[Unit, Expr]]:
        """Each unit that has columns in a tile, in a branch of its own, with where among them the tile starts."""
        members, size = self.unit.members, self.tile.columns
        for start, unit in members:
            first = column_tile * size - start
            meets = symbolic.within(first + size - 1, unit.producer.shape[-1] + size - 1)
            with self.b.when(meets) if len(members) > 1 else nullcontext():
                yield unit, first

    def fetch_for_epilogue(self, first_row: Expr, height: Expr, column_tile: Expr) -> None:
        for unit, first in self._members(column_tile):

            def epilogue(b: KernelBuilder, index: Index, unit: Unit = unit) -> None:
                unit.store(b, index, Value(b, self.product.dtype))

            with self.b.loop(first_row + height, first_row, below=self.rows) as row:
                prefetch.fetch_row(self.b, unit.producer.shape, epilogue, (*self.row(row), first), self.tile.columns)

    def epilogue(self, first_row: Expr, height: Expr, column_tile: Expr, sums: Value, stride: int = 0) -> None:
        """The rows of `sums` are `stride` apart, if that is not the tile's width."""
        for unit, first in self._members(column_tile):
            with self.b.loop(first_row + height, first_row, below=self.rows) as row:
                self._finish_row(unit, self.row(row), first, sums, (row - first_row) * (stride or self.tile.columns))

    def _finish_row(self, unit: Unit, row: Index, first: Expr, sums: Value, offset: Expr) -> None:
        b, low = self.b, symbolic.maximum(first, 0)

        def finish(column: Expr) -> None:
            unit.store(b, (*row, column), b.load(sums, offset + column - first))

        ways = epilogue_ways(b, unit, self.tile)
        b.for_each_interleaved(ways, unit.producer.shape[-1], finish, low, first + self.tile.columns - low)


class GemmKernel(Gemm):
    block_steps = 384  # so that a block of one panel stays in the first cache while the rows go past it

    def __init__(self, b: Task, unit: Unit, weights: Blob | None) -> None:
        is_bytes = unit.producer.dtype is DType.int32
        super().__init__(b, unit, choose_micro_kernel(b.level, DType.uint8 if is_bytes else F32))
        self.total_depth = ceildiv(self.true_depth, self.micro.depth) * self.micro.depth
        self.block_depth = self.block_steps * self.micro.depth
        self.widen_tile(symbolic.minimum(self.total_depth // self.micro.depth, self.block_steps) * PANEL * 4)
        self.tiles_per_task = max(_COLUMN_BLOCK // self.tile.columns, 1)
        self.weights: Right | None = None
        self.streams = symbolic.ZERO  # whether one tile holds all the rows, so that each weight is used just once
        packing = self.micro.right if weights is None else Packing[weights.dtype.name]
        if weights is not None:
            pointer = b.parameter(weights, self.micro.accumulator, is_pointer=True)
            self.weights = Right(pointer, self.total_depth * packing.words, packing)
            # Whole images that each have more rows than a tile never do, which spares a routine.
            if math.gcd(*(factor for _, factor in self.rows.terms)) <= self.register_tile.rows:
                self.streams = symbolic.at_least(self.register_tile.rows, self.rows)
        self.in_place = in_place(self.product, b.stored, self.micro.left, PANEL // packing.words)
        self.depth = Depth(
            self.in_place.axes if self.in_place else [(self.total_depth, symbolic.ONE)], self.block_depth
        )
        self._copied_row = (self.block_steps + PANEL) * self.micro.depth  # the rows fall into different cache sets

    def build(self) -> Expr:
        """Gives the number of tasks."""
        b, tile = self.b, self.tile
        most_tiles = select(self.streams, 1, self.tiles_per_task)
        part = self.begin(Partition.by_columns(b, self.product, tile, self.rows, ROW_BLOCK, most_tiles))
        row_offsets = self._row_offsets(part.rows)
        all_sums = b.scratch(self.micro.accumulator, self.tiles_per_task * ROW_BLOCK * tile.columns)
        with b.loop(self.depth.blocks) as number:
            block, is_last = self.depth.block(number), symbolic.equal(number, self.depth.blocks - 1)
            left = Left(self._left(block, part.rows), row_offsets, block.length, block.segments, block.segment_stride)
            self.prepare_left(left, part.rows.count)
            with part.column_tiles() as column_tile:
                right, width = self._right(column_tile, block), part.width(column_tile)
                self.prepare_right(right, width, block.size)
                upcoming = self._upcoming(column_tile, block, is_last)
                with part.rows.each_tile() as (row_tile, row, height):
                    # Sums that are finished at once can all use the same few lines of cache.
                    place = 0 if self.depth.blocks == 1 else (column_tile - part.first_tile) * ROW_BLOCK + row
                    sums = Sums(b.offset(all_sums, place * tile.columns), tile.columns, accumulate=number)
                    pairs_done = row_tile * (block.size // (2 * self.micro.depth))
                    ahead = upcoming and replace(upcoming, panels=b.offset(upcoming.panels, pairs_done * upcoming.step))
                    own = replace(left, rows=b.offset(row_offsets, row))
                    self._fetch_activations(left, column_tile, row, height, is_last)
                    if self.streams != 0 and ahead is not None:
                        with b.when(self.streams):
                            stored, urgent = self._weights_at(column_tile, block.start), replace(ahead, is_urgent=True)
                            self.multiply_in_registers((height, width), own, stored, sums, urgent)
                    if self.streams != 1:
                        with b.when(1 - self.streams):
                            self.multiply(row, (height, width), own, right, sums, ahead)
                    with b.when(is_last):
                        self.epilogue(part.rows.first + row, height, column_tile, sums.start)
        return part.tasks

    def prepare_left(self, left: Left, rows: Expr) -> None:
        """A matrix unit brings each block of the left operand into its own form here."""

    def prepare_right(self, right: Right, width: Expr, depth: Expr) -> None:
        """A matrix unit brings each block of the right operand into its own form here."""

    def multiply(
        self, row: Expr, size: tuple[Expr, Expr], left: Left, right: Right, sums: Sums, ahead: Ahead | None
    ) -> None:
        """One tile, which starts at this row of the task's."""
        self.multiply_in_registers(size, left, right, sums, ahead)

    def multiply_in_registers(
        self, size: tuple[Expr, Expr], left: Left, right: Right, sums: Sums, ahead: Ahead | None
    ) -> None:
        b = self.b
        with register_tiles(b, self.register_tile, size[1]) as (panel, width):
            own = right.from_panel(b, panel), sums.from_panel(b, panel), ahead and ahead.from_panel(b, panel)
            tiles.multiply(b, self.micro, self.register_tile, (size[0], width), left, *own)

    def _fetch_activations(self, left: Left, column_tile: Expr, row: Expr, height: Expr, is_last: Expr) -> None:
        """The next tile's left operand, and what this one's epilogue needs."""
        b, rows = self.b, self.part.rows
        if self.in_place:
            with (
                b.when(symbolic.equal(column_tile, self.part.first_tile)),
                b.loop(symbolic.minimum(row + height + self.tile.rows, rows.count), row + height) as next_row,
            ):
                # A convolution's earlier segments were read for the line of results above.
                start = b.index(b.load(left.rows, next_row)) + (left.segments - 1) * left.segment_stride
                prefetch.fetch_run(b, left.base, start, left.length)

        with b.when(is_last):
            self.fetch_for_epilogue(rows.first + row, height, column_tile)

    def _row_offsets(self, rows: Rows) -> Value:
        b, first, count = self.b, rows.first, rows.count
        table = b.scratch(INDEX, ROW_BLOCK)
        with b.loop(first + count, first, below=self.rows) as row:
            offset = self.in_place.row_offset(self.row(row)) if self.in_place else (row - first) * self._copied_row
            b.store(table, row - first, b.integer(symbolic.without_remainders(offset)))
        return table

    def _left(self, block: DepthBlock, rows: Rows) -> Value:
        b = self.b
        if self.in_place:
            return b.offset(b.pointer(self.in_place.tensor), block.offset)
        copy = b.scratch(self.micro.left, ROW_BLOCK * self._copied_row)
        source = in_place(self.product, b.stored, self.micro.left, 1) if self.depth.blocks == 1 else None
        if source and source.axes[-1][0].constant:
            with b.loop(rows.first + rows.count, rows.first, below=self.rows) as row:
                source.copy_row(b, self.row(row), b.offset(copy, (row - rows.first) * self._copied_row))
        else:
            self.copy_left(copy, self._copied_row, rows.first, rows.count, block.start, self.depth.piece)
        return copy

    def _weights_at(self, column_tile: Expr, start: Expr) -> Right:
        assert self.weights is not None
        offset = self.part.first_panel(column_tile) * self.weights.stride + start * self.weights.packing.words
        return replace(self.weights, panels=self.b.offset(self.weights.panels, offset))

    def _upcoming(self, column_tile: Expr, block: DepthBlock, is_last: Expr) -> Ahead | None:
        """The next block of weights, whose fetching the row tiles share."""
        if self.weights is None:
            return None
        part, wraps = self.part, symbolic.equal(column_tile + 1, self.part.stop_tile)
        after_wrap = select(is_last, part.stop_tile % part.all_column_tiles, part.first_tile)
        start = select(wraps, select(is_last, 0, block.start + block.size), block.start)
        right = self._weights_at(select(wraps, after_wrap, column_tile + 1), start)
        step = self.b.named(ceildiv(2 * self.micro.depth * right.packing.words, part.rows.tiles))
        return Ahead(right.panels, right.stride, step)

    def _right(self, column_tile: Expr, block: DepthBlock) -> Right:
        """One block of the right operand in the native packing, unless it is streamed."""
        if self.weights and self.weights.packing is self.micro.right:
            return self._weights_at(column_tile, block.start)
        stride = (self.block_steps + 1) * PANEL
        copy = Right(self.b.scratch(self.micro.accumulator, self.tile.panels * stride), stride, self.micro.right)
        fill = self._widen if self.weights else self._transpose_right if self._is_transposed() else self._compute_right
        fill(copy, column_tile, block)
        return copy

    def _widen(self, copy: Right, column_tile: Expr, block: DepthBlock) -> None:
        b, narrow = self.b, self._weights_at(column_tile, block.start)
        with b.when(1 - self.streams), b.loop(self.part.width(column_tile)) as panel, b.loop(block.size // 2) as pair:
            steps = widened_steps(b, narrow.packing, narrow.panels, panel * narrow.stride + pair * PANEL)
            for half, step in enumerate(steps):
                b.store_vector(copy.panels, panel * copy.stride + (2 * pair + half) * PANEL, step)

    def _is_transposed(self) -> bool:
        """Whether the right operand's neighbours in memory are along its depth."""
        index, trace = any_index(self.product.rhs.shape), Accesses(self.b)
        self.product.rhs.load(trace, index)
        is_matrix = self.micro.right is Packing.float32 and len(self.product.depth) == 1 and 0 not in index[-2:]
        return is_matrix and trace.strided(index[-2]) < trace.strided(index[-1])

    def _transpose_right(self, copy: Right, column_tile: Expr, block: DepthBlock) -> None:
        b, shape = self.b, (self.product.columns, self.total_depth)
        with b.loop(self.part.width(column_tile)) as panel, b.loop(ceildiv(block.size, PANEL)) as number:
            corner = ((column_tile * self.tile.panels + panel) * PANEL, (block.start // PANEL + number) * PANEL)
            place = b.offset(copy.panels, panel * copy.stride + number * PANEL * PANEL)
            transposes.square(b, shape, corner, lambda column, step: self._right_word(step, column), place)

    def _compute_right(self, copy: Right, column_tile: Expr, block: DepthBlock) -> None:
        b, columns = self.b, self.product.columns
        first, count, steps = (each // self.micro.depth for each in (block.start, block.size, self.total_depth))
        with b.loop(first + count, first, below=steps) as step:
            if columns % PANEL != 0:  # stale values could be subnormal, and slow
                zeros = b.splat(b.constant(0, self.micro.accumulator), PANEL)
                last_panel = self.part.width(column_tile) - 1
                b.store_vector(copy.panels, last_panel * copy.stride + (step - first) * PANEL, zeros)

            def stage(column: Expr) -> None:
                panel = column // PANEL - column_tile * self.tile.panels
                place = panel * copy.stride + (step - first) * PANEL + column % PANEL
                b.store(copy.panels, place, self._right_word(step, column))

            b.for_each(columns, stage, column_tile * self.tile.columns, self.tile.columns)

    def _right_word(self, step: Expr, column: Expr) -> Value:
        b, product = self.b, self.product

        def at(k: Expr) -> Value:
            return product.rhs.load(b, (*self.part.batch, *unflatten(k, product.depth), column))

        def byte(k: Expr) -> Value:
            value = b.choose(symbolic.less(k, self.true_depth), lambda: at(k), lambda: b.constant(0, DType.int8))
            return b.convert(value, DType.int32) & 0xFF

        if self.micro.right is Packing.float32:
            return at(step)
        return byte(4 * step) | byte(4 * step + 1) << 8 | byte(4 * step + 2) << 16 | byte(4 * step + 3) << 24


def epilogue_ways(b: Task, unit: Unit, tile: Tile) -> int:
    """How many vectors of a tile's row an epilogue interleaves."""
    trace, index = Accesses(b), any_index(unit.producer.shape)
    unit.store(trace, index, Value(trace, unit.producer.dtype))
    # A loop whose length differs from tile to tile is not unrolled, so even a short body gains from longer vectors.
    is_ragged = unit.producer.shape[-1].low > tile.columns and unit.producer.shape[-1] % tile.columns != 0
    return math.gcd(trace.ways(index[-1], always=is_ragged), tile.columns // b.width)
