"""The CPU schedule of reductions whose neighbouring results share operands.

Those are windows that overlap, as in a depthwise convolution, and products of types that have no tiles.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.ir import Value, walk
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index, any_index
from castiron.compiler.kernels.layout import full_index, long_axes, long_shape
from castiron.compiler.kernels.tensor import Reduction, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.schedule.schedule import Unit
from castiron.compiler.symbolic import Expr, Size, ceildiv, expr, maximum, minimum
from castiron.compiler.targets.cpu import prefetch
from castiron.compiler.targets.cpu.accesses import Accesses
from castiron.compiler.targets.cpu.loops import spread
from castiron.compiler.targets.cpu.task import Task
from castiron.format.dtypes import DType

_LONGEST_FLOAT32_SUM: Final = 1024  # longer ones are added up in blocks, to bound their rounding error
_AT_ONCE: Final = 8
_WIDE_AT_ONCE: Final = 6  # of 64-bit sums, each of which takes two of as few as 16 registers
_CHANNELS: Final = 192  # whose results wait for their epilogue in the first cache
_LONGEST_UNROLLED: Final = 9
_LONGEST_REPEATED: Final = 12  # instructions of an epilogue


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
    at_once = _AT_ONCE if reduction.dtype.bits < 64 else _WIDE_AT_ONCE
    if width.constant:  # it is cut into even blocks
        at_once = int(ceildiv(width, ceildiv(width, at_once)))
    length, ways = _traced_epilogue(b, unit)

    def newest(b: KernelBuilder, long_index: Index) -> None:
        """The part of a window that no earlier one has, and the result."""
        index = full_index(reduction, long_index)
        unit.store(b, index, reduction.term(b, index, tuple(size - 1 for size in reduction.extents)))

    def run(block: Index) -> None:
        first, is_wide = block[-1] * at_once, symbolic.at_least(width, at_once)
        stop = minimum(first + at_once, width)
        # The last block moves back to be whole, and stores only what the one before it has not.
        start = first if width % at_once == 0 else b.named(maximum(stop - at_once, 0))

        def at(place: Expr, channel: Expr) -> Index:
            return full_index(reduction, (*block[:-1], place, channel))

        def compute(keep: Callable[[Expr, Expr, Value], None], *part: Size) -> None:
            def together(channel: Expr) -> None:
                places = [start + slot for slot in range(at_once)]
                for place, value in zip(places, _totals(b, reduction, [at(x, channel) for x in places]), strict=True):
                    keep(place, channel, value)

            def one_by_one(channel: Expr) -> None:
                with b.loop(width) as place:
                    keep(place, channel, *_totals(b, reduction, [at(place, channel)]))

            for condition, body in ((is_wide, together), (1 - is_wide, one_by_one)):
                if condition != 0:
                    with b.when(condition):
                        b.for_each(channels, body, *part)

        def store(place: Expr, channel: Expr, value: Value) -> None:
            with b.when(symbolic.at_least(place, first)):
                unit.store(b, at(place, channel), value)

        with b.loop(first + 2 * at_once, first + at_once) as place:
            prefetch.fetch_row(b, long_shape(reduction), newest, (*block[:-1], place, symbolic.ZERO), channels)
        if ways == 1 and length <= _LONGEST_REPEATED:
            compute(store)
            return
        # A long epilogue has a loop of its own, which interleaves several vectors of channels.
        results = b.scratch(reduction.dtype, at_once * _CHANNELS)
        with b.loop(ceildiv(channels, _CHANNELS)) as piece:

            def slot(place: Expr, channel: Expr) -> Expr:
                return (place - start - piece) * _CHANNELS + channel

            compute(lambda x, channel, value: b.store(results, slot(x, channel), value), piece * _CHANNELS, _CHANNELS)
            with b.loop(stop, first, below=width) as place:

                def finish(channel: Expr) -> None:
                    unit.store(b, at(place, channel), b.load(results, slot(place, channel)))

                b.for_each_interleaved(ways, channels, finish, piece * _CHANNELS, _CHANNELS)

    work = at_once * channels * symbolic.product(reduction.extents) // 4
    return spread(b, b.number, (*outer, ceildiv(width, at_once)), work, run)


def _totals(b: Task, reduction: Reduction, indices: Sequence[Index]) -> list[Value]:
    *outer_taps, taps = reduction.extents
    is_unrolled = taps.constant is not None and taps.constant <= _LONGEST_UNROLLED
    totals = [b.variable(reduction.identity(b)) for _ in indices]
    with b.loops(outer_taps if is_unrolled else reduction.extents) as counters:
        for position in [(*counters, expr(tap)) for tap in range(int(taps))] if is_unrolled else [counters]:
            for index, total in zip(indices, totals, strict=True):
                total.set(reduction.combine(total.get(), reduction.term(b, index, position)))
    return [total.get() for total in totals]


def _traced_epilogue(b: Task, unit: Unit) -> tuple[int, int]:
    """Its number of instructions, and how many vectors of it are worth interleaving."""
    trace, index = Accesses(b), any_index(unit.producer.shape)
    unit.store(trace, index, Value(trace, unit.producer.dtype))
    return len(list(walk(trace.body))), trace.ways(index[long_axes(unit.producer)[-1]])
