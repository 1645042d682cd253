"""Several exports in one file, and operators that the host supplies."""

import numpy as np
import pytest

import castiron
from castiron import CompileError, InputError, LoadError, RunError
from castiron.format.container import open_container
from tests.sources import compiled, floats, parse

WEIGHTS = np.random.default_rng(0).standard_normal((64, 48), np.float32)
ENCODE = parse("g (float[n, 64] x) => (float[n, 48] code) { code = MatMul(x, w) }", w=WEIGHTS)
DECODE = parse("g (float[n, 64] z) => (float[n, 48] y) { p = MatMul(z, same)  y = Relu(p) }", same=WEIGHTS)


def weight_bytes(path):
    return open_container(path).segments[-1][2]


def test_two_exports_share_their_weights(tmp_path):
    path = compiled(tmp_path, {"encode": ENCODE, "decode": DECODE})
    assert weight_bytes(path) == weight_bytes(compiled(tmp_path, ENCODE)) == WEIGHTS.nbytes
    model, x = castiron.load(path), np.eye(64, dtype=np.float32)
    assert {name: each.inputs[0].name for name, each in model.functions.items()} == {"encode": "x", "decode": "z"}
    np.testing.assert_array_equal(model.run({"x": x}, function="encode")["code"], WEIGHTS)
    np.testing.assert_array_equal(model.run({"z": x}, function="decode")["y"], np.maximum(WEIGHTS, 0))
    for function, message in ((None, "several functions"), ("other", "no function 'other'"), (["a"], "no function")):
        with pytest.raises(InputError, match=rf"{message}(.|\n)*\['encode', 'decode'\]"):
            model.run({"x": x}, function=function)


@pytest.mark.parametrize("names", [["only"], ["other", "main"]])
def test_the_default_function_is_the_only_one_or_main(names, tmp_path):
    model = castiron.load(compiled(tmp_path, {name: DECODE if name == "other" else ENCODE for name in names}))
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["x", "code"]
    assert list(model.run({"x": np.ones((1, 64), np.float32)})) == ["code"]


@pytest.mark.parametrize("names", [[], [""], [3], ["a", "a.run0"], ["vm.builtin.allocate"], ["vm.builtin.add"]])
def test_names_that_an_export_cannot_have(names, tmp_path):
    with pytest.raises(CompileError):
        compiled(tmp_path, dict.fromkeys(names, ENCODE))


@pytest.fixture(scope="module")
def custom(tmp_path_factory):
    graph = """g (float[n] x) => (float[m] y, int64 count, float[n] doubled) <float[?] kept> {
        doubled = Add(x, x)
        kept, count = com.example.Positive(doubled)
        y = Neg(kept)
    }"""
    return compiled(tmp_path_factory.mktemp("custom"), graph, custom_ops=["com.example.Positive"])


def test_a_custom_operator_runs_between_kernels(custom):
    count = np.zeros((), np.int64)

    def positive(x):
        kept = x[x > 0]
        x[:], count[...] = 0, len(kept)  # neither may reach the caller
        return kept[::-1], count

    model = castiron.load(custom, custom_ops={"com.example.Positive": positive})
    first, second = model.run({"x": [1, -2, 3]}), model.run({"x": [-1]})
    assert [each.tolist() for each in first.values()] == [[-6, -2], 2, [2, -4, 6]]
    assert [each.tolist() for each in second.values()] == [[], 0, [-2]]


@pytest.mark.parametrize(
    ("custom_ops", "message"),
    [
        (None, r"imports 'com.example.Positive'(.|\n)*custom_ops=\{'com.example.Positive': function\}"),
        ({"com.example.Positive": 3}, "cannot be called"),
        ([len], "must be a dict"),
    ],
)
def test_the_function_must_be_given_at_load(custom_ops, message, custom):
    with pytest.raises(LoadError, match=message):
        castiron.load(custom, custom_ops=custom_ops)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x, "returned 1 values, not 2"),
        (lambda x: (x.astype(float), np.int64(0)), r"'kept'.*expected a float32 tensor of rank 1, and got float64"),
        (lambda x: (x[None], np.int64(0)), r"got float32\[1, 1\]"),
        (lambda x: (None, np.int64(0)), "got no value"),
        (lambda x: 1 / 0, "com.example.Positive raised ZeroDivisionError"),
    ],
)
def test_a_wrong_result_is_an_error_and_the_model_works_afterwards(wrong, message, custom):
    functions = [lambda x: (x, np.int64(1)), wrong]
    model = castiron.load(custom, custom_ops={"com.example.Positive": lambda x: functions.pop()(x)})
    with pytest.raises(RunError, match=message):
        model.run({"x": floats(1)})
    assert model.run({"x": floats(1)})["y"].tolist() == [-2]
