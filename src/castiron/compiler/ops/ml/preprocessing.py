"""Operators that prepare numeric features."""

import math

import numpy as np

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir import mathematics
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.kernels import reductions, views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Constant, Pointwise, Tensor
from castiron.compiler.ops.ml.attributes import DOMAIN, MALFORMED, listed, numbers
from castiron.compiler.ops.registry import lowering
from castiron.compiler.ops.slicing import joined
from castiron.format.dtypes import DType

_F32 = DType.float32


def _for_each_feature(node: Node, x: Tensor, name: str, values: Array, dtype: DType) -> Tensor:
    """One value for all features, or one for each."""
    node.require_rank(x, 1)
    if len(values) > 1:
        node.require_equal(x.shape[-1], len(values), f"the features of the input and of {name}")
    vector = Constant.of(values, dtype)
    return views.view(vector, x.shape, lambda index: index[-1:])


@lowering(DOMAIN + "Scaler")
def scaler(node: Node, x: Tensor) -> Tensor:
    dtype = DType.float64 if x.dtype is DType.float64 else _F32
    offset, scale = (
        _for_each_feature(node, x, name, np.array(node.attribute(name, []) or [default]), dtype)
        for name, default in (("offset", 0), ("scale", 1))
    )
    return views.converted(node.pointwise(lambda v, o, s: (v - o) * s, views.converted(x, dtype), offset, scale), _F32)


@lowering(DOMAIN + "Imputer")
def imputer(node: Node, x: Tensor) -> Tensor:
    kind = "float" if x.dtype.kind == "f" else "int64"
    name, replaced = f"imputed_value_{kind}s", node.attribute(f"replaced_value_{kind}", 0)
    imputed = _for_each_feature(node, x, name, listed(node, name).produce(), x.dtype)

    def impute(value: Value, other: Value) -> Value:
        b = value.builder
        wide = value if kind == "float" else b.convert(value, DType.int64)
        return b.select(value.ne(value) if math.isnan(replaced) else wide.eq(replaced), other, value)

    return node.pointwise(impute, x, imputed)


@lowering(DOMAIN + "Binarizer")
def binarizer(node: Node, x: Tensor) -> Tensor:
    """NaN ends the call with an error, as in ONNX Runtime and scikit-learn."""
    threshold, fault = node.attribute("threshold", 0.0), node.fault("an input value is NaN")

    def element(b: KernelBuilder, index: Index) -> Value:
        value = x.load(b, index)
        b.check(value.eq(value), fault)
        return b.convert((value if x.dtype.kind == "f" else b.convert(value, DType.float64)) > threshold, x.dtype)

    return Pointwise(x.dtype, x.shape, element)


@lowering(DOMAIN + "Normalizer")
def normalizer(node: Node, x: Tensor) -> Tensor:
    """MAX divides by the greatest value, with its sign, as in ONNX Runtime."""
    node.require_rank(x, 1, 2)
    norm, x = node.choice("norm", "MAX", "L1", "L2"), views.converted(x, _F32)

    def term(b: KernelBuilder, index: Index) -> Value:
        value = x.load(b, index)
        return {"MAX": b.select(value.ne(value), -math.inf, value), "L1": abs(value), "L2": value * value}[norm]

    totals = reductions.reduce(x, [x.rank - 1], "max" if norm == "MAX" else "sum", term)

    def element(b: KernelBuilder, index: Index) -> Value:
        total = totals.load(b, index)
        return x.load(b, index) / b.select(total.eq(0), 1, mathematics.sqrt(total) if norm == "L2" else total)

    return Pointwise(_F32, x.shape, element)


@lowering(DOMAIN + "ArrayFeatureExtractor")
def feature_extractor(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    node.require_rank(x, 1)
    flat, known, fault = (
        views.reshape(indices, [indices.size]),
        node.constant(indices),
        node.fault("an index is out of range"),
    )
    for extreme in () if known is None or not known.size else (int(known.min()), int(known.max())):
        inside = symbolic.within(symbolic.expr(extreme), x.shape[-1])
        node.require(inside, "the index {} is out of range for the size {}", extreme, x.shape[-1])

    def element(b: KernelBuilder, index: Index) -> Value:
        value, size = flat.load(b, index[-1:]), x.shape[-1]
        column = b.checked_index(value, size, fault, from_end=False) if known is None else b.index(value, size)
        return x.load(b, (*index[: x.rank - 1], column))

    return Pointwise(x.dtype, (*(x.shape[:-1] or [1]), indices.size), element)


@lowering(DOMAIN + "FeatureVectorizer")
def feature_vectorizer(node: Node, *inputs: Tensor) -> Tensor:
    """As in ONNX Runtime, each input is cut, or padded with zeros, to its width in inputdimensions."""
    widths = numbers(node, "inputdimensions", np.int64).tolist()
    if len(widths) != len(inputs) or min(widths) < 0:
        node.fail(f"inputdimensions is {widths[:8]} for {len(inputs)} inputs", MALFORMED)
    parts = []
    for x, width in zip(inputs, widths, strict=True):
        node.require_rank(x, 1)
        shape = (1, x.size) if x.rank == 1 else (x.shape[0], symbolic.product(x.shape[1:]))
        parts.append(views.pad(views.converted(views.reshape(x, shape), _F32), (0, 0), (0, width - shape[1]), 0))
    return joined(node, parts, 1)
