"""Attention, recognised by what its index functions do rather than by the operators that spell it."""

from collections.abc import Callable, Collection, Iterator
from typing import Final, TypeVar

from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.ir import Value, walk, without_dead_code
from castiron.compiler.kernels import views
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.fusion import KernelBuilder, Read, ancestry
from castiron.compiler.kernels.indexing import Index, any_index
from castiron.compiler.kernels.reductions import Softmax
from castiron.compiler.kernels.tensor import Pointwise, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.symbolic import Expr, Symbol
from castiron.format.dtypes import DType

WIDEST_HEAD: Final = 512
_LONGEST_CHAIN: Final = 24
_AFFINE_OPERANDS: Final = {"add": (0, 1), "sub": (0, 1), "mul": (0, 1), "fma": (0, 1, 2), "div": (0,), "select": (1, 2)}
_TensorT = TypeVar("_TensorT", bound=Tensor)


class Attention(Tensor):
    """softmax(score(queries @ keys.T)) @ values, without the scores ever being in memory.

    The operands are [*batch, length, width]. `score(b, (*batch, query, key), dot)` applies scales and masks.
    If `is_guarded`, a row of probabilities that would be NaN is zero.
    """

    incidental = Tensor.incidental | {"absorbed", "score", "score_reads"}
    absorbed: tuple[str, ...] = ()  # the nodes that it stands for

    def __init__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        score: Callable[[KernelBuilder, Index, Value], Value],
        *,
        is_guarded: bool,
    ) -> None:
        last = queries.rank - 1
        order = (*(axis for axis in queries.order if axis != last), last)
        super().__init__(DType.float32, (*queries.shape[:-1], values.shape[-1]), order)
        self.queries, self.keys, self.values = queries, keys, values
        self.score, self.is_guarded = score, is_guarded
        self.score_index = any_index((*queries.shape[:-1], keys.shape[-2]))
        trace = Trace()
        dot = Value(trace, DType.float32)
        result = score(trace, self.score_index, dot)
        self.is_masked = self.score_index[-1].atom in trace.sizes_used(result)  # or biased: it depends on the key
        self.is_affine = _is_affine(trace, dot)
        self.score_reads = tuple(trace.reads)
        operands = (Read(x, any_index(x.shape), masked=False, nested=False) for x in (queries, keys, values))
        self.reads = (*operands, *self.score_reads)

    def traced(self, b: KernelBuilder, index: Index) -> Value:
        operands = (x.load(b, any_index(x.shape)) for x in (self.queries, self.keys, self.values))
        score = self.score(b, self.score_index, b.opaque("dot", self.dtype, *operands))
        return b.opaque("attend", self.dtype, score)


def recognise(weights: Tensor, values: Tensor) -> Attention | None:
    """`weights` [*batch, queries, keys] times `values` [*batch, keys, width] as attention, if that is what it is."""
    if formats.compute_type(weights.dtype) is not DType.float32 or not _is_head_width(values.shape[-1]):
        return None
    index = any_index(weights.shape)
    query, key = index[-2:]
    for softmax, outer_chain in _sources(weights, Softmax):
        trace = Trace(outer_chain.__contains__)
        result = weights.load(trace, index)
        if len(trace.reads) != 1 or softmax.axes != (softmax.rank - 1,) or softmax.shape[-1] != weights.shape[-1]:
            continue
        ((read, probability),) = trace.reads.items()
        is_guarded = _is_nan_guard(trace, result, probability)
        if not (is_guarded or result is probability) or read.masked or read.index[-1] != key:
            continue
        if _depends(read.index[:-1], key) or trace.is_indirect(read):
            continue
        for dots, chain in _sources(softmax.logits, Contraction):
            trace = Trace(chain.__contains__)
            softmax.logits.load(trace, read.index)
            uses = [each for each in trace.reads if each.tensor is dots]
            if len(uses) != 1 or uses[0].masked or uses[0].nested or len(dots.depth) != 1 or dots.dtype.kind != "f":
                continue
            at, batch_rank = uses[0].index, len(dots.batch)
            if _depends(at[:-1], key) or _depends((*at[:batch_rank], at[-1]), query):
                continue
            if _is_head_width(dots.depth[0]) and not trace.is_indirect(uses[0]):
                fused = _assemble(weights, values, softmax.logits, read.index, dots, at, chain, is_guarded)
                parts = (dots, *chain, softmax, *outer_chain)
                fused.absorbed = tuple(each.source for each in parts)
                return fused
    return None


