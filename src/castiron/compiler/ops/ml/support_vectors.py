"""Support vector machines, laid out as in LIBSVM, and distances between rows."""

from typing import Final

import numpy as np

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir import mathematics
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.kernels import reductions, views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.procedure import Output, Phase, Procedure
from castiron.compiler.kernels.tensor import Constant, Pointwise, Reduction, Tensor
from castiron.compiler.ops.contrib import expect_attributes, require_floats
from castiron.compiler.ops.ml import scores
from castiron.compiler.ops.ml.attributes import DOMAIN, MALFORMED, listed, numbers
from castiron.compiler.ops.ml.linear import affine, float_rows, matrix_for
from castiron.compiler.ops.ml.lookup import taken
from castiron.compiler.ops.registry import lowering
from castiron.compiler.symbolic import Expr
from castiron.format.dtypes import DType

_F32: Final = DType.float32
_LEAST_PROBABILITY: Final = 1e-7
_MOST_ROUNDS: Final = 100
_TOLERANCE: Final = 0.005  # over the number of classes. The result depends on where LIBSVM stops, so we stop there too.


def _squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """From the differences, since |x|² - 2xy + |y|² cancels for near neighbours."""
    columns = views.copy(y, (1, 0))

    def term(b: KernelBuilder, index: Index, feature: Index) -> Value:
        difference = x.load(b, (index[0], *feature)) - columns.load(b, (index[1], *feature))
        return difference * difference

    distances = Reduction(x.dtype, (x.shape[0], y.shape[0]), y.shape[1:], "sum", term)
    distances.order = (0, 1)
    return distances


@lowering("com.microsoft.CDist")
def distances(node: Node, x: Tensor, y: Tensor) -> Tensor:
    """The metrics are euclidean and sqeuclidean."""
    expect_attributes(node, metric=str)
    require_floats(node, x, y)
    node.require_rank(x, 2, 2)
    node.require_shape(y, (*y.shape[:1], x.shape[1]), "its second input")
    squared = _squared_distances(x, y)
    is_root = node.choice("metric", "sqeuclidean", "euclidean") == "euclidean"
    return views.converted(scores.mapped(squared, mathematics.sqrt) if is_root else squared, x.dtype)


def _sized(node: Node, name: str, count: int) -> Array:
    values = numbers(node, name)
    if len(values) < count:
        node.fail(f"{name} has {len(values)} numbers, where {count} are needed", MALFORMED)
    return values[:count]


def _kernels(node: Node, x: Tensor, count: int) -> Tensor:
    """Of each row with each support vector."""
    vectors, kind = (
        matrix_for(node, x, "support_vectors", count),
        node.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"),
    )
    gamma, offset, degree = (
        _sized(node, "kernel_params", 3).tolist() if node.attribute("kernel_params", []) else [0] * 3
    )
    if kind == "RBF":
        return scores.mapped(_squared_distances(x, Constant.of(vectors, _F32)), lambda d: mathematics.exp(d * -gamma))

    def of_product(product: Value) -> Value:
        inner = product * gamma + offset
        if kind == "SIGMOID":
            return mathematics.tanh(inner)
        if degree in (2, 3):
            return inner * inner * inner if degree == 3 else inner * inner
        return mathematics.power(inner, inner.builder.constant(degree, _F32))

    products = affine(x, vectors, np.zeros(count))
    return products if kind == "LINEAR" else scores.mapped(products, of_product)


@lowering(DOMAIN + "SVMRegressor")
def regressor(node: Node, x: Tensor) -> Tensor:
    """As in ONNX Runtime, post_transform is ignored."""
    x, count = float_rows(node, x), node.attribute("n_supports", 0)
    terms = _kernels(node, x, count) if count else x
    result = affine(terms, matrix_for(node, terms, "coefficients", 1), _sized(node, "rho", 1))
    if not node.attribute("one_class", 0):
        return result
    return scores.mapped(result, lambda y: y.builder.select(y > 0, y.builder.constant(1, _F32), -1))


@lowering(DOMAIN + "SVMClassifier")
def classifier(node: Node, x: Tensor) -> list[Tensor]:
    x, labels = float_rows(node, x), listed(node, "classlabels_ints", "classlabels_strings")
    classes, transform = int(labels.size), scores.transform_of(node)
    counts, has_probabilities = numbers(node, "vectors_per_class", np.int64), bool(node.attribute("prob_a", []))
    if not counts.any():
        matrix = matrix_for(node, x, "coefficients", classes)
        raw = affine(x, matrix, _sized(node, "rho", 1).repeat(classes))
        winner = scores.best_class(raw)
        if classes == 2 and not has_probabilities:  # ONNX Runtime picks the second class if either score is high
            peak, is_positive, best = reductions.reduce(raw, [1], "max"), bool((matrix >= 0).all()), winner

            def choose(b: KernelBuilder, row: Index) -> Value:
                highest = peak.load(b, (*row, 0))
                return b.select(highest >= 0.5 if is_positive else highest > 0, 1, best.load(b, row))

            winner = Pointwise(INDEX, best.shape, choose)
        return [taken(labels, winner), scores.transformed(raw, transform)]
    if len(counts) != classes or classes < 2 or counts.min() < 0:
        node.fail(f"vectors_per_class is {counts[:8].tolist()} for {classes} classes", MALFORMED)
    decisions = _decisions(node, _kernels(node, x, sum(counts.tolist())), counts)
    if has_probabilities:
        result = scores.transformed(_coupled(_pairwise_probabilities(node, decisions, classes)), transform)
    elif classes == 2:
        result = scores.with_opposite(decisions, transform, is_probability=transform != "NONE")
    else:
        result = scores.transformed(decisions, transform)
    return [taken(labels, scores.best_class(_votes(decisions, classes))), result]


