"""ExecBuilder, through which every module is made. Its methods have the names that Apache TVM's has."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from castiron.compiler.bytecode.code import Body
from castiron.compiler.bytecode.declarations import Declaration, Options, Reflection, Source
from castiron.compiler.bytecode.module import Module
from castiron.compiler.bytecode.packing import BufferLimits
from castiron.compiler.bytecode.selection import TYPED_BUILTINS
from castiron.errors import CompileError
from castiron.format import bytecode
from castiron.format.bytecode import VOID, Arg, Instruction
from castiron.format.native import Variant
from castiron.format.opcodes import CALL, JUMP, JUMP_UNLESS, RET, Op
from castiron.format.program import Global, Port, is_native_signature, parameter_types
from castiron.format.signatures import ANY, BUILTINS, INT, TENSOR, Signature
from castiron.format.tables import FUNCTION_KINDS


class ExecBuilder:
    """Builds a module one instruction at a time. docs/bytecode.md is its manual."""

    def __init__(self) -> None:
        self._source = Source()
        self._indices: dict[str, int] = {}
        self._open: str | None = None
        self._code: list[Instruction] = []
        self._location: bytecode.Location = ()

    def r(self, index: int) -> Arg:
        """A register. A function's parameters are in its first ones."""
        return Arg(bytecode.REFERENCE, _index(index, "register"))

    def imm(self, value: int) -> Arg:
        """An integer. One that is too large for an instruction becomes a constant."""
        return self.convert_constant(_integer(value, "an immediate"))

    def c(self, index: int) -> Arg:
        """A constant, by its place in the order of conversion."""
        return Arg(bytecode.CONSTANT, _index(index, "constant"))

    def f(self, name: str) -> Arg:
        """A function, which need not be defined yet."""
        if not isinstance(name, str) or not name:
            raise CompileError(f"a function's name must be a string that is not empty, not {name!r}")
        if name in TYPED_BUILTINS:
            raise CompileError(f"{name!r} is an instruction, so it can only be called", fix="wrap it in a function")
        if name not in self._indices:
            self._indices[name] = len(self._source.functions)
            self._source.functions.append(Declaration(name, "import" if name in BUILTINS else None, BUILTINS.get(name)))
        return Arg(bytecode.FUNCTION, self._indices[name])

    def void_arg(self) -> Arg:
        """As a destination it discards the result, and as an argument it is None."""
        return VOID

    def vm_state(self) -> Arg:
        """The running call, for the builtins that need it."""
        return Arg(bytecode.VM_STATE)

    def convert_constant(self, value: object, scope: str = "host", *, source: str = "") -> Arg:
        """An array is copied at once. `source` says where it came from."""
        if isinstance(value, Arg):
            return value
        if isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) in bytecode.IMMEDIATES:
            return Arg(bytecode.IMMEDIATE, int(value))
        return Arg(bytecode.CONSTANT, self._source.pool.add(value, scope, source))

    def declare_global(self, name: str, initial: object = None) -> Arg:
        """A variable for vm.builtin.load_global and store_global."""
        if any(each.name == name for each in self._source.globals):
            raise CompileError(f"global {name!r} is declared twice")
        if isinstance(initial, Arg):
            index = self._constant_index(initial, f"global {name!r}")
        else:
            index = -1 if initial is None else self._source.pool.add(initial, "host", name)
        self._source.globals.append(Global(name=name, initial=index))
        return Arg(bytecode.GLOBAL, len(self._source.globals) - 1)

    def declare_function(
        self, name: str, kind: str = "import", *, param_types: Sequence[str] | None = None, result_type: str = ANY
    ) -> None:
        """`kind` is "import", "bytecode" or "native". A type is "any", "int" or "tensor"."""
        if kind not in FUNCTION_KINDS:
            raise CompileError(f"there is no kind of function {kind!r}", fix="use 'import', 'bytecode' or 'native'")
        index = self.f(name).value
        known = self._source.functions[index]
        where = f"function {name!r}"
        if known.kind not in (None, kind):
            raise CompileError(f"it is declared both as {known.kind} and as {kind}", where=where, fix="rename one")
        for each in (*(param_types or ()), result_type):
            if each not in (ANY, INT, TENSOR):
                raise CompileError(f"there is no type {each!r}", where=where, fix="use 'any', 'int' or 'tensor'")
        signature = known.signature
        if param_types is not None:
            signature = Signature(tuple(param_types), result_type)
        elif result_type != ANY:
            if kind != "import":
                raise CompileError("it has a result_type without param_types", where=where, fix="give both")
            signature = Signature((), result_type, ANY)
        if known.signature not in (None, signature):
            raise CompileError(f"it is declared both as {known.signature} and as {signature}", where=where)
        if kind == "native" and not (signature and is_native_signature(signature)):
            fix = "give param_types, with the tensors first"
            raise CompileError("a native function takes tensors and then integers", where=where, fix=fix)
        self._source.functions[index] = replace(known, kind=kind, signature=signature)

    @contextmanager
    def function(
        self,
        name: str,
        num_inputs: int | None = 0,
        param_names: Sequence[str] | None = None,
        *,
        param_types: Sequence[str] | None = None,
        result_type: str | None = None,
        export: bool = True,
    ) -> Iterator[None]:
        """Defines a bytecode function from the instructions that are emitted inside the `with`."""
        where = f"function {name!r}"
        count = _index(num_inputs or 0, "number of inputs")
        if self._open is not None:
            raise CompileError(f"it is defined inside function {self._open!r}", where=where, fix="close that one first")
        index = self.f(name).value
        known = self._source.functions[index]
        if known.body:
            raise CompileError("it is defined twice", where=where, fix="rename one")
        declared = known.signature or Signature((ANY,) * count)
        signature = Signature(tuple(param_types or declared.parameters), result_type or declared.result)
        self.declare_function(name, "bytecode", param_types=signature.parameters, result_type=signature.result)
        for what, given in (("types", signature.parameters), ("names", param_names or range(count))):
            if len(given) != count:
                raise CompileError(f"it has {count} inputs, but {len(given)} parameter {what}", where=where)
        if isinstance(param_names, str) or not all(isinstance(each, str) for each in param_names or ()):
            raise CompileError("param_names must be a list of strings", where=where)
        self._open, self._code = name, []
        try:
            yield
        finally:
            self._open = None
        body = Body(name, signature, tuple(map(self.r, range(count))), self._code)
        self._source.functions[index] = replace(
            self._source.functions[index], body=body, parameter_names=tuple(param_names or ()), export=export
        )

    @contextmanager
    def location(self, source: str) -> Iterator[None]:
        """Names the source of the instructions that are emitted inside the `with`, for errors and listings."""
        outer, self._location = self._location, (source,) if source else ()
        try:
            yield
        finally:
            self._location = outer

    def emit_call(self, name: str, args: Sequence[object] | None = None, dst: Arg | None = None) -> None:
        if isinstance(args, Arg) or not isinstance(args, list | tuple | None):
            raise CompileError(f"the arguments of a call of {name!r} must be a list", fix="put them in brackets")
        operands = tuple(map(self.convert_constant, args or ()))
        if dst is not None and not isinstance(dst, Arg):
            raise CompileError(f"the destination of a call must be a register, not {dst!r}", fix="use r(index)")
        if isinstance(name, str) and name in TYPED_BUILTINS:
            self._emit(TYPED_BUILTINS[name], operands, dst or VOID)
        else:
            self._emit(CALL, (self.f(name), *operands), dst or VOID)

    def emit_ret(self, result: object) -> None:
        self._emit(RET, (self.convert_constant(result),))

    def emit_goto(self, offset: int) -> None:
        self._emit(JUMP, (), target=len(self._code) + _integer(offset, "an offset"))

    def emit_if(self, condition: object, false_offset: int) -> None:
        """Goes on with the next instruction if the condition is true, and otherwise jumps."""
        target = len(self._code) + _integer(false_offset, "an offset")
        self._emit(JUMP_UNLESS, (self.convert_constant(condition),), target=target)

    @property
    def position(self) -> int:
        """The index of the next instruction of the open function."""
        return len(self._code)

    def patch_jump(self, position: int) -> None:
        """Makes the goto or if at `position` lead to the next instruction that is emitted."""
        if self._open is None or position not in range(len(self._code)) or self._code[position].target is None:
            raise CompileError(f"instruction {position} of the open function is not a goto or an if")
        self._code[position] = self._code[position]._replace(target=len(self._code))

    def add_variant(self, variant: Variant) -> None:
        """Implements the native functions for one target. An operand in Space.CONSTANT counts as `c` does."""
        self._source.variants.append(variant)

    def reflect(self, name: str, inputs: Sequence[Port], outputs: Sequence[Port], metadata: Mapping[str, str]) -> None:
        """Makes an export a model: the VM checks its inputs, and it must return a tuple of its outputs."""
        index = self.f(name).value
        known = self._source.functions[index]
        if not (known.body and known.export and known.body.signature.parameters == parameter_types(tuple(inputs))):
            raise CompileError(f"{name!r} is not an export whose parameters fit these inputs")
        reflection = Reflection(tuple(inputs), tuple(outputs), dict(metadata))
        self._source.functions[index] = replace(known, reflection=reflection)

    def get(self, *, optimize: bool = True, strip: bool = False, limits: BufferLimits | None = None) -> Module:
        """Verifies and compiles what has been built. The builder can go on afterwards."""
        if self._open is not None:
            raise CompileError(f"function {self._open!r} is still open", fix="call get() after its `with`")
        if not isinstance(limits, BufferLimits | None):
            raise CompileError(f"limits cannot be {type(limits).__name__}", fix="give a castiron.BufferLimits")
        source = self._source
        snapshot = Source(source.pool, list(source.functions), list(source.globals), list(source.variants))
        return Module(snapshot, Options(optimize, strip, limits or BufferLimits()))

    def _emit(self, op: Op, args: tuple[Arg, ...], result: Arg = VOID, target: int | None = None) -> None:
        if self._open is None:
            raise CompileError("an instruction is emitted outside a function", fix="use `with builder.function(...)`")
        self._code.append(Instruction(op, result, args, target, self._location))

    def _constant_index(self, arg: Arg, where: str) -> int:
        if arg.kind == bytecode.IMMEDIATE:
            return self._source.pool.add(arg.value, "host", "")
        if arg.kind != bytecode.CONSTANT or arg.value >= len(self._source.pool.values):
            raise CompileError("its initial value must be a constant", where=where)
        return arg.value


def _integer(value: int, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise CompileError(f"{what} must be an integer, not {value!r}") from None


def _index(value: int, noun: str) -> int:
    if _integer(value, f"a {noun}") < 0:
        raise CompileError(f"a {noun} cannot be negative, as {value} is")
    return int(value)
