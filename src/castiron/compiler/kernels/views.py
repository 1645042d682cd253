"""Tensors that rearrange others. The shapes that they are given have already been checked."""

from collections.abc import Callable, Sequence

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.fusion import KernelBuilder, Placed
from castiron.compiler.kernels.indexing import Index, flatten, unflatten
from castiron.compiler.kernels.tensor import Pointwise, Tensor
from castiron.compiler.symbolic import Expr, Size, expr
from castiron.format.dtypes import DType


def view(x: Tensor, shape: Sequence[Size], source: Callable[[Index], Sequence[Size]]) -> Tensor:
    return Pointwise(x.dtype, shape, lambda b, index: x.load(b, source(index)))


def copy(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """`x` in memory, with its axes in this order, or row-major."""
    return Pointwise(x.dtype, x.shape, x.load, range(x.rank) if order is None else order)


def filled(dtype: DType, shape: Sequence[Size], number: float) -> Tensor:
    return Pointwise(dtype, shape, lambda b, index: b.constant(number, formats.compute_type(dtype)))


def vector(values: Sequence[Size], dtype: DType = DType.int64, shape: Sequence[int] | None = None) -> Tensor:
    """A small tensor of sizes or conditions."""
    dimensions = [len(values)] if shape is None else shape

    def element(b: KernelBuilder, index: Index) -> Value:
        position, result = flatten(index, dimensions), symbolic.ZERO
        for candidate, value in enumerate(values):
            result = symbolic.select(symbolic.equal(position, candidate), value, result) if candidate else expr(value)
        return b.integer(result, dtype)

    return Pointwise(dtype, dimensions, element)


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    if list(axes) == list(range(x.rank)):
        return x
    return view(x, [x.shape[axis] for axis in axes], lambda index: [index[axes.index(a)] for a in range(x.rank)])


class Reshaped(Pointwise):
    """Remembers its source, so that merging axes and splitting them again divides no index."""

    def __init__(self, original: Tensor, shape: tuple[Expr, ...]) -> None:
        self.original = original
        groups = _matching_groups(original.shape, shape)

        def source(index: Index) -> list[Expr]:
            return [i for old, new in groups for i in unflatten(flatten(index[new], shape[new]), original.shape[old])]

        super().__init__(original.dtype, shape, lambda b, index: original.load(b, source(index)))


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    target = tuple(map(expr, shape))
    if target == x.shape:
        return x
    return reshape(x.original, target) if isinstance(x, Reshaped) else Reshaped(x, target)


def _matching_groups(old: Sequence[Expr], new: Sequence[Expr]) -> list[tuple[slice, slice]]:
    """Runs of axes that hold as many elements on both sides, so that no index is divided needlessly."""
    groups, i, j = [], 0, 0
    while i < len(old) or j < len(new):
        ends = {symbolic.product(new[j:stop]): stop for stop in range(len(new), j, -1)}
        matches = ((stop, ends.get(symbolic.product(old[i:stop]))) for stop in range(i + 1, len(old) + 1))
        a, b = next(((a, b) for a, b in matches if b is not None), (len(old), len(new)))
        groups.append((slice(i, a), slice(j, b)))
        i, j = a, b
    return groups


def broadcast_index(index: Index, shape: Sequence[Expr], source: Sequence[Expr]) -> Index:
    """Where an element of `shape` comes from. A size in doubt gets a stride that is 0 or 1 at run time."""
    skipped = len(shape) - len(source)
    return tuple(
        i if size == full else i * symbolic.unequal(size, 1)
        for i, full, size in zip(index[skipped:], shape[skipped:], source, strict=True)
    )


def broadcast_to(x: Tensor, shape: Sequence[Size]) -> Tensor:
    target = tuple(map(expr, shape))
    return x if target == x.shape else view(x, target, lambda index: broadcast_index(index, target, x.shape))


def pad(
    x: Tensor,
    before: Sequence[Size],
    after: Sequence[Size],
    fill: float | Tensor,
    order: Sequence[int] | None = None,
    shape: Sequence[Size] | None = None,
) -> Tensor:
    """A tensor to fill with has rank 0 and x's type. Where pads may be negative, `shape` has the checked sizes."""

    def element(b: KernelBuilder, index: Index) -> Value:
        source = [i - low for i, low in zip(index, before, strict=True)]
        inside = symbolic.all_of(map(symbolic.within, source, x.shape))
        return b.choose(inside, lambda: x.load(b, source), lambda: fill_value(b, fill, x.dtype))

    sizes = map(symbolic.total, zip(x.shape, before, after, strict=True)) if shape is None else shape
    padded = Pointwise(x.dtype, sizes, element, order)
    if all(expr(width).low >= 0 for width in (*before, *after)):
        padded.contents, padded.fill = (Placed(x, tuple(map(expr, before))),), fill
    return padded


def fill_value(b: KernelBuilder, fill: float | Tensor, dtype: DType) -> Value:
    return fill.load(b, ()) if isinstance(fill, Tensor) else b.constant(fill, formats.compute_type(dtype))


def converted(x: Tensor, dtype: DType) -> Tensor:
    """`x` under another type. Unlike a Cast, this rounds to a narrow type only if the result is stored."""
    if x.dtype is dtype:
        return x
    return Pointwise(dtype, x.shape, lambda b, index: b.convert(x.load(b, index), formats.compute_type(dtype)))
