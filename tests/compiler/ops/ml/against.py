"""Runs small models on castiron and on ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from tests.compiler.ops.one_node import loaded

ML = "ai.onnx.ml"


def ml(op, inputs=("x",), outputs=1, domain=ML, **attributes):
    """A node whose outputs get their names from `model_of`, unless they are given."""
    names = [""] * outputs if isinstance(outputs, int) else outputs
    return helper.make_node(op, inputs, names, domain=domain, **attributes)


def strings(*values):
    return np.array(values, object)


def tensor(values, dtype):
    return onnx.numpy_helper.from_array(np.array(values, dtype))


def _type_of(value):
    if isinstance(value, dict):
        codes = {str: TensorProto.STRING, int: TensorProto.INT64, float: TensorProto.FLOAT}
        key, item = (codes[type(each)] for each in next(iter(value.items())))
        return helper.make_map_type_proto(key, helper.make_tensor_type_proto(item, []))
    shape = [None, *value.shape[1:]] if value.ndim else []
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def model_of(nodes, feeds, opset=3, **constants):
    """The first axis of each input is open."""
    outputs = []
    for node in nodes:
        for position, name in enumerate(node.output):
            if not name or name.startswith("out"):
                node.output[position] = f"out{len(outputs)}"
                outputs.append(helper.make_empty_tensor_value_info(node.output[position]))
    inputs = [helper.make_value_info(name, _type_of(value)) for name, value in feeds.items()]
    initializers = [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    opsets = [helper.make_opsetid(*each) for each in (("", 21), (ML, opset), ("com.microsoft", 1))]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def session_of(model):
    """On one thread it adds the trees in their order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def assert_same(ours, theirs, tolerance=1e-5, name=""):
    assert type(ours) is type(theirs), name
    if isinstance(theirs, list):
        assert [list(each) for each in ours] == [list(each) for each in theirs], name
        ours, theirs = (np.array([list(row.values()) for row in each]) for each in (ours, theirs))
    if theirs.dtype.kind == "f":
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True, err_msg=name)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=name)


def check(nodes, feeds, *more_feeds, opset=3, tolerance=1e-5, target="host", **constants):
    """Many nodes share one model, since compiling is what takes time."""
    model = model_of(nodes, feeds, opset, **constants)
    session = session_of(model)
    with loaded(model, target, device="vulkan" if target == "vulkan" else "cpu") as compiled:
        for each in (feeds, *more_feeds):
            for (name, ours), theirs in zip(compiled.run(each).items(), session.run(None, each), strict=True):
                node = next(node for node in nodes if name in node.output)
                assert_same(ours, theirs, tolerance, helper.printable_node(node)[:600])


def run(nodes, feeds, opset=3, **constants):
    with loaded(model_of(nodes, feeds, opset, **constants)) as compiled:
        return [np.asarray(each).tolist() for each in compiled.run(feeds).values()]
