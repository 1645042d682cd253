"""Common operators on each type that ONNX allows them, against its reference, at sizes that include 0 and 1."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tests.compiler.graph.running import assert_same
from tests.compiler.ops.one_node import loaded, model_of

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
TOLERANCES = {np.float64: 1e-12, np.float32: 1e-5, np.float16: 4e-3, ml_dtypes.bfloat16: 4e-2}
CONSTANTS = {"last": [1], "first": [0], "pads": [1, 0, 0, 2], "twice": [2, 2], "back": [-1], "far": [-99]}

NODES = [
    *((op, "x", {}) for op in ("Abs", "Neg", "Sign", "Relu", "BitwiseNot", "Floor", "Round", "Transpose", "Trilu")),
    *((op, "x y", {}) for op in ("Add", "Sub", "Mul", "Max", "Min", "Mod", "BitwiseXor", "Equal", "Less", "PRelu")),
    ("Mod", "x y", {"fmod": 1}),
    ("Concat", "x y", {"axis": 1}),
    ("Pad", "x pads", {}),
    ("Tile", "x twice", {}),
    ("Slice", "x back far last back", {}),
    ("Cast", "x", {"to": onnx.TensorProto.DOUBLE}),
    ("Cast", "x", {"to": onnx.TensorProto.BOOL}),
    *((f"Reduce{name}", f"x {axes}", {}) for name in ("Sum", "Max", "Min", "L1") for axes in ("first", "last")),
    ("Softmax", "x", {}),
    ("LogSoftmax", "x", {"axis": 0}),
    ("Hardmax", "x", {}),
]


def allows(op, dtype):
    schema = onnx.defs.get_schema(op)
    name = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    return f"tensor({name})" in schema.inputs[0].types


def numbers(rng, dtype, shape):
    if dtype not in INTEGERS:
        return (rng.integers(-12, 12, shape) / 4 + 0.125).astype(dtype)  # whose sums are exact
    info = np.iinfo(dtype)
    edges = np.array([info.min, info.max, 0, 1, 3, info.max - 1, -1 if info.min else 2], dtype)
    anywhere = rng.integers(info.min, info.max, shape, dtype)
    return np.where(rng.random(shape) < 0.5, rng.choice(edges, shape), anywhere)


@pytest.mark.parametrize(
    "dtype",
    [
        dtype if dtype in (np.int8, np.uint64, np.float16) else pytest.param(dtype, marks=pytest.mark.slow)
        for dtype in (*INTEGERS, *TOLERANCES)
    ],
)
def test_agrees_with_the_reference(dtype):
    nodes = [
        helper.make_node(op, inputs.split(), [f"{op}_{position}"], **attributes)
        for position, (op, inputs, attributes) in enumerate(NODES)
        if allows(op, dtype)
    ]
    rng, constants = np.random.default_rng(0), {name: np.array(values) for name, values in CONSTANTS.items()}
    model = model_of(nodes, dict.fromkeys("xy", np.zeros((1, 1), dtype)), constants, dynamic=True)
    reference, tolerance = ReferenceEvaluator(model), TOLERANCES.get(dtype, 0)
    with loaded(model) as compiled, np.errstate(all="ignore"):
        for shape in ((5, 19), (1, 1), (0, 3), (3, 0), (2, 1)):
            feeds = {name: numbers(rng, dtype, shape) for name in "xy"}
            for (name, actual), expected in zip(compiled.run(feeds).items(), reference.run(None, feeds), strict=True):
                assert_same(actual, expected, tolerance, tolerance, f"{name} of {shape}")
