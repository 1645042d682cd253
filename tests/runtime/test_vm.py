import operator

import numpy as np
import pytest

from castiron import ExecBuilder, InputError, LoadError, RunError, VirtualMachine
from castiron.format.signatures import BUILTINS
from castiron.runtime.interpreter import strings
from castiron.runtime.interpreter.builtins import IMPLEMENTATIONS
from tests.compiler.bytecode.programs import assorted, call


def builtin(name, *args, state=False, **options):
    """Calls it from bytecode, with arguments that the passes cannot see."""
    ib = ExecBuilder()
    with ib.function("main", len(args)):
        call(ib, name, *[ib.vm_state()] * state, *map(ib.r, range(len(args))), dst=len(args))
        call(ib, "clone", ib.r(len(args)), dst=0)
        ib.emit_ret(ib.r(0))
    return VirtualMachine(ib.get(), **options)["main"](*args)


def test_every_promised_builtin_exists():
    assert sorted([*IMPLEMENTATIONS, *strings.IMPLEMENTATIONS]) == sorted(BUILTINS)


@pytest.mark.parametrize(("condition", "expected"), [(1, 7), (0, 12), (np.array(True), 7), (np.float32(0), 12)])
def test_branches_from_a_saved_file(tmp_path, condition, expected):
    ib = ExecBuilder()
    with ib.function("main", num_inputs=3, param_names=["condition", "a", "b"]):
        ib.emit_if(ib.r(0), 3)
        ib.emit_call("add", args=[ib.r(1), ib.r(2)], dst=ib.r(3))
        ib.emit_goto(2)
        ib.emit_call("mul", args=[ib.r(1), ib.r(2)], dst=ib.r(3))
        ib.emit_ret(ib.r(3))
    ib.get().save(tmp_path / "if.iron")
    vm = VirtualMachine(tmp_path / "if.iron", imports={"add": np.add, "mul": np.multiply})
    assert vm["main"](condition, np.array([3]), 4).tolist() == [expected]


def test_captured_values_follow_the_arguments():
    ib = ExecBuilder()
    with ib.function("lifted", 4):
        call(ib, "make_tuple", *map(ib.r, range(4)), dst=4)
        ib.emit_ret(ib.r(4))
    with ib.function("main", 2):
        call(ib, "make_closure", ib.f("lifted"), ib.r(0), ib.r(1), dst=2)
        ib.emit_ret(ib.r(2))
    with ib.function("of_import"):
        call(ib, "make_closure", ib.f("sub"), 1, dst=0)
        ib.emit_ret(ib.r(0))
    vm, other = (VirtualMachine(ib.get(), {"sub": operator.sub}) for _ in range(2))
    closure = vm["main"]("c", "d")
    assert vm.invoke_closure(closure, "a", "b") == ("a", "b", "c", "d")
    assert vm.invoke_closure(vm["of_import"](), 10) == 9
    with pytest.raises(InputError, match="'lifted': it takes 4 arguments, not 3"):
        vm.invoke_closure(closure, "a")
    with pytest.raises(RunError, match="another virtual machine"):
        other.invoke_closure(closure, "a", "b")


def test_tensors_are_views_of_their_storage():
    ib = ExecBuilder()
    with ib.function("main", 2):
        call(ib, "shape_of", ib.r(0), dst=2)
        call(ib, "alloc_storage", ib.vm_state(), (8,), 0, np.dtype("float32"), "global", dst=3)
        call(ib, "alloc_tensor", ib.r(3), ib.r(1), ib.r(2), "float32", dst=4)
        call(ib, "make_tuple", ib.r(3), ib.r(4), dst=5)
        ib.emit_ret(ib.r(5))
    main = VirtualMachine(ib.get())["main"]
    storage, tensor = main(np.zeros((2, 3)), 8)
    tensor[:] = 1.5
    assert (tensor.shape, storage[8:].view(np.float32).tolist()) == ((2, 3), [1.5] * 6)
    for offset, message in ((12, "does not fit"), (-4, "does not fit"), (1, "not aligned")):
        with pytest.raises(RunError, match=message):
            main(np.zeros((2, 3)), offset)


