"""Linear models."""

import numpy as np

from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.kernels import views
from castiron.compiler.kernels.contraction import contract
from castiron.compiler.kernels.tensor import Constant, Pointwise, Tensor
from castiron.compiler.ops.ml import scores
from castiron.compiler.ops.ml.attributes import DOMAIN, MALFORMED, as_rows, listed, numbers
from castiron.compiler.ops.ml.lookup import taken
from castiron.compiler.ops.registry import lowering
from castiron.format.dtypes import DType


def float_rows(node: Node, x: Tensor) -> Tensor:
    return views.converted(as_rows(node, x), DType.float32)


def matrix_for(node: Node, x: Tensor, name: str, rows: int) -> Array:
    """An attribute that has so many rows, each with a number for every feature of `x`."""
    values = numbers(node, name)
    if rows < 1 or not values.size or values.size % rows:
        node.fail(f"{name} has {values.size} numbers, which do not make {rows} rows", MALFORMED)
    node.require_equal(x.shape[1], values.size // rows, f"the features of the input and of {name}")
    return values.reshape(rows, -1)


def affine(x: Tensor, matrix: Array, offsets: Array) -> Tensor:
    """`x` times the transposed matrix, plus one offset for each of its rows."""
    same_width = views.view(x, (x.shape[0], matrix.shape[1]), list)
    product, added = contract(same_width, Constant.of(matrix.T, x.dtype)), Constant.of(offsets, x.dtype)
    return Pointwise(x.dtype, product.shape, lambda b, index: product.load(b, index) + added.load(b, index[1:]))


def _linear(node: Node, x: Tensor, count: int) -> Tensor:
    x, intercepts = float_rows(node, x), numbers(node, "intercepts")
    if len(intercepts) not in (0, count):
        node.fail(f"it has {len(intercepts)} intercepts for {count} targets", MALFORMED)
    matrix = matrix_for(node, x, "coefficients", count)
    return affine(x, matrix, intercepts if intercepts.size else np.zeros(count))


@lowering(DOMAIN + "LinearRegressor")
def regressor(node: Node, x: Tensor) -> Tensor:
    """As in ONNX Runtime, a single target gets no post-transform other than PROBIT."""
    return scores.transformed(_linear(node, x, node.attribute("targets", 1)), scores.transform_of(node))


@lowering(DOMAIN + "LinearClassifier")
def classifier(node: Node, x: Tensor) -> list[Tensor]:
    labels, transform = listed(node, "classlabels_ints", "classlabels_strings"), scores.transform_of(node)
    classes, count = int(labels.size), len(numbers(node, "intercepts"))
    if not count:
        width = as_rows(node, x).shape[1].constant
        count = len(numbers(node, "coefficients")) // width if width else classes
    if classes < 2 or (count != classes and (count, classes) != (1, 2)):
        node.fail(f"it has {count} scores for {classes} classes", MALFORMED)
    raw = _linear(node, x, count)
    if count > 1:
        return [taken(labels, scores.best_class(raw)), scores.transformed(raw, transform)]
    return [taken(labels, scores.is_above(raw, 0)), scores.with_opposite(raw, transform, is_probability=True)]
