"""Pools taken along one axis after another, which costs the sum of a window's sides and not their product."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.layout import long_axes
from castiron.compiler.kernels.tensor import Combiner, Pointwise, Reduction, Tensor
from castiron.compiler.ops.slicing import replaced
from castiron.compiler.symbolic import Expr, Size

_WIDEST: Final = 1 << 16  # a few taps that lie further apart could ask for a huge padded copy
_UNROLLED: Final = 8  # taps
_GROUP: Final = 4  # neighbouring taps that overlapping windows combine once, and then share


@dataclass(frozen=True)
class Side:
    """The windows along one axis."""

    axis: int
    taps: int
    stride: int
    dilation: int
    before: Expr
    count: Expr
    is_padded: bool

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> Expr:
        """The length that the windows cover, with the padding."""
        return symbolic.maximum((self.count - 1) * self.stride + self.span, 0)


@dataclass(frozen=True)
class _Tap:
    """Reads a tensor at an offset along an axis. With `padding`, that may be outside it."""

    x: Tensor
    axis: int
    offset: Expr
    padding: float | None = None

    def moved(self, distance: Size) -> "_Tap":
        return replace(self, offset=self.offset + distance)

    def load(self, b: KernelBuilder, index: Index, stride: int) -> Value:
        x, place, padding = self.x, index[self.axis] * stride + self.offset, self.padding
        source = replaced(index, self.axis, place)
        if padding is None:
            return x.load(b, source)
        inside = symbolic.within(place, x.shape[self.axis])
        return b.choose(inside, lambda: x.load(b, source), lambda: b.constant(padding, x.dtype))


def pays(x: Tensor, sides: Sequence[Side]) -> bool:
    """Whether it beats taking each window whole, which needs no memory in between."""
    if all(side.count == 1 for side in sides) or any(max(side.span, side.stride) > _WIDEST for side in sides):
        return False
    if any(side.before.low > _WIDEST for side in sides):
        return False
    if long_axes(x)[-1:] != [1]:
        return True
    # With the channels last, whole windows run in full vectors, and only a large saving is worth more passes.
    apart = sum(side.taps * math.prod(later.stride for later in sides[place + 1 :]) for place, side in enumerate(sides))
    return math.prod(side.taps for side in sides) >= 2 * apart


def pooled(x: Tensor, sides: Sequence[Side], combiner: Combiner, padding: float) -> Tensor:
    """The sums or the maxima of the windows, in x's compute type."""
    x = views.converted(x, formats.compute_type(x.dtype))
    for side in sides:
        first = _Tap(x, side.axis, -side.before, padding if side.is_padded else None)
        if side.is_padded and long_axes(x)[-1:] == [side.axis]:
            # Along the vectors, a mask for each tap would cost more than a padded copy does.
            first = _Tap(_combined([first], side.reach, 1, combiner, x.order), side.axis, symbolic.ZERO)
        x = _along(first, side, combiner)
    return x


def _along(first: _Tap, side: Side, combiner: Combiner) -> Tensor:
    if _UNROLLED < side.taps < _GROUP * side.stride:  # long windows that share too little

        def term(b: KernelBuilder, index: Index, position: Index) -> Value:
            return first.moved(position[0] * side.dilation).load(b, index, side.stride)

        return Reduction(first.x.dtype, replaced(first.x.shape, side.axis, side.count), [side.taps], combiner, term)
    count, step, length, left_over = side.taps, side.dilation, side.reach, list[_Tap]()
    while count > _UNROLLED:
        left_over += [first.moved(tap * step) for tap in range(count - count % _GROUP, count)]
        length = symbolic.maximum(length - (_GROUP - 1) * step, 0)
        groups = _combined([first.moved(tap * step) for tap in range(_GROUP)], length, 1, combiner)
        first, count, step = _Tap(groups, side.axis, symbolic.ZERO), count // _GROUP, step * _GROUP
    return _combined(
        [*(first.moved(tap * step) for tap in range(count)), *left_over], side.count, side.stride, combiner
    )


def _combined(
    taps: Sequence[_Tap], length: Expr, stride: int, combiner: Combiner, order: Sequence[int] | None = None
) -> Tensor:
    def element(b: KernelBuilder, index: Index) -> Value:
        combine = operator.add if combiner == "sum" else b.maximum
        values = [tap.load(b, index, stride) for tap in taps]
        while len(values) > 1:  # as a tree, so that few wait for one another
            values = [*values[2:], combine(values[0], values[1])]
        return values[0]

    x = taps[0].x
    return Pointwise(x.dtype, replaced(x.shape, taps[0].axis, length), element, order)
