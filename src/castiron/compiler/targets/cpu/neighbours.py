"""The CPU schedule of reductions whose neighbouring results share operands.

Those are windows that overlap, as in a depthwise convolution, and products of types that have no tiles.
"""

from collections.abc import Collection, Sequence
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.layout import full_index, long_axes, long_shape
from castiron.compiler.kernels.tensor import Reduction, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.schedule.schedule import Unit
from castiron.compiler.symbolic import Expr, Size, ceildiv, expr, minimum
from castiron.compiler.targets.cpu import prefetch
from castiron.compiler.targets.cpu.loops import spread
from castiron.compiler.targets.cpu.task import Task
from castiron.format.dtypes import DType

_LONGEST_FLOAT32_SUM: Final = 1024  # longer ones are added up in blocks, to bound their rounding error
_AT_ONCE: Final = 8
_WIDE_AT_ONCE: Final = 6  # of 64-bit sums, each of which takes two of as few as 16 registers
_LONGEST_UNROLLED: Final = 9


def applies(reduction: Reduction, stored: Collection[Tensor]) -> bool:
    axes, terms = long_axes(reduction), symbolic.product(reduction.extents)
    if len(axes) < 2 or terms.high < 3 or (reduction.dtype is DType.float32 and terms.high > _LONGEST_FLOAT32_SUM):
        return False
    trace = Trace(lambda tensor: tensor not in stored)
    term = reduction.term(trace, reduction.index, reduction.position)
    place, tap = reduction.index[axes[-2]].symbols, reduction.position[-1].symbols
    slides = any(place <= i.symbols and tap <= i.symbols for read in trace.reads for i in read.index)
    shares = any(all(place.isdisjoint(i.symbols) for i in read.index) for read in trace.reads)
    is_plain = trace.cost(term) - sum(each.op == "convert" for each in trace.body) <= 1
    return (slides or shares) and is_plain and not any(read.masked for read in trace.reads)


def across_neighbours(b: Task, unit: Unit) -> Expr:
    """Several results at once share their loads, and their sums do not wait for one another."""
    reduction = unit.producer
    assert isinstance(reduction, Reduction)
    *outer, width, channels = long_shape(reduction)
    *outer_taps, taps = reduction.extents
    is_unrolled = taps.constant is not None and taps.constant <= _LONGEST_UNROLLED
    at_once = _AT_ONCE if reduction.dtype.bits < 64 else _WIDE_AT_ONCE
    results = b.scratch(reduction.dtype, at_once * b.width)

    def accumulate(indices: Sequence[Index], first_slot: Size) -> None:
        totals = [b.variable(reduction.identity(b), b.width) for _ in indices]
        with b.loops(outer_taps if is_unrolled else reduction.extents) as counters:
            for position in [(*counters, expr(tap)) for tap in range(int(taps))] if is_unrolled else [counters]:
                for index, total in zip(indices, totals, strict=True):
                    total.set(reduction.combine(total.get(), reduction.term(b, index, position)))
        for slot, total in enumerate(totals):
            b.store_vector(results, (first_slot + slot) * b.width, total.get())

    def newest(b: KernelBuilder, long_index: Index) -> None:
        """The part of a window that no earlier one has, and the result."""
        index = full_index(reduction, long_index)
        unit.store(b, index, reduction.term(b, index, tuple(size - 1 for size in reduction.extents)))

    def run(block: Index) -> None:
        first = block[-1] * at_once
        stop = minimum(first + at_once, width)
        is_whole = symbolic.at_least(width, first + at_once)

        def vectors(channel: Expr) -> None:
            def at(place: Expr) -> Index:
                return full_index(reduction, (*block[:-1], place, channel))

            with b.when(is_whole):
                accumulate([at(first + slot) for slot in range(at_once)], 0)
            with b.otherwise(), b.loop(stop, first, below=width) as place:
                accumulate([at(place)], place - first)
            with b.loop(stop, first, below=width) as place:
                unit.store(b, at(place), b.load_vector(results, (place - first) * b.width, b.width))

        with b.loop(first + 2 * at_once, first + at_once) as place:
            prefetch.fetch_row(b, long_shape(reduction), newest, (*block[:-1], place, symbolic.ZERO), channels)
        b.for_each(channels, vectors)

    work = at_once * channels * symbolic.product(reduction.extents) // 4
    return spread(b, b.number, (*outer, ceildiv(width, at_once)), work, run)
