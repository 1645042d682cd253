"""CPU schedules for reductions that use each element of a matrix once, and so can only be as fast as it is read."""

from collections.abc import Collection
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.layout import full_index, long_axes, long_shape
from castiron.compiler.kernels.tensor import Reduction, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.schedule.commands import THREADS
from castiron.compiler.schedule.schedule import Unit
from castiron.compiler.schedule.stages import runs_along_rows
from castiron.compiler.symbolic import Expr, ceildiv, minimum
from castiron.compiler.targets.cpu import loops
from castiron.compiler.targets.cpu.task import Task
from castiron.format.dtypes import DType

_FEWEST_COLUMNS, _MOST_COLUMNS = 256, 2048  # of a task: long enough to be prefetched, and with totals in the cache
_ROWS: Final = 4  # that are added between a load and a store of the totals
_FEWEST: Final = 32  # rows and columns; a smaller matrix is in the cache, or is read in order anyway
_CHEAP: Final = 3  # instructions for a term


def one_row(product: Contraction) -> Expr:
    """Whether it is a vector times a matrix that is not constant. Tiles would copy that matrix to use it once."""
    if product.dtype is not DType.float32 or product.rhs.constant_size is not None or len(product.depth) != 1:
        return symbolic.ZERO
    return symbolic.all_of(symbolic.equal(size, 1) for size in product.rows)


def vector_product(b: Task, unit: Unit, product: Contraction) -> Expr:
    reduction = product.as_reduction()
    if runs_along_rows(reduction, b.stored):

        def dot(long_index: Index) -> None:
            index = full_index(reduction, long_index)
            unit.store(b, index, loops.reduce_row(b, reduction, index))

        return loops.spread(b, b.number, long_shape(reduction), product.depth[0], dot)
    if runs_down_columns(reduction, b.stored):
        return down_columns(b, unit, reduction)
    return loops.across_results(b, unit, reduction)


def runs_down_columns(reduction: Reduction, stored: Collection[Tensor]) -> bool:
    """Whether there are many cheap terms along one axis, and many results."""
    axes, extents = long_axes(reduction), [size for size in reduction.extents if size != 1]
    if not axes or len(extents) != 1 or min(extents[0].high, reduction.shape[axes[-1]].high) < _FEWEST:
        return False
    trace = Trace(lambda tensor: tensor not in stored)
    return trace.cost(reduction.term(trace, reduction.index, reduction.position)) <= _CHEAP


def down_columns(b: Task, unit: Unit, reduction: Reduction) -> Expr:
    """Reads whole stretches of a few rows, and keeps the totals in the cache where they would not fit the registers."""
    *outer, columns = long_shape(reduction)
    rows = symbolic.product(reduction.extents)
    piece = symbolic.clamp(ceildiv(columns, THREADS.expr * 16), _FEWEST_COLUMNS // 16, _MOST_COLUMNS // 16) * 16
    totals, parts = (b.scratch(reduction.dtype, _MOST_COLUMNS) for _ in range(2))

    def run(block: Index) -> None:
        first = block[-1] * piece

        def at(column: Expr) -> Index:
            return full_index(reduction, (*block[:-1], column))

        def clear(sums: Value) -> None:
            with b.loop(ceildiv(minimum(columns - first, piece), b.width)) as vector:
                b.store_vector(sums, vector * b.width, b.splat(reduction.identity(b), b.width))

        def add_rows(top: Expr, count: int) -> None:
            def add(column: Expr) -> None:
                total = b.load(parts, column - first)
                for row in range(count):
                    position = tuple(symbolic.ZERO if size == 1 else top + row for size in reduction.extents)
                    total = reduction.combine(total, reduction.term(b, at(column), position))
                b.store(parts, column - first, total)

            b.for_each(columns, add, first, piece)

        def add_parts(column: Expr) -> None:
            place = column - first
            b.store(totals, place, reduction.combine(b.load(totals, place), b.load(parts, place)))

        clear(totals)
        with b.loop(ceildiv(rows, loops.SUM_BLOCK)) as number:
            start = number * loops.SUM_BLOCK
            stop = minimum(start + loops.SUM_BLOCK, rows)
            clear(parts)
            with b.loop(stop // _ROWS, start // _ROWS, below=rows // _ROWS) as group:
                add_rows(group * _ROWS, _ROWS)
            if rows % _ROWS != 0:
                with b.loop(stop, stop // _ROWS * _ROWS, below=rows) as row:
                    add_rows(row, 1)
            b.for_each(columns, add_parts, first, piece)
        b.for_each(columns, lambda i: unit.store(b, at(i), b.load(totals, i - first)), first, piece)

    return loops.spread(b, b.number, (*outer, ceildiv(columns, piece)), rows * minimum(columns, piece), run)
