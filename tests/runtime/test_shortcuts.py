"""Calls whose shapes repeat skip the bytecode, and must not differ in anything else."""

import numpy as np
import pytest

import castiron
from tests.sources import LOOKUP_FEEDS, LOOKUP_RESULT, compiled, floats, lookup


def warmed(path, feeds, **options):
    model = castiron.load(path, **options)
    for _ in range(12):
        model.run(feeds)
    return model


def test_a_shortcut_gives_fresh_results_and_leaves_other_calls_to_the_interpreter(tmp_path):
    model = warmed(compiled(tmp_path, lookup()), LOOKUP_FEEDS)
    (shortcut,) = model._open_module().shortcuts.values()
    first, second = model.run(LOOKUP_FEEDS)["y"], model.run({"ids": np.array([99, 0])})["y"]
    assert first.tolist() == second[::-1].tolist() == shortcut([LOOKUP_FEEDS["ids"]])[0].tolist() == LOOKUP_RESULT
    for ids in ([0, 99], np.int32([0, 99]), np.array([0, 5, 99])[::2], np.array([0, 99], ">i8"), np.array([0, 99, 1])):
        assert model.run({"ids": ids})["y"][:2].tolist() == LOOKUP_RESULT
    with pytest.raises(castiron.InputError, match="float64"):
        model.run({"ids": np.zeros(2)})
    with pytest.raises(castiron.RunError, match=r"(?s)Gather node 'embed'.*out of range.*in 'main'"):
        model.run({"ids": np.array([0, 100])})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Identity(x)", [0, 3]),
        ("keep = Cast<to = 9>(x)  y = Compress(x, keep)", [3]),
        ("s = Cast<to = 8>(x)  y = Cast<to = 1>(s)", [0, 3]),
        ("t = ReduceMin<keepdims = 0>(x)  n = Cast<to = 7>(t)  y = Trilu(ones, n)", [[1, 1], [0, 1]]),
    ],
)
def test_what_depends_on_data_is_never_remembered(tmp_path, body, expected):
    source = f"g (float[k] x) => (y) <float[2, 2] ones = {{1, 1, 1, 1}}> {{ {body} }}"
    model, x = warmed(compiled(tmp_path, source), {"x": floats(1, 2)}), floats(0, 3)
    y = model.run({"x": x})["y"]
    assert y.tolist() == expected and not np.shares_memory(x, y)


def test_random_numbers_and_custom_operators_happen_once_in_every_call(tmp_path):
    source, seen = "g (float[2] x) => (float[2] y) { y = %s(x) }", []
    model = warmed(compiled(tmp_path, source % "RandomUniformLike"), {"x": floats(1, 2)})
    assert len({model.run({"x": floats(1, 2)})["y"].tobytes() for _ in range(3)}) == 3
    path = compiled(tmp_path, source % "com.example.Op", custom_ops=["com.example.Op"])
    model = warmed(path, {"x": floats(1, 2)}, custom_ops={"com.example.Op": lambda x: x if x[0] else seen.append(x)})
    with pytest.raises(castiron.RunError):
        model.run({"x": floats(0, 2)})
    assert len(seen) == 1


def test_an_instrument_sees_the_calls_after_shapes_have_repeated(tmp_path):
    vm, seen = castiron.VirtualMachine(compiled(tmp_path, lookup())), []
    main, counts = vm["main"], []
    vm.set_instrument(lambda function, name, *_: seen.append(name))
    for _ in range(12):
        seen.clear()
        main(LOOKUP_FEEDS["ids"])
        counts.append(seen.count("main.run0"))
    assert counts == [2] * 12
