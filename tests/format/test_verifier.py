import numpy as np
import pytest

from castiron import CompileError, ExecBuilder
from castiron.format import bytecode
from castiron.format.bytecode import IMMEDIATE, REFERENCE, SCALAR, VOID, Arg, Instruction, InvalidCode
from castiron.format.opcodes import OPS
from castiron.format.signatures import Signature
from castiron.format.verifier import Declarations, verify
from tests.compiler.bytecode.programs import call

# Each is the steps of a function with one parameter, the instruction at fault and what is said of it.
MISTAKES = {
    "never written": ([("ret", 3)], 0, "register 3 is read before it is written"),
    "written on one path": ([("if", 0, 2), ("set", 1), ("ret", 1)], 2, "register 1 is read before"),
    "written later in a loop": ([("use", 1), ("set", 1), ("if", 0, -2), ("ret", 0)], 0, "register 1 is read before"),
    "goto itself": ([("set", 1), ("goto", 0)], 1, "lands on itself"),
    "if to itself": ([("if", 0, 0), ("ret", 0)], 0, "lands on itself"),
    "before the start": ([("goto", -1)], 0, "lands outside"),
    "just past the end": ([("if", 0, 2), ("ret", 0)], 0, "lands outside"),
    "far past the end": ([("ret", 0), ("goto", 2**70)], 1, "lands outside"),
    "no ret": ([("if", 0, 2), ("ret", 0), ("set", 1)], 2, "runs off the end"),
    "empty": ([], 0, "runs off its end"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_control_flow(name):
    steps, index, message = MISTAKES[name]
    ib = ExecBuilder()
    emitters = {
        "ret": lambda register: ib.emit_ret(ib.r(register)),
        "set": lambda register: ib.emit_call("host", [], dst=ib.r(register)),
        "use": lambda register: ib.emit_call("host", [ib.r(register)]),
        "if": lambda register, offset: ib.emit_if(ib.r(register), offset),
        "goto": ib.emit_goto,
    }
    with ib.function("main", 1):
        for kind, *operands in steps:
            emitters[kind](*operands)
    with pytest.raises(CompileError, match=f"function 'main', instruction {index}: .*{message}"):
        ib.get()


@pytest.mark.parametrize(
    ("emit", "message"),
    [
        (lambda ib: ib.emit_call("main", []), "'main' takes 1 argument, not 0"),
        (lambda ib: ib.emit_call("typed", [1, 2]), "'typed' takes 1 argument, not 2"),
        (lambda ib: ib.emit_call("typed", [np.ones(2)]), "argument 0 of 'typed' must be int, not tensor"),
        (lambda ib: call(ib, "add", 1), "add takes 2 arguments, not 1"),
        (lambda ib: call(ib, "add", 1, "two"), "argument 1 of 'add' must be int, not str"),
        (lambda ib: call(ib, "add", 1.0, 2), "must be int, not float"),
        (lambda ib: call(ib, "shape_of", 3), "must be tensor, not int"),
        (lambda ib: call(ib, "reshape"), "takes at least 1 argument, not 0"),
        (lambda ib: call(ib, "random_seed", ib.r(0)), "must be vm, not any"),
        (lambda ib: call(ib, "load_global", 0), "must be global, not int"),
        (lambda ib: ib.emit_call("host", [ib.declare_global("g")]), "must be any, not global"),
        (lambda ib: ib.emit_call("host", [ib.c(4)]), "there is no constant 4"),
        (lambda ib: ib.emit_call("host", [], dst=ib.imm(1)), "must go into a register"),
        (lambda ib: call(ib, "trace", dst=1), "trace has no result"),
    ],
)
def test_operands(emit, message):
    ib = ExecBuilder()
    ib.declare_function("typed", param_types=["int"])
    with ib.function("main", 1):
        call(ib, "add", ib.r(0), ib.r(0), dst=5)  # its conversions must not shift the index in the message
        emit(ib)
        ib.emit_ret(0)
    with pytest.raises(CompileError, match=f"function 'main', instruction 1: .*{message}"):
        ib.get()


R0, I0 = Arg(REFERENCE, 0), Arg(SCALAR, 0)


@pytest.mark.parametrize(
    ("op", "result", "args", "message"),
    [
        ("release", VOID, (R0,), "register 0 is read before"),
        ("release", VOID, (I0,), "only a reference register"),
        ("move", I0, (R0,), "a scalar register cannot hold any"),
        ("move", Arg(REFERENCE, 1), (R0,), "outside its bank"),
        ("move", R0, (Arg(99, 0),), "there is no operand"),
        ("add", I0, (R0, Arg(IMMEDIATE, 1)), "must be int, not any"),
        ("dim", I0, (R0, Arg(IMMEDIATE, 0)), "must be tensor, not any"),
        ("call", VOID, (R0,), "must name a function"),
    ],
)
def test_what_only_a_damaged_file_can_hold(op, result, args, message):
    words = bytecode.encode([Instruction(OPS[op], result, args), Instruction(OPS["ret"], args=(R0,))])
    with pytest.raises(InvalidCode, match=message):
        verify(bytecode.decode(words), [R0], Signature(("any",)), (1, 1), Declarations([], [], 0))
