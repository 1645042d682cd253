"""Convolution, as a product of the weights with a view of the input's windows."""

from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import views
from castiron.compiler.kernels.contraction import contract
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index, unflatten
from castiron.compiler.kernels.layout import long_axes
from castiron.compiler.kernels.tensor import Pointwise, Reduction, Tensor
from castiron.compiler.ops import integer_products
from castiron.compiler.ops.registry import lowering
from castiron.compiler.ops.windows import Window, window_of
from castiron.compiler.symbolic import Expr

_FEW_FILTERS: Final = 8  # for each channel; a product would leave most of its lanes idle
_TINY_GROUPS: Final = (2, 4)  # channels; whole groups then fill the vectors of every CPU


@lowering("Conv")
def convolution(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    node.require_same_type(x, weights, *filter(None, [bias]))
    result = convolve(node, x, weights)
    if bias is None:
        return views.converted(result, x.dtype)
    node.require_rank(bias, 1, 1)
    node.require_equal(bias.shape[0], weights.shape[0], "the numbers of biases and of filters")
    return Pointwise(x.dtype, result.shape, lambda b, index: result.load(b, index) + bias.load(b, index[1:2]))


def convolve(node: Node, x: Tensor, weights: Tensor, padding: Tensor | None = None) -> Tensor:
    """By the node's attributes, without a bias, in the compute type. `padding` is a scalar to pad with, or else 0."""
    node.require_rank(x, 3)
    node.require_rank(weights, x.rank, x.rank)
    groups = node.attribute("group", 1)
    if groups < 1:
        node.fail(f"group is {groups}, where at least 1 is needed")
    filters, channels, *kernel = weights.shape
    node.require_equal(x.shape[1], channels * groups, "the input's channels and those that the weights take")
    node.require(symbolic.equal(filters % groups, 0), f"{{}} filters cannot form {groups} groups", filters)
    if (exact := integer_products.dequantized_convolution(node, x, weights, convolve)) is not None:
        return exact
    window = window_of(node, x, kernel)
    spatial, per_group = len(kernel), filters // groups
    shape = (x.shape[0], per_group * groups, *window.output)

    def tap(output: Index, offset: Index) -> list[Expr]:
        return [o * s + k * d for o, s, k, d in zip(output, window.strides, offset, window.dilations, strict=True)]

    is_depthwise = channels == 1 and groups > 1 and (per_group.high <= _FEW_FILTERS or x.dtype.kind != "f")
    if is_depthwise and per_group != 1:
        x = _repeated(x, per_group)
    source = _channels_last(x, window, padding)
    if is_depthwise:  # one lane for each channel
        taps = views.copy(weights, (1, *range(2, x.rank), 0))

        def term(b: KernelBuilder, index: Index, offset: Index) -> Value:
            value, weight = source.load(b, (*index[:2], *tap(index[2:], offset))), taps.load(b, (index[1], 0, *offset))
            return b.convert(value, weight.dtype) * weight  # a quantized input stays in bytes

        return Reduction(weights.dtype, shape, kernel, "sum", term)
    if groups > 1 and x.dtype.kind == "f" and channels == per_group and channels.constant in _TINY_GROUPS:
        members = views.copy(weights, (*range(1, x.rank), 0))

        def grouped_term(b: KernelBuilder, index: Index, position: Index) -> Value:
            channel = index[1] // channels * channels + position[0]
            value = source.load(b, (index[0], channel, *tap(index[2:], position[1:])))
            return value * members.load(b, (index[1], *position))

        return Reduction(x.dtype, shape, (channels, *kernel), "sum", grouped_term)

    lhs = views.view(
        source,
        (groups, x.shape[0], *window.output, *kernel, channels),
        lambda i: (i[1], i[0] * channels + i[-1], *tap(i[2 : 2 + spatial], i[2 + spatial : -1])),
    )
    rhs = views.view(
        weights, (groups, *kernel, channels, per_group), lambda i: (i[0] * per_group + i[-1], i[-2], *i[1:-2])
    )
    product = contract(lhs, rhs, 1, grouped=True)

    def source_of(i: Index) -> Index:
        group, column = unflatten(i[1], (groups, per_group))
        return (group, i[0], *i[2:], column)

    return views.view(product, shape, source_of)


def _repeated(x: Tensor, times: Expr) -> Tensor:
    """Each channel, so many times in a row."""
    repeated = views.view(x, (x.shape[0], x.shape[1] * times, *x.shape[2:]), lambda i: (i[0], i[1] // times, *i[2:]))
    return views.copy(repeated, (0, *range(2, x.rank), 1))


def _channels_last(x: Tensor, window: Window, padding: Tensor | None) -> Tensor:
    """The input with its padding in place, so that the inner loops test nothing."""
    order = (0, *range(2, x.rank), 1)
    if any(size != 0 for size in (*window.before, *window.after)):
        return views.pad(x, (0, 0, *window.before), (0, 0, *window.after), padding or 0, order)
    return x if long_axes(x) == [axis for axis in order if x.shape[axis] != 1] else views.copy(x, order)
