"""Reductions over axes. A normalisation is spelled with these, and fusion then runs it row by row."""

from collections.abc import Callable, Collection

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir import mathematics
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Combiner, Pointwise, Reduction, Tensor


def reduce(
    x: Tensor, axes: Collection[int], combiner: Combiner, term: Callable[[KernelBuilder, Index], Value] | None = None
) -> Tensor:
    """Of x's elements, or of `term` at each of its indices, in x's compute type. The axes stay, with size 1."""
    reduced = [axis for axis in x.order if axis in axes]

    def at(b: KernelBuilder, index: Index, position: Index) -> Value:
        return (term or x.load)(b, tuple(position[reduced.index(a)] if a in axes else i for a, i in enumerate(index)))

    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return Reduction(x.dtype, shape, [x.shape[axis] for axis in reduced], combiner, at)


def mean(x: Tensor, axes: Collection[int], term: Callable[[KernelBuilder, Index], Value] | None = None) -> Tensor:
    total, count = reduce(x, axes, "sum", term), symbolic.product(x.shape[axis] for axis in axes)
    return Pointwise(total.dtype, total.shape, lambda b, i: total.load(b, i) / b.convert(b.integer(count), total.dtype))


class Softmax(Pointwise):
    """Remembers its logits, so that attention can be recognised around it."""

    def __init__(self, logits: Tensor, axes: Collection[int]) -> None:
        self.logits, self.axes = logits, tuple(axes)
        peak = reduce(logits, axes, "max")
        weights = Pointwise(
            peak.dtype, logits.shape, lambda b, i: mathematics.exp_nonpositive(logits.load(b, i) - peak.load(b, i))
        )
        total = reduce(weights, axes, "sum")
        scale = Pointwise(total.dtype, total.shape, lambda b, i: 1 / total.load(b, i))
        super().__init__(logits.dtype, logits.shape, lambda b, i: weights.load(b, i) * scale.load(b, i))
