"""The attention operators of com.microsoft that encoders use."""

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index, Shape
from castiron.compiler.kernels.tensor import Pointwise, Tensor
from castiron.compiler.ops.attention import Bias, Scores, after_past, merge_heads, read_position, split_heads
from castiron.compiler.ops.contrib import expect_attributes, positive, refuse_inputs, require_floats
from castiron.compiler.ops.matmul import wide_matmul
from castiron.compiler.ops.microsoft.fused_layers import with_bias
from castiron.compiler.ops.quantized_layers import float_product
from castiron.compiler.ops.registry import lowering
from castiron.compiler.symbolic import Expr, Size
from castiron.format.dtypes import DType

_COMMON_ATTRIBUTES = {"num_heads": int, "scale": float, "mask_filter_value": float, "unidirectional": int}


def parts(node: Node, x: Tensor, widths: list[Size]) -> list[Tensor]:
    """Of the last axis."""
    node.require_rank(x, 1)
    node.require_equal(x.shape[-1], symbolic.total(widths), "a packed width and the sum of its parts")

    def part(number: int) -> Tensor:
        start = symbolic.total(widths[:number])
        return views.view(x, (*x.shape[:-1], widths[number]), lambda index: (*index[:-1], index[-1] + start))

    return [part(number) for number in range(len(widths))]


def _add_padding_mask(node: Node, bias: Bias, mask: Tensor, shape: Shape) -> None:
    """It holds each sequence's end, then perhaps each one's start; or a flag for each key, or each query and key."""
    node.require_kind("i", mask)
    node.require_rank(mask, 1, 3)
    batch, _, queries, keys = shape
    penalty = node.attribute("mask_filter_value", -10000.0)
    if mask.rank == 1:
        has_starts = symbolic.equal(mask.shape[0], 2 * batch)
        fits = symbolic.any_of((symbolic.equal(mask.shape[0], batch), has_starts))
        node.require(fits, "a mask of {} positions does not suit a batch of {}", mask.shape[0], batch)
    else:
        node.require_shape(mask, (batch, keys) if mask.rank == 2 else (batch, queries, keys), "the mask")

    def is_seen(b: KernelBuilder, index: Index) -> Value | Expr:
        if mask.rank > 1:
            return mask.load(b, (index[0], *index[1 - mask.rank :])) > 0
        end, start = (read_position(b, mask, (index[0] + batch * part,)) for part in (0, has_starts))
        return b.condition(symbolic.less(index[3], end)) & b.condition(symbolic.at_least(index[3], start * has_starts))

    bias.terms.append(lambda b, index: b.select(is_seen(b, index), 0, b.constant(penalty, DType.float32)))


def add_term(node: Node, bias: Bias, term: Tensor | None, shape: Shape) -> None:
    if term is not None:
        node.require_kind("f", term)
        node.require_rank(term, 4, 4)
        bias.terms.append(node.broadcast_to(term, shape).load)


def _attend(
    node: Node, queries: Tensor, keys: Tensor, values: Tensor, past: Expr, mask: Tensor | None, term: Tensor | None
) -> Tensor:
    scores, bias = Scores(node, queries, keys, node.attribute("scale", 0.0) or None), Bias()
    if mask is not None:
        _add_padding_mask(node, bias, mask, scores.shape)
    add_term(node, bias, term, scores.shape)
    if node.attribute("unidirectional", 0) == 1:
        *_, length, total = scores.shape

        def first(b: KernelBuilder, index: Index) -> Expr:
            """The last query sees every key, even if there are more new keys than queries."""
            return symbolic.select(symbolic.equal(index[2], length - 1), total - length, past)

        bias.within(first, None, 0)
    return merge_heads(scores.attend(values, bias))


