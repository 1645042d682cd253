"""Resize and Upsample, one axis at a time, through tables of each result's sources and weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Final

import numpy as np

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import reductions, views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Constant, Pointwise, Reduction, Tensor
from castiron.compiler.ops.registry import lowering
from castiron.compiler.ops.sampling import as_float, blend_type, cubic, saturated
from castiron.compiler.symbolic import Expr, Size
from castiron.format.dtypes import DType

F32: Final = DType.float32
F64: Final = DType.float64
_LARGEST: Final = 2**62
_EXACT_PARTS: Final = 1024  # a scale that is a ratio of such small numbers gives a size in terms of the input's
_TRANSFORMS: Final = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


@dataclass(frozen=True)
class _Axis:
    """The scale is a ratio of sizes, kept apart so that ties are exact, or else an element of `scales`."""

    number: int
    entry: int  # its place in scales, sizes and roi
    source: Expr
    target: Expr
    ratio: tuple[Expr, Expr] | None
    scales: Tensor | None = None

    def scale(self, b: KernelBuilder) -> tuple[Value, Value]:
        if self.ratio is not None:
            return as_float(b, self.ratio[0], F64), as_float(b, self.ratio[1], F64)
        assert self.scales is not None
        return b.convert(self.scales.load(b, [self.entry]), F64), b.constant(1, F64)

    @property
    def factor(self) -> int | None:
        """The scale, if it is known to be a whole number."""
        if self.ratio is None or (factor := (self.ratio[0] // self.ratio[1]).constant) is None:
            return None
        return factor if self.ratio[1] * factor == self.ratio[0] else None


def _computed_size(node: Node, size: Callable[[KernelBuilder], Value]) -> Expr:
    def element(b: KernelBuilder, index: Index) -> Value:
        value = size(b)
        b.check((value >= 0) & (value < _LARGEST), node.fault("a scale is negative, NaN or far too large"))
        return b.convert(value, DType.int64)

    return node.scope.integers(Pointwise(DType.int64, (), element), node.where, low=0)[0]


def _scaled_axis(node: Node, number: int, entry: int, source: Expr, scales: Tensor) -> _Axis:
    if (known := node.constant(scales)) is not None:
        if not 0 < known[entry] < _LARGEST:
            node.fail(f"a scale is {known[entry]}", "use positive scales")
        over, under = Fraction(float(known[entry])).as_integer_ratio()
        if max(over, under) <= _EXACT_PARTS:
            return _Axis(number, entry, source, source * over // under, (symbolic.expr(over), symbolic.expr(under)))
    # In float32, as ONNX's shape inference has it: 10 * 0.7 is then 7.
    target = _computed_size(node, lambda b: as_float(b, source, F32) * b.convert(scales.load(b, [entry]), F32))
    return _Axis(number, entry, source, target, None, scales)


def _sized_axes(node: Node, x: Tensor, numbers: Sequence[int], sizes: Tensor) -> list[_Axis]:
    ratios = [(node.size(size), x.shape[number]) for size, number in zip(node.integers(sizes), numbers, strict=True)]
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return [_Axis(numbers[entry], entry, ratio[1], ratio[0], ratio) for entry, ratio in enumerate(ratios)]
    over, under = ratios[0]
    for size, source in ratios[1:]:
        excess = size * under - over * source
        wins = symbolic.less(excess if policy == "not_larger" else -excess, 0)
        over, under = symbolic.select(wins, size, over), symbolic.select(wins, source, under)
    return [
        _Axis(number, entry, x.shape[number], (2 * x.shape[number] * over + under) // (2 * under), (over, under))
        for entry, number in enumerate(numbers)
    ]


class _Resizer:
    def __init__(self, node: Node, roi: Tensor | None, entries: int) -> None:
        self.node, self.entries = node, entries
        self.is_legacy = node.op == "Upsample" or node.opset < 11
        self.mode = node.choice("mode", "nearest", "linear", "cubic", "bilinear").removeprefix("bi")
        self.transform = "asymmetric" if self.is_legacy else node.choice("coordinate_transformation_mode", *_TRANSFORMS)
        self.rounding = node.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        self.roi = roi if self.transform == "tf_crop_and_resize" else None
        if self.roi is not None:
            node.require_kind("f", self.roi)
            node.require_shape(self.roi, [2 * entries], "roi")
        elif self.transform == "tf_crop_and_resize":
            node.fail("tf_crop_and_resize needs the input roi")

    def coordinate(self, b: KernelBuilder, axis: _Axis, index: Expr) -> Value:
        """Where, along the input's axis, the result at `index` lies."""
        at, (over, under) = as_float(b, index, F64), axis.scale(b)
        source, target = as_float(b, axis.source, F64), as_float(b, axis.target, F64)
        is_single = symbolic.equal(axis.target, 1)
        if self.roi is not None:
            start, end = (b.convert(self.roi.load(b, [axis.entry + side]), F64) for side in (0, self.entries))
            along = b.select(is_single, 0.5, at / (target - 1))
            return (start * (1 - along) + end * along) * (source - 1)
        if self.transform == "align_corners":
            return b.select(is_single, 0, at * (source - 1) / (target - 1))
        at = (at if self.transform == "asymmetric" else at + 0.5) * under / over
        if self.mode == "nearest" and axis.ratio is None:  # a scale's own rounding must not break a tie
            at = b.convert(b.convert(at, F32), F64)
        if self.transform in ("asymmetric", "tf_half_pixel_for_nn"):
            return at
        if self.transform == "half_pixel_symmetric":
            return at - 0.5 + (source - target * under / over) * 0.5
        return b.select(is_single, 0, at - 0.5) if self.transform == "pytorch_half_pixel" else at - 0.5

    def resize(self, x: Tensor, axis: _Axis) -> Tensor:
        if axis.factor == 1 and self.transform not in ("tf_crop_and_resize", "tf_half_pixel_for_nn"):
            return x
        fits = symbolic.any_of((symbolic.at_least(axis.source, 1), symbolic.equal(axis.target, 0)))
        self.node.require(fits, "an empty axis cannot be resized to {}", axis.target)
        return self._nearest(x, axis) if self.mode == "nearest" else self._blended(x, axis)

    def _nearest(self, x: Tensor, axis: _Axis) -> Tensor:
        shape, factor = _with(x.shape, axis, axis.target), axis.factor
        is_centred = self.transform.startswith(("half_pixel", "pytorch")) and self.rounding.startswith("round")
        if factor and (self.is_legacy or is_centred or (self.transform, self.rounding) == ("asymmetric", "floor")):
            return views.view(x, shape, lambda index: _with(index, axis, index[axis.number] // factor))

        def nearest(b: KernelBuilder, index: Index) -> Value:
            at = self.coordinate(b, axis, index[0])
            if self.is_legacy:
                over, under = axis.scale(b)
                return _inside(b, b.select(over < under, b.apply("ceil", at), b.apply("floor", at)), axis)
            roundings = {"round_prefer_floor": ("ceil", -0.5), "round_prefer_ceil": ("floor", 0.5)}
            direction, shift = roundings.get(self.rounding, (self.rounding, 0))
            return _inside(b, b.apply(direction, at + shift), axis)

        table = Pointwise(DType.int64, [axis.target], nearest, order=[0])
        return Pointwise(x.dtype, shape, lambda b, index: _read(b, x, axis, index, table.load(b, [index[axis.number]])))

    def _blended(self, x: Tensor, axis: _Axis) -> Tensor:
        node, radius = self.node, 1 if self.mode == "linear" else 2
        antialias, excludes = node.attribute("antialias", 0), node.attribute("exclude_outside", 0)

        def stretch(b: KernelBuilder) -> Value:
            """By how much the filter is widened. No result is left where the input shrinks by more than it has."""
            over, under = axis.scale(b)
            shrinking = b.select(over < under, under / over, 1) if antialias else b.constant(1, F64)
            return b.minimum(shrinking, as_float(b, 2 * axis.source + 1, F64)) if antialias else shrinking

        reach = _computed_size(node, lambda b: b.apply("ceil", stretch(b) * radius))

        def place(b: KernelBuilder, index: Index) -> Value:
            return b.apply("floor", self.coordinate(b, axis, index[1])) + as_float(b, index[0] + 1 - reach, F64)

        def weight(b: KernelBuilder, index: Index) -> Value:
            at = place(b, index)
            distance = abs(at - self.coordinate(b, axis, index[1])) / stretch(b)
            value = (
                b.maximum(1 - distance, 0) if radius == 1 else cubic(distance, node.attribute("cubic_coeff_a", -0.75))
            )
            return b.select((at >= 0) & (at < as_float(b, axis.source, F64)), value, 0) if excludes else value

        taps = (2 * reach, axis.target)
        sources = Pointwise(DType.int64, taps, lambda b, index: _inside(b, place(b, index), axis), order=[0, 1])
        exact: Tensor = Pointwise(F64, taps, weight)
        if antialias or excludes:
            exact = node.pointwise(lambda each, total: each / total, exact, reductions.reduce(exact, [0], "sum"))
        dtype = blend_type(x.dtype)
        weights = views.copy(views.converted(exact, dtype))

        def term(b: KernelBuilder, index: Index, tap: Sequence[Size]) -> Value:
            entry = (tap[0], index[axis.number])
            share, value = weights.load(b, entry), _read(b, x, axis, index, sources.load(b, entry))
            return b.select(share.eq(0), 0, share * b.convert(value, dtype))  # an unused infinity adds no NaN

        shape = _with(x.shape, axis, axis.target)
        if reach != radius:
            return Reduction(dtype, shape, taps[:1], "sum", term)
        return Pointwise(dtype, shape, lambda b, i: reduce(Value.__add__, (term(b, i, [t]) for t in range(2 * radius))))

    def finish(self, y: Tensor, axes: Sequence[_Axis], dtype: DType) -> Tensor:
        def element(b: KernelBuilder, index: Index) -> Value:
            value = y.load(b, index)
            if value.dtype.kind == "f" and dtype.kind != "f":
                value = saturated(b, b.apply("rint", value), dtype)
            for axis in axes if self.roi is not None else ():
                at = self.coordinate(b, axis, index[axis.number])
                fill = saturated(
                    b, b.constant(self.node.attribute("extrapolation_value", 0.0), blend_type(dtype)), dtype
                )
                value = b.select((at < 0) | (at > as_float(b, axis.source - 1, F64)), fill, value)
            return value

        return y if y.dtype is dtype and self.roi is None else Pointwise(dtype, y.shape, element)


def _with(index: Sequence[Expr], axis: _Axis, value: Expr) -> Index:
    return (*index[: axis.number], value, *index[axis.number + 1 :])


def _inside(b: KernelBuilder, whole: Value, axis: _Axis) -> Value:
    last = b.integer(axis.source - 1)
    return b.select(whole > 0, b.select(whole < b.convert(last, F64), b.convert(whole, DType.int64), last), 0)


def _read(b: KernelBuilder, x: Tensor, axis: _Axis, index: Index, source: Value) -> Value:
    return x.load(b, _with(index, axis, b.index(source, below=axis.source)))


@lowering("Resize", "Upsample")
def resize(
    node: Node, x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    """The result's size does not depend on roi. Interpolated integers are rounded to the nearest."""
    if node.op == "Upsample" and node.opset < 9:
        scales = Constant.of(np.array(node.attribute("scales")), F32)
    elif node.op == "Upsample" or node.opset < 11:
        roi, scales = None, roi
    numbers = [node.axis(axis, x.rank) for axis in node.attribute("axes", None) or range(x.rank)]
    if len(set(numbers)) < len(numbers):
        node.fail("axes names an axis twice")
    if sizes is not None and sizes.size != 0:
        if scales is not None:
            node.require(symbolic.equal(scales.size, 0), "it has both scales and sizes")
        node.require_shape(sizes, [len(numbers)], "sizes")
        axes = _sized_axes(node, x, numbers, views.view(sizes, [len(numbers)], lambda index: index))
    elif scales is not None:
        node.require_kind("f", scales)
        node.require_shape(scales, [len(numbers)], "scales")
        axes = [_scaled_axis(node, number, entry, x.shape[number], scales) for entry, number in enumerate(numbers)]
    else:
        node.fail("it has neither scales nor sizes")
    resizer, y = _Resizer(node, roi, len(numbers)), x
    # The innermost axis goes first: it needs gathers, and there are fewest of them before the others have grown.
    for axis in sorted(axes, key=lambda axis: -x.order.index(axis.number)):
        y = resizer.resize(y, axis)
    return resizer.finish(y, axes, x.dtype)
