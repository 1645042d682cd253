"""Groups stored tensors into stages, each of which a back end turns into one kernel, or a few."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernels.attention import Attention
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.fusion import ancestry
from castiron.compiler.kernels.indexing import Index, Shape, any_index, unflatten
from castiron.compiler.kernels.layout import full_index, long_axes, long_shape
from castiron.compiler.kernels.tensor import External, Pointwise, Reduction, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.schedule.schedule import Schedule, Stage, Unit
from castiron.compiler.symbolic import Expr, Symbol
from castiron.format.dtypes import DType

_LONGEST_LONE_ROW: Final = 1 << 14  # elements; a longer one is worth sharing among threads
_MOST_GROUPED_SOURCES: Final = 128  # a kernel's operands are limited
_FEW_STREAMS: Final = 4  # stores this close together still share their cache lines
_NARROWEST_VECTOR: Final = 8  # terms; fewer would leave most of a vector's lanes idle


def fuse_epilogues(schedule: Schedule) -> None:
    """Makes the units. A product or reduction with one reader runs that on each result, and is no longer stored."""
    stored = schedule.stored
    computed = [t for t in stored if t.constant_size is None and not isinstance(t, External)]
    units = schedule.units = {tensor: Unit(tensor, tensor) for tensor in computed}
    for tensor in reversed(computed):  # of several producers, the last one takes the epilogue
        reader = schedule.sole_readers.get(tensor)
        if not isinstance(tensor, Contraction | Attention | Reduction) or not isinstance(reader, Pointwise):
            continue
        place = reader in units and units[reader].producer is reader and _inverse(tensor, reader, stored)
        if place and (isinstance(tensor, Attention) or not _would_scatter(tensor, reader, place)):
            units[reader] = Unit(tensor, reader, place)
            del units[tensor]
    for tensor in set(computed) - set(units):
        del stored[tensor]
    positions = {tensor: position for position, tensor in enumerate(schedule.homes)}
    for unit in list(units.values()):
        reached = ancestry((read.tensor for read in unit.result.reads), lambda tensor: tensor not in stored)
        reached.sort(key=positions.__getitem__)
        unit.sources = [tensor for tensor in reached if tensor in stored]
        unit.nodes = [*unit.producer.absorbed] if isinstance(unit.producer, Attention) else []
        unit.nodes += [tensor.source for tensor in reached if tensor not in stored] + [unit.result.source]
        for sibling in unit.results:
            stored.setdefault(sibling, stored[unit.result])
            units[sibling] = units.get(unit.results[0], unit)


def _would_scatter(producer: Tensor, reader: Tensor, place: Callable[[Index], Index]) -> bool:
    """Whether neighbouring results would be stored far apart. A kernel of its own transposes them many times faster."""
    axes, index = long_axes(producer), any_index(producer.shape)
    if reader.dtype is not DType.float32 or len(axes) < 2 or producer.shape[axes[-1]].high <= _FEW_STREAMS:
        return False
    last = index[axes[-1]].atom
    assert isinstance(last, Symbol)
    line = reader.offset(place(index)).linear_in(last)
    return line is not None and line[1].high > _FEW_STREAMS


def _inverse(producer: Tensor, reader: Pointwise, stored: Collection[Tensor]) -> Callable[[Index], Index] | None:
    """From an index of `producer` to the one of `reader` that reads it, if they match one to one."""
    trace = Trace(lambda tensor: tensor not in stored)
    reader.element(trace, reader.index)
    reads = [read for read in trace.reads if read.tensor is producer]
    if len(reads) != 1 or reads[0].masked or reads[0].nested or producer.size != reader.size:
        return None
    rest, strides = producer.offset(reads[0].index), {}
    for axis, i in enumerate(reader.index):
        if isinstance(i.atom, Symbol):
            if (line := rest.linear_in(i.atom)) is None:
                return None
            rest, strides[line[1]] = line[0], axis
    axes: list[int] = []
    stride = symbolic.ONE
    while stride in strides:
        axes.insert(0, strides.pop(stride))
        stride *= reader.shape[axes[0]]
    if rest != 0 or len(axes) != len(long_axes(reader)):
        return None
    shape = tuple(reader.shape[axis] for axis in axes)

    def place(index: Index) -> Index:
        same = shape == long_shape(producer)
        found = [index[axis] for axis in long_axes(producer)] if same else unflatten(producer.offset(index), shape)
        by_axis = dict(zip(axes, found, strict=True))
        return tuple(by_axis.get(axis, symbolic.ZERO) for axis in range(reader.rank))

    return place


def runs_along_rows(reduction: Reduction, stored: Collection[Tensor]) -> bool:
    """Whether its terms, rather than its results, are neighbours in memory."""
    trace = Trace(lambda tensor: tensor not in stored)
    reduction.term(trace, reduction.index, reduction.position)
    offsets = [read.tensor.offset(read.index) for read in trace.reads]

    def strided(i: Expr) -> int:
        """How many reads would not be vectors of neighbours."""
        assert isinstance(i.atom, Symbol)
        lines = [offset.linear_in(i.atom) for offset in offsets]
        return sum(line is None or line[1].low < 0 or line[1].high > 1 for line in lines)

    positions, axes = [i for i in reduction.position if i != 0], long_axes(reduction)
    if not positions or not axes:
        return bool(positions)
    if symbolic.product(reduction.extents).high < _NARROWEST_VECTOR:
        return False
    if reduction.extents[-1].high < _NARROWEST_VECTOR and any(
        positions[-1].symbols < i.symbols and i.symbols & reduction.index[axes[-1]].symbols
        for read in trace.reads
        for i in read.index
    ):
        return False  # the rows of a sliding window are too short for a vector
    return strided(positions[-1]) < strided(reduction.index[axes[-1]])


def group_rows(schedule: Schedule) -> None:
    """Joins neighbouring stages that can run row by row, as those of a softmax can, so that a row stays in cache."""
    for run in schedule.runs:
        run.stages = _grouped([stage.units[0] for stage in run.stages], run.stored, fuse=schedule.fuses)


def _grouped(units: Sequence[Unit], stored: Collection[Tensor], *, fuse: bool) -> list[Stage]:
    stages: list[Stage] = []
    for unit in units:
        is_row = isinstance(unit.producer, Reduction) and runs_along_rows(unit.producer, stored)
        rows = long_shape(unit.producer) if is_row else None
        if fuse and stages and (is_row or isinstance(unit.producer, Pointwise)):
            last = stages[-1]
            common = rows if last.rows is None and isinstance(last.units[0].producer, Pointwise) else last.rows
            if common is not None and _are_row_by_row([*last.units, unit], common, stored):
                stages[-1] = Stage([*last.units, unit], common)
                continue
        stages.append(Stage([unit], rows))
    return stages


def _are_row_by_row(units: Sequence[Unit], rows: Shape, stored: Collection[Tensor]) -> bool:
    *earlier, last = units
    results = {unit.result for unit in earlier}
    if results.isdisjoint(last.sources) or sum(len(unit.sources) + 1 for unit in units) > _MOST_GROUPED_SOURCES:
        return False
    lengths = set()
    for unit in units:
        shape = long_shape(unit.producer)
        if shape[: len(rows)] != rows or (isinstance(unit.producer, Reduction) and shape != rows):
            return False
        inner = unit.producer.extents if isinstance(unit.producer, Reduction) else shape[len(rows) :]
        lengths.add(symbolic.product(inner))
    lengths.discard(symbolic.ONE)
    if len(lengths) > 1 or (not rows and any(length.high > _LONGEST_LONE_ROW for length in lengths)):
        return False  # a long unit would lose its threads
    row = any_index(rows)

    def in_row(tensor: Tensor, index: Index) -> bool:
        return tuple(index[axis] for axis in long_axes(tensor)[: len(rows)]) == row

    def index_of(unit: Unit) -> Index:
        return full_index(unit.producer, any_index(long_shape(unit.producer)))

    trace, producer, index = Trace(lambda tensor: tensor not in stored), last.producer, index_of(last)
    assert isinstance(producer, Pointwise | Reduction)
    value = (
        producer.element(trace, index)
        if isinstance(producer, Pointwise)
        else producer.term(trace, index, producer.position)
    )
    last.store(trace, index, value)
    return all(in_row(unit.result, unit.place(index_of(unit))) for unit in earlier) and all(
        in_row(read.tensor, read.index) for read in trace.reads if read.tensor in results
    )
