"""Lets the parts of a concatenation, and the inside of a padding, be written straight into their places.

Each part becomes a tensor of its own that lies in the whole, and so can be the epilogue of the kernel that makes it.
All that is left to do for the whole is to fill its border.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder, Location, Placed, Read, ancestry
from castiron.compiler.kernels.indexing import Index, Shape, any_index, unflatten
from castiron.compiler.kernels.procedure import Output, Phase, Procedure
from castiron.compiler.kernels.tensor import External, Pointwise, Tensor
from castiron.compiler.schedule.schedule import Schedule
from castiron.compiler.schedule.storage import choose_storage, temporary_type

_SMALLEST: Final = 2048  # elements; copying fewer takes less time than starting another kernel
_SHORTEST_RUN: Final = 16  # neighbours in memory that belong to one part; fewer would be stored one by one
_MOST_PARTS: Final = 64  # `elide_copies` compares each with all others


@dataclass(frozen=True)
class Box:
    origin: Index
    shape: Shape

    @property
    def end(self) -> Index:
        return tuple(start + size for start, size in zip(self.origin, self.shape, strict=True))


def write_parts_in_place(schedule: Schedule) -> None:
    """It needs to know which wholes are stored, and storage is then chosen again for their parts."""
    if not schedule.fuses:
        return
    homes, stored = schedule.homes, schedule.stored
    orders = {t: t.order for t in stored if t.contents and t not in schedule.slots and _reads_a_result(t, schedule)}
    before, after = defaultdict[Tensor, list[Tensor]](list), defaultdict[Tensor, list[Tensor]](list)
    for tensor in reversed(list(homes)):
        if tensor not in orders or not _is_worth_cutting(tensor, orders[tensor], schedule):
            continue
        sources = [each.tensor for each in tensor.contents]
        for source in sources:
            if source.contents and source not in stored:  # such as a concatenation that is padded
                orders.setdefault(source, orders[tensor])
        whole = _joined(tensor, orders[tensor])
        schedule.joined.insert(0, whole)
        before[tensor] += [whole] * (whole is not tensor)
        for source, part in zip(sources, whole.contents, strict=True):
            after[source].append(part.tensor)
            homes[part.tensor] = homes[tensor]
        homes[whole] = homes[tensor]
    if schedule.joined:
        made = {each for group in (*before.values(), *after.values()) for each in group}
        # A part is computed as early as it was before, while its own sources are still in cache.
        schedule.homes = {each: homes[each] for t in homes if t not in made for each in (*before[t], t, *after[t])}
        choose_storage(schedule)


def _reads_a_result(tensor: Tensor, schedule: Schedule) -> bool:
    """Inputs and constants have to be copied anyway, which one kernel can do for all of them."""
    reached = ancestry((read.tensor for read in tensor.reads), lambda each: each not in schedule.stored)
    return any(x in schedule.stored and x.constant_size is None and not isinstance(x, External) for x in reached)


def _is_worth_cutting(tensor: Tensor, order: tuple[int, ...], schedule: Schedule) -> bool:
    if tensor.size.high < _SMALLEST or len(tensor.contents) > _MOST_PARTS or tensor.constant_size is not None:
        return False
    return all(
        x in schedule.homes
        and symbolic.product(x.shape[axis] for axis in order[_last_cut(tensor, x, order) :]).high >= _SHORTEST_RUN
        for x in (part.tensor for part in tensor.contents)
    )


def _last_cut(whole: Tensor, part: Tensor, order: tuple[int, ...]) -> int:
    """The place in the order of the innermost axis along which the part is shorter."""
    return max((place for place, axis in enumerate(order) if part.shape[axis] != whole.shape[axis]), default=0)


def _joined(tensor: Tensor, order: tuple[int, ...]) -> Output:
    """An index function becomes a view of the result."""
    whole = tensor if isinstance(tensor, Output) else Output(tensor.dtype, tensor.shape, order)
    parts = []
    for number, part in enumerate(tensor.contents):
        piece = views.copy(part.tensor, order)
        piece.name, piece.source, piece.constant_size = f"{tensor.name}.part{number}", tensor.source, None
        piece.location = Location.at(whole, part.origin)
        parts.append(Placed(piece, part.origin))
    whole.contents, whole.fill = tuple(parts), tensor.fill
    Procedure([whole], *_border_phases(whole))
    whole.reads += tuple(Read(each.tensor, any_index(each.tensor.shape), masked=False, nested=True) for each in parts)
    if isinstance(tensor, Pointwise):
        whole.name, whole.source = f"{tensor.name}.whole", tensor.source
        whole.memory_type = temporary_type(tensor.dtype)
        tensor.define(whole.load)
    return whole


def border(whole: Tensor) -> list[Box]:
    """What surrounds a padded part, in boxes that do not overlap."""
    if whole.fill is None:
        return []
    (part,) = whole.contents
    inside, boxes = Box(part.origin, part.tensor.shape), []
    origin, shape = [symbolic.ZERO] * whole.rank, list(whole.shape)
    for axis in whole.order:
        for start, stop in ((symbolic.ZERO, inside.origin[axis]), (inside.end[axis], whole.shape[axis])):
            origin[axis], shape[axis] = start, stop - start
            boxes += [Box(tuple(origin), tuple(shape))] * (start != stop)
        origin[axis], shape[axis] = inside.origin[axis], inside.shape[axis]
    return boxes


def _border_phases(whole: Output) -> Iterator[Phase]:
    """One phase for all boxes. It counts their rows, which are the axes after the last one that is padded."""
    boxes, fill = border(whole), whole.fill
    if not boxes or fill is None:
        return
    split = 1 + _last_cut(whole, whole.contents[0].tensor, whole.order)
    outer, inner = whole.order[:split], whole.order[split:]
    counts = [symbolic.product(box.shape[axis] for axis in outer) for box in boxes]

    def body(b: KernelBuilder, position: Index) -> None:
        row, first, chosen = position[0], symbolic.ZERO, [b.integer(0)] * len(outer)
        for box, count in zip(boxes, counts, strict=True):
            within = unflatten(row - first, [box.shape[axis] for axis in outer])
            places = [b.integer(box.origin[axis] + i) for axis, i in zip(outer, within, strict=True)]
            is_here = b.computed(b.condition(symbolic.at_least(row, first)))
            chosen = [b.select(is_here, new, old) for new, old in zip(places, chosen, strict=True)]
            first += count
        at = {axis: b.index(b.computed(i), below=whole.shape[axis]) for axis, i in zip(outer, chosen, strict=True)}
        at.update(zip(inner, position[1:], strict=True))
        whole.store(b, [at[axis] for axis in range(whole.rank)], views.fill_value(b, fill, whole.dtype))

    yield Phase([symbolic.total(counts), *(whole.shape[axis] for axis in inner)], body, is_light=True)
