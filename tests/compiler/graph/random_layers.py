"""The layers of random networks, in the spellings of several exporters. Each takes a graph, a value and dice.

The dice decide a layer's form, so that equal dice repeat it. Its weights, and now and then a number or an operator,
come from the graph's own dice: layers that are almost equal must not share a kernel.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.compiler.graph.field_cases import INT64_MAX
from tests.compiler.graph.random_operators import fixed_size, size_of, sliced, softmax_along, vector

_BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "MatMul": np.matmul}
_UNARY = {"Relu": lambda a: np.maximum(a, 0), "Tanh": np.tanh, "Sigmoid": lambda a: 1 / (1 + np.exp(-a))}


def _weights(g, shape, depth=1):
    values = np.random.default_rng(g.rng.getrandbits(32)).standard_normal(shape) / np.sqrt(depth)
    if g.rng.random() < 0.2:
        return g.add("Cast", [g.constant(values, np.float16)], lambda a: a.astype(np.float32), offered=False, to=1)
    return g.constant(values, np.float32)


def _number(g, usual):
    return g.constant(usual * (0.5 if g.rng.random() < 0.2 else 1), np.float32)


def _apply(g, op, *operands):
    return g.add(op, operands, (_BINARY | _UNARY)[op])


def _transpose(g, x, *order):
    return g.add("Transpose", [x], lambda a: a.transpose(order), perm=order)


def _reshape(g, x, *sizes):
    parts = [g.constant([each]) if isinstance(each, int) else each for each in sizes]
    return g.add("Reshape", [x, vector(g, parts)], np.reshape, allowzero=1)


def _slice(g, x, axis, start, stop=INT64_MAX, step=1):
    return g.add("Slice", [x, *(g.constant([each]) for each in (start, stop, axis, step))], sliced)


def _concat(g, axis, *parts):
    return g.add("Concat", parts, lambda *arrays: np.concatenate(arrays, axis), axis=axis)


def _mean(g, x, *axes):
    return g.add("ReduceMean", [x, g.constant(axes)], lambda a, _: a.sum(axes, keepdims=True) / _count(a, axes))


def _count(a, axes):
    return np.float32(np.prod(np.take(a.shape, axes)))


def activation(g, x, dice):
    kind = dice.choice([*_UNARY, "gated", "none"])
    if kind == "gated":
        return _apply(g, "Mul", x, _apply(g, "Sigmoid", _apply(g, "Mul", x, _number(g, 1.7))))
    return x if kind == "none" else _apply(g, "Relu" if g.rng.random() < 0.1 else kind, x)


def linear(g, x, dice, columns=None):
    depth, kind = fixed_size(x, -1), dice.random()
    columns = columns or dice.choice([1, 2, 3, 4, 10, 17, 48, 70])
    if kind < 0.3:
        rows = g.add("Flatten", [x], lambda a: a.reshape(-1, depth), axis=-1)
        alpha, beta = g.rng.choice([1.0, 1.0, 0.5]), dice.choice([1.0, 2.0])
        operands = [rows, _weights(g, [columns, depth], depth), _weights(g, [columns])]
        y = g.add("Gemm", operands, lambda a, w, c: alpha * a @ w.T + beta * c, alpha=alpha, beta=beta, transB=1)
        return _reshape(g, y, *(size_of(g, x, axis) for axis in range(x.rank - 1)), columns)
    y = _apply(g, "MatMul", x, _weights(g, [depth, columns], depth))
    return _apply(g, "Add", y, _weights(g, [columns])) if kind < 0.8 else y


def normalisation(g, x, dice):
    scale, epsilon, kind = _weights(g, [fixed_size(x, -1)]), _number(g, 0.25), dice.random()
    if kind < 0.4:
        small = float(epsilon.arrays[0])

        def function(a, scale):
            return (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + small) * scale

        return g.add("LayerNormalization", [x, scale], function, epsilon=small)
    x = _apply(g, "Sub", x, _mean(g, x, -1)) if kind < 0.7 else x
    spread = g.add("Sqrt", [_apply(g, "Add", _mean(g, _apply(g, "Mul", x, x), -1), epsilon)], np.sqrt)
    return _apply(g, "Mul", _apply(g, "Div", x, spread), scale)


def feed_forward(g, x, dice):
    hidden = dice.choice([3, 24, 50, 130, 400])
    y = activation(g, linear(g, x, dice, hidden), dice)
    y = _apply(g, "Mul", y, linear(g, x, dice, hidden)) if dice.random() < 0.3 else y
    return _apply(g, "Add", x, linear(g, y, dice, fixed_size(x, -1)))


def _masked(g, scores, dice):
    """By position, by a bias, or by the values of the network's last input: [batch, keys]."""
    kind, lowest = dice.random(), g.constant(dice.choice([-np.inf, np.finfo(np.float32).min, -1e30]), np.float32)
    if kind < 0.45:
        queries, keys = (
            g.add("Range", [g.constant(0), size_of(g, scores, axis, scalar=True), g.constant(1)], np.arange)
            for axis in (-2, -1)
        )
        gap = _apply(g, "Sub", g.add("Unsqueeze", [queries, g.constant([1])], lambda a, _: a[:, None]), keys)
        if kind < 0.1:
            slope = _apply(g, "Mul", g.add("Cast", [gap], lambda a: a.astype(np.float32), to=1), _number(g, 0.25))
            return _apply(g, "Add", scores, slope)
        op, function = dice.choice([("GreaterOrEqual", np.greater_equal), ("LessOrEqual", np.less_equal)])
        seen = g.add(op, [gap, g.constant(g.rng.choice([0, 0, 0, 3, -2]))], function)
    elif kind < 0.8:
        seen = g.add("Unsqueeze", [g.mask, g.constant([1, 2])], lambda a, _: a[:, None, None])
    else:
        return scores
    if dice.random() < 0.5:
        return g.add("Where", [seen, scores, lowest], np.where)
    return _apply(g, "Add", scores, g.add("Where", [seen, g.constant(0, np.float32), lowest], np.where))


