"""Bounds, pads and axes of every sign and size, whether they are fed or constant, against numpy."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from onnx import helper

import castiron
from tests.compiler.graph.running import assert_same
from tests.compiler.ops.one_node import loaded, model_of, one_node, run

BOUNDS = [-(2**63), -(2**31), -7, -3, -1, 0, 1, 2, 6, 2**31 - 1, 2**63 - 1]
STEPS = [-(2**63), -2, -1, 1, 3, 2**63 - 1]
SIZES = [0, 1, 2, 5, 19]


def ints(*values):
    return np.array(values, np.int64)


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def sliced(x, start, end, step):
    """Going backwards, ONNX clamps a start before the front to the first element, where Python takes nothing."""
    return x[:, max(start, -x.shape[1]) : end : step]


def test_slice_with_fed_bounds():
    model, _ = one_node("Slice", [counting(1, 1), *[ints(1)] * 4], fed=5)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "n"
    with loaded(model) as compiled:
        for size, start, end, step in itertools.product(SIZES, BOUNDS, BOUNDS, STEPS):
            x = counting(1, size)
            feeds = {"x0": x, "x1": ints(start), "x2": ints(end), "x3": ints(-1), "x4": ints(step)}
            assert compiled.run(feeds)["y0"].tolist() == sliced(x, start, end, step).tolist(), feeds


def test_slice_with_constant_bounds():
    every = list(itertools.product(BOUNDS, BOUNDS, STEPS))
    chosen = [every[i] for i in np.random.default_rng(0).choice(len(every), 30, replace=False)]
    nodes = [helper.make_node("Slice", ["x", f"{a}", f"{b}", "1", f"{c}"], [f"{a}:{b}:{c}"]) for a, b, c in chosen]
    model = model_of(nodes, {"x": counting(1, 1)}, {f"{n}": ints(n) for n in BOUNDS + STEPS}, dynamic=True)
    with loaded(model) as compiled:
        for x in (counting(2, size) for size in SIZES):
            assert_same(list(compiled.run({"x": x}).values()), [sliced(x, *bounds) for bounds in chosen])


def padded(x, before, after, mode):
    """None where ONNX has no answer."""
    size = x.shape[1]
    if size + before + after < 0:
        return None
    if mode == "constant":
        return np.pad(x, [(0, 0), (20, 20)])[:, 20 - before : 20 + size + after]
    kept, widest = size + min(before, 0) + min(after, 0), max(before, after, 0)
    if kept < 0 or (widest and kept <= (widest if mode == "reflect" else 0)):
        return None
    return np.pad(x[:, max(-before, 0) :][:, :kept], [(0, 0), (max(before, 0), max(after, 0))], mode)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad_with_fed_pads(mode):
    model, _ = one_node("Pad", [counting(2, 1), ints(0, 0), None, ints(1)], fed=4, mode=mode)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "n"
    with loaded(model) as compiled:
        for size, before, after in itertools.product(SIZES, *[[-6, -1, 0, 1, 4, 11]] * 2):
            feeds = {"x0": counting(2, size), "x1": ints(before, after), "x3": ints(-1)}
            if (expected := padded(feeds["x0"], before, after, mode)) is None:
                with pytest.raises(castiron.Error, match="Pad node"):
                    compiled.run(feeds)
            else:
                assert_same(compiled.run(feeds)["y0"], expected, name=str(feeds))


@pytest.mark.parametrize("keepdims", [0, 1])
def test_reduction_over_fed_axes(keepdims):
    x = counting(2, 3, 17)
    with loaded(one_node("ReduceSum", [x, ints(0, 1)], fed=2, keepdims=keepdims)[0]) as compiled:
        for axes in [(0, 1), (-1, 0), (2, -2)]:
            assert_same(compiled.run({"x0": x, "x1": ints(*axes)})["y0"], x.sum(axes, keepdims=bool(keepdims)))
        with pytest.raises(castiron.Error, match="axis 3 is out of range"):
            compiled.run({"x0": x, "x1": ints(0, 3)})


def test_a_range_of_floats_is_counted_exactly():
    with loaded(one_node("Range", [np.float32(1)] * 3, fed=3)[0]) as compiled:
        for bounds in np.float32([(0, 0.3, 0.1), (0.1, 0.4, 0.1), (0, -0.6, -0.2), (0, 1, 0.1), (1, 0, 1), (0, 5, 1)]):
            start, limit, delta = (Fraction(float(each)) for each in bounds)
            expected = np.float32([start + i * delta for i in range(math.ceil((limit - start) / delta))])
            assert_same(compiled.run({f"x{i}": np.array(each) for i, each in enumerate(bounds)})["y0"], expected)


X = counting(2, 3)
MISTAKES = [
    ("Pad", [X, ints(1, 1)], {}, "2 pads for 2 axes"),
    ("Pad", [X, ints(0, -4, 0, 0)], {}, "negative"),
    ("Pad", [X, ints(0, 3, 0, 0)], {"mode": "reflect"}, "too short"),
    ("Pad", [X, ints(0, 2**62, 0, 2**62)], {}, "."),
    ("Pad", [X, ints(0, 0, 0, 0)], {"mode": "mirror"}, "use one of"),
    ("Reshape", [X, ints(4, -1)], {}, "do not fit"),
    ("Reshape", [X, ints(-1, -1)], {}, "at most one"),
    ("Reshape", [X, ints(2**62 + 1, 2, 3, 2**62 + 1)], {}, "."),
    ("Tile", [X, ints(1, -1)], {}, "negative"),
    ("Tile", [X, ints(2**40, 2**40)], {}, "."),
    ("Expand", [X, ints(2, 2)], {}, "cannot be broadcast"),
    ("Slice", [X, ints(0), ints(1), ints(0), ints(0)], {}, "step is 0"),
    ("Split", [X, ints(1, 2)], {"outputs": 2}, "must be equal"),
    ("Squeeze", [X, ints(0)], {}, "cannot be squeezed"),
    ("Unsqueeze", [X, ints(1, -3)], {}, "twice"),
    ("Gather", [X, ints(-3)], {}, "out of range"),
    ("GatherElements", [X, ints([2])], {}, "out of range"),
    ("GatherND", [X, ints([0, 3])], {}, "out of range"),
    ("Range", [np.int64(0), np.int64(3), np.int64(0)], {}, "delta is 0"),
    ("Range", [np.float32(0), np.float32(np.inf), np.float32(1)], {}, "no end"),
    ("OneHot", [ints(0), ints(-1), ints(0, 1)], {}, "negative"),
    ("BitCast", [X], {"to": 7}, "differ in width"),
    ("RandomNormalLike", [ints(1)], {}, "cannot give int64"),
    ("NegativeLogLikelihoodLoss", [X, ints(0, 3)], {}, "out of range"),
]


@pytest.mark.parametrize("fed", [1, 5], ids=["constant", "fed"])
@pytest.mark.parametrize(("op", "inputs", "attributes", "message"), MISTAKES, ids=[each[0] for each in MISTAKES])
def test_a_mistake_is_refused(op, inputs, attributes, message, fed):
    with pytest.raises(castiron.Error, match=message):
        run(*one_node(op, inputs, fed=fed, **attributes))