def test_the_instrument_sees_each_call_and_can_skip_one():
    ib = ExecBuilder()
    with ib.function("inner", 1):
        ib.emit_call("abs", [ib.r(0)], dst=ib.r(1))
        ib.emit_ret(ib.r(1))
    with ib.function("main", 1):
        ib.emit_call("fail")
        ib.emit_call("inner", [ib.r(0)], dst=ib.r(1))
        ib.emit_ret(ib.r(1))
    vm = VirtualMachine(ib.get(optimize=False), {"abs": abs, "fail": lambda: 1 / 0})
    seen = []
    vm.set_instrument(lambda function, name, *rest: seen.append((name, *rest)) or name == "fail")
    assert vm["main"](-2) == 2
    before = [("fail", True, None), ("inner", True, None, -2), ("abs", True, None, -2)]
    assert seen == [*before, ("abs", False, 2, -2), ("inner", False, 2, -2)]
    vm.set_instrument(None)
    with pytest.raises(RunError, match="ZeroDivisionError"):
        vm["main"](-2)


def test_all_missing_imports_are_listed():
    ib = ExecBuilder()
    with ib.function("main"):
        for name in ("first", "given", "second"):
            ib.emit_call(name)
        ib.emit_ret(0)
    with pytest.raises(LoadError, match="imports 'first', 'second', which"):
        VirtualMachine(ib.get(), {"given": print})


@pytest.mark.parametrize("optimize", [True, False])
def test_an_error_carries_the_call_stack(optimize):
    ib = ExecBuilder()
    for name, callee in (("inner", "invert"), ("middle", "inner"), ("main", "middle")):
        with ib.function(name, 1), ib.location(f"source of {name}"):
            ib.emit_call(callee, [ib.r(0)], dst=ib.r(1))
            ib.emit_ret(ib.r(1))
    main = VirtualMachine(ib.get(optimize=optimize), {"invert": lambda x: 1 / x})["main"]
    with pytest.raises(RunError, match=r"(?s)source of inner: invert raised Zero.*'inner'.*'middle'.*'main'") as caught:
        main(0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert main(4) == 0.25


@pytest.mark.parametrize("through_closure", [False, True])
def test_runaway_recursion_is_an_error(through_closure):
    ib = ExecBuilder()
    with ib.function("down", 1):
        ib.emit_if(ib.r(0), 3)
        call(ib, "sub", ib.r(0), 1, dst=0)
        if through_closure:
            call(ib, "invoke_closure", ib.vm_state(), ib.f("down"), ib.r(0), dst=0)
        else:
            ib.emit_call("down", [ib.r(0)], dst=ib.r(0))
        ib.emit_ret(ib.r(0))
    down = VirtualMachine(ib.get())["down"]
    with pytest.raises(RunError, match=r"(?s)recursion.*in 'down'") as caught:
        down(-1)
    assert len(str(caught.value).splitlines()) < 25
    assert down(50 if through_closure else 5000) == 0


def test_each_machine_has_its_own_globals_copied_from_the_file():
    ib = ExecBuilder()
    total = ib.declare_global("total", np.zeros(2))
    with ib.function("main"):
        call(ib, "load_global", total, dst=0)
        ib.emit_call("iadd", [ib.r(0), 1], dst=ib.r(1))
        ib.emit_ret(ib.r(1))
    first, second = (VirtualMachine(ib.get(), {"iadd": operator.iadd}, constants="map")["main"] for _ in range(2))
    first()
    assert (first().tolist(), second().tolist()) == ([2, 2], [1, 1])


def test_the_arrays_of_a_global_tuple_are_copied_too():
    ib = ExecBuilder()
    with ib.function("main"):
        call(ib, "load_global", ib.declare_global("pair", (np.zeros(2), 1)), dst=0)
        ib.emit_ret(ib.r(0))
    assert VirtualMachine(ib.get(), constants="map")["main"]()[0].flags.owndata


def test_mistakes_of_the_caller():
    with pytest.raises(LoadError, match="imports must be a dict"):
        VirtualMachine(assorted().get(), ["negative"])
    vm = VirtualMachine(assorted().get())
    with pytest.raises(InputError, match="exports no function 'pair'"):
        vm["pair"]
    with pytest.raises(InputError, match="expected an integer, not float"):
        vm["factorial"](2.0)
    with pytest.raises(InputError, match="the main function: x has 0 rows"):
        vm["main"](np.zeros(0))
    with pytest.raises(RunError, match="expected a tensor, not list"):
        vm["main"]([1])


def test_trace_prints_unless_stripped(capsys):
    ib = ExecBuilder()
    with ib.function("main", 1):
        call(ib, "trace", "x is", ib.r(0))
        ib.emit_ret(0)
    for strip in (False, True):
        VirtualMachine(ib.get(strip=strip))["main"](strip)
    assert capsys.readouterr().err == "x is False\n"


A, B = np.arange(6).reshape(2, 3), np.arange(6, 12).reshape(2, 3)


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("floordiv", (-7, 2), -4),
        ("floordiv", (7, 0), 0),
        ("mod", (7, -2), -1),
        ("mod", (7, 0), 0),
        ("rank", (A,), 2),
        ("element", (A.T, 1), 3),
        ("element", (np.array([True]), 0), 1),
        ("has_value", (None,), 0),
        ("has_value", ([],), 1),
        ("reshape", (A, 3, 2), A.reshape(3, 2)),
        ("sequence_at", ([A, B], -1), B),
        ("sequence_insert", ([A, A], B, -1), [A, B, A]),
        ("sequence_insert", ([A], B, 1), [A, B]),
        ("sequence_erase", ([A, B], -2), [B]),
        ("sequence_concat", ([A, B], -1, 0), np.hstack([A, B])),
        ("sequence_concat", ([A, B], -1, 1), np.dstack([A, B])),
        ("sequence_split", (A, 1, 0, 0), [A[0], A[1]]),
        ("sequence_split", (A, np.array(1), 0, 0), [A[:1], A[1:]]),
        ("sequence_split", (A, 2, -1, 1), [A[:, :2], A[:, 2:]]),
        ("sequence_split", (A, np.array([0, 3]), 1, 1), [A[:, :0], A]),
        ("stack", ([A, B], "int64", 0, 2, 3), np.array([A, B])),
        ("stack", ([], "int8", 0, 2), np.zeros((0, 2), np.int8)),
        ("expect_tensor", (np.int64(3), np.dtype("int64"), 0, "op"), np.array(3)),
    ],
)
def test_builtins(name, args, expected):
    assert repr(builtin(name, *args)) == repr(expected)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("add", (2**63 - 1, 1), "overflows"),
        ("floordiv", (-(2**63), -1), "overflows"),
        ("add", (2**63, -1), "does not fit in 64 bits"),
        ("dim", (A, -1), "no axis -1"),
        ("element", (A, 6), "no element 6"),
        ("element", (np.ones(1), 0), "expected an integer"),
        ("reshape", (A, -1), "cannot take the shape"),
        ("sequence_at", ([A], 1), "position 1 is outside a sequence of 1"),
        ("sequence_insert", ([A], B, -2), "position -2 is outside"),
        ("sequence_erase", ([], -1), "outside a sequence of 0"),
        ("sequence_length", (None,), "not an absent value"),
        ("sequence_concat", ([A, B.T], 0, 0), "cannot be joined"),
        ("sequence_concat", ([], 0, 0), "empty sequence"),
        ("sequence_split", (A, np.array([1, 1]), 1, 1), "cannot be split"),
        ("sequence_split", (A, 0, 1, 1), "cannot have length 0"),
        ("expect_tensor", (A, np.dtype("int64"), 1, "op"), r"op: expected a int64 tensor of rank 1, and got int64\[2"),
        ("expect_results", ((A, B), 1, "op"), "returned 2 values, not 1"),
    ],
)
def test_builtins_refuse(name, args, message):
    with pytest.raises(RunError, match=message):
        builtin(name, *args)


