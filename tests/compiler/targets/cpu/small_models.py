"""Compiles a few lines of ONNX's text syntax."""

import re

import numpy as np
import onnx

import castiron


def model_of(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


class Compiled:
    def __init__(self, folder, model, target="host", **options):
        self.path = folder / "model.iron"
        castiron.compile(model, self.path, target=target, dump=folder / "dump", **options)
        self.text = max((folder / "dump").glob("*.kernels.txt")).read_text()  # the level sorts after its refinement
        self.kernels = re.findall(r"^(\w+)_\d+\(", self.text, re.MULTILINE)

    def run(self, threads=None, **feeds):
        with castiron.load(self.path, threads=threads) as model:
            outputs = list(model.run(feeds).values())
        return outputs[0] if len(outputs) == 1 else outputs


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_close(found, expected, bound=2e-6):
    """Relative to the largest expected magnitude."""
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=bound * np.abs(expected).max(initial=0))


def convolved(x, weights, strides=(1, 1), pads=(0, 0, 0, 0), dilations=(1, 1), group=1):
    """Two-dimensional, in float64."""
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, 0), pads[::2], pads[1::2]))
    spans = [(size - 1) * step + 1 for size, step in zip(weights.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    pairs = zip(np.split(windows, group, 1), np.split(weights.astype(np.float64), group), strict=True)
    return np.concatenate([np.einsum("nchwij,fcij->nfhw", part, own, optimize=True) for part, own in pairs], 1)
