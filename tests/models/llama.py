"""A Llama-style decoder with a past, spelled as torch.onnx.export does at opset 20.

It has grouped-query attention, rotary embeddings, tied output weights, and weights that are exact in bfloat16.
"""

import numpy as np

from tests.models.generated import LAST, Graph, attention, exported_attention, split_heads

LAYERS, HEADS, KEY_HEADS, HEAD, HIDDEN, VOCABULARY = 2, 6, 2, 16, 168, 211
WIDTH, GROUP, HALF = HEADS * HEAD, HEADS // KEY_HEADS, HEAD // 2
FREQUENCIES = (1000 ** -(np.arange(HALF) / HALF)).astype(np.float32)
CACHES = [f"{i}.{kind}" for i in range(LAYERS) for kind in ("key", "value")]


def build():
    g = Graph(20)
    ids = g.input("input_ids", np.int64, ["batch", "sequence"])
    mask = g.input("attention_mask", np.int64, ["batch", "total"])
    positions = g.input("position_ids", np.int64, ["batch", "sequence"])
    past = {name: g.input(f"past_key_values.{name}", np.float32, ["batch", KEY_HEADS, "past", HEAD]) for name in CACHES}

    # The exporter reads equal sizes from whichever input it happens to pick.
    batch, sequence = g.Shape(past["1.value"], start=0, end=1), g.Shape(ids, start=1, end=2)
    before = {name: g.Squeeze(g.Shape(value, start=2, end=3)) for name, value in past.items()}
    new = g.Squeeze(sequence)
    total = {name: g.Add(new, length) for name, length in before.items()}

    def dense(name, x, rows, columns):
        return g.MatMul(x, g.weight(name, (rows, columns), spread=rows**-0.5, bfloat16=True))

    def normalize(name, x):
        power = g.ReduceMean(g.Pow(x, 2.0), [-1], keepdims=1, noop_with_empty_axes=0)
        return g.Mul(g.weight(name, WIDTH, mean=1, bfloat16=True), g.Mul(x, g.Reciprocal(g.Sqrt(g.Add(power, 1e-5)))))

    def project(name, x, heads):
        shape = g.Concat(batch, sequence, [-1], [HEAD], axis=0)
        return g.Transpose(g.Reshape(dense(name, x, WIDTH, heads * HEAD), shape, allowzero=1), perm=[0, 2, 1, 3])

    def rotate(x):
        turned = g.Concat(g.Neg(g.Slice(x, [HALF], [LAST], [3], [1])), g.Slice(x, [0], [HALF], [3], [1]), axis=-1)
        return g.Add(g.Mul(x, g.Unsqueeze(cos, [1])), g.Mul(turned, g.Unsqueeze(sin, [1])))

    def extend(name, x):
        present[name] = g.Concat(past[name], x, axis=-2)
        length = g.Reshape(total[name], [-1], allowzero=0)
        shape = g.Concat(batch, [KEY_HEADS], [GROUP], length, [HEAD], axis=0)
        repeated = g.Expand(g.Unsqueeze(present[name], [2]), shape)
        return g.Reshape(repeated, g.Concat(batch, [HEADS], length, [HEAD], axis=0), allowzero=1)

    allowed = _causal_mask(g, mask, batch, sequence, before["0.key"], total["0.key"])
    angles = g.Mul(g.Cast(g.Unsqueeze(positions, [2]), to=1), FREQUENCIES)
    angles = g.Concat(angles, angles, axis=-1)
    cos, sin, present = g.Cos(angles), g.Sin(angles), {}
    x = g.Gather(g.weight("words", (VOCABULARY, WIDTH), bfloat16=True), ids, axis=0)
    for i in range(LAYERS):
        y = normalize(f"{i}.first", x)
        query = rotate(project(f"{i}.query", y, HEADS))
        key = extend(f"{i}.key", rotate(project(f"{i}.key", y, KEY_HEADS)))
        value = extend(f"{i}.value", project(f"{i}.value", y, KEY_HEADS))
        mixed = exported_attention(g, query, key, value, allowed, HEAD)
        mixed = g.Reshape(mixed, g.Concat(batch, sequence, [-1], axis=0), allowzero=1)
        x = g.Add(x, dense(f"{i}.mix", mixed, WIDTH, WIDTH))
        y = normalize(f"{i}.second", x)
        gate = dense(f"{i}.gate", y, WIDTH, HIDDEN)
        hidden = g.Mul(g.Mul(gate, g.Sigmoid(gate)), dense(f"{i}.up", y, WIDTH, HIDDEN))
        x = g.Add(x, dense(f"{i}.down", hidden, HIDDEN, WIDTH))
    logits = g.MatMul(normalize("last", x), g.Transpose("words", perm=[1, 0]))
    g.output(logits, "logits", ["batch", "sequence", VOCABULARY])
    for name, value in present.items():
        g.output(value, f"present.{name}", ["batch", KEY_HEADS, "past + sequence", HEAD])
    return g


