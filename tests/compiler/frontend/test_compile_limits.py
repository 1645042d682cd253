"""The work of compiling is in proportion to the model. It is counted in Python's calls, which no other load changes."""

import contextlib
import cProfile
import functools
import gc
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import castiron
from castiron.compiler.frontend.files import MAX_NESTING
from tests.compiler.graph.field_cases import data, parse
from tests.compiler.graph.running import assert_same, loaded

HUGE = "<int64[2] huge = {1000000, 1000000}, int64[2] vast = {4000000000000, 4000000000000}, float[1, 1] one = {1}, "
HUGE += "int64 zero = {0}, int64 step = {1}, int64 far = {4000000000000000000}, int64[2] none = {0, 4000000000000}, "
HUGE += "int64[4] pads = {0, 0, 1000000, 1000000}, float[2] off_on = {0, 1}, bool go = {1}, int64[1] first = {0}>"
ENORMOUS = {
    "filled": "y = ConstantOfShape(huge)",
    "beyond 64 bits": "y = ConstantOfShape(vast)",
    "sum": "a = Expand(one, huge)  y = ReduceSum(a)",
    "sum beyond 64 bits": "a = Expand(one, vast)  y = ReduceSum(a)",
    "sum of nothing": "a = ConstantOfShape(none)  y = ReduceSum(a, first)",
    "tiles": "a = Tile(one, huge)  y = Exp(a)",
    "range": "a = Range(zero, far, step)  y = Cast<to = 1>(a)",
    "padding": "y = Pad(one, pads)",
    "resized": 'y = Resize(one, "", "", huge)',
    "one hot": "y = OneHot(huge, far, off_on)",
    "weights": "a = Expand(one, huge)  y = MatMul(x, a)",
    "product": "a = Expand(one, huge)  y = MatMul(a, a)",
    "sorted": "a = Expand(one, huge)  y, b = TopK(a, first)",
    "shape": "a = Range(zero, far, step)  y = Reshape(one, a)",
    "sequence": "a = Expand(one, huge)  s = SplitToSequence(a)  y = ConcatFromSequence<axis = 0>(s)",
    "trips": "y = Loop(far, go, one)"
    " <body = b (int64 i, bool c, float[1, 1] s) => (bool c, float[1, 1] t) { t = Neg(s) }>",
    "doubling": "v0 = Identity(one) "
    + " ".join(f"v{i + 1} = Concat<axis = 0>(v{i}, v{i})" for i in range(40))
    + " y = Neg(v40)",
}


@pytest.mark.parametrize("name", ENORMOUS)
def test_an_enormous_constant_is_refused_or_left_unfolded(name, tmp_path):
    model, path = parse(f"g (float[N, K] x) => (float[] y) {HUGE} {{ {ENORMOUS[name]} }}"), tmp_path / "model.iron"
    loaded(parse("g (float x) => (float y) { y = Neg(x) }"), tmp_path)  # so that imports are not counted
    tracemalloc.start()
    try:
        with contextlib.suppress(castiron.CompileError):
            castiron.compile(model, path, target="host")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 64e6 and path.stat().st_size < 4e6


def test_a_result_that_cannot_be_allocated_fails_the_call(tmp_path):
    model = parse("g () => (float[] y) <int64[2] s = {1000000000, 1000000000}> { y = ConstantOfShape(s) }")
    with pytest.raises(castiron.RunError, match="cannot allocate"):
        loaded(model, tmp_path).run({})


def nested(depth, op):
    """Built from the outside in, since protobuf copies no message that is nested too deeply."""
    model = parse("g (float[N] x, bool go) => (float[?] y0) <int64 once = {1}> {}")
    graph, source = model.graph, "x"
    for level in range(depth):
        node = graph.node.add(op_type=op, input=["go"] if op == "If" else ["once", "go", source], output=[f"y{level}"])
        graph = node.attribute.add(name="then_branch" if op == "If" else "body", type=onnx.AttributeProto.GRAPH).g
        if op == "If":
            other = helper.make_graph([], "other", [], [onnx.ValueInfoProto(name="x")])
            node.attribute.append(helper.make_attribute("else_branch", other))
        else:
            source = f"state{level}"
            for name in (f"i{level}", f"go{level}", source):
                graph.input.add(name=name)
            graph.output.add(name=f"go{level}")
        graph.output.add(name=f"y{level + 1}")
    graph.node.add(op_type="Concat", input=[source, "x"], output=[f"y{depth}"]).attribute.append(
        helper.make_attribute("axis", 0)
    )
    return model


