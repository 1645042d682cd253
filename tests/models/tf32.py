"""What a GPU computes at PyTorch's precision "high": a model whose products round both operands to TF32."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper


def emulated(model):
    """Only products with constant weights are rounded, so this has less error than a GPU would."""
    model, nodes = onnx.ModelProto.FromString(model.SerializeToString()), []
    constants = {each.name for each in model.graph.initializer}
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(2**13 + 1), "tf32.splitter"))
    for number, node in enumerate(model.graph.node):
        if constants.issuperset(node.input) and node.op_type in ("Constant", "Identity", "Transpose"):
            constants.update(node.output)
        if node.op_type in ("MatMul", "Gemm", "Conv", "ConvTranspose") and node.input[1] in constants:
            for position, x in enumerate(node.input[:2]):
                # Veltkamp's splitting leaves the upper eleven bits, rounded to nearest.
                large, rest, rounded = (f"tf32.{number}.{position}.{step}" for step in range(3))
                nodes.append(helper.make_node("Mul", [x, "tf32.splitter"], [large]))
                nodes.append(helper.make_node("Sub", [large, x], [rest]))
                nodes.append(helper.make_node("Sub", [large, rest], [rounded]))
                node.input[position] = rounded
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def errors(model, inputs, found):
    """The root mean square errors of `found` and of TF32 in the first output, over that output's own."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    exact, rounded = (
        onnxruntime.InferenceSession(each.SerializeToString(), options).run(None, inputs)[0]
        for each in (model, emulated(model))
    )
    return [float(np.linalg.norm(each - exact) / np.linalg.norm(exact)) for each in (found, rounded)]
