"""A BERT encoder, spelled as PyTorch's older exporter does at opset 11."""

import math

import numpy as np

from tests.models.generated import LOWEST, Graph, attention, gelu, layer_norm, linear, split_heads

LAYERS, WIDTH, HEADS, HIDDEN, VOCABULARY, POSITIONS = 2, 72, 3, 200, 101, 300


def build():
    g = Graph(11, constant_nodes=True)
    names = ("input_ids", "attention_mask", "token_type_ids")
    ids, mask, types = (g.input(name, np.int64, ["batch", "length"]) for name in names)

    def dimension(x, axis):
        return g.Unsqueeze(g.Gather(g.Shape(x), axis, axis=0), axes=[0])

    def reshape(x, *trailing):
        return g.Reshape(x, g.Concat(dimension(x, 0), dimension(x, 1), *([size] for size in trailing), axis=0))

    def dense(name, x, rows, columns):
        product = g.MatMul(x, g.weight(f"{name}.weight", (rows, columns), spread=rows**-0.5))
        return g.Add(g.weight(f"{name}.bias", columns), product)

    def normalize(name, x):
        centred = g.Sub(x, g.ReduceMean(x, axes=[-1]))
        deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes=[-1]), 1e-12))
        scaled = g.Mul(g.Div(centred, deviation), g.weight(f"{name}.weight", WIDTH, mean=1))
        return g.Add(scaled, g.weight(f"{name}.bias", WIDTH))

    def project(name, x, perm):
        return g.Transpose(reshape(dense(name, x, WIDTH, WIDTH), HEADS, WIDTH // HEADS), perm=perm)

    bias = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(g.Unsqueeze(mask, axes=[1]), axes=[2]), to=1)), LOWEST)
    positions = g.Slice(np.arange(POSITIONS)[None], [0], dimension(ids, 1), [1], [1])
    x = g.Add(g.Gather(g.weight("words", (VOCABULARY, WIDTH)), ids), g.Gather(g.weight("types", (2, WIDTH)), types))
    x = normalize("embedding", g.Add(x, g.Gather(g.weight("positions", (POSITIONS, WIDTH)), positions)))
    for i in range(LAYERS):
        scores = g.MatMul(project(f"{i}.query", x, [0, 2, 1, 3]), project(f"{i}.key", x, [0, 2, 3, 1]))
        shares = g.Softmax(g.Add(g.Div(scores, math.sqrt(WIDTH // HEADS)), bias), axis=3)
        mixed = g.Transpose(g.MatMul(shares, project(f"{i}.value", x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = normalize(f"{i}.first", g.Add(dense(f"{i}.mix", reshape(mixed, WIDTH), WIDTH, WIDTH), x))
        hidden = dense(f"{i}.up", x, WIDTH, HIDDEN)
        hidden = g.Mul(g.Mul(hidden, g.Add(g.Erf(g.Div(hidden, math.sqrt(2))), 1.0)), 0.5)
        x = normalize(f"{i}.second", g.Add(dense(f"{i}.down", hidden, HIDDEN, WIDTH), x))
    g.output(x, "last_hidden_state", ["batch", "length", WIDTH])
    return g


def reference(w, input_ids, attention_mask, token_type_ids):
    x = w["words"][input_ids] + w["types"][token_type_ids] + w["positions"][: input_ids.shape[1]]
    x = layer_norm(w, "embedding", x)
    for i in range(LAYERS):
        parts = (split_heads(linear(w, f"{i}.{part}", x), HEADS) for part in ("query", "key", "value"))
        x = layer_norm(w, f"{i}.first", x + linear(w, f"{i}.mix", attention(*parts, attention_mask[:, None, None])))
        x = layer_norm(w, f"{i}.second", x + linear(w, f"{i}.down", gelu(linear(w, f"{i}.up", x))))
    return {"last_hidden_state": x}


def inputs(batch, length, padded=False):
    """With padding, the first row is all padding and each other ends at a random place."""
    rng = np.random.default_rng([batch, length])
    lengths = rng.integers(1, length + 1, batch) * (np.arange(batch) > 0) if padded else np.full(batch, length)
    return {
        "input_ids": rng.integers(0, VOCABULARY, (batch, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype(np.int64),
        "token_type_ids": rng.integers(0, 2, (batch, length)),
    }


CASES = [(1, 1), (1, 2), (1, 16), (5, 1), (3, 7), (2, 33), (1, POSITIONS), (4, 19, True), (3, 131, True)]
