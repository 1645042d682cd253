import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import castiron
from benchmarks.workloads import models_folder
from castiron import CompileError, InputError, RunError
from tests.models import llama
from tests.sources import compiled, floats, parse

TOTAL = "g (float[n] x, float[n] total) => (float[n] y, float[n] next) { next = Add(total, x)  y = Neg(next) }"
HISTORY = """g (float[b, new] x, float[b, old] past) => (float[b, 1] y, float[b, all] present) {
    present = Concat<axis = 1>(past, x)
    axes = Constant<value = int64[1] {1}>()
    y = ReduceSum(present, axes)
}"""
CACHES = {"present.*": "past_key_values.*"}


@pytest.fixture(scope="module")
def total(tmp_path_factory):
    return castiron.load(compiled(tmp_path_factory.mktemp("state"), TOTAL, state={"next": "total"}))


def test_values_are_carried_and_hidden_from_the_interface(total):
    assert [port.name for port in (*total.inputs, *total.outputs)] == ["x", "y"]
    first, second = total.new_state(), total.new_state({"total": [10, 20]})
    for step in (1, 2, 3):
        assert total.run({"x": [1, 2]}, state=first)["y"].tolist() == [-step, -2 * step]
    assert total.run({"x": [1, 2]}, state=second)["y"].tolist() == [-11, -22]
    assert {name: value.tolist() for name, value in first.items()} == {"total": [3, 6]}


def test_a_state_shares_no_memory_with_its_user(total):
    given = floats(1, 2)
    state = total.new_state({"total": given})
    given[:] = state["total"][:] = 7
    assert state["total"].tolist() == [1, 2]


@pytest.mark.parametrize("duplicate", [castiron.State.copy, copy.copy, copy.deepcopy])
def test_a_copy_goes_its_own_way(duplicate, total):
    state = total.new_state({"total": [1]})
    other = duplicate(state)
    total.run({"x": [1]}, state=state)
    total.run({"x": [5]}, state=other)
    assert (state["total"].tolist(), other["total"].tolist()) == ([2], [6])


def test_a_dimension_that_only_state_has_starts_empty(tmp_path):
    model = castiron.load(compiled(tmp_path, HISTORY, state={"present": "past"}))
    state = model.new_state()
    with pytest.raises(InputError, match=r"dimension 'b'(.|\n)*new_state\(\{'past': array\}\)"):
        state["past"]
    model.run({"x": [[1, 2], [3, 4]]}, state=state)
    assert model.run({"x": [[5], [6]]}, state=state)["y"].tolist() == [[8], [13]]
    assert state["past"].tolist() == [[1, 2, 5], [3, 4, 6]]
    with pytest.raises(InputError, match="state 'past': dimension 'b' is 2 here, on axis 0, but 1 in input 'x'"):
        model.run({"x": [[5]]}, state=state)


def test_a_given_value_comes_before_the_initializer(tmp_path):
    model = castiron.load(compiled(tmp_path, parse(TOTAL, total=floats(4, 5)), state={"next": "total"}))
    for _ in range(2):
        assert model.run({"x": [1, 1]}, state=model.new_state())["y"].tolist() == [-5, -6]
    assert model.run({"x": [1]}, state=model.new_state({"total": [0]}))["y"].tolist() == [-1]


def test_an_open_size_asks_for_the_value(tmp_path):
    model = castiron.load(compiled(tmp_path, TOTAL.replace("[n] total", "[?] total"), state={"next": "total"}))
    with pytest.raises(InputError, match=r"state 'total': it cannot start as zeros(.|\n)*new_state\(\{'total'"):
        model.new_state()
    assert model.run({"x": [1]}, state=model.new_state({"total": [2]}))["y"].tolist() == [-3]


def test_a_failed_call_leaves_the_state_as_it_was(tmp_path):
    graph = """g (int64[1] x, float[n] past) => (float[1] y, float[m] present) {
        one = Cast<to = 1>(x)
        present = Concat<axis = 0>(past, one)
        y = Gather(present, x)
    }"""
    model = castiron.load(compiled(tmp_path, graph, state={"present": "past"}))
    state = model.new_state({"past": [7, 8]})
    with pytest.raises(RunError, match="index"):
        model.run({"x": [3]}, state=state)
    assert state["past"].tolist() == [7, 8]
    assert model.run({"x": [2]}, state=state)["y"].tolist() == [2]
    assert state["past"].tolist() == [7, 8, 2]


def test_calls_on_one_state_take_turns(tmp_path):
    graph = "g (float total) => (float y, float next) { next = com.example.Next(total)  y = Identity(next) }"
    pause = threading.Event()

    def following(value):
        pause.wait(0.001)  # lets the other threads in
        return value + 1

    path = compiled(tmp_path, graph, state={"next": "total"}, custom_ops=["com.example.Next"])
    model = castiron.load(path, custom_ops={"com.example.Next": following})
    state = model.new_state()
    with ThreadPoolExecutor(8) as pool:
        seen = pool.map(lambda _: model.run({}, state=state)["y"].item(), range(40))
        assert sorted(seen) == list(range(1, 41))


