"""Linear attention: each head keeps a matrix, which every token decays, corrects, adds to and reads."""

from dataclasses import dataclass
from typing import NamedTuple

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir import mathematics
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.procedure import Output, Phase, Procedure
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.ops.attention import merge_heads, shaped, split_heads
from castiron.compiler.ops.contrib import positive
from castiron.compiler.ops.registry import lowering
from castiron.compiler.symbolic import Expr, Size
from castiron.format.dtypes import DType

F32 = DType.float32


class Heads(NamedTuple):
    queries: Size
    keys: Size
    values: Size  # each has a state


@dataclass(frozen=True)
class _Recurrence:
    """The inputs are [batch, heads, tokens, ...], and the state is [batch, heads, key width, value width]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    past: Tensor
    decay: Tensor | None  # as factors
    rates: Tensor | None
    scale: float
    result: Output
    state: Output
    history: Output | None

    def run_column(self, b: KernelBuilder, index: Index) -> None:
        """No column of a state depends on another, so each lane takes one through all the tokens."""
        batch, head, column = index
        depth = self.state.shape[2]
        with b.loop(depth) as row:
            self.state.store(
                b, (batch, head, row, column), b.convert(self.past.load(b, (batch, head, row, column)), F32)
            )
        with b.loop(self.values.shape[2]) as token:
            self._write(b, index, token)
            self._read(b, index, token)

    def _write(self, b: KernelBuilder, index: Index, token: Expr) -> None:
        batch, head, column = index
        heads, depth = self.state.shape[1:3]
        key = (batch, head // (heads // self.keys.shape[1]), token)
        recalled = b.variable(b.constant(0, F32))
        if self.decay is not None or self.rates is not None:
            with b.loop(depth) as row:
                kept = self.state.load(b, (batch, head, row, column))
                if self.decay is not None:
                    kept *= self.decay.load(b, (batch, head, token, row))
                    self.state.store(b, (batch, head, row, column), kept)
                recalled.set(b.fma(kept, self.keys.load(b, (*key, row)), recalled.get()))
        change = self.values.load(b, (batch, head, token, column))
        if self.rates is not None:
            change = (change - recalled.get()) * self.rates.load(b, (batch, token, head))
        with b.loop(depth) as row:
            updated = b.fma(self.keys.load(b, (*key, row)), change, self.state.load(b, (batch, head, row, column)))
            self.state.store(b, (batch, head, row, column), updated)
            if self.history is not None:
                self.history.store(b, (batch, token, head, row, column), updated)

    def _read(self, b: KernelBuilder, index: Index, token: Expr) -> None:
        batch, head, column = index
        heads, depth = self.state.shape[1:3]
        readers = self.result.shape[1] // heads
        scale = self.scale or 1 / mathematics.sqrt(b.convert(b.integer(depth), F32))
        with b.loop(readers) as reader:
            own = head * readers + reader
            query = (batch, own // (self.result.shape[1] // self.queries.shape[1]), token)
            total = b.variable(b.constant(0, F32))
            with b.loop(depth) as row:
                held = self.state.load(b, (batch, head, row, column))
                total.set(b.fma(self.queries.load(b, (*query, row)), held, total.get()))
            self.result.store(b, (batch, own, token, column), total.get() * scale)


def _decay_factors(node: Node, decay: Tensor, tokens: tuple[Expr, Expr], heads: Size, depth: Expr) -> Tensor:
    """From logarithms: one for each head, or for each row of its state."""
    logarithms = split_heads(node, decay, heads)
    logarithms = shaped(node, logarithms, (tokens[0], heads, tokens[1], logarithms.shape[3]), "the decay")
    factors = node.pointwise(mathematics.exp, logarithms, dtype=F32)
    return node.broadcast_to(factors, (*factors.shape[:3], depth))


@lowering("LinearAttention")
def linear_attention(
    node: Node,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    rates: Tensor | None = None,
) -> list[Tensor | None]:
    query_heads, key_heads = positive(node, "q_num_heads"), positive(node, "kv_num_heads")
    heads = positive(node, "v_num_heads") if node.attribute("v_num_heads", 0) else key_heads
    if query_heads % key_heads or heads % key_heads or (node.attribute("v_num_heads", 0) and query_heads != key_heads):
        node.fail(f"{query_heads} query heads, {key_heads} key heads and {heads} value heads do not go together")
    return recur(node, Heads(query_heads, key_heads, heads), queries, keys, values, past, decay, rates)


def _require_groups(node: Node, counts: Heads) -> None:
    """Neighbouring states may share a key, and either they share a query or queries share a state."""
    queries, keys, values = map(symbolic.expr, counts)
    rests = (values % keys, symbolic.maximum(queries, values) % symbolic.minimum(queries, values))
    fits = symbolic.all_of((symbolic.less(0, symbolic.minimum(*counts)), *(symbolic.equal(each, 0) for each in rests)))
    node.require(fits, "{} query heads, {} key heads and {} value heads do not go together", *counts)


def recur(
    node: Node,
    counts: Heads,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    past: Tensor | None,
    decay: Tensor | None,
    rates: Tensor | None,
) -> list[Tensor | None]:
    """From [batch, tokens, heads * width] to the result, the last state, and every state if the node gives those."""
    rule = node.choice("update_rule", "gated_delta", "linear", "gated", "delta")
    for name, given, word in (("decay", decay, "gated"), ("beta", rates, "delta")):
        if (given is not None) != (word in rule):
            node.fail(f"the update rule {rule} {'needs' if given is None else 'does not take'} the input {name!r}")
    _require_groups(node, counts)
    query_heads, key_heads, heads = counts
    queries, values = split_heads(node, queries, query_heads), split_heads(node, values, heads)
    (batch, _, length, depth), width = queries.shape, values.shape[3]
    keys = shaped(node, split_heads(node, keys, key_heads), (batch, key_heads, length, depth), "the keys")
    values = shaped(node, values, (batch, heads, length, width), "the values")
    shape = (batch, symbolic.expr(heads), depth, width)
    past = views.filled(queries.dtype, shape, 0) if past is None else shaped(node, past, shape, "the past state")
    if decay is not None:
        decay = _decay_factors(node, decay, (batch, length), heads, depth)
    if rates is not None:
        node.require_rank(rates, 3, 3)
        rates = shaped(node, rates, (batch, length, rates.shape[2]), "beta")
        rates = node.broadcast_to(rates, (batch, length, heads))
    result = Output(queries.dtype, (batch, symbolic.maximum(query_heads, heads), length, width), (0, 2, 1, 3))
    state, history = Output(F32, shape), Output(past.dtype, (batch, length, *shape[1:])) if node.wants(2) else None
    scale = node.attribute("scale", 0.0)
    recurrence = _Recurrence(queries, keys, values, past, decay, rates, scale, result, state, history)
    outputs = [each for each in (result, state, history) if each is not None]
    Procedure(outputs, Phase((batch, heads, width), recurrence.run_column, is_light=True))
    return [merge_heads(result), views.converted(state, past.dtype), history]
