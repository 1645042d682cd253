"""Small ONNX models from their text."""

import numpy as np
import onnx.parser

import castiron


def parse(graph, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "com.example" : 1]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in initializers.items())
    return model


def compiled(folder, source, **options):
    path = folder / f"{len(list(folder.iterdir()))}.iron"
    castiron.compile(parse(source) if isinstance(source, str) else source, path, **{"target": "host", **options})
    return path


def floats(*values):
    return np.array(values, np.float32)


def lookup():
    """Has weights, a size that kernels need, a fault, and metadata."""
    model = parse(
        """lookup (int64[n] ids) => (float[n, 4] y) {
            [embed] rows = Gather(table, ids)
            [shift] y = Add(rows, bias)
        }""",
        table=np.arange(400, dtype=np.float32).reshape(100, 4),
        bias=floats(0.5, 1.5, 2.5, 3.5),
    )
    onnx.helper.set_model_props(model, {"licence": "CC0"})
    return model


LOOKUP_FEEDS = {"ids": np.array([0, 99])}
LOOKUP_RESULT = [[0.5, 2.5, 4.5, 6.5], [396.5, 398.5, 400.5, 402.5]]
