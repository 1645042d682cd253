"""Drops the copy of a stored tensor into a padding or a concatenation, by storing it there in the first place.

A tensor may be a part of several wholes, and a whole may be a part of another. So tensors are laid out in *frames*, and
to drop a copy is to shift the frame of its source until the two coincide. That is allowed if no two kernels then write
different things to one place. In the end, each frame becomes one buffer.
"""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernels.fusion import Location, Placed
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.layout import long_axes
from castiron.compiler.kernels.procedure import Output
from castiron.compiler.kernels.tensor import Pointwise, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.schedule.memory import typical
from castiron.compiler.schedule.parts import Box, border
from castiron.compiler.schedule.schedule import Run, Schedule, Unit

_MOST_BOXES: Final = 128  # in a frame that moves; an endless chain of concatenations would take quadratic time


@dataclass(eq=False)
class _Frame:
    origins: dict[Tensor, Index]
    written: list[tuple[Box, Hashable]] = field(default_factory=list)  # with a tensor, or with what fills a border


def elide_copies(schedule: Schedule) -> None:
    joined = set(schedule.joined)
    for run in schedule.runs:
        if wholes := [tensor for stage in run.stages for tensor in stage.results if tensor in joined]:
            _Frames(run, movable(run, joined)).merge(wholes)


def movable(run: Run, joined: Collection[Tensor]) -> set[Tensor]:
    """The temporaries that may lie anywhere.

    A procedure may count on the layout of its operands, and the units of one stage hand their results on by name.
    """
    found = {tensor for stage in run.stages for tensor in stage.results}.difference(run.arguments)
    for stage in run.stages:
        found -= set(stage.results).intersection(stage.sources)
        if isinstance(stage.units[0].result, Output) and stage.units[0].result not in joined:
            found -= {*stage.sources, *stage.results}
    return found


