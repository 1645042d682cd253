"""Reading a tensor between its elements, at coordinates that are data."""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.arithmetic import integer_range
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Pointwise, Tensor
from castiron.compiler.ops.registry import lowering
from castiron.compiler.symbolic import Expr, Size
from castiron.format.dtypes import DType

MOST_TAPS: Final = 64
"""How many elements one interpolated value may read, since the reads are unrolled."""

_FARTHEST: Final = 2**30
_MANY_CHANNELS: Final = 8

Tap = tuple[Expr, Value]
"""An index along one axis, and its weight."""


def as_float(b: KernelBuilder, size: Size, dtype: DType) -> Value:
    return b.convert(b.integer(size), dtype)


def to_index(b: KernelBuilder, whole: Value) -> Expr:
    """A whole number as an index. NaN, and what is far outside any tensor, stay far outside."""
    near = b.select(whole > -_FARTHEST, b.select(whole < _FARTHEST, whole, _FARTHEST), -_FARTHEST)
    return b.index(b.convert(near, DType.int32))


def clamped(index: Expr, size: Expr) -> Expr:
    return symbolic.clamp(index, 0, size - 1)


def blend_type(dtype: DType) -> DType:
    """The type in which elements are interpolated."""
    return formats.compute_type(dtype) if dtype.kind == "f" else DType.float32 if dtype.bits < 32 else DType.float64


def saturated(b: KernelBuilder, value: Value, dtype: DType) -> Value:
    """An interpolated value as an element again. Conversion to an integer truncates."""
    if dtype.kind == "f":
        return value
    low, high = integer_range(dtype)
    return b.select(value >= high, high, b.convert(b.maximum(value, low), formats.compute_type(dtype)))


def cubic(distance: Value, sharpness: float) -> Value:
    """Keys's kernel, at a distance that is not negative."""
    b = distance.builder
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = sharpness * (distance - 1) * (distance - 2) * (distance - 2)
    return b.select(distance <= 1, near, b.select(distance >= 2, 0, far))


def taps_around(b: KernelBuilder, at: Value, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(to_index(b, b.apply("rint", at)), b.constant(1, at.dtype))]
    low = b.apply("floor", at)
    first, part = to_index(b, low), at - low
    if mode == "linear":
        return [(first, 1 - part), (first + 1, part)]
    return [(first + step, cubic(abs(part - step), -0.75)) for step in range(-1, 3)]


def interpolate(
    b: KernelBuilder, read: Callable[[Index], Value], sizes: Index | None, axes: Sequence[Sequence[Tap]]
) -> Value:
    """The weighted sum over each choice of one tap for every axis. Those outside `sizes`, if given, add nothing."""
    terms = []
    for corner in itertools.product(*axes):
        index = tuple(i for i, _ in corner)
        inside = b.condition(symbolic.ONE if sizes is None else symbolic.all_of(map(symbolic.within, index, sizes)))
        with b.masked(inside):
            terms.append(b.select(inside, read(index) * reduce(operator.mul, (weight for _, weight in corner)), 0))
    return reduce(operator.add, terms)


def _reflected(index: Expr, size: Expr, *, about_centres: bool) -> Expr:
    period = 2 * size - 2 * about_centres
    place = index % period
    return symbolic.minimum(place, period - place - (not about_centres))


@lowering("GridSample")
def grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    """Up to six spatial axes, or three in cubic mode."""
    node.require_kind("f", grid)
    node.require_rank(x, 3)
    node.require_rank(grid, x.rank, x.rank)
    sizes, rank, dtype = x.shape[2:], x.rank - 2, blend_type(x.dtype)
    node.require_shape(grid, (x.shape[0], *grid.shape[1:-1], rank), "grid")
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding, aligned = node.choice("padding_mode", "zeros", "border", "reflection"), node.attribute("align_corners", 0)
    if {"nearest": 1, "linear": 2, "cubic": 4}[mode] ** rank > MOST_TAPS:
        node.fail(f"{mode} sampling over {rank} spatial axes is not supported")
    if padding != "zeros":
        node.require(symbolic.at_least(symbolic.product(sizes), 1), "the image is empty, so it has no border")
    fold = clamped if padding == "border" else partial(_reflected, about_centres=bool(aligned))
    channels_last = (0, *range(2, x.rank), 1)
    if x.shape[1].high >= _MANY_CHANNELS and x.order != channels_last:
        x = views.copy(x, channels_last)  # so that the lanes of a vector share their taps, and need no gather

    def taps(b: KernelBuilder, index: Index, axis: int) -> list[Tap]:
        unit, size = grid.load(b, (index[0], *index[2:], rank - 1 - axis)), sizes[axis]
        length = as_float(b, size, unit.dtype)
        at = (unit + 1) * 0.5 * (length - 1) if aligned else ((unit + 1) * length - 1) * 0.5
        if padding == "border":  # so that an infinite coordinate still has weights
            at = b.minimum(b.maximum(at, -2), length + 1)
        return [(i if padding == "zeros" else fold(i, size), b.convert(w, dtype)) for i, w in taps_around(b, at, mode)]

    def element(b: KernelBuilder, index: Index) -> Value:
        axes = [taps(b, index, axis) for axis in range(rank)]
        limits = sizes if padding == "zeros" else None
        return saturated(b, interpolate(b, lambda i: b.convert(x.load(b, index[:2] + i), dtype), limits, axes), x.dtype)

    return Pointwise(x.dtype, (*x.shape[:2], *grid.shape[1:-1]), element, x.order)


@lowering("AffineGrid")
def affine_grid(node: Node, theta: Tensor, size: Tensor) -> Tensor:
    node.require_kind("f", theta)
    node.require_rank(theta, 3, 3)
    shape = [node.size(each) for each in node.integers(size)]
    if len(shape) not in (4, 5):
        node.fail(f"size has {len(shape)} values, where 4 or 5 are needed")
    sizes, rank, dtype = shape[2:], len(shape) - 2, formats.compute_type(theta.dtype)
    node.require_shape(theta, (shape[0], rank, rank + 1), "theta")
    aligned = node.attribute("align_corners", 0)

    def element(b: KernelBuilder, index: Index) -> Value:
        total = theta.load(b, (index[0], index[-1], rank))
        for axis, (i, length) in enumerate(zip(index[1:], sizes, strict=False)):
            twice, steps = (2 * i, symbolic.maximum(length - 1, 1)) if aligned else (2 * i + 1, length)
            unit = as_float(b, twice - steps, dtype) / as_float(b, steps, dtype)
            total = b.fma(theta.load(b, (index[0], index[-1], rank - 1 - axis)), unit, total)
        return total

    return Pointwise(theta.dtype, (shape[0], *sizes, rank), element)
