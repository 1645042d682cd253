import numpy as np
import pytest

import castiron
from castiron import CompileError, ExecBuilder, VirtualMachine
from tests.compiler.bytecode.programs import ASSORTED_RESULT, assorted, call, instructions, module_bytes, returning


def test_a_program_with_every_kind_of_operand():
    assert repr(VirtualMachine(assorted().get())["main"](np.zeros(4))) == ASSORTED_RESULT


def test_equal_constants_are_stored_once():
    ib = ExecBuilder()
    for make in (lambda: "text", lambda: (2, 3), lambda: np.dtype("float32"), lambda: np.arange(4), lambda: 2**62):
        assert ib.convert_constant(make()) == ib.convert_constant(make())
    assert ib.convert_constant([2, 3]) == ib.convert_constant((2, 3)) == ib.c(1)
    assert ib.convert_constant(np.float32) == ib.c(2)
    assert ib.convert_constant(np.arange(4).astype(">i8")) == ib.convert_constant(np.arange(8)[::2] // 2) == ib.c(3)


def test_constants_that_python_calls_equal_stay_apart():
    values = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,), (True,), "1", b"1"]
    values += [np.zeros(2, np.int32), np.zeros(2, np.float32), np.zeros((1, 2), np.int32), np.array(-0.0)]
    assert list(map(repr, VirtualMachine(returning(*values).get())["main"]())) == list(map(repr, values))


@pytest.mark.parametrize("value", [2**55 - 1, 2**55, -(2**55), -(2**55) - 1, 2**63 - 1, -(2**63), 2**63, -(2**200)])
def test_an_integer_too_large_for_an_immediate_becomes_a_constant(value):
    module = returning(value).get()
    assert module.stats()["constants"] == (not -(2**55) <= value < 2**55)
    assert VirtualMachine(module)["main"]() == (value,)


def test_an_array_is_copied_when_it_is_converted():
    array = np.arange(3)
    ib = returning(array)
    array[:] = 9
    assert VirtualMachine(ib.get())["main"]()[0].tolist() == [0, 1, 2]


def test_a_constant_names_its_scope():
    ib = ExecBuilder()
    with ib.function("main"):
        call(ib, "make_tuple", ib.convert_constant(np.ones(1), "device"), ib.convert_constant(np.ones(1)), dst=0)
        ib.emit_ret(ib.r(0))
    assert [each.scope for each in VirtualMachine(ib.get()).constant_buffers] == ["device", "host"]


def test_a_function_may_be_called_before_it_is_defined_and_the_rest_are_imports():
    ib = ExecBuilder()
    with ib.function("main", 1):
        ib.emit_call("later", [ib.r(0)], dst=ib.r(1))
        ib.emit_ret(ib.r(1))
    with ib.function("later", 1):
        ib.emit_call("host", [ib.r(0), 2], dst=ib.r(1))
        ib.emit_ret(ib.r(1))
    module = ib.get()
    assert module.stats()["imports"] == 1
    assert VirtualMachine(module, {"host": pow})["main"](5) == 25


def test_size_arithmetic_uses_the_scalar_bank():
    ib = ExecBuilder()
    with ib.function("main", 2, param_types=["int", "any"], result_type="int"):
        call(ib, "mul", ib.r(0), ib.r(1), dst=2)
        call(ib, "neg", ib.r(2), dst=3)
        ib.emit_ret(ib.r(3))
    module = ib.get()
    assert instructions(module) == ["i1 = to_int r0", "release r0", "i0 = mul i0, i1", "i0 = sub 0, i0", "ret i0"]
    assert module.stats()["imports"] == 0


def test_an_integer_parameter_may_be_overwritten_with_anything():
    ib = ExecBuilder()
    with ib.function("main", 1, param_types=["int"]):
        ib.emit_if(ib.r(0), 3)
        call(ib, "copy", "", dst=0)
        ib.emit_goto(-2)
        ib.emit_ret(ib.r(0))
    main = VirtualMachine(ib.get())["main"]
    assert (main(0), main(5)) == (0, "")


