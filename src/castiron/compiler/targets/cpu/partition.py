"""Cuts a product into tasks, each a block of rows by a few tiles of columns."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.indexing import unflatten
from castiron.compiler.schedule.commands import THREADS
from castiron.compiler.symbolic import Expr, Size, ceildiv, maximum, minimum, select
from castiron.compiler.targets.cpu.micro_kernels import Tile
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.panels import PANEL

_TASKS_PER_THREAD: Final = 2  # so that a thread which is held up leaves a task to the others


class Rows:
    """One task's rows, in tiles whose heights differ by at most one, since a short tile is slow."""

    def __init__(self, b: Task, first: Expr, count: Expr, tallest: int) -> None:
        self._b, self._tallest = b, tallest
        self.first, self.count = first, count
        self.tiles = b.named(ceildiv(count, tallest))
        self._short, self._taller = b.named(count // self.tiles), b.named(count % self.tiles)

    @contextmanager
    def each_tile(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """A loop that gives each tile's number, first row within the task's, and height."""
        with self._b.loop(self.tiles) as number:
            row = self._b.named(number * self._short + minimum(number, self._taller))
            yield number, row, self._b.named(self._short + symbolic.less(number, self._taller), self._tallest + 1)


class Partition:
    """The rows and the tiles of columns of one task, where each batch is cut into so many blocks of both."""

    def __init__(
        self, b: Task, product: Contraction, tile: Tile, rows: Expr, row_blocks: Expr, column_blocks: Expr
    ) -> None:
        self._b, self._tile, batches = b, tile, symbolic.product(product.batch)
        self._panels = ceildiv(product.columns, PANEL)
        self.all_column_tiles = ceildiv(product.columns, tile.columns)
        self.tasks = batches * row_blocks * column_blocks
        self.batch_number, down, across = unflatten(b.number, (batches, row_blocks, column_blocks))
        self.batch = unflatten(self.batch_number, product.batch)
        first, stop = (b.named((down + i) * rows // row_blocks) for i in (0, 1))
        self.rows = Rows(b, first, rows if row_blocks == 1 else b.named(stop - first), tile.rows)
        self.first_tile, self.stop_tile = (
            b.named((across + i) * self.all_column_tiles // column_blocks) for i in (0, 1)
        )

    @staticmethod
    def by_columns(
        b: Task, product: Contraction, tile: Tile, rows: Expr, row_block: int, tiles_per_task: Size | None
    ) -> "Partition":
        """Cuts the columns first, so that tasks share no large weights. None exceeds the given rows or tiles."""
        tiles, batches = ceildiv(product.columns, tile.columns), symbolic.product(product.batch)
        wanted, row_blocks = THREADS.expr * _TASKS_PER_THREAD, ceildiv(rows, row_block)
        # If the activations outweigh the weights, each thread keeps the rows that it had in the kernel before.
        is_tall = symbolic.at_least(rows, minimum(symbolic.product(product.depth), product.columns))
        shared_out = minimum(_for_all_threads(row_blocks), rows // (4 * tile.rows))
        row_blocks = select(is_tall, maximum(row_blocks, shared_out), row_blocks)
        others = maximum(batches * row_blocks, 1)
        column_blocks = maximum(
            1 if tiles_per_task is None else ceildiv(tiles, tiles_per_task), ceildiv(wanted, others)
        )
        column_blocks = minimum(
            select(symbolic.less(others, wanted), _for_all_threads(column_blocks), column_blocks), tiles
        )
        # If the columns run out, the rows are cut further, but never so far that a few tiles no longer share a panel.
        more_rows = minimum(ceildiv(wanted, maximum(batches * column_blocks, 1)), rows // (4 * tile.rows))
        return Partition(b, product, tile, rows, maximum(row_blocks, more_rows), column_blocks)

    @staticmethod
    def by_rows(b: Task, product: Contraction, tile: Tile, rows: Expr, row_block: int, fewest: int) -> "Partition":
        """Cuts the rows first, down to `fewest`, where each task must convert its own before it multiplies."""
        batches, needed = symbolic.product(product.batch), ceildiv(rows, row_block)
        row_blocks = maximum(minimum(_for_all_threads(needed), rows // fewest), needed)
        others = maximum(batches * row_blocks, 1)
        is_even = symbolic.any_of((symbolic.equal(others % THREADS.expr, 0), symbolic.less(4 * THREADS.expr, others)))
        column_blocks = select(is_even, 1, maximum(THREADS.expr // others, 2))
        return Partition(
            b, product, tile, rows, row_blocks, minimum(column_blocks, ceildiv(product.columns, tile.columns))
        )

    def column_tiles(self) -> AbstractContextManager[Expr]:
        """A loop over this task's."""
        return self._b.loop(self.stop_tile, self.first_tile, below=self.all_column_tiles)

    def width(self, column_tile: Expr) -> Expr:
        """In panels."""
        last = (self._panels - 1) % self._tile.panels + 1
        return select(symbolic.equal(column_tile, self.all_column_tiles - 1), last, self._tile.panels)

    def first_panel(self, column_tile: Expr) -> Expr:
        """Among those of all batches."""
        return self.batch_number * self._panels + column_tile * self._tile.panels


def _for_all_threads(count: Expr) -> Expr:
    """With few tasks, one left over would keep all threads but one waiting."""
    return ceildiv(count, THREADS.expr) * THREADS.expr
