"""Computes only the slice of a tensor that is read, such as the one token that a classifier looks at.

The slice moves up through whatever works row by row, and stops at a tensor that another reader needs whole.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from castiron.compiler import symbolic
from castiron.compiler.kernels import views
from castiron.compiler.kernels.attention import Attention
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.indexing import Index, Shape
from castiron.compiler.kernels.tensor import Pointwise, Reduction, Tensor
from castiron.compiler.schedule.schedule import Schedule
from castiron.compiler.symbolic import Expr


def narrow(schedule: Schedule) -> None:
    if not schedule.fuses:
        return
    tensors, parts = schedule.needed(lambda tensor: tensor.constant_size is None), dict[Tensor, list[Tensor]]()
    costly: set[Tensor] = set()  # index functions alone gain nothing, since they are computed where they are read
    for tensor in tensors:
        if isinstance(tensor, Contraction | Attention) or any(read.tensor in costly for read in tensor.reads):
            costly.add(tensor)
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in reversed(tensors):
        made = [tensor]
        if tensor in costly and tensor not in schedule.slots and (picked := _picked(tensor, readers[tensor])):
            made = parts[tensor] = _Slice(tensor, picked).replace_for(readers[tensor])
        for reader in made:
            for source in {read.tensor for read in reader.reads}:
                readers[source].append(reader)
    homes = schedule.homes.items()
    schedule.homes = {each: home for tensor, home in homes for each in (tensor, *reversed(parts.get(tensor, ())))}


def _picked(tensor: Tensor, readers: Sequence[Tensor]) -> dict[int, Expr]:
    """The axes along which every reader takes the same one position, which the axis's size alone decides."""
    if not all(isinstance(reader, Pointwise | Reduction) for reader in readers):
        return {}
    indices = [read.index for reader in readers for read in reader.reads if read.tensor is tensor]
    picked = {}
    for axis in _independent_axes(tensor):
        positions, size = {index[axis] for index in indices}, tensor.shape[axis]
        if size != 1 and len(positions) == 1 and (position := positions.pop()).symbols <= size.symbols:
            picked[axis] = position
    return picked


def _independent_axes(tensor: Tensor) -> Sequence[int]:
    if isinstance(tensor, Contraction):
        return range(len(tensor.batch), tensor.rank - 1)
    if isinstance(tensor, Attention):
        return [tensor.rank - 2]
    return range(tensor.rank) if isinstance(tensor, Pointwise | Reduction) else ()


class _Slice:
    def __init__(self, whole: Tensor, picked: Mapping[int, Expr]) -> None:
        self._whole, self._picked = whole, picked

    def replace_for(self, readers: Sequence[Tensor]) -> list[Tensor]:
        """Gives the new tensors, readers first."""
        whole, made = self._whole, self._rebuilt()
        for number, tensor in enumerate(made):
            tensor.name, tensor.source = f"{whole.name}.{number}", whole.source
        part = made[0]
        whole.narrowed = lambda b, index: part.load(b, self._inside(index))
        for reader in readers:
            reader.reads = tuple(
                replace(read, tensor=part, index=self._inside(read.index)) if read.tensor is whole else read
                for read in reader.reads
            )
        return made

    def _shape(self, shape: Shape) -> Shape:
        """A position that turns out to be out of range leaves nothing to compute."""
        return tuple(symbolic.within(self._picked[a], n) if a in self._picked else n for a, n in enumerate(shape))

    def _outside(self, index: Index) -> Index:
        return tuple(self._picked.get(axis, i) for axis, i in enumerate(index))

    def _inside(self, index: Index) -> Index:
        return tuple(symbolic.ZERO if axis in self._picked else i for axis, i in enumerate(index))

    def _rebuilt(self) -> list[Tensor]:
        whole, shape, at = self._whole, self._shape(self._whole.shape), self._outside
        if isinstance(whole, Contraction):
            lhs = views.view(whole.lhs, self._shape(whole.lhs.shape), at)
            return [Contraction(lhs, whole.rhs, len(whole.batch), grouped=not whole.is_row_major), lhs]
        if isinstance(whole, Attention):
            queries = views.view(whole.queries, self._shape(whole.queries.shape), at)
            part = Attention(
                queries,
                whole.keys,
                whole.values,
                lambda b, i, dot: whole.score(b, at(i), dot),
                is_guarded=whole.is_guarded,
            )
            return [part, queries]
        if isinstance(whole, Reduction):
            return [
                Reduction(whole.dtype, shape, whole.extents, whole.combiner, lambda b, i, r: whole.term(b, at(i), r))
            ]
        assert isinstance(whole, Pointwise)
        order = whole.order if whole.is_pinned else None
        return [Pointwise(whole.dtype, shape, lambda b, index: whole.element(b, at(index)), order)]