def attention(g, x, dice):
    heads, width = dice.choice([1, 2, 3, 4]), dice.choice([1, 4, 8, 20, 32, 64])
    shares = heads if dice.random() < 0.25 else 1
    value_width = width if dice.random() < 0.8 else dice.choice([3, 16, 40])
    source = g.context if dice.random() < 0.3 else x

    def split(y, count, size):
        return _transpose(g, _reshape(g, y, size_of(g, y, 0), size_of(g, y, 1), count, size), 0, 2, 1, 3)

    if source is x and (shares, value_width) == (1, width) and dice.random() < 0.5:
        size, whole = heads * width, linear(g, x, dice, 3 * heads * width)
        q, k, v = (split(_slice(g, whole, 2, part * size, (part + 1) * size), heads, width) for part in range(3))
    else:
        q = split(linear(g, x, dice, heads * width), heads, width)
        count = heads // shares
        k, v = (split(linear(g, source, dice, count * size), count, size) for size in (width, value_width))
    if dice.random() < 0.2:
        q = _concat(g, -1, _slice(g, q, 3, width // 2), _slice(g, q, 3, 0, width // 2))
    scale, is_early = _number(g, width**-0.5), dice.random() < 0.4
    scores = _apply(g, "MatMul", _apply(g, "Mul", q, scale) if is_early else q, _transpose(g, k, 0, 1, 3, 2))
    scores = scores if is_early else _apply(g, "Mul", scores, scale)
    scores = _apply(g, "Tanh", scores) if dice.random() < 0.15 else scores
    weights = softmax_along(g, _masked(g, scores, dice), -1)
    if dice.random() < 0.5:
        weights = g.add("Where", [g.add("IsNaN", [weights], np.isnan), g.constant(0, np.float32), weights], np.where)
    y = _transpose(g, _apply(g, "MatMul", weights, v), 0, 2, 1, 3)
    y = _reshape(g, y, size_of(g, x, 0), size_of(g, x, 1), heads * value_width)
    return _apply(g, "Add", x, linear(g, y, dice, fixed_size(x, -1)))


def _windows(a, kernel, strides, dilations, pads, fill):
    axes = range(2, a.ndim)
    padded = np.pad(a, [(0, 0), (0, 0), *np.reshape(pads, (2, -1)).T], constant_values=fill)
    windows = sliding_window_view(padded, [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)], axes)
    return windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]


