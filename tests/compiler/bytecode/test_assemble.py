"""Plans that need no kernels, from the plan to a loaded model."""

import random

import numpy as np
import pytest

import castiron
from castiron.compiler import symbolic
from castiron.compiler.bytecode.assemble import assemble
from castiron.compiler.host import plan
from castiron.compiler.host.plan import Block, Call, Slot
from castiron.compiler.symbolic import expr, symbol
from castiron.format.dtypes import DType


def port(name, *shape, **options):
    return plan.Port(name, DType.int64, shape, **options)


@pytest.fixture(params=[True, False], ids=["optimized", "plain"])
def load(request, tmp_path):
    def load(inputs, steps, outputs, **custom_ops):
        """Inputs and outputs are dicts from ports to slots."""
        body = Block(steps, tuple(outputs.values()))
        export = plan.Export("main", tuple(inputs), tuple(inputs.values()), tuple(outputs), body, {})
        assemble([export], [], [], [], state={}, optimize=request.param, strip=False).save(tmp_path / "m.iron")
        return castiron.load(tmp_path / "m.iron", custom_ops=custom_ops)

    return load


def random_expression(rng, leaves, depth):
    if depth == 0:
        return rng.choice([*leaves, expr(rng.randint(-4, 4))])
    a, b, c = (random_expression(rng, leaves, rng.randrange(depth)) for _ in range(3))
    choices = [a + b, a - b, a * b - c, -a, a // b, a % b, symbolic.minimum(a, b, c), symbolic.maximum(a, b)]
    return rng.choice([*choices, symbolic.equal(a, b), symbolic.select(symbolic.less(a, b), b, c)])


def test_expressions_come_to_what_substitution_gives(load):
    rng = random.Random(0)
    symbols = tuple(symbol(name, -100, 100) for name in "abc")
    values = tuple(random_expression(rng, [each.expr for each in symbols], 3) for _ in range(150))
    x, y = Slot(), Slot()
    steps = [plan.BindValues(x, symbols), Call("collect", values, (y,))]
    model = load({port("x", 3): x}, steps, {port("y", 150): y}, collect=lambda *numbers: np.array(numbers))
    for _ in range(5):
        given = [rng.choice([-7, -2, 1, 3, 11]) for _ in symbols]
        known = dict(zip(symbols, map(expr, given), strict=True))
        assert model.run({"x": given})["y"].tolist() == [int(each.substitute(known)) for each in values]


def test_outputs_share_memory_with_nothing(load):
    x, constant, fresh, view = Slot(), Slot(), Slot(), Slot()
    steps = [
        plan.LoadConstant(constant, plan.Blob(DType.int64, (2,), lambda: np.arange(4)[::2], "c")),
        plan.Allocate(fresh, DType.int64, (expr(2),)),
        Call("vm.builtin.reshape", (fresh, expr(2)), (view,)),
    ]
    slots = (x, constant, fresh, view, fresh)
    model = load({port("x", 2): x}, steps, {port(f"y{n}", 2): slot for n, slot in enumerate(slots)})
    given = np.arange(2)
    arrays = [given, *model.run({"x": given}).values(), *model.run({"x": given}).values()]
    assert arrays[2].tolist() == [0, 2]
    assert all(each.flags.writeable for each in arrays)
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])


def test_a_loop_swaps_its_values_branches_and_collects(load):
    count, index = symbol("count"), symbol("index")
    n, a, b, empty, inner_a, inner_b, inner_list, picked, longer, last_a, last_b, whole, stacked = (
        Slot() for _ in range(13)
    )
    body = [
        plan.If(symbolic.equal(index.expr, 1), Block([], (b,)), Block([], (inner_a,)), (picked,)),
        Call("vm.builtin.sequence_insert", (inner_list, picked, index.expr), (longer,)),
    ]
    steps = [
        plan.BindValues(n, (count,)),
        plan.Require(symbolic.less(count.expr, 9), "the loop", "{} trips {are} too many", (count.expr,)),
        Call("vm.builtin.sequence_make", (), (empty,)),
        plan.Loop(
            index,
            count.expr,
            expr(1),
            (a, b, empty),
            (inner_a, inner_b, inner_list),
            Block(body, (inner_b, inner_a, longer)),
            symbolic.less(index.expr, 4),
            (last_a, last_b, whole),
        ),
        Call("vm.builtin.stack", (whole, DType.int64, expr(0)), (stacked,)),
    ]
    model = load({port("n"): n, port("a"): a, port("b"): b}, steps, {port("last"): last_a, port("all", None): stacked})
    for trips, last, collected in ((0, 1, []), (3, 2, [1, 2, 1]), (4, 1, [1, 2, 1, 2]), (8, 2, [1, 2, 1, 2, 1])):
        outputs = model.run({"n": trips, "a": 1, "b": 2})
        assert (outputs["last"].tolist(), outputs["all"].tolist()) == (last, collected)
    with pytest.raises(castiron.InputError, match=r"the loop: 9 trips \{are\} too many"):
        model.run({"n": 9, "a": 1, "b": 2})


def test_sequences_optionals_and_defaults(load):
    default = plan.Blob(DType.int64, (1,), lambda: np.array([5]), "w")
    ports = [
        port("s", "n", containers=("sequence",)),
        port("o", containers=("optional",)),
        port("w", 1, default=default),
    ]
    slots = {each: Slot() for each in ports}
    model = load(slots, [], slots)
    assert [each.required for each in model.inputs] == [True, False, False]
    assert repr(model.run({"s": [[1], [2, 3]]})) == repr(
        {"s": [np.array([1]), np.array([2, 3])], "o": None, "w": np.array([5])}
    )
    assert repr(model.run({"s": [], "o": 4, "w": [6]})) == repr({"s": [], "o": np.array(4), "w": np.array([6])})
    with pytest.raises(castiron.InputError, match="a list of arrays is expected"):
        model.run({"s": np.zeros((1, 1), np.int64)})


def test_each_blob_is_produced_once(load):
    produced = []
    blob = plan.Blob(DType.int64, (), lambda: produced.append(1) or np.array(3), "c")
    first, second = Slot(), Slot()
    load({}, [plan.LoadConstant(first, blob), plan.LoadConstant(second, blob)], {port("a"): first, port("b"): second})
    assert produced == [1]
