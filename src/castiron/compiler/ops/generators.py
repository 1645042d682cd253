"""Operators that make a tensor from sizes and attributes."""

from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node, constant_from
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Constant, Pointwise, Tensor
from castiron.compiler.ops.registry import lowering
from castiron.compiler.symbolic import Expr
from castiron.format.dtypes import DType

_PLAIN_VALUES: Final = {
    "value_float": DType.float32,
    "value_floats": DType.float32,
    "value_int": DType.int64,
    "value_ints": DType.int64,
}
_LONGEST_RANGE: Final = 2**62


@lowering("Constant")
def constant(node: Node) -> Tensor:
    if (text := node.attribute("value_string", node.attribute("value_strings", None))) is not None:
        return node.scope.string_constant([text], ()) if isinstance(text, str) else node.scope.string_constant(text)
    for name, dtype in _PLAIN_VALUES.items():
        if (value := node.attribute(name, None)) is not None:
            return Constant.of(value, dtype)
    if (tensor := node.attribute("value", None)) is None:
        node.fail("it has no value")
    return constant_from(tensor, node.where, node.scope)


@lowering("ConstantOfShape")
def constant_of_shape(node: Node, shape: Tensor) -> Tensor:
    sizes, tensor = [node.size(size) for size in node.integers(shape)], node.attribute("value", None)
    if tensor is None:
        return views.filled(DType.float32, sizes, 0)
    value = constant_from(tensor, node.where)
    if value.size != 1:
        node.fail(f"its value has {value.size} elements, where one is needed")
    return views.filled(value.dtype, sizes, value.produce().astype(formats.compute_type(value.dtype).numpy).item())


@lowering("Range")
def range_(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    node.require_same_type(start, limit, delta)
    node.require_kind("fi", start)
    if start.dtype.kind == "f":
        return _float_range(node, node.scalar(start), node.scalar(limit), node.scalar(delta))
    first, last, step = (node.integer(x) for x in (start, limit, delta))
    node.require(symbolic.unequal(step, 0), "delta is 0")
    span = symbolic.select(symbolic.at_least(step, 0), last - first, first - last)
    count = symbolic.maximum((span - 1) // symbolic.maximum(step, -step) + 1, 0)
    node.require(symbolic.at_least(symbolic.LONGEST_AXIS, count), "{} elements are too many for any memory", count)
    return Pointwise(start.dtype, [count], lambda b, index: b.fitting(first + index[0] * step, start.dtype))


def _float_range(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    def length(first: Value, last: Value, step: Value) -> Value:
        b = first.builder
        # A quotient just above a whole number must not round down to it. The usual case needs no float64 of a GPU.
        if (first.constant, step.constant) != (0, 1):
            first, last, step = (b.convert(each, DType.float64) for each in (first, last, step))
        count = b.maximum(b.apply("ceil", (last - first) / step), 0)
        return b.convert(b.select((count < _LONGEST_RANGE) & step.ne(0), count, -1), INDEX)

    def element(b: KernelBuilder, index: Index) -> Value:
        first = start.load(b, ())
        return first + b.convert(b.integer(index[0]), first.dtype) * delta.load(b, ())

    lengths = node.pointwise(length, start, limit, delta, dtype=INDEX)
    (count,) = node.scope.integers(lengths, node.where, -1, _LONGEST_RANGE)
    node.require(symbolic.at_least(count, 0), "the range has no end: delta is 0, or a value is not finite")
    return Pointwise(start.dtype, [symbolic.maximum(count, 0)], element)


def _diagonal(index: Index) -> Expr:
    return index[-1] - index[-2]


@lowering("EyeLike")
def eye_like(node: Node, x: Tensor) -> Tensor:
    node.require_rank(x, 2, 2)
    dtype, k = node.dtype("dtype", x.dtype), symbolic.clamp(node.attribute("k", 0), -_LONGEST_RANGE, _LONGEST_RANGE)
    return Pointwise(
        dtype,
        x.shape,
        lambda b, index: b.convert(b.condition(symbolic.equal(_diagonal(index), k)), formats.compute_type(dtype)),
    )


@lowering("Trilu")
def trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    node.require_rank(x, 2)
    edge = symbolic.clamp(0 if k is None else node.integer(k), -_LONGEST_RANGE, _LONGEST_RANGE)
    side = 1 if node.attribute("upper", 1) else -1

    def element(b: KernelBuilder, index: Index) -> Value:
        return b.select(symbolic.at_least((_diagonal(index) - edge) * side, 0), x.load(b, index), 0)

    return Pointwise(x.dtype, x.shape, element)


@lowering("OneHot")
def one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    axis = node.axis(node.attribute("axis", -1), indices.rank + 1)
    classes = node.size(node.integer(views.converted(depth, INDEX)), "depth")
    node.require_rank(values, 1, 1)
    node.require(symbolic.equal(values.size, 2), "values has {} elements, where two are needed", values.size)

    def element(b: KernelBuilder, index: Index) -> Value:
        source = indices.load(b, (*index[:axis], *index[axis + 1 :]))
        hot = b.convert(source, INDEX)
        if node.opset >= 11 and source.dtype.kind != "u":
            hot = b.select(hot < 0, hot + b.integer(classes), hot)
        return b.select(hot.eq(b.integer(index[axis])), values.load(b, [1]), values.load(b, [0]))

    return Pointwise(values.dtype, (*indices.shape[:axis], classes, *indices.shape[axis:]), element)