@pytest.mark.parametrize("op", ["If", "Loop"])
def test_nesting_has_a_limit(op, tmp_path):
    result = loaded(nested(MAX_NESTING, op), tmp_path).run({"x": data(3), "go": True})["y0"]
    assert_same(result, np.tile(data(3), 2))
    for depth in (MAX_NESTING + 1, 500):
        for source in (nested(depth, op), nested(depth, op).SerializeToString()):
            with pytest.raises(castiron.CompileError, match=f"nested more than {MAX_NESTING} deep"):
                loaded(source, tmp_path)


@pytest.mark.parametrize(
    ("levels", "body", "words"),
    [
        (40, "a = my.F{next}(x)  y = my.F{next}(a)", "local functions come to"),
        (5000, "y = my.F{next}(x)", "calls are nested"),
        (2, "y = my.F0(x)", "calls itself"),
    ],
)
def test_local_functions_have_limits(levels, body, words, tmp_path):
    text = '<ir_version: 10, opset_import: ["" : 21, "my" : 1]> g (float x) => (float y) { y = my.F0(x) }'
    for level in range(levels + 1):
        nodes = body.format(next=level + 1) if level < levels else "y = Neg(x)"
        text += f'<domain: "my", opset_import: ["" : 21, "my" : 1]> F{level} (x) => (y) {{ {nodes} }}'
    with pytest.raises(castiron.CompileError, match=words):
        loaded(onnx.parser.parse_model(text), tmp_path)


def test_a_sparse_tensor_has_a_limit(tmp_path):
    model = parse("g () => (float[] w) {}")
    values, indices = helper.make_tensor("w", TensorProto.FLOAT, [1], [5]), helper.make_tensor("", 7, [1], [1])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    assert loaded(model, tmp_path).run({})["w"].tolist() == [0, 5, 0]
    model.graph.sparse_initializer[0].dims[0] = 10**12
    with pytest.raises(castiron.CompileError, match="sparse tensor"):
        loaded(model, tmp_path)


# Each takes {x}, of the shape [N, 8], to {y}. Any other name that ends in # is a layer's own.
LAYERS = {
    "chain": "{y} = Sigmoid({x})",
    "diamonds": "a# = Tanh({x})  b# = Neg({x})  {y} = Add(a#, b#)",
    "views": "a# = Transpose({x})  b# = Transpose({x})  c# = Add(a#, b#)  {y} = Transpose(c#)",
    "reshapes": "a# = Transpose({x})  s# = Shape({x})  {y} = Reshape(a#, s#)",
    "residual": "a# = MatMul({x}, w)  b# = Softmax(a#)  {y} = Add({x}, b#)",
    "one source": "a# = Mul(v0, {x})  b# = ReduceMax(a#, one)  {y} = Sub(v0, b#)",
    "slices": "a# = Slice({x}, one, far, zero)  {y} = Pad(a#, pads)",
    "strides": "a# = Slice({x}, zero, far, zero, two)  {y} = Concat<axis = 0>(a#, v0)",
    "sizes from data": "a# = ReduceMax<keepdims = 0>({x}, one)  b# = IsNaN(a#)  c# = Not(b#)"
    " {y} = Compress<axis = 0>({x}, c#)",
    "branches": "{y} = If(go) <then_branch = t () => (float[] p#) {{ p# = Neg({x}) }},"
    " else_branch = e () => (float[] q#) {{ q# = Abs({x}) }}>",
    "weights": "u{next} = Neg(u#)  {y} = MatMul({x}, u{next})",
}


def layered(name, count):
    layers = (LAYERS[name].format(x=f"v{i}", y=f"v{i + 1}", next=i + 1).replace("#", str(i)) for i in range(count))
    constants = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] far = {9223372036854775807},"
    constants += "int64[4] pads = {0, 0, 1, 0}>"
    graph = f"g (float[N, 8] v0, bool go) => (float[] v{count}) {constants} {{ {' '.join(layers)} }}"
    return parse(graph, w=data(8, 8), u0=data(3, 8, 8))


