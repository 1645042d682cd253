"""ONNX's Attention, and the parts from which every attention operator is put together."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final, TypeVar

from castiron.compiler import symbolic
from castiron.compiler.graph.caches import Cache
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir import formats, mathematics
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import reductions, views
from castiron.compiler.kernels.fusion import Element, KernelBuilder
from castiron.compiler.kernels.indexing import Index, Shape
from castiron.compiler.kernels.quantized import without_constant_axes
from castiron.compiler.kernels.tensor import Pointwise, Tensor
from castiron.compiler.ops.contrib import positive
from castiron.compiler.ops.matmul import wide_matmul
from castiron.compiler.ops.registry import lowering
from castiron.compiler.ops.slicing import replaced
from castiron.compiler.symbolic import Expr, Size
from castiron.format.dtypes import DType

_BEYOND_ANY_LENGTH: Final = 2**40
_T = TypeVar("_T")


def split_heads(node: Node, x: Tensor, heads: Size) -> Tensor:
    """From [batch, length, heads * width] to [batch, heads, length, width]."""
    node.require_rank(x, 3, 3)
    batch, length, hidden = x.shape
    node.require(symbolic.equal(hidden // heads * heads, hidden), "a width of {} cannot form {} heads", hidden, heads)
    width = hidden // heads
    return views.view(x, (batch, heads, length, width), lambda i: (i[0], i[2], i[1] * width + i[3]))


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return views.reshape(views.transpose(x, (0, 2, 1, 3)), (batch, length, heads * width))


def shaped(node: Node, x: Tensor, shape: tuple[Size, ...], name: str) -> Tensor:
    """`x`, which must have this shape, with its sizes spelled that way."""
    node.require_shape(x, shape, name)
    return x if x.shape == tuple(shape) else views.view(x, shape, tuple)


def after_past(node: Node, past: Tensor | None, new: Tensor) -> Tensor:
    """Keys or values, [batch, heads, length, width], after those of earlier calls."""
    if past is None:
        return new
    node.require_same_type(past, new)
    node.require_rank(past, 4, 4)
    length = past.shape[2]
    node.require_shape(past, replaced(new.shape, 2, length), "the past")
    shape = replaced(new.shape, 2, length + new.shape[2])
    if isinstance(past, Cache) and past.grows_in_place:
        return past.appended(node, [new], shape, 2)

    def element(b: KernelBuilder, index: Index) -> Value:
        fresh = replaced(index, 2, index[2] - length)
        return b.choose(symbolic.less(index[2], length), lambda: past.load(b, index), lambda: new.load(b, fresh))

    return Pointwise(new.dtype, shape, element)


def read_position(b: KernelBuilder, x: Tensor, index: Index) -> Expr:
    """An element as a position to compare others with. Whatever the data, sums of a few cannot overflow."""
    value = b.convert(x.load(b, index), DType.int64)
    return b.index(b.minimum(b.maximum(value, -_BEYOND_ANY_LENGTH), _BEYOND_ANY_LENGTH))


@dataclass
class Bias:
    """What is added to the scores, and which of them count. Each is a function of (batch, head, query, key)."""

    terms: list[Element] = field(default_factory=list)
    conditions: list[Callable[[KernelBuilder, Index], Value | Expr]] = field(default_factory=list)
    sink: Element | None = None  # the score of the first key, in place of all that would make or hide it
    may_hide_all: bool = False  # whether a query may be left without a key, and must then give zeros

    def within(self, first: Callable[[KernelBuilder, Index], Expr], before: int | None, after: int | None) -> None:
        """Lets a query see only the keys so far from its own position. `first` gives that of the first query."""
        if before is not None:
            reach = min(before, _BEYOND_ANY_LENGTH)
            self.conditions.append(lambda b, i: symbolic.at_least(i[3], first(b, i) + i[2] - reach))
        if after is not None:
            lead = min(after, _BEYOND_ANY_LENGTH)
            self.conditions.append(lambda b, i: symbolic.at_least(first(b, i) + i[2] + lead, i[3]))

    def at(self, where: Callable[[KernelBuilder, Index], Index]) -> "Bias":
        """For scores that are some of those that it was made for."""

        def moved(function: Callable[[KernelBuilder, Index], _T]) -> Callable[[KernelBuilder, Index], _T]:
            return lambda b, index: function(b, where(b, index))

        return Bias([moved(each) for each in self.terms], [moved(each) for each in self.conditions])

    def applied(self, b: KernelBuilder, index: Index, score: Value) -> Value:
        for term in self.terms:
            score += b.convert(term(b, index), score.dtype)
        for condition in self.conditions:
            score = b.select(condition(b, index), score, -math.inf)
        if self.sink is not None:
            score = b.select(symbolic.equal(index[3], 0), b.convert(self.sink(b, index), score.dtype), score)
        return score


class Scores:
    """The steps from queries and keys, [batch, heads, length, width], to probabilities.

    Only those that an output needs are ever computed. Between the two products, they fuse into one kernel.
    """

    def __init__(self, node: Node, queries: Tensor, keys: Tensor, scale: float | None, softcap: float = 0) -> None:
        node.require_same_type(queries, keys)
        node.require_rank(queries, 4, 4)
        node.require_rank(keys, 4, 4)
        batch, heads, _, width = queries.shape
        self._node, self._dtype, self._key_heads = node, queries.dtype, keys.shape[1]
        is_grouped = symbolic.equal(heads // self._key_heads * self._key_heads, heads)
        node.require(is_grouped, "{} query heads cannot share {} key heads", heads, self._key_heads)
        self.shape: Shape = (*queries.shape[:3], keys.shape[2])
        keys = self._for_each_head(shaped(node, keys, (batch, *keys.shape[1:3], width), "the keys"))
        dots = wide_matmul(node, queries, views.transpose(keys, (0, 1, 3, 2)))

        def scaled(b: KernelBuilder, index: Index) -> Value:
            root = mathematics.sqrt(b.convert(b.integer(width), dots.dtype))
            return dots.load(b, index) * (1 / root if scale is None else scale)

        self.scaled = self.capped = Pointwise(dots.dtype, self.shape, scaled)
        if softcap > 0:
            self.capped = Pointwise(
                dots.dtype, self.shape, lambda b, i: mathematics.tanh(self.scaled.load(b, i) / softcap) * softcap
            )

    def _for_each_head(self, x: Tensor) -> Tensor:
        heads = self.shape[1]
        if x.shape[1] == heads:
            return x
        return views.view(x, replaced(x.shape, 1, heads), lambda i: replaced(i, 1, i[1] // (heads // x.shape[1])))

    def biased(self, bias: Bias) -> Tensor:
        return Pointwise(self.capped.dtype, self.shape, lambda b, i: bias.applied(b, i, self.capped.load(b, i)))

    def probabilities(self, bias: Bias, precision: DType | None = None) -> Tensor:
        return self._zero_if_hidden(self._softmax(bias, precision), bias)

    def attend(self, values: Tensor, bias: Bias, precision: DType | None = None) -> Tensor:
        """[batch, heads, queries, the values' width]"""
        self._node.require_rank(values, 4, 4)
        shape = (self.shape[0], self._key_heads, self.shape[3], values.shape[3])
        values = views.converted(shaped(self._node, values, shape, "the values"), self.capped.dtype)
        result = wide_matmul(self._node, self._softmax(bias, precision), self._for_each_head(values))
        return views.converted(self._zero_if_hidden(result, bias), self._dtype)

    def _softmax(self, bias: Bias, precision: DType | None) -> Tensor:
        logits = self.biased(bias)
        widened = views.converted(logits, DType.float64) if precision is DType.float64 else logits
        return views.converted(reductions.Softmax(widened, [3]), logits.dtype)

    def _zero_if_hidden(self, x: Tensor, bias: Bias) -> Tensor:
        """This looks at the bias alone, so that a NaN in the data still shows."""
        if not bias.may_hide_all:
            return x
        dtype = self.capped.dtype
        alone = without_constant_axes(dtype, self.shape, lambda b, i: bias.applied(b, i, b.constant(0, dtype)))
        peak = reductions.reduce(alone, [3], "max")
        return Pointwise(x.dtype, x.shape, lambda b, i: b.select(peak.load(b, i).eq(-math.inf), 0, x.load(b, i)))


def _add_mask(node: Node, bias: Bias, mask: Tensor, shape: Shape) -> None:
    """A mask that is too short hides the last keys. Before opset 24, one of length 1 is broadcast instead."""
    node.require_rank(mask, 1, 4)
    length, keys = mask.shape[-1], shape[-1]
    if length != keys:
        fits = symbolic.any_of((symbolic.at_least(keys, length), symbolic.equal(length, 1)))
        node.require(fits, "the mask covers {} keys, but there are {}", length, keys)
    full = node.broadcast_to(mask, (*shape[:-1], length))
    step = symbolic.unequal(length, 1) if node.opset < 24 and length != keys else symbolic.ONE
    dtype = DType.bool if mask.dtype is DType.bool else formats.compute_type(mask.dtype)

    def element(b: KernelBuilder, index: Index) -> Value:
        at = replaced(index, 3, index[3] * step)
        return b.choose(symbolic.less(at[3], length), lambda: full.load(b, at), lambda: b.constant(0, dtype))

    (bias.conditions if dtype is DType.bool else bias.terms).append(element)
    if length != keys:
        bias.conditions.append(lambda b, index: symbolic.less(index[3] * step, length))
    bias.may_hide_all = True


def _window_size(node: Node, name: str) -> int | None:
    size: int = node.attribute(name, -1)
    if size < -1:
        node.fail(f"{name} is {size}", "use -1 for no limit")
    return None if size == -1 else size


@lowering("Attention")
def attention(
    node: Node,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    lengths: Tensor | None = None,
) -> list[Tensor | None]:
    """The softmax is never taken in less than float32."""
    node.require_rank(queries, 3, 4)
    is_merged = queries.rank == 3
    if (past_keys is None) != (past_values is None):
        node.fail("it has only one of past_key and past_value")
    if past_keys is not None and lengths is not None:
        node.fail("it has both a past and nonpad_kv_seqlen")

    def by_heads(x: Tensor, count: str) -> Tensor:
        if is_merged:
            return split_heads(node, x, positive(node, count))
        node.require_rank(x, 4, 4)
        node.require_equal(node.attribute(count, x.shape[1]), x.shape[1], f"{count} and an input's number of heads")
        return x

    keys = after_past(node, past_keys, by_heads(keys, "kv_num_heads"))
    values = after_past(node, past_values, by_heads(values, "kv_num_heads"))
    scale, softcap = node.attribute("scale", None), node.attribute("softcap", 0.0)
    scores, bias = Scores(node, by_heads(queries, "q_num_heads"), keys, scale, softcap), Bias()
    if mask is not None:
        _add_mask(node, bias, mask, scores.shape)
    if lengths is not None:
        node.require_shape(lengths, scores.shape[:1], "nonpad_kv_seqlen")
        bias.conditions.append(lambda b, index: symbolic.less(index[3], read_position(b, lengths, index[:1])))

    def first_position(b: KernelBuilder, index: Index) -> Expr:
        if lengths is not None:
            return read_position(b, lengths, index[:1]) - scores.shape[2]
        return symbolic.ZERO if past_keys is None else past_keys.shape[2]

    before, after = _window_size(node, "left_window_size"), _window_size(node, "right_window_size")
    bias.within(first_position, before, 0 if node.attribute("is_causal", 0) else after)
    bias.may_hide_all |= lengths is not None or before is not None
    precision = node.dtype("softmax_precision", DType.float32)
    result = scores.attend(values, bias, precision)
    exposed = _exposed_scores(node, scores, bias, precision) if node.wants(3) else None
    return [
        merge_heads(result) if is_merged else result,
        keys,
        values,
        exposed and views.converted(exposed, keys.dtype),
    ]


def _exposed_scores(node: Node, scores: Scores, bias: Bias, precision: DType) -> Tensor:
    match node.attribute("qk_matmul_output_mode", 0):
        case 0:
            return scores.scaled
        case 1:
            return scores.capped
        case 2:
            return scores.biased(bias)
        case 3:
            return scores.probabilities(bias, precision)
        case mode:
            node.fail(f"qk_matmul_output_mode is {mode}", "use 0 to 3")
