"""Operators that turn tokens into features, by a vocabulary or by a hash."""

import itertools
from collections.abc import Iterator
from typing import Final

import numpy as np

from castiron.compiler import symbolic
from castiron.compiler.graph import strings
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.procedure import Output, Phase, Procedure
from castiron.compiler.kernels.tensor import Constant, Pointwise, Tensor
from castiron.compiler.ops.contrib import expect_attributes, positive
from castiron.compiler.ops.ml.attributes import MALFORMED, as_rows, listed, numbers
from castiron.compiler.ops.ml.lookup import Dictionary
from castiron.compiler.ops.registry import lowering
from castiron.compiler.symbolic import Expr
from castiron.format.dtypes import DType

_U32: Final = DType.uint32


def _grams(node: Node, pool: list[int]) -> Iterator[list[int]]:
    starts = node.attribute("ngram_counts")
    for length, (start, end) in enumerate(itertools.pairwise([*starts, len(pool)]), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            node.fail(f"ngram_counts does not leave whole {length}-grams in a pool of {len(pool)}", MALFORMED)
        yield from (pool[first : first + length] for first in range(start, end, length))


@lowering("TfIdfVectorizer")
def vectorize(node: Node, x: Tensor) -> Tensor:
    rows, pool = as_rows(node, x), listed(node, "pool_strings" if x.dtype is DType.string else "pool_int64s")
    node.attribute("mode")  # it has no default
    mode, skips = node.choice("mode", "TF", "IDF", "TFIDF"), node.attribute("max_skip_count")
    shortest, longest = positive(node, "min_gram_length"), positive(node, "max_gram_length")
    vocabulary, words = np.unique(pool.produce(), return_inverse=True)
    grams, columns, weights = (
        list(_grams(node, words.tolist())),
        numbers(node, "ngram_indexes", np.int64),
        numbers(node, "weights"),
    )
    if not 0 < len(grams) <= len(columns) or columns.min() < 0 or len(weights) not in (0, len(columns)):
        node.fail(f"its {len(grams)} n-grams do not fit its ngram_indexes and weights", MALFORMED)
    if shortest > longest or skips < 0:
        node.fail(f"it has n-grams of {shortest} to {longest} tokens, and skips {skips}", MALFORMED)
    # In this trie an edge is known by its parent and its word, and a node by the edge to it. The root is -1.
    edges: dict[int, int] = {}
    counted: dict[int, int] = {}
    for number, gram in enumerate(grams):
        if shortest <= len(gram) <= longest:
            edge = -1
            for word in gram:
                edge = edges.setdefault(edge * len(vocabulary) + word, len(edges))
            counted[edge] = number
    numbers_of = np.array([counted.get(edge, -1) for edge in range(len(edges))], np.int64)
    trie = Dictionary(np.array(list(edges), np.int64), INDEX)
    column_of = Constant.of(np.where(numbers_of < 0, -1, columns[numbers_of]), INDEX)
    weight_of = Constant.of(
        weights[numbers_of] if weights.size and mode != "TF" else np.ones(len(edges)), DType.float32
    )
    tokens = Dictionary(vocabulary, pool.dtype).positions(views.converted(rows, pool.dtype))
    result, length = Output(DType.float32, (rows.shape[0], int(columns.max()) + 1)), rows.shape[1]

    def count_from(b: KernelBuilder, row: Expr, start: Expr, skip: Expr) -> None:
        place, edge = b.variable(b.integer(start)), b.variable(b.constant(-1, INDEX))
        with b.repeat_while(lambda: place.get() < b.integer(length)):
            here = place.get()
            word = tokens.load(b, (row, b.index(here)))
            place.set(b.integer(length))
            with b.when(word >= 0):
                edge.set(trie.find(b, edge.get() * len(vocabulary) + word))
                with b.when(edge.get() >= 0):
                    place.set(here + b.integer(skip + 1))
                    found = [b.index(edge.get())]
                    column, weight = column_of.load(b, found), weight_of.load(b, found)
                    # A single token is the same with every skip, and counts once.
                    with b.when((column >= 0) & (here.ne(b.integer(start)) | b.integer(skip).eq(0))):
                        at = (row, b.index(column))
                        result.store(b, at, weight if mode == "IDF" else result.load(b, at) + weight)

    def count(b: KernelBuilder, index: Index) -> None:
        with b.loop(symbolic.minimum(length, min(skips, 2**62) + 1)) as skip, b.loop(length) as start:
            count_from(b, index[0], start, skip)

    clear = Phase(result.shape, lambda b, index: result.store(b, index, b.constant(0, DType.float32)), is_light=True)
    Procedure([result], clear, Phase(result.shape[:1], count))
    return views.reshape(result, (*x.shape[:-1], result.shape[1]))


def _rotated(word: Value, places: int) -> Value:
    return (word << places) | (word >> (32 - places))


def _scrambled(block: Value) -> Value:
    return _rotated(block * 0xCC9E2D51, 15) * 0x1B873593


def _mixed(state: Value, block: Value) -> Value:
    return _rotated(state ^ _scrambled(block), 13) * 5 + 0xE6546B64


def _finished(state: Value) -> Value:
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return state ^ (state >> 16)


@lowering("com.microsoft.MurmurHash3")
def murmur_hash(node: Node, x: Tensor) -> Tensor:
    """Of strings, and of numbers of 32 or 64 bits."""
    expect_attributes(node, positive=int, seed=int)
    seed, dtype = node.attribute("seed", 0), _U32 if node.attribute("positive", 1) else DType.int32
    if x.dtype.bits < 32:
        node.fail(f"its input is {x.dtype}", "cast it to a type of 32 or 64 bits")

    def of_number(b: KernelBuilder, index: Index) -> Value:
        bits, state = b.bitcast(x.load(b, index), DType[f"uint{x.dtype.bits}"]), b.constant(seed, _U32)
        for shift in range(0, x.dtype.bits, 32):
            state = _mixed(state, b.convert(bits >> shift, _U32))
        return b.bitcast(_finished(state ^ x.dtype.itemsize), dtype)

    if x.dtype is not DType.string:
        return Pointwise(dtype, x.shape, of_number)
    (data, bounds), hashes = strings.encoded(node, x, DType.uint8), Output(dtype, [x.size])

    def of_string(b: KernelBuilder, index: Index) -> None:
        start = b.index(bounds.load(b, index))
        length = b.index(bounds.load(b, [index[0] + 1]) - b.integer(start), symbolic.INT64_MAX)
        state, block = b.variable(b.constant(seed, _U32)), b.variable(b.constant(0, _U32))
        with b.loop(length) as i:
            block.set(block.get() | (b.convert(data.load(b, [start + i]), _U32) << b.integer(i % 4 * 8, _U32)))
            with b.when(symbolic.equal(i % 4, 3)):
                state.set(_mixed(state.get(), block.get()))
                block.set(0)
        hashes.store(
            b, index, b.bitcast(_finished(state.get() ^ _scrambled(block.get()) ^ b.integer(length, _U32)), dtype)
        )

    Procedure([hashes], Phase(hashes.shape, of_string))
    return views.reshape(hashes, x.shape)
