"""Models of one node, and ways to run them."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import castiron

NEWEST = onnx.defs.onnx_opset_version()


def declared(name, array, *, dynamic):
    shape = [f"{name}_{axis}" for axis in range(array.ndim)] if dynamic else array.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def model_of(nodes, feeds, constants=None, *, opset=NEWEST, dynamic=False):
    """Its outputs are those of all the nodes, with no declared type."""
    graph = helper.make_graph(
        nodes,
        "graph",
        [declared(name, array, dynamic=dynamic) for name, array in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for node in nodes for name in node.output],
        [onnx.numpy_helper.from_array(array, name) for name, array in (constants or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def one_node(op, inputs, *, outputs=1, fed=1, opset=NEWEST, dynamic=False, **attributes):
    """The model and its feeds. The first `fed` inputs are fed, the others are constants, and None omits one."""
    names = ["" if array is None else f"x{position}" for position, array in enumerate(inputs)]
    arrays = [(name, np.asarray(array)) for name, array in zip(names, inputs, strict=True)]
    feeds, constants = ({name: array for name, array in part if name} for part in (arrays[:fed], arrays[fed:]))
    node = helper.make_node(op, names, [f"y{position}" for position in range(outputs)], **attributes)
    return model_of([node], feeds, constants, opset=opset, dynamic=dynamic), feeds


def loaded(model, target="host", **options):
    with tempfile.TemporaryDirectory() as folder:
        castiron.compile(model, Path(folder, "model.iron"), target=target)
        return castiron.load(Path(folder, "model.iron"), **options)


def run(model, feeds, target="host"):
    with loaded(model, target) as compiled:
        return list(compiled.run(feeds).values())
