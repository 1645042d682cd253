"""Seeded random networks: stacks of whole layers, at sizes that fill the tiles of products and leave edges."""

import random

import numpy as np

from tests.compiler.graph import random_layers
from tests.compiler.graph.random_graphs import Graph, Value, require


class Network(Graph):
    mask = context = None

    def checked(self, array, is_exact):
        require(np.size(array) <= 1_000_000)
        return np.asarray(array)

    def input(self, shape, sizes, dtype=np.float32):
        source = np.random.default_rng(self.rng.getrandbits(32))
        shapes = [[sizes[each][run] if each in sizes else each for each in shape] for run in range(self.runs)]
        arrays = [source.standard_normal(each, np.float32) for each in shapes]
        if dtype == np.bool_:  # each row is padded after some length, which may be 0
            arrays = [np.arange(length) < source.integers(0, length + 5, (batch, 1)) for batch, length in shapes]
        value = Value(self.name(), arrays, is_exact=False)
        self.inputs[value] = shape
        return value

    def stack(self, x, layers, most_repeats=1):
        """Adds one of the layers, and then its likes. It gives `x` itself if none fits."""
        for _ in range(10):
            with self.attempt():
                layer, seed, y = self.rng.choice(layers), self.rng.getrandbits(32), x
                for _ in range(self.rng.randint(1, most_repeats)):
                    y = layer(self, y, random.Random(seed))
                # Rounding errors grow with the numbers.
                require(not any((np.abs(each) > 30).any() for each in y.arrays))
                return y
        return x


def random_network(seed):
    rng = random.Random(seed)
    is_fixed, is_image = rng.random() < 0.3, rng.random() < 0.5
    lengths = [(17, 28, 33, 47, 70), (4, 7, 8, 16, 32), (1, 2, 3, 5) if rng.random() < 0.5 else (6, 9)]
    lengths[0] += () if is_image else (129, 200, 300)
    g = Network(rng, 1 if is_fixed else 4)
    sizes = {name: [rng.choice(each) for each in (*lengths, lengths[1])] for name in "mn"}
    sizes["b"] = [rng.choice([1, 1, 2]), 3, 1, 2]
    if rng.random() < 0.3:
        sizes[rng.choice("bmn")][-1] = 0
    b, m, n = (rng.choice(sizes[name][:3] + sizes[name][:1]) if is_fixed else name for name in "bmn")
    channels = rng.choice([1, 3, 6, 16, 24, 40, 64, 128])
    if is_image:
        x = g.input([b, channels, *rng.choice([[m, n], [m, n], [m, n], [m, 14], [m], [3, m, 5]])], sizes)
    else:
        x = g.input([b, m, channels], sizes)
        g.context, g.mask = g.input([b, n, 12], sizes), g.input([b, m], sizes, np.bool_)
    outputs = []
    for _ in range(rng.randint(1, 3)):
        x = g.stack(x, random_layers.IMAGE_LAYERS if is_image else random_layers.SEQUENCE_LAYERS, most_repeats=3)
        outputs += [x] * (rng.random() < 0.15)
    for _ in range(rng.randint(0, 3)):
        x = g.stack(x, random_layers.HEADS)
    # Models also show their insides, such as one row of an attention map.
    insides = [each for each in g.values if each.dtype == np.float32 and each.rank]
    outputs += [g.stack(rng.choice(insides), random_layers.HEADS) for _ in range(rng.choice([0, 1, 3]) * bool(insides))]
    return g.case(seed, list(dict.fromkeys([*outputs, x])))