def test_every_export_uses_the_same_state(tmp_path):
    sources = {"add": parse(TOTAL), "read": parse("g (float[n] total) => (float[n] y) { y = Identity(total) }")}
    sources["set"] = parse("g (float[n] x) => (float[n] next) { next = Identity(x) }")
    model = castiron.load(compiled(tmp_path, sources, state={"next": "total"}))
    state, given = model.new_state(), floats(10, 20)
    assert model.run({"x": given}, function="set", state=state) == {}
    given[:] = 0
    model.run({"x": [1, 2]}, function="add", state=state)
    for _ in range(2):
        y = model.run({}, function="read", state=state)["y"]
        assert y.tolist() == [11, 22]
        y[:] = 0


def test_the_virtual_machine_keeps_one_state(tmp_path):
    main = castiron.VirtualMachine(compiled(tmp_path, TOTAL, state={"next": "total"}))["main"]
    assert [main(floats(2))[0].item() for _ in range(3)] == [-2, -4, -6]


def test_mistakes_of_the_caller(total, tmp_path):
    state, x = total.new_state(), floats(1)
    other = castiron.load(compiled(tmp_path, TOTAL, state={"next": "total"}))
    for mistake, message in [
        (lambda: total.run({"x": x}), r"pass state=model.new_state\(\)"),
        (lambda: total.run({"x": x}, state={}), "state cannot be dict"),
        (lambda: total.run({"x": x, "total": x}, state=state), "give the first value"),
        (lambda: other.run({"x": x}, state=state), "belongs to another model"),
        (lambda: total.new_state({"next": x}), r"no value 'next'(.|\n)*\['total'\]"),
        (lambda: total.new_state({"total": [[1]]}), "state 'total': it has rank 2"),
        (lambda: total.new_state([x]), "must be a dict"),
        (lambda: pickle.dumps(state), r"dict\(state\)"),
    ]:
        with pytest.raises(InputError, match=message):
            mistake()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"nothing": "total"}, "matches no output"),
        ({"next": "nothing"}, "has no input 'nothing'"),
        ({"n*": "total"}, r"different numbers of \*"),
        ({"next": "total", "y": "total"}, "several outputs go to input 'total'"),
        ({"next": "total", "nex*t": "x*"}, "already goes to 'total'"),
        ({"next": "count"}, r"'next' is float32\['n'\] and 'count' is int64"),
        (["next"], "must be a dict"),
        ({"next": 1}, "must be a dict"),
    ],
)
def test_mistakes_in_the_option(state, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        compiled(tmp_path, TOTAL.replace("(float[n] x", "(int64[n] count, float[n] x"), state=state)


def generate(model, prompt, count, *, state=None, past=None):
    """The tokens, and the last logits."""
    tokens, new = prompt, prompt
    for _ in range(count):
        positions = np.indices(tokens.shape)[1][:, -new.shape[1] :]
        feeds = {"input_ids": new, "attention_mask": np.ones_like(tokens), "position_ids": positions}
        outputs = model.run(feeds | (past or {}), state=state)
        logits = outputs.pop("logits")[:, -1]
        past = {name.replace("present", "past_key_values"): value for name, value in outputs.items()}
        new = logits.argmax(-1)[:, None]
        tokens = np.concatenate([tokens, new], 1)
    return tokens.tolist(), logits


def assert_generates_the_same(source, prompt, count, folder):
    plain, stateful = (castiron.load(compiled(folder, source, state=state)) for state in (None, CACHES))
    caches = [port for port in plain.inputs if port.name.startswith("past")]
    empty = {port.name: np.zeros((len(prompt), port.shape[1], 0, port.shape[3]), np.float32) for port in caches}
    expected, expected_logits = generate(plain, prompt, count, past=empty)
    tokens, logits = generate(stateful, prompt, count, state=stateful.new_state())
    assert tokens == expected
    np.testing.assert_allclose(logits, expected_logits, atol=1e-3)


def test_a_decoder_generates_the_same_tokens(tmp_path):
    assert_generates_the_same(llama.build().model(), np.array([[5, 17, 101], [9, 200, 3]]), 40, tmp_path)


@pytest.mark.slow
def test_smollm_generates_the_same_tokens(tmp_path):
    assert_generates_the_same(models_folder() / "smollm.onnx", np.array([[504, 3575, 282, 4649, 314]]), 60, tmp_path)
    for path in tmp_path.iterdir():
        path.unlink()  # pytest keeps its folders, and these are large