def test_sizes_may_build_on_one_another_without_end(tmp_path):
    x = expected = data(5, 8)
    for _ in range(150):
        expected = np.concatenate([expected[::2], x])
    assert_same(loaded(layered("strides", 150), tmp_path).run({"v0": x, "go": True})["v150"], expected)

    steps = (f"a{i} = Div(v{i}, two)  b{i} = Max(a{i}, two)  v{i + 1} = Add(b{i}, v0)" for i in range(300))
    body = f"v0 = Shape(x)  {' '.join(steps)}  y = ConstantOfShape(v300)"
    model = loaded(parse(f"g (float[N] x) => (float[] y) <int64 two = {{2}}> {{ {body} }}"), tmp_path)
    assert [model.run({"x": data(n)})["y"].shape for n in (0, 50)] == [(2,), (99,)]


def calls_to_compile(model, path):
    gc.collect()
    with cProfile.Profile() as profile:
        castiron.compile(model, path, target="host")
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("count", [8, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LAYERS)
def test_ten_times_the_nodes_take_about_ten_times_the_work(name, count, tmp_path):
    castiron.compile(layered(name, 1), tmp_path / "model.iron", target="host")
    small, large = (calls_to_compile(layered(name, n), tmp_path / "model.iron") for n in (count, 10 * count))
    assert large < 15 * small


# Each joins the inputs {all}, which have the shapes [N0, 8], [N1, 8] and so on. # stands for each of their numbers.
JOINS = {
    "concat": ("", "y = Concat<axis = 0>({all})"),
    "inner axis": ("p# = Transpose(x#)", "y = Concat<axis = 1>({parts})"),
    "products": ("p# = MatMul(x#, w)", "y = Concat<axis = 0>({parts})"),
    "chain": ("c{next} = Concat<axis = 0>(c#, x#)", "c0 = Identity(x0)  y = Identity(c{count})"),
    "sum": ("", "y = Sum({all})"),
    "maxima": ("c{next} = Max(c#, x#)", "c0 = Identity(x0)  y = Identity(c{count})"),
    "split": (
        "n# = Shape<end = 1>(x#)  q# = Neg(p#)",
        "j = Concat<axis = 0>({all})  s = Concat<axis = 0>({sizes})  {parts} = Split(j, s)"
        "  y = Concat<axis = 0>({negated})",
    ),
    "sequence": ("", "s = SequenceConstruct({all})  y = ConcatFromSequence<axis = 0>(s)"),
}


def joined(name, count):
    names = {"all": "x", "parts": "p", "sizes": "n", "negated": "q"}
    lists = {key: ", ".join(f"{letter}{i}" for i in range(count)) for key, letter in names.items()}
    each, last = JOINS[name]
    nodes = " ".join(each.format(next=i + 1).replace("#", str(i)) for i in range(count))
    inputs = ", ".join(f"float[N{i}, 8] x{i}" for i in range(count))
    return parse(f"g ({inputs}) => (float[] y) {{ {nodes} {last.format(count=count, **lists)} }}", w=data(8, 8))


@pytest.mark.parametrize("name", JOINS)
def test_parts_of_separate_lengths_are_joined(name, tmp_path):
    parts = [data([3, 1][i % 2] if name in ("sum", "maxima") else i % 5, 8, seed=i) for i in range(40)]
    whole = np.concatenate(parts)
    expected = {
        "inner axis": lambda: whole.T,
        "products": lambda: whole @ data(8, 8),
        "chain": lambda: np.concatenate([parts[0], whole]),
        "split": lambda: -whole,
        "sum": lambda: sum(parts),
        "maxima": lambda: functools.reduce(np.maximum, parts),
    }.get(name, lambda: whole)()
    assert_same(loaded(joined(name, 40), tmp_path).run({f"x{i}": x for i, x in enumerate(parts)})["y"], expected)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "concat")) for name in JOINS])
def test_four_times_the_parts_take_about_four_times_the_work(name, tmp_path):
    castiron.compile(joined(name, 5), tmp_path / "model.iron", target="host")
    small, large = (calls_to_compile(joined(name, n), tmp_path / "model.iron") for n in (41, 164))
    assert large < 6 * small
