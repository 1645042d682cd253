"""The steps by which a random graph grows. Each raises a ValueError or an IndexError where it does not fit."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper

from tests.compiler.graph.field_cases import INT64_MAX, INT64_MIN

OPERATORS = {}


def weight(share):
    def register(function):
        OPERATORS[function] = share
        return function

    return register


def _axis(g, x):
    return g.rng.randrange(-x.rank, x.rank)


def fixed_size(x, axis):
    (size,) = {array.shape[axis] for array in x.arrays}
    return size


def _partner(g, x):
    """Another value of x's type, or weights that fit it."""
    if g.rng.random() < 0.75:
        return g.pick(like=x)
    shape = [fixed_size(x, -1)] if x.rank and g.rng.random() < 0.5 else []
    return g.constant(g.numbers(shape, x.dtype), x.dtype)


def shape_of(g, x):
    return g.add("Shape", [x], lambda a: np.array(a.shape, np.int64), offered=False)


def size_of(g, x, axis=None, scalar=False):
    axis = _axis(g, x) if axis is None else axis
    return g.add("Gather", [shape_of(g, x), g.constant(axis if scalar else [axis])], np.take, offered=False)


def vector(g, parts):
    return g.add("Concat", parts, lambda *arrays: np.concatenate(arrays), offered=False, axis=0)


@weight(3)
def unary(g):
    x = g.pick("fi")
    table = {"Neg": np.negative, "Abs": np.abs, "Relu": lambda a: np.maximum(a, 0), "Identity": np.array}
    table |= {"Sign": np.sign} if x.is_exact else {}
    table |= {"Floor": np.floor, "Round": np.rint} if x.is_exact and x.dtype.kind == "f" else {}
    op = g.rng.choice(list(table))
    g.add(op, [x], table[op])


@weight(1)
def smooth(g):
    op, function = g.rng.choice([("Tanh", np.tanh), ("Sigmoid", lambda a: 1 / (1 + np.exp(-a)))])
    g.add(op, [g.pick("f")], function, rounds=True)


@weight(10)
def binary(g):
    x = g.pick("fi")
    table = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
    op = g.rng.choice(list(table))
    g.add(op, g.rng.sample([x, _partner(g, x)], 2), table[op])