def test_an_impossible_allocation_is_an_error():
    with pytest.raises(RunError, match="cannot hold Python objects"):
        builtin("alloc_tensor", np.ones(8, np.uint8), 0, (1,), "object")
    with pytest.raises(RunError, match="cannot allocate"):
        builtin("allocate", "float32", 2**40, 2**40, state=True)


def test_appending_shares_the_list_and_leaves_the_shorter_sequence_alone():
    insert = IMPLEMENTATIONS["vm.builtin.sequence_insert"]
    one = IMPLEMENTATIONS["vm.builtin.sequence_make"](A)
    first, second = insert(one, B, 1), insert(one, A, 1)
    assert first.items is one.items
    assert [[each[0, 0] for each in sequence] for sequence in (one, first, second)] == [[0], [0, 6], [0, 0]]


def test_random_seeds_follow_the_seed():
    # The first output of SplitMix64 for the seed 0, as its reference code gives it, less its lowest bit.
    assert builtin("random_seed", state=True, seed=0) == 0xE220A8397B1DCDAF >> 1
    assert len({builtin("random_seed", state=True, seed=seed) for seed in (0, 1, None, None)}) == 4
    assert builtin("random_seed_or", 0, state=True) == 0xE220A8397B1DCDAF >> 1
    assert builtin("random_seed_or", 5, state=True, seed=0) == 0xE220A8397B1DCDAF >> 1


def test_a_built_module_without_a_temporary_folder(tmp_path, monkeypatch):
    builder = ExecBuilder()
    with builder.function("main", 1):
        builder.emit_ret(builder.r(0))
    module = builder.get()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(LoadError, match="TMPDIR"):
        VirtualMachine(module)