@pytest.mark.parametrize("optimize", [True, False])
def test_register_numbers_do_not_matter(optimize):
    def build(a, b):
        ib = ExecBuilder()
        with ib.function("main", 1):
            ib.emit_call("f", [ib.r(0)], dst=ib.r(a))
            ib.emit_call("g", [ib.r(a)], dst=ib.r(b))
            ib.emit_call("h", [ib.r(b), ib.r(a)], dst=ib.r(a))
            ib.emit_ret(ib.r(a))
        module = ib.get(optimize=optimize)
        return module_bytes(module), module.as_text(), module.as_python()

    assert build(1, 2) == build(10**15, 7)


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"strip": True, "limits": castiron.BufferLimits(64)}])
def test_as_python_rebuilds_the_same_bytes(options):
    ib = assorted()
    ib.declare_function("typed", param_types=["tensor"], result_type="int")
    with ib.function('odd"\nname', 1):
        ib.emit_call("typed", [ib.r(0)], dst=ib.r(1))
        ib.emit_ret((float("nan"), "it's\n", np.zeros((0, 2))))
    module = ib.get(**options)
    scope = {}
    exec(module.as_python(), scope)
    assert module_bytes(scope["module"]) == module_bytes(module)


def test_a_module_is_unchanged_by_what_is_built_later():
    ib = returning(np.ones(3))
    module = ib.get()
    before = module_bytes(module)
    with ib.function("more"):
        ib.emit_ret(np.ones(5))
    assert ib.get().stats()["exports"] == 2
    assert module_bytes(module) == before


def define(ib, name="f", count=0, **options):
    with ib.function(name, count, **options):
        ib.emit_ret(0)


def nest(ib):
    with ib.function("outer"):
        define(ib)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ib: (define(ib), define(ib)), "'f': it is defined twice"),
        (lambda ib: (ib.declare_function("f"), define(ib)), "both as import and as bytecode"),
        (lambda ib: (define(ib), ib.declare_function("f", "native", param_types=[])), "both as bytecode and as native"),
        (lambda ib: (ib.declare_function("f", "bytecode"), ib.get()), "never defined"),
        (lambda ib: (ib.declare_function("f", "native", param_types=[]), ib.get()), "has no code"),
        (lambda ib: ib.declare_function("f", "native", param_types=["int", "tensor"]), "tensors and then integers"),
        (lambda ib: ib.declare_function("f", "closure"), "no kind of function"),
        (lambda ib: ib.declare_function("f", param_types=["real"]), "no type 'real'"),
        (lambda ib: ib.declare_function("vm.builtin.none", param_types=["int"]), "declared both as"),
        (lambda ib: define(ib, count=2, param_names=["x"]), "2 inputs, but 1 parameter names"),
        (nest, "inside function 'outer'"),
        (lambda ib: ib.emit_ret(0), "outside a function"),
        (lambda ib: ib.r(-1), "cannot be negative"),
        (lambda ib: ib.imm(1.5), "must be an integer"),
        (lambda ib: ib.f("vm.builtin.add"), "can only be called"),
        (lambda ib: ib.emit_call("f", [], dst=3), "must be a register"),
        (lambda ib: ib.emit_call("f", ib.r(0)), "must be a list"),
        (lambda ib: ib.emit_call("f", np.ones(3)), "must be a list"),
        (lambda ib: ib.emit_call(["f"]), "name must be a string"),
        (lambda ib: ib.emit_ret((ib.r(0), ib.r(1))), "cannot hold a register"),
        (lambda ib: define(ib, count=2, param_names="xy"), "list of strings"),
        (lambda ib: ib.get().save(None), "expected the path"),
        (lambda ib: ib.convert_constant({}), "type dict cannot be a constant"),
        (lambda ib: ib.convert_constant(np.array(["a"])), "element type"),
        (lambda ib: ib.convert_constant(np.ones(1), "texture"), "no memory scope"),
        (lambda ib: (ib.declare_global("g"), ib.declare_global("g")), "declared twice"),
        (lambda ib: ib.patch_jump(0), "not a goto or an if"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(CompileError, match=message):
        mistake(ExecBuilder())
