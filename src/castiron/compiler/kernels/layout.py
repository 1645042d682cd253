"""The order of a tensor's axes in memory."""

from collections.abc import Sequence

from castiron.compiler import symbolic
from castiron.compiler.kernels.fusion import Read, Tensor
from castiron.compiler.kernels.indexing import Index, Shape
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.symbolic import Expr


def long_axes(tensor: Tensor) -> list[int]:
    """The axes that are not known to be 1, outermost in memory first."""
    return [axis for axis in tensor.order if tensor.shape[axis] != 1]


def long_shape(tensor: Tensor) -> Shape:
    return tuple(tensor.shape[axis] for axis in long_axes(tensor))


def full_index(tensor: Tensor, index: Sequence[Expr]) -> Index:
    """From an index along the long axes."""
    by_axis = dict(zip(long_axes(tensor), index, strict=True))
    return tuple(by_axis.get(axis, symbolic.ZERO) for axis in range(tensor.rank))


def order_after(trace: Trace, index: Index) -> tuple[int, ...]:
    """The layout in which walking a result also walks the fullest of its sources in order."""
    variables = {i.atom: axis for axis, i in enumerate(index) if i != 0}

    def places(read: Read) -> dict[int, tuple[int, int]]:
        """For each axis, the innermost and the outermost of the source's that it moves along."""
        found: dict[int, tuple[int, int]] = {}
        along = [read.index[axis] for axis in read.tensor.order]
        for place, i in enumerate(along):
            for axis in (variables[each] for each in i.symbols if each in variables):
                found[axis] = place, found.get(axis, (place, place))[1]
        if not found:
            return found
        # Axes that pick from the source through a table, as a resizing does, take the place of what they pick.
        picked = next((place for place, i in enumerate(along) if trace.depends_on_data(i)), None)
        return found if picked is None else dict.fromkeys(variables.values(), (picked, picked)) | found

    def fullness(read: Read) -> tuple[int, bool]:
        return len(places(read)), not read.tensor.is_row_major

    place = places(max(trace.reads, key=fullness)) if trace.reads else {}
    # An axis that the source lacks stays where it is.
    moved = iter(sorted(place, key=lambda axis: (place[axis], axis)))
    return tuple(next(moved) if axis in place else axis for axis in range(len(index)))
