"""The operators for tree ensembles."""

import math
from typing import Final

import numpy as np
import onnx_ir as ir

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Combiner, Constant, Pointwise, Tensor
from castiron.compiler.ops.ml import ensembles, forests, scores
from castiron.compiler.ops.ml.attributes import DOMAIN, MALFORMED, as_rows, listed, numbers
from castiron.compiler.ops.ml.ensembles import Ensemble
from castiron.compiler.ops.ml.lookup import taken
from castiron.compiler.ops.registry import lowering
from castiron.compiler.symbolic import ONE, ZERO
from castiron.format.dtypes import DType

_AGGREGATES: Final[dict[str, Combiner]] = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}  # in their order


def _base_values(node: Node, *lengths: int) -> Array:
    base = numbers(node, "base_values", np.float64)
    if len(base) not in (0, *lengths):
        node.fail(f"it has {len(base)} base values for {lengths[0]} targets or classes", MALFORMED)
    return base


def _regression(node: Node, x: Tensor, ensemble: Ensemble, aggregate: str, base: Array) -> Tensor:
    combiner = _AGGREGATES[aggregate]
    totals = forests.walk(node, x, ensemble, combiner, tracks_scores=combiner != "sum")
    is_scored, offsets = totals.scored(), Constant.of(base, totals.values.dtype)

    def element(b: KernelBuilder, index: Index) -> Value:
        total = totals.values.load(b, index)
        if combiner != "sum":
            total = b.select(is_scored(b, *index), total, 0)
        if aggregate == "AVERAGE":
            total /= len(ensemble.roots)
        return total + offsets.load(b, index[1:]) if base.any() else total

    if aggregate == "SUM" and not base.any() and totals.values.shape[1] == ensemble.targets:
        return totals.values
    return Pointwise(totals.values.dtype, (x.shape[0], ensemble.targets), element)


@lowering(DOMAIN + "TreeEnsembleRegressor")
def regressor(node: Node, x: Tensor) -> Tensor:
    """As in ONNX Runtime, a single target gets no post-transform other than PROBIT."""
    x, targets = as_rows(node, x), node.attribute("n_targets")
    ensemble = ensembles.read_listed(node, "target", targets, x.shape[1])
    aggregate = node.choice("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    raw = _regression(node, x, ensemble, aggregate, _base_values(node, targets))
    is_declared_wide = node.onnx.outputs[0].dtype == ir.DataType.DOUBLE  # skl2onnx does so for float64 input
    result = scores.transformed(raw, scores.transform_of(node))
    return views.converted(result, DType.float64 if is_declared_wide else DType.float32)


@lowering(DOMAIN + "TreeEnsemble")
def tree_ensemble(node: Node, x: Tensor) -> Tensor:
    """As in ONNX Runtime, a single target gets no post-transform other than PROBIT."""

    def named(attribute: str, default: int, *names: str) -> str:
        if not 0 <= (number := node.attribute(attribute, default)) < len(names):
            node.fail(f"{attribute} is {number}", f"use 0 to {len(names) - 1}")
        return names[int(number)]

    x = as_rows(node, x)
    ensemble = ensembles.read_indexed(node, x.shape[1])
    raw = _regression(node, x, ensemble, named("aggregate_function", 1, *_AGGREGATES), np.zeros(0))
    return views.converted(scores.transformed(raw, named("post_transform", 0, *scores.TRANSFORMS)), x.dtype)


@lowering(DOMAIN + "TreeEnsembleClassifier")
def classifier(node: Node, x: Tensor) -> list[Tensor]:
    """Two classes follow ONNX Runtime, [with two exceptions](classical_models.md#two-classes)."""
    x, labels = as_rows(node, x), listed(node, "classlabels_int64s", "classlabels_strings")
    classes, transform = int(labels.size), scores.transform_of(node)
    ensemble = ensembles.read_listed(node, "class", classes, x.shape[1])
    base = _base_values(node, classes, 1 if classes == 2 else classes)
    is_softmax_of_both = transform == "SOFTMAX" and len(np.unique(ensemble.weight_targets)) == 2
    if classes == 2 and not is_softmax_of_both:
        winner, result = _two_classes(node, x, ensemble, base, transform)
    else:
        winner, result = _many_classes(node, x, ensemble, np.resize(base, classes) if base.size else base, transform)
    return [taken(labels, winner), views.converted(result, DType.float32)]


def _many_classes(node: Node, x: Tensor, ensemble: Ensemble, base: Array, transform: str) -> tuple[Tensor, Tensor]:
    """A class without a score or a base value cannot win, which shows only if no other's score is above 0."""
    tracks_scores = not base.size and not (ensemble.weights > 0).all()
    totals = forests.walk(node, x, ensemble, "sum", tracks_scores=tracks_scores)
    dtype, shape, is_scored = totals.values.dtype, (x.shape[0], ensemble.targets), totals.scored()
    offsets = Constant.of(base if base.size else np.zeros(ensemble.targets), dtype)
    raw = Pointwise(dtype, shape, lambda b, index: totals.values.load(b, index) + offsets.load(b, index[1:]))
    ranked = Pointwise(dtype, shape, lambda b, index: b.select(is_scored(b, *index), raw.load(b, index), -math.inf))
    return scores.best_class(ranked if tracks_scores else raw), scores.transformed(raw, transform)


def _two_classes(node: Node, x: Tensor, ensemble: Ensemble, base: Array, transform: str) -> tuple[Tensor, Tensor]:
    """Most converters give weights to class 0 only, and mean by them the score of class 1."""
    totals = forests.walk(node, x, ensemble, "sum", tracks_scores=True)
    dtype, rows, is_scored = totals.values.dtype, x.shape[0], totals.scored()
    is_probability = len(np.unique(ensemble.weight_targets)) == 1 and bool((ensemble.weights >= 0).all())

    def own_score(b: KernelBuilder, index: Index) -> Value:
        row, which = index
        first, second = (totals.values.load(b, (row, target)) for target in (0, 1))
        if len(base) == 2:
            second = first + float(base[1])
            first = b.select(is_scored(b, row, ONE), -second, first + float(base[0]))
        elif len(base) == 1:
            first += float(base[0])
        return b.select(symbolic.equal(which, 0), first, second)

    own = Pointwise(dtype, (rows, 2), own_score)
    scored = Pointwise(dtype, own.shape, lambda b, index: b.select(is_scored(b, *index), own.load(b, index), 0))

    def decisive(b: KernelBuilder, index: Index) -> Value:
        return b.select(is_scored(b, index[0], ONE), *(scored.load(b, (index[0], which)) for which in (ONE, ZERO)))

    winner = scores.is_above(Pointwise(dtype, (rows, 1), decisive), 0.5 if is_probability else 0)
    of_both = scores.transformed(scored, transform)
    of_one = scores.with_opposite(own, transform, is_probability=is_probability)
    if len(base) == 2 or totals.evidence[1] == forests.ALWAYS:
        return winner, of_both
    if totals.evidence[1] == forests.NEVER:
        return winner, of_one
    return winner, Pointwise(
        dtype, own.shape, lambda b, i: b.select(is_scored(b, i[0], ONE), of_both.load(b, i), of_one.load(b, i))
    )
