"""Seeded random networks whose tensors are padded, cut, joined and added in many ways, and so share their memory."""

import random

import numpy as np

from tests.compiler.graph import random_layers
from tests.compiler.graph.random_graphs import require
from tests.compiler.graph.random_layers import _apply, _concat, _slice
from tests.compiler.graph.random_networks import Network
from tests.compiler.graph.random_operators import fixed_size


def _convolution(g, pick, dice):
    return random_layers.convolution(g, pick(), dice, dice.choice([16, 16, 20, 32]), keeps_size=True)


def _pad(g, pick, dice):
    x = pick()
    widths = np.array([[0, dice.choice([0, 0, 0, 2]), *dice.choices([0, 1, 1, 2], k=x.rank - 2)] for _ in range(2)])
    operands = [x, g.constant(widths.ravel()), g.constant(dice.choice([0, 0, 0.5]), np.float32)]
    y = g.add("Pad", operands, lambda a, _, fill: np.pad(a, widths.T, constant_values=fill))
    return dice.choice([random_layers.pool, random_layers.convolution])(g, y, dice)


def _join(g, pick, dice):
    y = _concat(g, dice.choice([1, 1, 1, 1, 0, 2, -1]), *(pick() for _ in range(dice.choice([2, 2, 3, 5]))))
    return y if dice.random() < 0.3 else _convolution(g, lambda: y, dice)


def _split(g, pick, dice):
    """Both halves go into one concatenation, with something that is made from one of them."""
    x = pick()
    middle = fixed_size(x, 1) // 2
    parts = [_slice(g, x, 1, 0, middle), _slice(g, x, 1, middle)]
    parts.append(random_layers.residual(g, parts[-1], dice))
    if dice.random() < 0.3:
        dice.shuffle(parts)
    return _convolution(g, lambda: _concat(g, 1, *parts[dice.random() < 0.2 :]), dice)


def _sum(g, pick, dice):
    x, y = pick(), pick()
    if dice.random() < 0.2:
        y = _slice(g, y, 2, -1, -(2**63), -1)
    return _apply(g, dice.choice(["Add", "Sub"]), x, y)


def _layer(g, pick, dice):
    layers = random_layers.residual, random_layers.excitation, random_layers.along_channels, random_layers.activation
    return dice.choice(layers)(g, pick(), dice)


def random_wiring(seed):
    rng = random.Random(seed)
    is_fixed = rng.random() < 0.4
    g = Network(rng, 1 if is_fixed else 4)
    sizes = {"b": [1, 2, 1, rng.choice([0, 3])], "m": [13, 1, 4, 7], "n": [rng.choice([11, 18]), 3, 9, 2]}
    shape = [sizes[name][0] if is_fixed else name for name in "bmn"]
    values = [g.input([shape[0], 16, *shape[1 : rng.choice([2, 3, 3, 3])]], sizes)]
    values.append(random_layers.convolution(g, values[0], rng, 32, keeps_size=True))
    while len(values) < 8:
        with g.attempt():
            step = rng.choice([_convolution, _pad, _join, _join, _split, _sum, _layer])
            y = step(g, lambda: rng.choice(values + values[-2:] * 2), random.Random(rng.getrandbits(32)))
            require(not any((np.abs(each) > 30).any() for each in y.arrays))
            values.append(y)
    read = {operand for _, operands, _ in g.steps for operand in operands}
    return g.case(seed, [x for x in dict.fromkeys(values[1:]) if x not in read or rng.random() < 0.1] or values[-1:])
