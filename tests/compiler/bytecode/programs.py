"""Small programs for the tests of the module layer."""

import io

import numpy as np

import castiron


def call(ib, name, *args, dst=None):
    ib.emit_call(f"vm.builtin.{name}", args, dst=None if dst is None else ib.r(dst))


def module_bytes(module):
    file = io.BytesIO()
    module.write(file)
    return file.getvalue()


def instructions(module, function="main"):
    """The function's listing, without the instructions' numbers."""
    section = next(each for each in module.as_text().split("\n\n") if f" @{function}(" in each.splitlines()[0])
    return [line[7:] for line in section.splitlines()[1:] if line[:5].strip().isdigit()]


def returning(*values):
    """A builder whose `main` returns these constants."""
    ib = castiron.ExecBuilder()
    with ib.function("main"):
        call(ib, "make_tuple", *values, dst=0)
        ib.emit_ret(ib.r(0))
    return ib


def assorted():
    """Uses every kind of operand and of constant, and needs no import and no native code."""
    ib = castiron.ExecBuilder()
    calls = ib.declare_global("calls", 0)
    with ib.function("factorial", 1, ["n"], param_types=["int"], result_type="int"):
        ib.emit_if(ib.r(0), 5)
        call(ib, "sub", ib.r(0), 1, dst=1)
        ib.emit_call("factorial", [ib.r(1)], dst=ib.r(2))
        call(ib, "mul", ib.r(0), ib.r(2), dst=3)
        ib.emit_ret(ib.r(3))
        ib.emit_ret(1)
    with ib.function("pair", 2, export=False):
        call(ib, "make_tuple", ib.r(0), ib.r(1), dst=2)
        ib.emit_ret(ib.r(2))
    with ib.function("main", 1, ["x"]), ib.location("the main function"):
        call(ib, "load_global", calls, dst=1)
        call(ib, "add", ib.r(1), 1, dst=1)
        call(ib, "store_global", calls, ib.r(1))
        call(ib, "dim", ib.r(0), 0, dst=2)
        call(ib, "require", ib.r(2), "x has {} rows", ib.r(2))
        ib.emit_call("factorial", [ib.r(2)], dst=ib.r(3))
        call(ib, "make_closure", ib.f("pair"), -0.0, dst=4)
        call(ib, "invoke_closure", ib.vm_state(), ib.r(4), "größe", dst=5)
        weights = ib.convert_constant(np.arange(6, dtype=np.float32), "device", source="weights")
        call(ib, "reshape", weights, 2, 3, dst=6)
        plain = (None, True, 2**60, -(2**70), float("inf"), b"\x00\xff", np.dtype("int8"), np.array([7], np.int16))
        call(ib, "make_tuple", ib.r(1), ib.r(3), ib.r(5), ib.r(6), plain, ib.void_arg(), dst=7)
        ib.emit_ret(ib.r(7))
    return ib


ASSORTED_RESULT = (
    "(1, 24, ('größe', -0.0), array([[0., 1., 2.],\n       [3., 4., 5.]], dtype=float32), "
    "(None, True, 1152921504606846976, -1180591620717411303424, inf, b'\\x00\\xff', dtype('int8'), "
    "array([7], dtype=int16)), None)"
)
"""What the first call of assorted's `main` gives for an array of four rows."""
