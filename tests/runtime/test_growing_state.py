"""State that is only appended to grows in place. Nobody may be able to tell, except by the time that it takes."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import castiron
from castiron.cli.profile import _work_of_one_call
from castiron.format.container import open_container
from castiron.runtime.interpreter.values import Prefix
from tests.compiler.bytecode.programs import call
from tests.sources import compiled, parse

STATE = {"present": "past"}


def source(concat="present = Concat<axis = -2>(past, x)", more="", past="float[b, 2, old, 5]"):
    return parse(f"""g (float[b, 2, new, 5] x, {past} past) => (float[b, 2, 1, 5] y, float[b, 2, all, 5] present) {{
        {concat}
        axes = Constant<value = int64[1] {{2}}>()
        {more or "y = ReduceSum(present, axes)"}
    }}""")


def grows(path):
    return any(each.name == "vm.builtin.grow" for each in open_container(path).program.functions)


def rows(count, seed=0):
    return np.random.default_rng(seed).integers(-9, 10, (3, 2, count, 5)).astype(np.float32)


def address(state):
    return state._variables[0].buffer.ctypes.data


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    read = parse("g (float[b, 2, old, 5] past) => (float[b, 2, old, 5] y) { y = Neg(past) }")
    wrapped = parse(
        "g (optional(float[b, 2, old, 5]) past) => (float[b, 2, old, 5] y) { y = OptionalGetElement(past) }"
    )
    sources = {"main": source(), "read": read, "wrapped": wrapped}
    return castiron.load(compiled(tmp_path_factory.mktemp("growing"), sources, state=STATE))


def append(model, state, expected, x):
    expected = np.concatenate([expected, x], 2)
    np.testing.assert_array_equal(model.run({"x": x}, state=state)["y"], expected.sum(2, keepdims=True))
    return expected


def test_all_the_moves_of_a_cache_copy_it_less_than_twice(model, monkeypatch):
    monkeypatch.delattr(Prefix, "copy")
    state, copied = model.new_state(), 0
    expected = append(model, state, rows(0), rows(250))
    for step in range(100):
        before, length = address(state), expected.shape[2]
        expected = append(model, state, expected, rows(100, step))
        copied += length * (address(state) != before)
    assert 0 < copied < 2 * expected.shape[2]
    monkeypatch.undo()
    np.testing.assert_array_equal(state["past"], expected)


def test_the_profile_counts_no_room_as_traffic(model):
    state, x = model.new_state({"past": rows(100)}), rows(1)
    works = _work_of_one_call(model._open_module(), lambda: model.run({"x": x}, state=state), 1)
    assert sum(each[:, 1].sum() for each in works.values()) == (2 + 101 + 1) * x.nbytes


def test_rewinding_and_growing_again_moves_nothing(model):
    state = model.new_state()
    expected, before = append(model, state, rows(0), rows(1000)), address(state)
    for step, length in enumerate([999, 990, 3, 0]):
        state.truncate(length)
        expected = append(model, state, expected[:, :, :length], rows(4, step))
        assert address(state) == before
    state.select([2, 1, 1])
    before = address(state)
    append(model, state, expected[[2, 1, 1]], rows(1))
    assert address(state) == before


def test_copies_that_branch_at_random_never_see_each_other(model):
    rng = random.Random(0)
    branches = [(model.new_state(), rows(0)), (model.new_state({"past": rows(256)}), rows(256))]
    for step in range(300):
        state, expected = branches.pop(rng.randrange(len(branches)))
        if rng.random() < 0.3:
            branches.append((state.copy(), expected))
        if rng.random() < 0.3:
            state.truncate(length := rng.randint(0, expected.shape[2]))
            expected = expected[:, :, :length]
        if rng.random() < 0.1 and expected.size:
            state.select(order := rng.choices(range(3), k=3))
            expected = expected[order]
        if rng.random() < 0.05:
            state["past"] = expected = rows(rng.randrange(9), step)
        branches.append((state, append(model, state, expected, rows(rng.choice([0, 1, 1, 7, 200]), step))))
    for state, expected in branches:
        np.testing.assert_array_equal(state["past"], expected, strict=True)


def test_copies_grow_on_several_threads_at_once(model):
    state = model.new_state()
    start = append(model, state, rows(0), rows(3))

    def branch(seed):
        own = state.copy()
        own.truncate(seed % 4)
        expected = start[:, :, : seed % 4]
        for step in range(10):
            expected = append(model, own, expected, rows(1, 100 * seed + step))
        return np.array_equal(own["past"], expected)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(branch, range(16)))
    np.testing.assert_array_equal(state["past"], start)


def test_other_exports_see_an_ordinary_tensor(model):
    state, expected = model.new_state(), rows(0)
    for step in range(3):
        expected = append(model, state, expected, rows(2, step))
        np.testing.assert_array_equal(model.run({}, function="read", state=state)["y"], -expected)
        np.testing.assert_array_equal(model.run({}, function="wrapped", state=state)["y"], expected)
    with pytest.raises(castiron.InputError, match="dimension 'b' is 3 here, on axis 0, but 1 in input 'x'"):
        model.run({"x": rows(1)[:1]}, state=state)


@pytest.mark.parametrize(
    ("model", "options", "in_place"),
    [
        (source(more="s = Shape(past)  y = ReduceSum(present, axes)"), {}, True),
        (source(more="y = ReduceSum(x, axes)"), {}, True),
        (source(more="y = Identity(present)"), {}, True),
        (source("z = Neg(x)  present = Concat<axis = 2>(past, x, z, x)"), {}, True),
        (source(more="y = ReduceSum(past, axes)"), {}, False),
        (source("present = Concat<axis = 2>(x, past)"), {}, False),
        (source("present = Concat<axis = 2>(past, x, past)"), {}, False),
        (source("z = Concat<axis = 2>(past, x)  present = Neg(z)"), {}, False),
        (source(), {"optimize": False}, False),
    ],
)
def test_when_it_applies(model, options, in_place, tmp_path):
    path = compiled(tmp_path, model, state=STATE, **options)
    assert grows(path) == in_place
    stateful, plain = castiron.load(path), castiron.load(compiled(tmp_path, model))
    state, past, results = stateful.new_state(), rows(0), []
    for step in range(3):
        expected, past = plain.run({"x": rows(2, step), "past": past}).values()
        results.append((stateful.run({"x": rows(2, step)}, state=state)["y"], expected))
    for actual, expected in [*results, (state["past"], past)]:
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_state_that_goes_to_another_input_is_left_alone(tmp_path):
    graph = """g (float[n] x, float[p] a, float[q] b) => (float[r] to_b, float[s] to_a) {
        to_b = Concat<axis = 0>(a, x)
        to_a = Concat<axis = 0>(b, x)
    }"""
    assert not grows(compiled(tmp_path, graph, state={"to_a": "a", "to_b": "b"}))


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("grow", (np.ones(3), 0, 2, 8), "length 3 cannot grow to 2"),
        ("grow", (np.ones(3), 0, 9, 8), "cannot grow to 9 in room for 8"),
        ("grow", (np.ones(3), 1, 4, 8), "has no axis 1"),
        ("size_of", ("text", 0), "expected a tensor, not str"),
        ("buffer_of", (np.ones(3),), "expected a tensor that has grown"),
    ],
)
def test_the_builtins_refuse(name, args, message):
    ib = castiron.ExecBuilder()
    with ib.function("main"):
        call(ib, name, *[ib.vm_state()] * (name == "grow"), *args, dst=0)
        ib.emit_ret(ib.r(0))
    with pytest.raises(castiron.RunError, match=message):
        castiron.VirtualMachine(ib.get())["main"]()