class _Frames:
    def __init__(self, run: Run, free: Collection[Tensor]) -> None:
        self._run, self._free = run, free
        self._frames: dict[Tensor, _Frame] = {}
        self._sources: dict[Tensor, Placed] = {}  # of the parts that are copies, with where in it they start
        self._dropped: dict[Tensor, Tensor] = {}

    def merge(self, wholes: Iterable[Tensor]) -> None:
        units = {result: unit for stage in self._run.stages for unit in stage.units for result in unit.results}
        for whole in (each for each in wholes if each in self._free):
            self._add(whole)
            parts = [part.tensor for part in whole.contents]
            self._sources.update({part: found for part in parts if (found := self._copied(units[part], whole))})
            for part in parts:
                if part in self._sources and part not in self._dropped:
                    self._try_to_drop(part)
        for stage in self._run.stages:
            stage.units = [unit for unit in stage.units if unit.result not in self._dropped]
            for unit in stage.units:
                unit.sources = list(dict.fromkeys(self._dropped.get(tensor, tensor) for tensor in unit.sources))
        self._run.stages = [stage for stage in self._run.stages if stage.units]
        for frame in dict.fromkeys(self._frames.values()):
            _allocate(frame)

    def _add(self, whole: Tensor) -> None:
        frame = _Frame({whole: (symbolic.ZERO,) * whole.rank, **{part.tensor: part.origin for part in whole.contents}})
        # The text tells 0.0 from -0.0.
        fill = ("fill", whole.fill if isinstance(whole.fill, Tensor) else repr(whole.fill))
        frame.written += [(box, fill) for box in border(whole)]
        for part in whole.contents:
            # Off the axis of a concatenation, sizes are equal though their expressions may differ.
            shape = tuple(
                size if whole.fill is not None or whole.contents[-1].origin[axis] != 0 else whole.shape[axis]
                for axis, size in enumerate(part.tensor.shape)
            )
            frame.written.append((Box(part.origin, shape), part.tensor))
        self._frames.update(dict.fromkeys(frame.origins, frame))

    def _copied(self, unit: Unit, whole: Tensor) -> Placed | None:
        """If the unit copies a box out of a temporary that could lie in the whole."""
        part = unit.producer
        if part is not unit.result or not isinstance(part, Pointwise):
            return None
        trace = Trace(lambda tensor: tensor not in self._run.stored)
        value = part.element(trace, part.index)
        if list(map(id, trace.reads.values())) != [id(value)] or trace.cost(value):
            return None
        (read,) = trace.reads
        source = read.tensor
        if read.masked or source not in self._free or source.rank != whole.rank:
            return None
        origin = tuple(at - i for at, i in zip(read.index, part.index, strict=True))
        is_alike = (source.dtype, source.memory_type) == (whole.dtype, whole.memory_type)
        if not is_alike or long_axes(source) != [axis for axis in whole.order if source.shape[axis] != 1]:
            return None
        return Placed(source, origin) if all(start.constant is not None for start in origin) else None

    def _frame_of(self, tensor: Tensor) -> _Frame:
        corner = (symbolic.ZERO,) * tensor.rank
        return self._frames.get(tensor) or _Frame({tensor: corner}, [(Box(corner, tensor.shape), tensor)])

    def _shift(self, part: Tensor, other: _Frame) -> Index | None:
        """How far the other frame must move for the part to coincide with its source."""
        source = self._sources.get(part)
        if source is None or source.tensor not in other.origins:
            return None
        axes = zip(self._frames[part].origins[part], other.origins[source.tensor], source.origin, strict=True)
        return tuple(own - theirs - start for own, theirs, start in axes)

    def _try_to_drop(self, part: Tensor) -> None:
        own, other = self._frames[part], self._frame_of(self._sources[part].tensor)
        if own is other or len(other.written) > _MOST_BOXES:
            return
        shift = self._shift(part, other)
        if shift is None or _leader(own).order != _leader(other, own).order:
            return
        copies = {t: box for box, t in own.written if isinstance(t, Tensor) and self._shift(t, other) == shift}
        kept = [(box, content) for box, content in own.written if content not in copies]
        # A source that is copied in full takes the copy's box, whose sizes can be compared with its neighbours'.
        entire: dict[Hashable, Box] = {
            self._sources[t].tensor: box
            for t, box in copies.items()
            if t.shape == self._sources[t].tensor.shape and all(i == 0 for i in self._sources[t].origin)
        }
        moved = [
            (entire.get(content) or Box(_added(box.origin, shift), box.shape), content)
            for box, content in other.written
        ]
        if not all(x == y or _are_apart(a, b) for a, x in kept for b, y in moved):
            return
        if _volume(kept + moved) > _volume(own.written) + _volume(other.written):
            return
        own.written = kept + moved
        own.origins.update({tensor: _added(origin, shift) for tensor, origin in other.origins.items()})
        self._frames.update(dict.fromkeys(other.origins, own))
        self._dropped.update({tensor: self._sources[tensor].tensor for tensor in copies})


def _leader(*frames: _Frame) -> Tensor:
    """A whole, which gives the buffer its type and its order."""
    return next(tensor for frame in frames for tensor in frame.origins if isinstance(tensor, Output))


def _added(a: Index, b: Index) -> Index:
    return tuple(x + y for x, y in zip(a, b, strict=True))


def _are_apart(a: Box, b: Box) -> bool:
    gaps = (start - end for x, y in ((a, b), (b, a)) for start, end in zip(x.origin, y.end, strict=True))
    return any(map(symbolic.is_nonnegative, gaps))


def _bounds(written: Collection[tuple[Box, Hashable]]) -> Box:
    origin = tuple(
        symbolic.minimum(*dict.fromkeys(each)) for each in zip(*(box.origin for box, _ in written), strict=True)
    )
    end = (symbolic.maximum(*dict.fromkeys(each)) for each in zip(*(box.end for box, _ in written), strict=True))
    return Box(origin, tuple(stop - start for start, stop in zip(origin, end, strict=True)))


def _volume(written: Collection[tuple[Box, Hashable]]) -> int:
    return typical(symbolic.product(_bounds(written).shape))


def _allocate(frame: _Frame) -> None:
    whole, bounds = _leader(frame), _bounds(frame.written)
    buffer = whole
    if bounds != Box(frame.origins[whole], whole.shape):
        buffer = Output(whole.dtype, bounds.shape, whole.order)
        buffer.name, buffer.memory_type = f"{whole.name}.buffer", whole.memory_type
    for tensor, origin in frame.origins.items():
        if tensor is not buffer:
            tensor.location = Location.at(
                buffer, tuple(i - start for i, start in zip(origin, bounds.origin, strict=True))
            )
