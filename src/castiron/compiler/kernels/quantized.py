"""Tensors that remember the integers that they stand for, so that a product of two can be taken in integers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import Element, KernelBuilder
from castiron.compiler.kernels.indexing import Index, Shape, any_index
from castiron.compiler.kernels.tensor import Pointwise, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.symbolic import Symbol
from castiron.format.dtypes import DType

_HALF_RANGE: Final = 128


def without_constant_axes(dtype: DType, shape: Shape, element: Element) -> Pointwise:
    """An index function, with size 1 along each axis that it does not depend on."""
    trace, index = Trace(lambda tensor: tensor.is_view), any_index(shape)
    used = trace.sizes_used(element(trace, index))
    return Pointwise(dtype, [size if i.atom in used else 1 for i, size in zip(index, shape, strict=True)], element)


class Flipped(Pointwise):
    """uint8 as int8, less 128, or the reverse."""

    def __init__(self, original: Tensor) -> None:
        self.original = original
        dtype = DType.int8 if original.dtype is DType.uint8 else DType.uint8
        super().__init__(dtype, original.shape, lambda b, i: b.convert(original.load(b, i) ^ _HALF_RANGE, dtype))


@dataclass(frozen=True)
class Codes:
    """The numbers `values` - `zero`. The zero points are int32, with the values' rank, and their sizes or 1."""

    values: Tensor
    zero: Tensor

    @staticmethod
    def of(values: Tensor, zero: Tensor | None) -> Codes:
        if zero is None:
            return Codes(values, views.filled(DType.int32, [1] * values.rank, 0))
        return Codes(values, views.converted(zero, DType.int32))

    def load(self, b: KernelBuilder, index: Index) -> Value:
        return b.convert(self.values.load(b, index), DType.int32) - self.zero.load(b, index)

    def centred(self) -> Tensor:
        return Pointwise(DType.int32, self.values.shape, self.load)

    def as_type(self, dtype: DType) -> Codes:
        """The same numbers as uint8 or int8, from a type of at most 8 bits."""
        if self.values.dtype.bits < 8:
            return Codes(views.converted(self.values, formats.compute_type(self.values.dtype)), self.zero).as_type(
                dtype
            )
        if self.values.dtype is dtype:
            return self
        shift = _HALF_RANGE if dtype is DType.uint8 else -_HALF_RANGE
        zero = Pointwise(DType.int32, self.zero.shape, lambda b, index: self.zero.load(b, index) + shift)
        return Codes(self.values.original if isinstance(self.values, Flipped) else Flipped(self.values), zero)


@dataclass(frozen=True)
class Scaled:
    """The numbers `codes` * `scale`. The scales have the codes' rank, and their sizes or 1."""

    codes: Codes
    scale: Tensor


class Dequantized(Pointwise):
    def __init__(self, dtype: DType, codes: Codes, scale: Tensor) -> None:
        if isinstance(codes.values, Flipped):
            codes = codes.as_type(codes.values.original.dtype)
        self.parts = Scaled(codes, scale)
        wide = formats.compute_type(dtype)
        super().__init__(
            dtype,
            codes.values.shape,
            lambda b, index: b.convert(codes.load(b, index), wide) * b.convert(scale.load(b, index), wide),
        )
        self.is_compressed = self.constant_size is None


def recognise(x: Tensor) -> Scaled | None:
    """The parts of `x`, if it is a view of dequantized integers of at most 8 bits."""
    trace, index = Trace(lambda tensor: tensor.is_view), any_index(x.shape)
    value = x.load(trace, index)
    if len(trace.reads) != 1:
        return None
    ((read, loaded),) = trace.reads.items()
    if loaded is not value or not isinstance(read.tensor, Dequantized) or read.masked or trace.is_indirect(read):
        return None
    parts = read.tensor.parts
    if parts.codes.values.dtype.bits > 8:
        return None

    def source(at: Index) -> Index:
        replacements = {i.atom: new for i, new in zip(index, at, strict=True) if isinstance(i.atom, Symbol)}
        return tuple(symbolic.expr(i).substitute(replacements) for i in read.index)

    def rearranged(parameter: Tensor) -> Tensor:
        return without_constant_axes(parameter.dtype, x.shape, lambda b, at: parameter.load(b, source(at)))

    values = parts.codes.values if read.tensor is x else views.view(parts.codes.values, x.shape, source)
    return Scaled(Codes(values, rearranged(parts.codes.zero)), rearranged(parts.scale))
