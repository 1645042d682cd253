import random
import weakref

import numpy as np
import pytest

from castiron import ExecBuilder, RunError, VirtualMachine
from tests.compiler.bytecode.programs import call, instructions


def test_constants_fold_and_take_branches_with_them():
    ib = ExecBuilder()
    with ib.function("main"):
        call(ib, "mul", 6, 7, dst=0)
        call(ib, "greater", ib.r(0), 50, dst=1)
        ib.emit_if(ib.r(1), 2)
        ib.emit_call("never")
        ib.emit_ret(ib.r(0))
    assert instructions(ib.get()) == ["ret 42"]
    assert instructions(ib.get(optimize=False))[:2] == ["i0 = mul 6, 7", "i1 = less 50, i0"]


def test_common_subexpressions_and_dead_code():
    ib = ExecBuilder()
    with ib.function("main", 2, param_types=["int", "int"]):
        call(ib, "add", ib.r(0), ib.r(1), dst=2)
        call(ib, "add", ib.r(1), ib.r(0), dst=3)
        call(ib, "sub", ib.r(0), ib.r(1), dst=4)
        call(ib, "mul", ib.r(2), ib.r(3), dst=5)
        ib.emit_ret(ib.r(5))
    assert instructions(ib.get()) == ["i0 = add i0, i1", "i0 = mul i0, i0", "ret i0"]


def test_calls_to_the_host_are_never_merged_or_dropped():
    ib = ExecBuilder()
    ib.declare_function("tick", param_types=[], result_type="int")
    with ib.function("main"):
        ib.emit_call("tick", dst=ib.r(0))
        ib.emit_call("tick", dst=ib.r(1))
        ib.emit_ret(0)
    assert instructions(ib.get()) == ["call @tick", "call @tick", "ret 0"]


def test_inlining_folds_through_the_callee_and_drops_it():
    ib = ExecBuilder()
    with ib.function("square", 1, param_types=["int"], result_type="int", export=False):
        call(ib, "mul", ib.r(0), ib.r(0), dst=1)
        ib.emit_ret(ib.r(1))
    with ib.function("main"):
        ib.emit_call("square", [9], dst=ib.r(0))
        ib.emit_ret(ib.r(0))
    assert instructions(ib.get()) == ["ret 81"]
    assert [ib.get(optimize=each).stats()["bytecode_functions"] for each in (True, False)] == [1, 2]


def test_the_marker_holds_the_passes_off_and_is_dropped():
    ib = ExecBuilder()
    with ib.function("main", 1, param_types=["int"]):
        call(ib, "mul", ib.r(0), 3, dst=1)
        call(ib, "do_not_optimize", ib.r(1))
        call(ib, "do_not_optimize", 2, dst=2)
        call(ib, "add", ib.r(2), 3, dst=3)
        ib.emit_ret(ib.r(3))
    assert instructions(ib.get()) == ["i0 = mul i0, 3", "i0 = move 2", "i0 = add i0, 3", "ret i0"]


def test_an_overflow_is_not_folded_away():
    ib = ExecBuilder()
    with ib.function("main"):
        call(ib, "mul", 2**40, 2**40, dst=0)
        ib.emit_ret(ib.r(0))
    with pytest.raises(RunError, match="overflows"):
        VirtualMachine(ib.get())["main"]()


def test_an_endless_loop_that_becomes_empty_is_still_valid():
    ib = ExecBuilder()
    with ib.function("main"):
        call(ib, "add", 1, 2, dst=0)
        ib.emit_goto(-1)
    assert instructions(ib.get()) == ["nop", "jump -> 0"]


def test_a_long_chain_needs_few_registers():
    ib = ExecBuilder()
    with ib.function("main", 1):
        for index in range(500):
            ib.emit_call("next", [ib.r(index)], dst=ib.r(index + 1))
        ib.emit_ret(ib.r(500))
    assert ib.get().stats()["reference_registers"] == 1


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(("condition", "expected"), [(True, [1, 0, 0]), (False, [0, 0])])
def test_a_reference_is_released_at_its_last_use(optimize, condition, expected):
    made, alive = [], []

    def make():
        array = np.zeros(1)
        made.append(weakref.ref(array))
        return array

    ib = ExecBuilder()
    with ib.function("main", 1):
        ib.emit_call("make", dst=ib.r(9))  # never read
        ib.emit_call("make")
        ib.emit_call("make", dst=ib.r(1))
        ib.emit_if(ib.r(0), 2)
        ib.emit_call("count", [ib.r(1)])
        ib.emit_call("count")
        ib.emit_call("count")
        ib.emit_ret(0)
    imports = {"make": make, "count": lambda *_: alive.append(sum(each() is not None for each in made))}
    VirtualMachine(ib.get(optimize=optimize), imports)["main"](condition)
    assert alive == expected


