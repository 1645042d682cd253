"""The CPU schedule of a long sum with few results, such as a global pool, in two kernels.

Threads share out the terms, so each reads in order what it has just written. The blocks are those in which one kernel
would add the terms up.
"""

from collections.abc import Collection
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index, unflatten
from castiron.compiler.kernels.layout import full_index, long_shape
from castiron.compiler.kernels.procedure import Output
from castiron.compiler.kernels.tensor import Reduction, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.schedule.schedule import Unit
from castiron.compiler.symbolic import Expr, ceildiv, minimum
from castiron.compiler.targets.cpu.accesses import MOST_WAYS
from castiron.compiler.targets.cpu.loops import SUM_BLOCK, Axes, elementwise, spread
from castiron.compiler.targets.cpu.task import Task

_MOST_COLUMNS: Final = 2048  # a task takes all of them, so with more, cutting the columns gives more tasks


def temporary_for(unit: Unit, stored: Collection[Tensor]) -> Output | None:
    """For the sum of each block of terms, if this is a long sum that reads each element of a tensor once."""
    reduction = unit.producer
    assert isinstance(reduction, Reduction)
    terms, shape = symbolic.product(reduction.extents), long_shape(reduction)
    if reduction.combiner != "sum" or reduction.dtype.kind != "f" or terms.high <= 2 * SUM_BLOCK or not shape:
        return None
    if shape[-1].high > _MOST_COLUMNS:
        return None
    trace = Trace(lambda tensor: tensor not in stored)
    reduction.term(trace, reduction.index, reduction.position)
    if not any(read.tensor.size == reduction.size * terms for read in trace.reads):
        return None
    axes = Axes(KernelBuilder(1, stored), reduction.extents, lambda b, at: reduction.term(b, reduction.index, at))
    return (
        Output(reduction.dtype, (*shape[:-1], ceildiv(terms, SUM_BLOCK), shape[-1])) if len(axes.extents) == 1 else None
    )


def sum_blocks(b: Task, unit: Unit, sums: Output) -> Expr:
    reduction = unit.producer
    assert isinstance(reduction, Reduction)
    terms = symbolic.product(reduction.extents)

    def body(b: KernelBuilder, at: Index) -> None:
        index, first = full_index(reduction, (*at[:-2], at[-1])), at[-2] * SUM_BLOCK
        total = b.variable(reduction.identity(b))
        with b.loop(minimum(first + SUM_BLOCK, terms), first, below=terms) as i:
            total.set(reduction.combine(total.get(), reduction.term(b, index, unflatten(i, reduction.extents))))
        sums.store(b, at, total.get())

    *rows, length = sums.shape

    def run(row: Index) -> None:
        b.for_each_interleaved(MOST_WAYS, length, lambda i: body(b, (*row, i)))

    return spread(b, b.number, rows, length * SUM_BLOCK, run)


def add_blocks(b: Task, unit: Unit, sums: Output) -> Expr:
    def body(b: KernelBuilder, long_index: Index) -> None:
        total = b.variable(b.constant(0, sums.dtype))
        with b.loop(sums.shape[-2]) as block:
            total.set(total.get() + sums.load(b, (*long_index[:-1], block, long_index[-1])))
        unit.store(b, full_index(unit.producer, long_index), total.get())

    return elementwise(b, long_shape(unit.producer), body, sums.shape[-2])
