"""A custom operator's function gets its node's attributes."""

import functools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import castiron
from castiron.format.container import open_container
from tests.sources import compiled, floats, parse

NAME = "com.example.Op"
SPARSE = helper.make_sparse_tensor(numpy_helper.from_array(floats(5)), numpy_helper.from_array(np.array([1])), [3])


def with_attributes(**attributes):
    source = parse(f"g (float[n] x) => (float[n] y) {{ y = {NAME}(x) }}")
    source.graph.node[0].attribute.extend(
        each if isinstance(each, onnx.AttributeProto) else helper.make_attribute(name, each)
        for name, each in attributes.items()
    )
    return source


def received(folder, source, calls=1, **options):
    """The keywords of each call. The function then spoils what it was given."""
    seen = []

    def record(x, **keywords):
        seen.append(repr(dict(sorted(keywords.items()))))
        for value in keywords.values():
            if isinstance(value, list | np.ndarray):
                value[:] = [0]
        return x

    model = castiron.load(compiled(folder, source, custom_ops=[NAME], **options), custom_ops={NAME: record})
    for _ in range(calls):
        model.run({"x": [1]})
    return seen


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"strip": True}])
def test_every_kind_of_attribute(options, tmp_path):
    matrix = np.arange(6, dtype=np.float16).reshape(2, 3)
    same = {"int": -(2**63), "float": 1.0, "text": "größe", "bytes": b"\xff\x00", "a name-like.this": 1}
    same |= {"ints": [1, 2**60], "floats": [0.5, -0.0], "texts": ["a", ""]}
    cases = {name: (value, value) for name, value in same.items()} | {
        "rounded": (0.1, float(np.float32(0.1))),
        "empty": (helper.make_attribute("empty", [], attr_type=onnx.AttributeProto.INTS), []),
        "tensor": (numpy_helper.from_array(matrix), matrix),
        "tensors": ([numpy_helper.from_array(each) for each in matrix], list(matrix)),
        "words": (helper.make_tensor("", onnx.TensorProto.STRING, [2, 1], [b"a", b"b"]), [["a"], ["b"]]),
        "sparse_table": (SPARSE, floats(0, 5, 0)),
        "sparse_tables": ([SPARSE], [floats(0, 5, 0)]),
    }
    source = with_attributes(**{name: given for name, (given, _) in cases.items()})
    assert received(tmp_path, source, 2, **options) == [repr({name: cases[name][1] for name in sorted(cases)})] * 2


def test_each_node_has_its_own(tmp_path):
    source = parse(f"g (float[n] x) => (float[n] a, float[n] b) {{ a = {NAME}<by=2.0>(x)  b = {NAME}<by=3.0>(x) }}")
    model = castiron.load(compiled(tmp_path, source, custom_ops=[NAME]), custom_ops={NAME: lambda x, by=1.0: x * by})
    assert [each.tolist() for each in model.run({"x": [1]}).values()] == [[2], [3]]


class Layer:
    def __call__(self, x, by):
        return x * by


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x, 1),
        (lambda *inputs: inputs[0], 1),
        (np.negative, -1),
        (abs, 1),
        (lambda by: by, 1),  # the input has taken that name
        (lambda x, by=5, /: x * by, 5),
        (lambda x, by: x * by, 2),
        (lambda *inputs, by, plus, other=4: inputs[0] * by + plus * other, 14),
        (lambda x, **attributes: x * attributes["plus"], 3),
        (functools.partial(lambda factor, x, by: x * by * factor, 4), 8),
        (functools.wraps(lambda x: x)(lambda *args, **keywords: args[0] + len(keywords)), 1),
        (Layer(), 2),
    ],
)
def test_a_function_gets_what_it_takes(function, expected, tmp_path):
    path = compiled(tmp_path, with_attributes(by=2, plus=3), custom_ops=[NAME])
    assert castiron.load(path, custom_ops={NAME: function}).run({"x": [1]})["y"] == expected


def test_attributes_pass_through_functions_and_take_their_defaults(tmp_path):
    source = parse(f"""g (float[n] x) => (float[n] y) {{ y = com.example.Outer<given = [1, 2]>(x) }}
        <domain: "com.example", opset_import: ["com.example": 1]>
        Outer<given, absent, other: int = 7>(x) => (y) <float[n] t> {{
            t = {NAME}<a: ints = @given, b: int = @other, c: int = @absent>(x)
            y = Identity(t)
        }}
        <domain: "com.example", opset_import: ["": 21]>
        Op<a, b: int = 0, d: string = "default">(x) => (y) {{ y = Neg(x) }}""")
    assert received(tmp_path, source) == [repr({"a": [1, 2], "b": 7, "d": "default"})]


def test_attributes_inside_a_branch(tmp_path):
    source = parse(f"""g (float[n] x) => (float[n] y) {{
        on = Cast<to = 9>(x)
        y = If(on)<then_branch = t () => (float[n] a) {{ a = {NAME}<side = 1>(x) }},
                   else_branch = e () => (float[n] b) {{ b = {NAME}<side = 2>(x) }}>
    }}""")
    assert received(tmp_path, source) == ["{'side': 1}"]


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (onnx.parser.parse_graph("b (float[1] a) => (float[1] c) { c = Neg(a) }"), "a graph"),
        ([onnx.parser.parse_graph("b (float[1] a) => (float[1] c) { c = Neg(a) }")], ".*GRAPHS"),
        (helper.make_tensor_type_proto(1, [1]), "a type"),
        (numpy_helper.from_array(np.ones(1, np.complex64)), "a complex tensor"),
    ],
)
def test_what_cannot_be_passed_is_refused(value, kind, tmp_path):
    with pytest.raises(castiron.CompileError, match=f"Op node .*attribute 'odd' is {kind}"):
        compiled(tmp_path, with_attributes(odd=value), custom_ops=[NAME])


@pytest.mark.parametrize(("attributes", "version"), [({}, (1, 0)), ({"by": 2}, (1, 1))])
def test_only_attributes_need_the_newer_format(attributes, version, tmp_path):
    path = compiled(tmp_path, with_attributes(**attributes), custom_ops=[NAME])
    assert open_container(path).program.versions["builtins"] == version
