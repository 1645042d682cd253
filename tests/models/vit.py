"""A vision transformer, spelled as torch.onnx.export does at opset 20."""

import numpy as np

from tests.models.generated import (
    Graph,
    attention,
    classifier_node,
    classify,
    conv_node,
    convolve,
    exported_attention,
    gelu,
    layer_norm,
    linear,
    split_heads,
)

LAYERS, WIDTH, HEADS, HIDDEN, CLASSES, PATCH, SIDE = 2, 96, 3, 176, 13, 8, 48
TOKENS = (SIDE // PATCH) ** 2 + 1


def build():
    g = Graph(20)
    pixels = g.input("pixel_values", np.float32, ["batch", 3, SIDE, SIDE])

    def dense(name, x, rows, columns):
        product = g.MatMul(x, g.weight(f"{name}.weight", (rows, columns), spread=rows**-0.5))
        return g.Add(product, g.weight(f"{name}.bias", columns))

    def normalize(name, x):
        scale, bias = g.weight(f"{name}.weight", WIDTH, mean=1), g.weight(f"{name}.bias", WIDTH)
        return g.LayerNormalization(x, scale, bias, axis=-1, epsilon=1e-12, stash_type=1)

    def project(name, x):
        heads = g.Reshape(dense(name, x, WIDTH, WIDTH), [-1, TOKENS, HEADS, WIDTH // HEADS], allowzero=1)
        return g.Transpose(heads, perm=[0, 2, 1, 3])

    batch = g.Shape(pixels, start=0, end=1)
    patches = g.Reshape(conv_node(g, "patch", pixels, 3, WIDTH, PATCH, PATCH, 0), [-1, WIDTH, TOKENS - 1], allowzero=1)
    first = g.Expand(g.weight("class", (1, 1, WIDTH)), g.Concat(batch, [1], [1], axis=0))
    x = g.Concat(first, g.Transpose(patches, perm=[0, 2, 1]), axis=1)
    x = g.Add(x, g.weight("positions", (1, TOKENS, WIDTH)))
    allowed = g.Expand(np.ones((1, 1, TOKENS, 1), bool), g.Concat(batch, [1], [TOKENS], [TOKENS], axis=0))
    for i in range(LAYERS):
        y = normalize(f"{i}.first", x)
        parts = [project(f"{i}.{part}", y) for part in ("query", "key", "value")]
        mixed = g.Reshape(exported_attention(g, *parts, allowed, WIDTH // HEADS), [-1, TOKENS, WIDTH], allowzero=1)
        x = g.Add(dense(f"{i}.mix", mixed, WIDTH, WIDTH), x)
        hidden = g.Gelu(dense(f"{i}.up", normalize(f"{i}.second", x), WIDTH, HIDDEN), approximate="none")
        x = g.Add(dense(f"{i}.down", hidden, HIDDEN, WIDTH), x)
    summary = g.Gather(normalize("last", x), 0, axis=1)
    g.output(classifier_node(g, summary, WIDTH, CLASSES), "logits", ["batch", CLASSES])
    return g


def reference(w, pixel_values):
    batch = len(pixel_values)
    patches = convolve(w, "patch", pixel_values, PATCH, 0).reshape(batch, WIDTH, -1).swapaxes(1, 2)
    x = np.concatenate([w["class"].repeat(batch, 0), patches], 1) + w["positions"]
    for i in range(LAYERS):
        y = layer_norm(w, f"{i}.first", x)
        parts = (split_heads(linear(w, f"{i}.{part}", y), HEADS) for part in ("query", "key", "value"))
        x = x + linear(w, f"{i}.mix", attention(*parts, True))
        x = x + linear(w, f"{i}.down", gelu(linear(w, f"{i}.up", layer_norm(w, f"{i}.second", x))))
    return {"logits": classify(w, layer_norm(w, "last", x)[:, 0])}


def inputs(batch):
    return {"pixel_values": np.random.default_rng(batch).standard_normal((batch, 3, SIDE, SIDE), np.float32)}


CASES = [(1,), (2,), (5,)]
