"""Operators whose inputs, defaults or meaning changed between opsets, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

from tests.compiler.graph.running import assert_same
from tests.compiler.ops.one_node import one_node, run


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def f32(value):
    return np.array(value, np.float32)


X, IMAGE = floats(2, 3, 4), floats(2, 4, 5, 6)
CHANNELS, PLANES = (
    [floats(*shape), floats(*shape) + 1, floats(*shape) / 2, floats(*shape) ** 2 + 1] for shape in ([3], [3, 4])
)
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
FOR_NN = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
BOXES = f32([[0.5, 1, 3.5, 4], [0, 0, 0.4, 0.3]])
WEIGHTS = {
    op: [floats(1, gates * 5, 4), floats(1, gates * 5, 5)] for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
}

# The operator, the opsets to try, its inputs, and its attributes.
CASES = [
    *((op, (7, 11, 13), [X], {}) for op in ("Softmax", "LogSoftmax", "Hardmax")),
    *((op, (7, 12), [X], {"axis": 0}) for op in ("Softmax", "LogSoftmax", "Hardmax")),
    *((f"Reduce{name}", (7, 12), [abs(X)], {"axes": [0, 2], "keepdims": 0}) for name in REDUCTIONS),
    ("ReduceMean", (7, 17), [X], {}),
    ("ReduceMax", (11, 17), [X], {"axes": [-1]}),
    ("ReduceSum", (13,), [X, ints()], {"noop_with_empty_axes": 1}),
    ("ReduceSumSquare", (18,), [X, ints()], {"noop_with_empty_axes": 1}),
    ("ArgMax", (7, 11), [X], {}),
    ("Clip", (7, 10), [X], {"min": -0.5}),
    ("Clip", (7,), [f32([np.inf, -np.inf, 1])], {}),
    ("Clip", (11, 12), [X, None, f32(0.5)], {}),
    ("Clip", (13,), [X, f32(1), f32(-1)], {}),
    *(("Pad", (7, 10), [X], {"pads": [0, 1, 2, 1, 0, 3], "mode": mode}) for mode in ("constant", "reflect", "edge")),
    ("Pad", (7,), [X], {"pads": [0, -1, 2, 0, 1, -1], "value": 7.0}),
    *(("Pad", (11, 13), [X, ints(0, -1, 2, 0, 1, -1)], {"mode": mode}) for mode in ("reflect", "edge")),
    ("Pad", (19,), [X, ints(9, 2), None, ints(-1)], {"mode": "wrap"}),
    ("Slice", (7, 9), [X], {"starts": [1, -3], "ends": [1000, -1], "axes": [1, 2]}),
    ("Slice", (9,), [X], {"starts": [1], "ends": [2]}),
    ("Slice", (10,), [X, ints(-1), ints(-9), ints(2), ints(-2)], {}),
    ("Split", (7, 11), [X], {"outputs": 2, "axis": 2, "split": [1, 3]}),
    ("Split", (7, 13), [X], {"outputs": 2}),
    ("Split", (18,), [X], {"outputs": 2, "axis": 1, "num_outputs": 2}),
    ("Squeeze", (7, 12), [floats(1, 3, 1)], {"axes": [2]}),
    ("Unsqueeze", (7, 12), [X], {"axes": [4, 0]}),
    ("Reshape", (7, 13), [X, ints(0, -1, 2)], {}),
    ("Flatten", (7, 9), [X], {"axis": 3}),
    ("Concat", (7,), [X, X], {"axis": 1}),
    ("Tile", (7,), [X, ints(2, 1, 3)], {}),
    ("Expand", (8,), [floats(3, 1), ints(2, 1, 4)], {}),
    ("Gather", (7,), [X, ints(2, 0)], {"axis": 1}),
    ("GatherND", (11,), [X, ints([1, 2], [0, -1])], {}),
    ("Scatter", (9, 10), [floats(2, 3), ints([2], [0]), floats(2, 1)], {"axis": 1}),
    ("OneHot", (11,), [ints(0, 2, -1, 7), ints(3), f32([2, 5])], {}),
    ("Compress", (9,), [X, np.array([True, False, True])], {"axis": 1}),
    ("TopK", (7, 9), [X], {"outputs": 2, "k": 2}),
    ("TopK", (10,), [X, ints(2)], {"outputs": 2, "axis": 1}),
    ("DepthToSpace", (7,), [IMAGE], {"blocksize": 2}),
    ("Dropout", (7, 10), [X], {"ratio": 0.3}),
    ("Dropout", (12,), [X, f32(0.3)], {"outputs": 2}),
    ("BatchNormalization", (7, 9, 14), [X, *CHANNELS], {}),
    ("BatchNormalization", (7,), [X, *PLANES], {"spatial": 0}),
    ("InstanceNormalization", (7,), [X, *CHANNELS[:2]], {}),
    ("GroupNormalization", (21,), [IMAGE, floats(4), floats(4)], {"num_groups": 2}),
    ("MeanVarianceNormalization", (9,), [IMAGE], {}),
    ("LpNormalization", (7,), [X], {"p": 1}),
    ("LRN", (7,), [IMAGE], {"size": 3, "alpha": 0.5}),
    ("PRelu", (7, 9), [X, floats(3, 1)], {}),
    ("Selu", (7,), [X], {}),
    ("Sum", (7,), [X, X, X], {}),
    ("Max", (8,), [X, floats(4)], {}),
    ("Pow", (7,), [abs(X), floats(4)], {}),
    ("Pow", (12,), [X, ints(3)], {}),
    ("Mod", (10,), [ints(-7, 7, -7), ints(3, -3, -3)], {}),
    ("Gemm", (7, 9), [floats(3, 2), floats(3, 4), floats(4)], {"transA": 1, "beta": 0.5}),
    ("Gemm", (11,), [floats(2, 3), floats(4, 3)], {"transB": 1}),
    ("Conv", (7, 11), [IMAGE, floats(3, 4, 2, 3)], {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ("ConvTranspose", (7, 11), [IMAGE, floats(4, 2, 3, 3)], {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ("AveragePool", (7, 10), [IMAGE], {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1], "count_include_pad": 1}),
    ("MaxPool", (8, 10), [IMAGE], {"outputs": 2, "kernel_shape": [2, 2], "storage_order": 1}),
    ("LpPool", (7, 11), [IMAGE], {"kernel_shape": [2, 2]}),
    *(("Upsample", (7,), [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": mode}) for mode in ("nearest", "linear")),
    *(("Upsample", (9,), [IMAGE, f32([1, 1, 1.7, 3])], {"mode": mode}) for mode in ("nearest", "linear")),
    *(("Resize", (10,), [IMAGE, f32([1, 1, 0.6, 1.5])], {"mode": mode}) for mode in ("nearest", "linear")),
    ("Resize", (11,), [IMAGE, f32([]), f32([]), ints(2, 4, 3, 9)], FOR_NN),
    ("RoiAlign", (10, 16), [IMAGE, BOXES, ints(1, 0)], {"output_height": 2, "output_width": 2}),
    ("GridSample", (16,), [IMAGE, floats(2, 3, 3, 2)], {"mode": "bicubic"}),
    ("DFT", (17,), [floats(2, 4, 3, 1)], {}),
    *((op, (7,), [X, *weights], {"outputs": 2, "hidden_size": 5}) for op, weights in WEIGHTS.items()),
]  # fmt: skip


def every_version():
    for op, opsets, inputs, attributes in CASES:
        for opset in opsets:
            yield pytest.param(op, opset, inputs, attributes, id=f"{op}-{opset}")


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["fixed", "dynamic"])
@pytest.mark.parametrize(("op", "opset", "inputs", "attributes"), list(every_version()))
def test_agrees_with_onnx_runtime(op, opset, inputs, attributes, dynamic):
    model, feeds = one_node(op, inputs, opset=opset, dynamic=dynamic, **attributes)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    assert_same(run(model, feeds), expected, rtol=1e-4, atol=1e-5)


def test_group_normalization_18_scales_each_group():
    """ONNX Runtime refuses this version."""
    scale, bias = floats(2), floats(2) + 1
    old = one_node("GroupNormalization", [IMAGE, scale, bias], opset=18, num_groups=2)
    new = one_node("GroupNormalization", [IMAGE, scale.repeat(2), bias.repeat(2)], opset=21, num_groups=2)
    assert_same(run(*old), run(*new))


def test_one_hot_9_takes_no_negative_index():
    """ONNX Runtime gives this version the meaning of the next."""
    assert_same(run(*one_node("OneHot", [ints(-1, 1), ints(2), f32([0, 1])], opset=9)), [f32([[0, 0], [0, 1]])])