def convolution(g, x, dice, filters=None, keeps_size=False):
    channels, rank = fixed_size(x, 1), x.rank - 2
    filters = filters or dice.choice([1, 3, 8, 20, 32, 64, channels, channels, 2 * channels])
    groups = dice.choice([1, 1, 1, *(n for n in (2, 4, channels, channels) if channels % n == filters % n == 0)])
    kernel = dice.choice([[1] * rank, [3] * rank, [3] * rank, dice.choices([1, 2, 3, 5], k=rank)])
    strides = [1] * rank if keeps_size or dice.random() < 0.6 else dice.choices([1, 2, 2, 2, 3], k=rank)
    dilations = [dice.choice([1, 1, 1, 1, 2])] * rank
    reach = [(k - 1) * d for k, d in zip(kernel, dilations, strict=True)]
    before = [n // 2 if g.rng.random() < 0.9 else n for n in reach]
    pads = before + [n - low for n, low in zip(reach, before, strict=True)]
    pads = pads if keeps_size or dice.random() < 0.8 else [0] * 2 * rank
    depth, taps = channels // groups * int(np.prod(kernel)), tuple(range(-rank, 0))

    def function(a, w, bias=None):
        pairs = zip(
            np.split(_windows(a, kernel, strides, dilations, pads, 0), groups, 1), np.split(w, groups), strict=True
        )
        y = np.concatenate([np.tensordot(part, own, [(1, *taps)] * 2) for part, own in pairs], -1)
        return np.moveaxis(y if bias is None else y + bias, -1, 1)

    operands = [x, _weights(g, [filters, channels // groups, *kernel], depth), _weights(g, [filters])]
    y = g.add(
        "Conv", operands[: dice.choice([2, 3])], function, group=groups, strides=strides, dilations=dilations, pads=pads
    )
    if dice.random() < 0.3:
        y = _apply(g, dice.choice(["Mul", "Add"]), y, _weights(g, [filters, *[1] * rank]))
    return activation(g, y, dice)


def residual(g, x, dice):
    y = convolution(g, x, dice, keeps_size=True) if dice.random() < 0.5 else x
    return activation(g, _apply(g, "Add", x, convolution(g, y, dice, fixed_size(x, 1), keeps_size=True)), dice)


def branches(g, x, dice):
    """Half of the channels pass by, and are then shuffled with the others."""
    half = fixed_size(x, 1) // 2
    y = _concat(g, 1, _slice(g, x, 1, 0, half), convolution(g, _slice(g, x, 1, half), dice, half, keeps_size=True))
    batch, _, *rest = (size_of(g, x, axis) for axis in range(x.rank))
    y = _transpose(g, _reshape(g, y, batch, 2, half, *rest), 0, 2, 1, *range(3, x.rank + 1))
    return _reshape(g, y, batch, 2 * half, *rest)


def excitation(g, x, dice):
    gate = convolution(g, _mean(g, x, *range(2, x.rank)), dice, fixed_size(x, 1), keeps_size=True)
    return _apply(g, "Mul", x, _apply(g, "Sigmoid", gate))


def pool(g, x, dice):
    rank = x.rank - 2
    kernel, strides, pads = (
        [dice.choice([2, 3])] * rank,
        [dice.choice([1, 2, 2])] * rank,
        [dice.choice([0, 1])] * 2 * rank,
    )
    op, combine, fill = dice.choice([("MaxPool", np.max, -np.inf), ("AveragePool", np.nanmean, np.nan)])

    def function(a):
        return combine(_windows(a, kernel, strides, [1] * rank, pads, fill), tuple(range(-rank, 0)))

    return g.add(op, [x], function, kernel_shape=kernel, strides=strides, pads=pads)


def along_channels(g, x, dice):
    """A layer of a sequence model on an image."""
    y = dice.choice([normalisation, feed_forward, linear])(g, _transpose(g, x, 0, *range(2, x.rank), 1), dice)
    return _transpose(g, y, 0, x.rank - 1, *range(1, x.rank - 1))


def along_tokens(g, x, dice):
    return _transpose(g, dice.choice([residual, branches, excitation])(g, _transpose(g, x, 0, 2, 1), dice), 0, 2, 1)


def pick(g, x, dice):
    """One position or a few, so that the rest need not be computed."""
    axis, at, kind = dice.choice([1, 1, dice.randrange(x.rank)]), dice.choice([0, -1, -1, 1, -2]), dice.random()
    if kind < 0.4:
        return g.add("Gather", [x, g.constant(dice.choice([at, [at]]))], lambda a, i: np.take(a, i, axis), axis=axis)
    return _slice(g, x, axis, at, at + 1 or INT64_MAX) if kind < 0.8 else _slice(g, x, axis, at % 2, step=2)


def probabilities(g, x, dice):
    return softmax_along(g, x, dice.randrange(x.rank))


SEQUENCE_LAYERS = [attention, attention, attention, feed_forward, normalisation, along_tokens]
IMAGE_LAYERS = [convolution, convolution, convolution, residual, residual, branches, excitation, pool, along_channels]
HEADS = [pick, pick, pick, linear, normalisation, probabilities]