@weight(1)
def divide(g):
    x = g.pick("i")
    op, function = g.rng.choice([("Div", lambda a, b: (a - np.fmod(a, b)) // b), ("Mod", np.mod)])
    g.add(op, [x, g.constant(g.rng.choice([-3, -1, 2, 4, 5]), x.dtype)], function)


@weight(2)
def compare(g):
    x = g.pick("fi", exact=True)
    y = _partner(g, x)
    op, function = g.rng.choice([("Less", np.less), ("Equal", np.equal), ("GreaterOrEqual", np.greater_equal)])
    g.add(op, [x, y if y.is_exact else x], function)


@weight(1)
def logic(g):
    op, function = g.rng.choice([("And", np.logical_and), ("Or", np.logical_or), ("Xor", np.logical_xor)])
    g.add(op, [g.pick("b"), g.pick("b")], function)


@weight(3)
def where(g):
    x = g.pick("fi")
    g.add("Where", [g.pick("b"), x, _partner(g, x)], np.where)


@weight(2)
def cast(g):
    dtype = np.dtype(g.rng.choice([np.float32, np.float32, np.int64, np.int32, np.bool_]))
    g.add("Cast", [g.pick(exact=True)], lambda a: a.astype(dtype), to=helper.np_dtype_to_tensor_dtype(dtype))


@weight(4)
def transpose(g):
    x = g.pick(least_rank=2)
    order = g.rng.sample(range(x.rank), x.rank)
    g.add("Transpose", [x], lambda a: a.transpose(order), perm=order)


@weight(4)
def reshape(g):
    """To its own sizes, shuffled, split and merged, as exporters compute them."""
    x = g.pick(least_rank=1)
    sizes = [size_of(g, x, axis) for axis in range(x.rank)]
    if g.rng.random() < 0.4:
        g.rng.shuffle(sizes)
    at, kind = g.rng.randrange(x.rank), g.rng.random()
    if kind < 0.4:
        factor = g.constant([g.rng.choice([2, 3, 4])])
        sizes[at : at + 1] = g.rng.sample(
            [g.add("Div", [sizes[at], factor], np.floor_divide, offered=False), factor], 2
        )
    elif kind < 0.8:
        sizes[at : at + 2] = [g.add("Mul", [sizes[at], sizes[at + 1]], np.multiply, offered=False)]
    has_rest = g.rng.random() < 0.4
    if has_rest:
        sizes[g.rng.randrange(len(sizes))] = g.constant([-1])
    g.add("Reshape", [x, vector(g, sizes)], np.reshape, allowzero=int(not has_rest))


@weight(1)
def flatten(g):
    x = g.pick(least_rank=1)
    axis = g.rng.randint(0, x.rank)
    g.add(
        "Flatten",
        [x],
        lambda a: a.reshape(np.prod(a.shape[:axis], dtype=int), np.prod(a.shape[axis:], dtype=int)),
        axis=axis,
    )


@weight(2)
def squeeze(g):
    op, function, least_rank = g.rng.choice([("Unsqueeze", np.expand_dims, 0), ("Squeeze", np.squeeze, 1)])
    x = g.pick(least_rank=least_rank)
    g.add(op, [x, g.constant([g.rng.randint(-x.rank, x.rank)])], lambda a, axes: function(a, tuple(axes)))


def sliced(a, start, stop, axis, step):
    """Python agrees with ONNX, but for a backward slice that starts before the axis."""
    start = max(int(start[0]), -a.shape[axis[0]])
    return np.moveaxis(np.moveaxis(a, axis[0], 0)[start : int(stop[0]) : int(step[0])], 0, axis[0])


@weight(4)
def slice_(g):
    x, step = g.pick(least_rank=1), g.rng.choice([1, 1, 1, 2, 3, -1, -2])
    first, last = (0, INT64_MAX) if step > 0 else (-1, INT64_MIN)
    bounds = [g.constant([g.rng.choice([end, end, g.rng.randint(-5, 5)])]) for end in (first, last)]
    if g.rng.random() < 0.3:
        bounds[g.rng.randrange(2)] = size_of(g, g.pick(least_rank=1))
    g.add("Slice", [x, *bounds, g.constant([_axis(g, x)]), g.constant([step])], sliced)


@weight(4)
def concat(g):
    x = g.pick(least_rank=1)
    axis, parts = _axis(g, x), [x, *(g.pick(like=x) for _ in range(g.rng.randint(1, 2)))]
    g.add("Concat", g.rng.sample(parts, len(parts)), lambda *arrays: np.concatenate(arrays, axis), axis=axis)


@weight(2)
def expand(g):
    g.add(
        "Expand",
        [g.pick(), shape_of(g, g.pick())],
        lambda a, shape: np.broadcast_to(a, np.broadcast_shapes(a.shape, tuple(shape))),
    )


@weight(1)
def tile(g):
    x = g.pick(least_rank=1)
    g.add("Tile", [x, g.constant(g.rng.choices([1, 1, 2, 3], k=x.rank))], np.tile)


@weight(2)
def pad(g):
    x, mode = g.pick("fi", least_rank=1), g.rng.choice(["constant", "constant", "edge", "wrap"])
    pads = g.constant(g.rng.choices([0, 0, 1, 2], k=2 * x.rank))
    g.add("Pad", [x, pads], lambda a, pads: np.pad(a, pads.reshape(2, -1).T, mode), mode=mode)


@weight(3)
def gather(g):
    x = g.pick(least_rank=1)
    axis = _axis(g, x)
    indices = g.rng.choice([g.constant(-1), g.constant([0, -1, 0]), None])
    if indices is None:
        size = size_of(g, x, axis, scalar=True)
        wide = g.add("Cast", [g.pick("fi", exact=True)], lambda a: a.astype(np.int64), to=7)
        indices = g.add("Mod", [wide, size], np.mod)

    def function(a, at):
        if a.shape[axis] == 0:  # numpy lets that pass if the result is empty
            raise IndexError
        return np.take(a, at, axis)

    g.add("Gather", [x, indices], function, axis=axis)


def _mean(a, axes, keepdims):
    return a.sum(axes, keepdims=keepdims) / np.prod(np.take(a.shape, axes))


@weight(6)
def reduce(g):
    x, keeps = g.pick("fi", least_rank=1), g.rng.random() < 0.6
    axes = g.rng.sample(range(x.rank), g.rng.randint(1, x.rank)) if g.rng.random() < 0.5 else [-1]
    table = {"ReduceSum": np.sum, "ReduceMax": np.max, "ReduceMin": np.min}
    table |= {"ReduceMean": _mean} if x.dtype.kind == "f" else {}
    op = g.rng.choice(list(table))

    def function(a, axes):
        return np.asarray(table[op](a, tuple(axes), keepdims=keeps), a.dtype)

    g.add(op, [x, g.constant(axes)], function, rounds=op == "ReduceMean", keepdims=int(keeps))


@weight(1)
def arg_max(g):
    x = g.pick("fi", least_rank=1, exact=True)
    axis = _axis(g, x)
    g.add("ArgMax", [x], lambda a: np.argmax(a, axis, keepdims=True), axis=axis)


@weight(1)
def running_sum(g):
    x = g.pick("fi", least_rank=1)
    g.add("CumSum", [x, g.constant(_axis(g, x))], lambda a, axis: np.cumsum(a, int(axis), a.dtype))


def softmax_along(g, x, axis):
    def function(a):
        weights = np.exp(a - a.max(axis, keepdims=True, initial=-np.inf))
        return weights / weights.sum(axis, keepdims=True)

    return g.add("Softmax", [x], function, rounds=True, axis=axis)


@weight(2)
def softmax(g):
    x = g.pick("f", least_rank=1)
    softmax_along(g, x, g.rng.choice([-1, _axis(g, x)]))


@weight(1)
def layer_norm(g):
    x = g.pick("f", least_rank=1, exact=True)

    def function(a, scale):
        centred = a - a.sum(-1, keepdims=True, dtype=float) / a.shape[-1]
        return (centred / np.sqrt((centred**2).sum(-1, keepdims=True) / a.shape[-1] + 0.5) * scale).astype(a.dtype)

    scale = g.add("Expand", [g.constant(1.5, x.dtype), size_of(g, x, -1)], lambda a, n: np.full(n, a), offered=False)
    g.add("LayerNormalization", [x, scale], function, rounds=True, epsilon=0.5)


def _flipped(g, x):
    order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    return g.add("Transpose", [x], lambda a: a.transpose(order), perm=order)


@weight(5)
def matmul(g):
    x, kind = g.pick("f", least_rank=1), g.rng.random()
    if kind < 0.4:
        other = g.constant(g.numbers([fixed_size(x, -1), g.rng.choice([1, 5, 16, 40])], x.dtype), x.dtype)
    else:
        other = g.pick("f", least_rank=1) if kind < 0.7 else _flipped(g, g.pick("f", least_rank=2))
    g.add("MatMul", [x, other], np.matmul)


@weight(2)
def attention(g):
    q, k = g.pick("f", least_rank=2), g.pick("f", least_rank=2)
    scores = g.add("MatMul", [q, _flipped(g, k)], np.matmul, offered=g.rng.random() < 0.2)
    if g.rng.random() < 0.5:
        scores = g.add("Add", [scores, _partner(g, scores)], np.add, offered=False)
    weights = softmax_along(g, scores, -1)
    if g.rng.random() < 0.8:
        g.values.pop()
    g.add("MatMul", [weights, k], np.matmul)


@weight(4)
def windows(g):
    """A convolution, after which tensors have their channels last in memory, or a pool."""
    x = g.pick("f", least_rank=3)
    axes = tuple(range(2, x.rank))
    kernel, strides, pads = ([g.rng.choice(options) for _ in axes] for options in ([1, 2, 3], [1, 1, 2], [0, 1]))
    pads = [min(each, size - 1) for each, size in zip(pads, kernel, strict=True)]

    def patches(a, fill):
        padded = np.pad(a, [(0, 0), (0, 0), *zip(pads, pads, strict=True)], constant_values=fill)
        return sliding_window_view(padded, kernel, axes)[:, :, *(slice(None, None, step) for step in strides)]

    attributes, taps = {"kernel_shape": kernel, "strides": strides, "pads": pads * 2}, tuple(range(-len(axes), 0))
    if g.rng.random() < 0.25:
        g.add("MaxPool", [x], lambda a: patches(a, -np.inf).max(taps), **attributes)
        return
    w = g.constant(g.numbers([g.rng.choice([1, 3, 16, 20]), fixed_size(x, 1), *kernel], x.dtype), x.dtype)
    g.add(
        "Conv", [x, w], lambda a, w: np.moveaxis(np.tensordot(patches(a, 0), w, [(1, *taps)] * 2), -1, 1), **attributes
    )


@weight(1)
def triangle(g):
    g.add("Trilu", [g.pick(least_rank=2), g.constant(g.rng.randint(-2, 2))], np.triu)


@weight(2)
def from_sizes(g):
    x, kind = g.pick(least_rank=1), g.rng.random()
    if kind < 0.4:
        g.add("Range", [g.constant(g.rng.randint(0, 2)), size_of(g, x, scalar=True), g.constant(1)], np.arange)
    elif kind < 0.6:
        g.add("ConstantOfShape", [shape_of(g, x)], lambda shape: np.zeros(shape, np.float32))
    else:
        g.values.append(shape_of(g, x) if kind < 0.8 else size_of(g, x, scalar=True))


@weight(1)
def nonzero(g):
    g.add("NonZero", [g.pick(least_rank=1, exact=True)], lambda a: np.array(np.nonzero(a)))
