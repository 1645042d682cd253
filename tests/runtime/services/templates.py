"""A small graph for each of the CPU's schedules, and inputs at sizes that fill no tile."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.models.generated import Graph, exported_attention


class Template(NamedTuple):
    evidence: str  # the dumped kernels hold this if the graph took the schedule that it is here for
    shapes: list[list[int | str]]  # of the inputs
    rank: int  # of the result
    body: Callable[..., str]
    dtypes: tuple[type, ...] = (np.float32,) * 4
    more_sizes: tuple[tuple[int, int, int], ...] = ()

    def model(self):
        g = Graph(20)
        inputs = [g.input(f"x{i}", self.dtypes[i], shape) for i, shape in enumerate(self.shapes)]
        g.output(self.body(g, *inputs), "y", [None] * self.rank)
        return g.model()

    def cases(self):
        rng = np.random.default_rng(0)

        def draw(shape, dtype, sizes):
            shape = [dict(zip("mnk", sizes, strict=True)).get(axis, axis) for axis in shape]
            if np.issubdtype(dtype, np.integer):
                return rng.integers(-128, 128, shape).astype(dtype)
            return rng.standard_normal(shape).astype(dtype)

        return [
            {f"x{i}": draw(shape, self.dtypes[i], sizes) for i, shape in enumerate(self.shapes)}
            for sizes in [(1, 1, 1), (1, 17, 33), (2, 3, 1), *rng.integers(1, 100, (8, 3)).tolist(), *self.more_sizes]
        ]


def _convolution(channels, filters, size, *, stride=1, group=1):
    def body(g, x):
        weights, bias = g.weight("w", (filters, channels // group, size, size)), g.weight("b", filters)
        return g.Conv(x, weights, bias, pads=[size // 2] * 4, strides=[stride, 2 * stride - 1], group=group)

    return [[2, channels, "m", "n"]], 4, body


def _attention(g, query, key, value, mask):
    return exported_attention(g, query, key, value, g.Greater(mask, 0.0), 20)


def _causal_attention(g, query, key, value):
    """Past the first block of keys, whole blocks are hidden."""
    queries, keys = (g.Range(0, g.Gather(g.Shape(each), 2), 1) for each in (query, key))
    return exported_attention(g, query, key, value, g.LessOrEqual(keys, g.Unsqueeze(queries, [1])), 20)


def _bytes(g, x, weights=None):
    if weights is None:
        weights = np.random.default_rng(1).integers(-128, 128, (37, 51), np.int8)
    return g.Cast(g.MatMulInteger(x, weights), to=1)


def _tied(g, indices):
    table = np.random.default_rng(2).standard_normal((331, 201))
    return g.MatMul(g.Gather(table, indices), table.T)


_BYTES = (np.uint8, np.int8)
_HEADS = [[1, 2, "m", 20], [1, 2, "n", 20], [1, 2, "n", 20]]
_LONG = ((301, 603, 1),)

TEMPLATES = {
    "packed matmul": Template(
        "product", [["m", 37], ["m", 51]], 2, lambda g, x, r: g.Add(g.MatMul(x, g.weight("w", (37, 51))), r)
    ),
    "narrow weights": Template(
        "product", [["m", 7]], 2, lambda g, x: g.MatMul(x, g.weight("w", (7, 19), bfloat16=True))
    ),
    "few columns": Template("rows", [["m", 71]], 2, lambda g, x: g.MatMul(x, g.weight("w", (71, 3)))),
    "dynamic matmul": Template("product", [[2, "m", "k"], [2, "k", "n"]], 3, lambda g, a, b: g.MatMul(a, b)),
    "transposed matmul": Template(
        "transpose_by", [["k", "m"], ["n", "k"], ["n"]], 2, lambda g, *abc: g.Gemm(*abc, transA=1, transB=1)
    ),
    "packed bytes": Template("product", [["m", 37]], 2, _bytes, _BYTES),
    "dynamic bytes": Template("product", [["m", 37], [37, "n"]], 2, _bytes, _BYTES),
    "float64 matmul": Template(
        "neighbours", [["m", "k"], ["k", "n"]], 2, lambda g, a, b: g.Cast(g.MatMul(a, b), to=1), (np.float64,) * 2
    ),
    "tied table": Template("product", [["m"]], 2, _tied, (np.int64,)),
    "convolution": Template("product", *_convolution(5, 19, 3)),
    "strided convolution": Template("product", *_convolution(3, 7, 5, stride=2)),
    "winograd": Template("winograd", *_convolution(19, 57, 3)),
    "depthwise": Template("neighbours", *_convolution(19, 19, 3, group=19)),
    "tiny groups": Template("neighbours", *_convolution(20, 20, 3, group=5)),
    "pool": Template(
        "",
        [[1, 5, "m", "n"]],
        4,
        lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    ),
    "masked attention": Template("attention", [*_HEADS, [1, 1, "m", "n"]], 4, _attention, more_sizes=_LONG),
    "causal attention": Template("attention", _HEADS, 4, _causal_attention, more_sizes=_LONG),
    "softmax": Template("rows", [["m", "n"]], 2, lambda g, x: g.Softmax(x)),
    "normalisation": Template("rows", [["m", "n"], ["n"], ["n"]], 2, lambda g, *values: g.LayerNormalization(*values)),
    "column sums": Template("", [["m", "n"]], 2, lambda g, x: g.ReduceSum(x, [0])),
    "transpose": Template("transpose_by", [["m", "n"], ["m"]], 2, lambda g, x, y: g.Tanh(g.Add(g.Transpose(x), y))),
    "every other": Template("", [["m", "n"]], 2, lambda g, x: g.Slice(x, [0], [1000], [1], [2])),
    "every third": Template("", [["m", "n"]], 2, lambda g, x: g.Slice(x, [1], [1000], [1], [3])),
    "backwards": Template("", [["m", "n"]], 2, lambda g, x: g.Slice(x, [-1], [-1000], [1], [-1])),
    "repeated": Template("", [["m", "n"]], 2, lambda g, x: g.Resize(x, "", np.float32([1, 4]))),
    "concatenation": Template(
        "", [["m", "k"], ["m", "n"]], 2, lambda g, a, b: g.Pad(g.Concat(a, b, axis=1), [1, 2, 0, 3])
    ),
}