MEANINGS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "floordiv": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
    "min": min,
    "max": max,
    "equal": lambda a, b: int(a == b),
    "less": lambda a, b: int(a < b),
    "less_equal": lambda a, b: int(a <= b),
    "greater": lambda a, b: int(a > b),
    "greater_equal": lambda a, b: int(a >= b),
    "neg": lambda a: -a,
    "is_zero": lambda a: int(a == 0),
    "select": lambda a, b, c: b if a else c,
    "copy": lambda a: a,
    "do_not_optimize": lambda a: a,
}
ARITY = {"neg": 1, "is_zero": 1, "copy": 1, "do_not_optimize": 1, "select": 3}
VARIABLES = 4


def random_statements(rng, callees, length, depth=0):
    """Trees of statements. An operand is a variable's number, or a list with one constant."""

    def operands(count):
        return [[rng.randint(-2, 3)] if rng.random() < 0.3 else rng.randrange(VARIABLES) for _ in range(count)]

    statements = []
    for _ in range(rng.randint(0, length)):
        kind = rng.choice(["op"] * 5 + ["again", "host", "call"] + ["if", "loop", "ret"] * (depth < 2))
        target = rng.randrange(VARIABLES)
        if kind == "again" and statements and statements[-1][0] == "op":
            statements.append(("op", target, *statements[-1][2:]))
        elif kind == "op":
            name = rng.choice(list(MEANINGS))
            statements.append(("op", target, name, operands(ARITY.get(name, 2))))
        elif kind == "host" or (kind == "call" and callees):
            statements.append((kind, target, "host" if kind == "host" else rng.choice(callees), operands(2)))
        elif kind in ("if", "loop"):
            blocks = [random_statements(rng, callees, 3, depth + 1) for _ in range(2)]
            statements.append((kind, rng.randint(0, 3), blocks, operands(1)))
        elif kind == "ret" and depth:
            statements.append(("ret", 0, None, operands(1)))
    return statements


def emit(ib, statements, depth=0):
    for kind, target, detail, operands in statements:
        args = [each[0] if isinstance(each, list) else ib.r(each) for each in operands]
        if kind == "op":
            call(ib, detail, *args, dst=target)
            if detail in ("add", "sub", "mul"):
                call(ib, "mod", ib.r(target), 101, dst=target)
        elif kind == "ret":
            ib.emit_ret(args[0])
        elif kind == "if":
            branch = ib.position
            ib.emit_if(args[0], 1)
            emit(ib, detail[0], depth + 1)
            skip = ib.position
            ib.emit_goto(1)
            ib.patch_jump(branch)
            emit(ib, detail[1], depth + 1)
            ib.patch_jump(skip)
        elif kind == "loop":
            counter = VARIABLES + depth
            call(ib, "copy", target, dst=counter)
            top = ib.position
            ib.emit_if(ib.r(counter), 1)
            emit(ib, detail[0], depth + 1)
            call(ib, "sub", ib.r(counter), 1, dst=counter)
            ib.emit_goto(top - ib.position)
            ib.patch_jump(top)
        else:
            ib.emit_call(detail, args, dst=ib.r(target))


def evaluate(statements, variables, functions):
    """Gives what a ret returned, if one was reached."""
    for kind, target, detail, operands in statements:
        args = [each[0] if isinstance(each, list) else variables[each] for each in operands]
        if kind == "ret":
            return args[0]
        if kind in ("if", "loop"):
            for block in [detail[0]] * target if kind == "loop" else [detail[not args[0]]]:
                if (result := evaluate(block, variables, functions)) is not None:
                    return result
        elif kind == "op":
            value = MEANINGS[detail](*args)
            variables[target] = value % 101 if detail in ("add", "sub", "mul") else value
        else:
            variables[target] = functions[detail](*args)
    return None


@pytest.mark.parametrize("seed", range(150))
def test_random_programs_mean_the_same_with_and_without_the_passes(seed):
    rng = random.Random(seed)
    log = []

    def host(a, b):
        log.append((a, b))
        return (a - b + len(log)) % 7

    ib = ExecBuilder()
    if rng.random() < 0.5:
        ib.declare_function("host", param_types=["int", "int"], result_type="int")
    functions = {"host": host}
    for name, length in (("leaf", 4), ("middle", 6), ("main", 25)):
        body = [("op", 2, "copy", [[1]]), ("op", 3, "copy", [0])]
        body += random_statements(rng, list(functions)[1:], length)
        body += [("host", 0, "host", [2, 3]), ("ret", 0, None, [1])]
        types = rng.choices(["int", "any"], k=3)
        with ib.function(name, 2, param_types=types[:2], result_type=types[2], export=name == "main"):
            emit(ib, body)
        functions[name] = lambda a, b, body=body: evaluate(body, [a, b, None, None], functions)
    mains = [VirtualMachine(ib.get(optimize=each), {"host": host})["main"] for each in (False, True)]
    for args in ((0, 0), (3, -2), (-5, 1)):
        outcomes = []
        for main in (functions["main"], *mains):
            log.clear()
            outcomes.append((main(*args), list(log)))
        assert outcomes[0] == outcomes[1] == outcomes[2]
