"""What classifiers and regressors do with their scores, which are [rows, classes]."""

from collections.abc import Callable
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir import mathematics
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import reductions, views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Pointwise, Tensor
from castiron.compiler.ops.reduce import position_of_extreme

TRANSFORMS: Final = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # as TreeEnsemble numbers them
_ZERO: Final = 1e-7  # what SOFTMAX_ZERO takes for it


def transform_of(node: Node) -> str:
    return node.choice("post_transform", *TRANSFORMS)


def mapped(x: Tensor, function: Callable[[Value], Value]) -> Tensor:
    return Pointwise(x.dtype, x.shape, lambda b, index: function(x.load(b, index)))


def _probit(p: Value) -> Value:
    """Winitzki's approximation of the inverse error function, which ONNX's reference and ONNX Runtime both use."""
    x, a = 2 * p - 1, 0.147
    log = mathematics.log((1 - x) * (1 + x))
    middle = 2 / (3.14159 * a) + 0.5 * log
    size = mathematics.sqrt(mathematics.sqrt(middle * middle - log * (1 / a)) - middle) * 2**0.5
    return p.builder.select(x < 0, -size, size)


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    peak = reductions.reduce(scores, [1], "max")

    def weight(b: KernelBuilder, index: Index) -> Value:
        score = scores.load(b, index)
        return b.select(abs(score) <= _ZERO, 0, mathematics.exp_nonpositive(score - peak.load(b, index)))

    weights = Pointwise(scores.dtype, scores.shape, weight)
    total = reductions.reduce(weights, [1], "sum")
    return Pointwise(scores.dtype, scores.shape, lambda b, index: weights.load(b, index) / total.load(b, index))


def transformed(scores: Tensor, transform: str) -> Tensor:
    """ONNX Runtime applies only PROBIT to a single column."""
    if transform == "PROBIT":
        return mapped(scores, _probit)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return mapped(scores, mathematics.sigmoid)
    return reductions.Softmax(scores, [1]) if transform == "SOFTMAX" else _softmax_of_nonzero(scores)


def with_opposite(score: Tensor, transform: str, *, is_probability: bool) -> Tensor:
    """The scores of two classes, from one column with that of the second."""

    def element(b: KernelBuilder, index: Index) -> Value:
        value = score.load(b, (index[0], 0))
        opposite = 1 - value if is_probability and transform != "LOGISTIC" else -value
        return b.select(symbolic.equal(index[1], 0), opposite, value)

    pair = Pointwise(score.dtype, (score.shape[0], 2), element)
    return transformed(pair, transform) if transform in ("LOGISTIC", "PROBIT") else pair


def is_above(score: Tensor, limit: float) -> Tensor:
    """For each row of one column: 1 if it is, and else 0."""
    return Pointwise(INDEX, score.shape[:1], lambda b, index: b.convert(score.load(b, (*index, 0)) > limit, INDEX))


def best_class(scores: Tensor) -> Tensor:
    """The first of them, where several are equal."""
    return views.reshape(position_of_extreme(scores, 1, "max", last=False), scores.shape[:1])
