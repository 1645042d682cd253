"""A ResNet of bottleneck blocks, with its batch normalisations folded as torch.onnx.export leaves them."""

import numpy as np

from tests.models.generated import Graph, classifier_node, classify, conv_node, convolve, windows

STEM, CLASSES, HEIGHT, WIDTH = 16, 37, 53, 70
BLOCKS = [(16, 16, 64, 1), (64, 16, 64, 1), (64, 20, 72, 2), (72, 20, 72, 1)]  # channels in, within and out; stride


def build():
    g = Graph(20)
    x = g.Relu(conv_node(g, "stem", g.input("pixel_values", np.float32, ["batch", 3, HEIGHT, WIDTH]), 3, STEM, 7, 2, 3))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, dilations=[1, 1], ceil_mode=0, storage_order=0)
    for i, (before, within, after, stride) in enumerate(BLOCKS):
        y = g.Relu(conv_node(g, f"{i}.narrow", x, before, within, 1, 1, 0))
        y = g.Relu(conv_node(g, f"{i}.spatial", y, within, within, 3, stride, 1))
        y = conv_node(g, f"{i}.widen", y, within, after, 1, 1, 0)
        shortcut = x if before == after else conv_node(g, f"{i}.shortcut", x, before, after, 1, stride, 0)
        x = g.Relu(g.Add(y, shortcut))
    pooled = g.Reshape(g.ReduceMean(x, [-1, -2], keepdims=1, noop_with_empty_axes=0), [-1, after], allowzero=1)
    g.output(classifier_node(g, pooled, after, CLASSES), "logits", ["batch", CLASSES])
    return g


def reference(w, pixel_values):
    x = np.maximum(convolve(w, "stem", pixel_values, 2, 3), 0)
    x = windows(x, 3, 2, 1, -np.inf).max((-1, -2))
    for i, (before, _, after, stride) in enumerate(BLOCKS):
        y = np.maximum(convolve(w, f"{i}.narrow", x, 1, 0), 0)
        y = np.maximum(convolve(w, f"{i}.spatial", y, stride, 1), 0)
        shortcut = x if before == after else convolve(w, f"{i}.shortcut", x, stride, 0)
        x = np.maximum(convolve(w, f"{i}.widen", y, 1, 0) + shortcut, 0)
    return {"logits": classify(w, x.mean((-1, -2)))}


def inputs(batch):
    return {"pixel_values": np.random.default_rng(batch).standard_normal((batch, 3, HEIGHT, WIDTH), np.float32)}


CASES = [(1,), (2,), (7,)]