def _assemble(
    weights: Tensor,
    values: Tensor,
    logits: Tensor,
    logit_index: Index,
    dots: Contraction,
    dot_index: Index,
    chain: Collection[Tensor],
    is_guarded: bool,
) -> Attention:
    variables = [i.atom for i in any_index(weights.shape)]

    def at(template: Index, index: Index) -> Index:
        replacements = {name: i for name, i in zip(variables, index, strict=True) if isinstance(name, Symbol)}
        return tuple(i.substitute(replacements) for i in template)

    def query(index: Index) -> Index:
        return (*at(dot_index[:-1], index), index[-1])

    def key(index: Index) -> Index:
        *batch, column = at((*dot_index[: len(dots.batch)], dot_index[-1]), (*index[:-1], index[-2]))
        return (*batch, index[-1], column)

    def score(b: KernelBuilder, index: Index, dot: Value) -> Value:
        with b.given({dots: dot}, through=chain):
            return logits.load(b, at(logit_index, index))

    *batch, query_count, key_count = weights.shape
    queries = views.view(dots.lhs, (*batch, query_count, dots.depth[0]), query)
    keys = views.view(dots.rhs, (*batch, key_count, dots.depth[0]), key)
    return Attention(queries, keys, values, score, is_guarded=is_guarded)


def _sources(tensor: Tensor, kind: type[_TensorT]) -> Iterator[tuple[_TensorT, list[Tensor]]]:
    """The nearest tensors of a kind behind `tensor`, each with the index functions that lead to it."""
    nearby = [tensor]
    for each in nearby:
        if isinstance(each, Pointwise) and not isinstance(each, kind | Softmax) and len(nearby) < _LONGEST_CHAIN:
            nearby += [read.tensor for read in each.reads if read.tensor not in nearby]
    for found in nearby:
        if isinstance(found, kind):
            chain: list[Tensor] = [found]
            for each in (each for each in ancestry([tensor], nearby.__contains__) if each in nearby):
                if isinstance(each, Pointwise) and any(read.tensor in chain for read in each.reads):
                    chain.append(each)
            yield found, chain[1:]


def _is_nan_guard(trace: Trace, result: Value, probability: Value) -> bool:
    """Whether `result` is 0 where `probability` is NaN, and otherwise the same."""
    body = without_dead_code(trace.body, {result})
    if [each.op for each in body] != ["ne", "select"]:
        return False
    condition, zero, kept = body[1].operands
    is_nan_test = body[0].operands == (probability, probability) and condition is body[0].result
    return is_nan_test and zero.constant == 0 and kept is probability


def _is_affine(trace: Trace, dot: Value) -> bool:
    """Whether all that the trace does with `dot` is to scale it, shift it or pass it over."""
    dependent = {dot}
    for each in walk(trace.body):
        places = [place for place, operand in enumerate(each.operands) if operand in dependent]
        if places:
            if len(places) > 1 or places[0] not in _AFFINE_OPERANDS.get(each.op, ()) or each.result is None:
                return False
            dependent.add(each.result)
    return True


def _is_head_width(width: Expr) -> bool:
    return width.constant is not None and 0 < width.constant <= WIDEST_HEAD


def _depends(index: Index, variable: Expr) -> bool:
    return any(variable.symbols & i.symbols for i in index)