def _causal_mask(g, mask, batch, sequence, before, total):
    rows = g.Unsqueeze(g.Unsqueeze(g.Range(0, g.Squeeze(batch), 1), [1, 2]), [3])
    queries = g.Unsqueeze(g.Unsqueeze(g.Add(g.Range(0, g.Squeeze(sequence), 1), before), [0, 1]), [3])
    keys = g.Unsqueeze(g.Unsqueeze(g.Range(0, total, 1), [0, 1]), [2])
    both = g.Shape(g.Max(rows, keys), start=0)
    pairs = g.Concat(*(g.Unsqueeze(g.Expand(index, both), [-1]) for index in (rows, keys)), axis=-1)
    allowed = g.And(g.And(True, g.LessOrEqual(keys, queries)), g.GatherND(g.Cast(mask, to=9), pairs, batch_dims=0))
    return g.Expand(allowed, g.Concat(batch, [1], sequence, g.Reshape(total, [-1], allowzero=0), axis=0))


def reference(w, input_ids, attention_mask, position_ids, **past):
    def normalize(name, x):
        return w[name] * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def rotate(x):
        turned = (x[..., :HALF] + 1j * x[..., HALF:]) * np.exp(1j * position_ids[:, None, :, None] * FREQUENCIES)
        return np.concatenate([turned.real, turned.imag], -1)

    def extend(name, x):
        present[f"present.{name}"] = np.concatenate([past[f"past_key_values.{name}"], x], 2)
        return present[f"present.{name}"].repeat(GROUP, 1)

    new, total = input_ids.shape[1], attention_mask.shape[1]
    allowed = np.tri(new, total, total - new) * attention_mask[:, None, None]
    x, present = w["words"][input_ids], {}
    for i in range(LAYERS):
        y = normalize(f"{i}.first", x)
        key = extend(f"{i}.key", rotate(split_heads(y @ w[f"{i}.key"], KEY_HEADS)))
        value = extend(f"{i}.value", split_heads(y @ w[f"{i}.value"], KEY_HEADS))
        x = x + attention(rotate(split_heads(y @ w[f"{i}.query"], HEADS)), key, value, allowed) @ w[f"{i}.mix"]
        y = normalize(f"{i}.second", x)
        gate = y @ w[f"{i}.gate"]
        x = x + gate / (1 + np.exp(-gate)) * (y @ w[f"{i}.up"]) @ w[f"{i}.down"]
    return {"logits": normalize("last", x) @ w["words"].T} | present


def inputs(batch, new, past, padded=False):
    """Padding is on the left, as for generation, so that the first queries of a row may see no key at all."""
    rng = np.random.default_rng([batch, new, past])
    padding = rng.integers(1, past + new, batch) if padded else np.zeros(batch)
    mask = (np.arange(past + new) >= padding[:, None]).astype(np.int64)
    return {
        "input_ids": rng.integers(0, VOCABULARY, (batch, new)),
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, past:].copy(),
    } | {f"past_key_values.{name}": rng.standard_normal((batch, KEY_HEADS, past, HEAD), np.float32) for name in CACHES}


CASES = [
    *[(1, 1, 0), (1, 7, 0), (2, 67, 0), (1, 150, 0), (3, 21, 0, True)],
    *[(1, 1, 1), (1, 1, 37), (3, 1, 130), (2, 3, 5), (1, 19, 141), (3, 1, 18, True), (2, 70, 9, True)],
]