def _self_attention(
    node: Node, packed: Tensor, mask: Tensor | None, past: Tensor | None, term: Tensor | None
) -> list[Tensor | None]:
    """`packed` holds queries, keys and values side by side. A past holds keys and values along its first axis."""
    widths = node.attribute("qkv_hidden_sizes", None) or [packed.shape[-1] // 3] * 3
    if len(widths) != 3 or any(symbolic.expr(width).low < 0 for width in widths):
        node.fail(f"qkv_hidden_sizes is {widths}, where three sizes are needed")
    queries, keys, values = (split_heads(node, x, positive(node, "num_heads")) for x in parts(node, packed, widths))
    if past is not None:
        node.require_rank(past, 5, 5)
        node.require_equal(past.shape[0], 2, "the first size of the past and 2")
        keys = after_past(node, views.view(past, past.shape[1:], lambda index: (0, *index)), keys)
        values = after_past(node, views.view(past, past.shape[1:], lambda index: (1, *index)), values)
    result = _attend(node, queries, keys, values, symbolic.ZERO if past is None else past.shape[3], mask, term)
    if not node.wants(1):
        return [result]
    node.require_shape(values, keys.shape, "the values")

    def present(b: KernelBuilder, index: Index) -> Value:
        return b.choose(symbolic.equal(index[0], 0), lambda: keys.load(b, index[1:]), lambda: values.load(b, index[1:]))

    return [result, Pointwise(keys.dtype, (2, *keys.shape), present)]


@lowering("com.microsoft.Attention")
def self_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    term: Tensor | None = None,
    past_length: Tensor | None = None,
) -> list[Tensor | None]:
    """Rotary embeddings and a buffer that past and present share are refused.

    A mask holds each sequence's end, its ends and starts, or a flag for every key. Its other forms are refused.
    """
    expect_attributes(node, **_COMMON_ATTRIBUTES, qkv_hidden_sizes=list[int], do_rotary=0, past_present_share_buffer=0)
    refuse_inputs(node, past_sequence_length=past_length)
    require_floats(node, x, weights)
    node.require_rank(weights, 2, 2)
    packed = with_bias(node, views.converted(wide_matmul(node, x, weights), x.dtype), bias)
    return _self_attention(node, packed, mask, past, term)


@lowering("com.microsoft.QAttention")
def quantized_self_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weights_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    past: Tensor | None = None,
) -> list[Tensor | None]:
    """It has the limits of com.microsoft.Attention."""
    expect_attributes(node, **_COMMON_ATTRIBUTES, do_rotary=0, past_present_share_buffer=0)
    node.require_rank(weights, 2, 2)
    packed = float_product(node, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return _self_attention(node, packed, mask, past, None)


@lowering("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    node: Node,
    queries: Tensor,
    keys: Tensor | None = None,
    values: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    term: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    past_length: Tensor | None = None,
    beams: Tensor | None = None,
) -> list[Tensor]:
    """Packed inputs, a buffer that past and present share, and the output of scores are refused."""
    expect_attributes(node, **_COMMON_ATTRIBUTES)
    refuse_inputs(node, past_sequence_length=past_length, cache_indirection=beams)
    if keys is None or values is None:
        node.fail("packed queries, keys and values are not supported", "give them as three inputs")
    if (past_keys is None) != (past_values is None):
        node.fail("it has only one of past_key and past_value")
    require_floats(node, queries, keys, values)
    node.require_rank(queries, 3, 3)
    node.require_rank(keys, 3, 4)
    node.require_rank(values, keys.rank, keys.rank)
    heads, width = positive(node, "num_heads"), queries.shape[2]
    widths: list[Size] = [width, width, values.shape[-1] * (heads if values.rank == 4 else 1)]
    biases = [None] * 3 if bias is None else parts(node, bias, widths)
    # Keys and values that come split into heads were cached, with their biases.
    queries, keys, values = (
        x if x.rank == 4 else split_heads(node, with_bias(node, x, each), heads)
        for x, each in zip((queries, keys, values), biases, strict=True)
    )
    keys, values = after_past(node, past_keys, keys), after_past(node, past_values, values)
    past = symbolic.ZERO if past_keys is None else past_keys.shape[2]
    return [_attend(node, queries, keys, values, past, mask, term), keys, values]