def _decisions(node: Node, kernels: Tensor, counts: Array) -> Tensor:
    """For each pair of classes, a score that is positive if the first wins. Large terms cancel, hence float64."""
    classes, starts = len(counts), Constant.of(np.append(0, counts.cumsum()), INDEX)
    coefficients = Constant.of(matrix_for(node, kernels, "coefficients", classes - 1), _F32)
    rho = Constant.of(_sized(node, "rho", classes * (classes - 1) // 2), DType.float64)
    pairs, decisions = Constant.of(np.triu_indices(classes, 1), INDEX), Output(_F32, (kernels.shape[0], rho.size))

    def decide(b: KernelBuilder, index: Index) -> None:
        with b.loop(rho.size) as pair:
            first, second = (b.index(pairs.load(b, (which, pair)), classes) for which in (0, 1))
            total = b.variable(rho.load(b, [pair]))
            for own, other in ((first, second - 1), (second, first)):
                with b.loop(
                    *(b.index(starts.load(b, [own + end])) for end in (1, 0)), below=kernels.shape[1]
                ) as vector:
                    term = coefficients.load(b, (other, vector)) * kernels.load(b, (*index, vector))
                    total.set(total.get() + b.convert(term, DType.float64))
            decisions.store(b, (*index, pair), b.convert(total.get(), _F32))

    Procedure([decisions], Phase(kernels.shape[:1], decide))
    return decisions


def _pair_numbers(classes: int) -> Tensor:
    """The column of the decisions for any two classes."""
    upper = np.zeros((classes, classes), np.int64)
    upper[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    return Constant.of(upper + upper.T, INDEX)


def _votes(decisions: Tensor, classes: int) -> Tensor:
    pairs = _pair_numbers(classes)

    def wins(b: KernelBuilder, index: Index, rival: Index) -> Value:
        (row, own), (other,) = index, rival
        first_wins = decisions.load(b, (row, b.index(pairs.load(b, (own, other)), decisions.shape[1]))) > 0
        has_won = b.select(first_wins, b.condition(symbolic.less(own, other)), b.condition(symbolic.less(other, own)))
        return b.convert(has_won, DType.int32)

    return Reduction(DType.int32, (decisions.shape[0], classes), [classes], "sum", wins)


def _pairwise_probabilities(node: Node, decisions: Tensor, classes: int) -> Tensor:
    """[rows, classes, classes]: that a row is of the first class if it is of either, by Platt's scaling."""
    pairs = _pair_numbers(classes)
    slopes, offsets = (Constant.of(_sized(node, name, int(decisions.shape[1])), _F32) for name in ("prob_a", "prob_b"))

    def element(b: KernelBuilder, index: Index) -> Value:
        row, own, other = index
        pair = b.index(pairs.load(b, (own, other)), decisions.shape[1])
        first = mathematics.sigmoid(
            -(decisions.load(b, (row, pair)) * slopes.load(b, [pair]) + offsets.load(b, [pair]))
        )
        first = b.minimum(b.maximum(first, _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)
        return b.select(symbolic.equal(own, other), 0, b.select(symbolic.less(own, other), first, 1 - first))

    return Pointwise(_F32, (decisions.shape[0], classes, classes), element)


def _coupled(pairwise: Tensor) -> Tensor:
    """The second method of Wu, Lin and Weng, which minimises pᵀQp one class at a time, with p summing to 1."""
    rows, classes = pairwise.shape[0], int(pairwise.shape[1])
    diagonal = reductions.reduce(pairwise, [1], "sum", lambda b, i: pairwise.load(b, i) * pairwise.load(b, i))

    def entry(b: KernelBuilder, index: Index) -> Value:
        row, i, j = index
        product = pairwise.load(b, index) * pairwise.load(b, (row, j, i))
        return b.select(symbolic.equal(i, j), diagonal.load(b, (row, 0, j)), -product)

    q, p, qp = Pointwise(_F32, pairwise.shape, entry), Output(_F32, (rows, classes)), Output(_F32, (rows, classes))

    def solve(b: KernelBuilder, index: Index) -> None:
        (row,) = index
        rounds, objective = b.variable(b.constant(0, INDEX)), b.variable(b.constant(0, _F32))

        def is_far() -> Value:
            objective.set(0)
            with b.loop(classes) as i:
                total = b.variable(b.constant(0, _F32))
                with b.loop(classes) as j:
                    total.set(total.get() + q.load(b, (row, i, j)) * p.load(b, (row, j)))
                qp.store(b, (row, i), total.get())
                objective.set(objective.get() + p.load(b, (row, i)) * total.get())
            error = b.variable(b.constant(0, _F32))
            with b.loop(classes) as i:
                error.set(b.maximum(error.get(), abs(qp.load(b, (row, i)) - objective.get())))
            return ~(error.get() < _TOLERANCE / classes) & (rounds.get() < _MOST_ROUNDS)

        def improve(i: Expr) -> None:
            own, slope = q.load(b, (row, i, i)), qp.load(b, (row, i))
            change = (objective.get() - slope) / own
            p.store(b, (row, i), p.load(b, (row, i)) + change)
            objective.set((objective.get() + change * (change * own + 2 * slope)) / (1 + change) / (1 + change))
            with b.loop(classes) as j:
                qp.store(b, (row, j), (qp.load(b, (row, j)) + change * q.load(b, (row, i, j))) / (1 + change))
                p.store(b, (row, j), p.load(b, (row, j)) / (1 + change))

        with b.loop(classes) as i:
            p.store(b, (row, i), b.constant(1 / classes, _F32))
        with b.repeat_while(is_far):
            with b.loop(classes) as i:
                improve(i)
            rounds.set(rounds.get() + 1)

    Procedure([p, qp], Phase([rows], solve))
    return p
