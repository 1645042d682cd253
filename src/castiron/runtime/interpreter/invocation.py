"""Runs bytecode functions, on a stack of its own."""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, Final

from castiron.errors import Error, InputError, RunError
from castiron.format import bytecode
from castiron.format.bytecode import Arg
from castiron.format.opcodes import CALL, RET
from castiron.format.program import Program
from castiron.runtime.constants import Constants
from castiron.runtime.device import Memory
from castiron.runtime.interpreter import steps
from castiron.runtime.interpreter.steps import CALL_SLOT, DISCARD_SLOT, Frame, Step
from castiron.runtime.interpreter.values import CONVERSIONS

MAX_DEPTH: Final = 10_000  # frames are on the heap, so without a limit an endless recursion would fill the memory
_SHOWN_FRAMES: Final = 16  # an error stays within one screen
_MASK: Final = 2**64 - 1
_RECURSION: Final = "the calls nest too deeply: the recursion does not end"


class LoadedModule:
    """Nothing that it holds refers back to it, so dropping the last reference frees its memory at once."""

    def __init__(self, program: Program, constants: Constants, memory: Memory, seed: int | None = None) -> None:
        self.program, self.constants, self.memory = program, constants, memory
        self.code: dict[int, list[bytecode.Instruction]] = {}  # the bytecode functions that have been verified
        self.instrument: Callable[..., object] | None = None
        self._callables: dict[int, Callable[..., Any]] = {}
        self._routines: dict[int, Routine] = {}
        self._seed, self._draws = seed, itertools.count(1)

    def routine(self, index: int) -> "Routine":
        # Two threads may both link a function, which does no harm and needs no lock that a fork could strand.
        if index not in self._routines:
            self._routines[index] = Routine(self, index)
        return self._routines[index]

    def callable(self, index: int) -> Callable[..., Any]:
        """An import or a native function."""
        return self._callables[index]

    def next_seed(self, default: int | None = None) -> int:
        seed = default if self._seed is None else self._seed
        if seed is None:
            return int.from_bytes(os.urandom(8)) >> 1  # so that forked workers differ too
        # SplitMix64
        bits = (seed + next(self._draws) * 0x9E3779B97F4A7C15) & _MASK
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
        return (bits ^ bits >> 31) >> 1


class Closure:
    """A function as a value. What it has captured follows the arguments of a call."""

    __slots__ = ("captured", "function", "module")

    def __init__(self, module: LoadedModule, function: int, captured: tuple[object, ...] = ()) -> None:
        self.module, self.function, self.captured = module, function, captured

    def __repr__(self) -> str:
        return f"<closure of {self.module.program.functions[self.function].name!r}>"


class Routine:
    """A bytecode function, linked. A step that calls bytecode or returns gives the complement of its own index."""

    def __init__(self, module: LoadedModule, index: int) -> None:
        function = module.program.functions[index]
        scalars, references = function.banks
        self.index = index
        self.template: Frame = [None] * (2 + scalars + references)
        self.function_slots: list[tuple[int, int]] = []
        slots: dict[Arg, int] = {Arg(bytecode.VM_STATE): CALL_SLOT}

        def slot(arg: Arg) -> int:
            if arg.kind <= bytecode.REFERENCE:
                return 2 + arg.value + scalars * arg.kind
            if arg not in slots:
                slots[arg] = len(self.template)
                if arg.kind == bytecode.FUNCTION:
                    self.function_slots.append((slots[arg], arg.value))
                value = module.constants.value(arg.value) if arg.kind == bytecode.CONSTANT else arg.value
                self.template.append(None if arg.kind == bytecode.NOTHING else value)
            return slots[arg]

        self.parameters = [slot(each) for each in bytecode.parameter_registers(function.signature.parameters)]
        self.steps: list[Step] = []
        self.transfers: dict[int, tuple[int | None, Callable[[Frame], Sequence[Any]], int]] = {}
        for position, (op, result, args, target, _) in enumerate(module.code[index]):
            destination = slot(result) if result.is_register else DISCARD_SLOT
            operands = [slot(each) for each in args[op is CALL :]]
            callee = args[0].value if op is CALL else None
            if callee is not None and module.instrument:
                step = steps.applying(_observed(callee), destination, [CALL_SLOT, *operands], position + 1)
            elif callee is not None and callee not in module.code:
                step = steps.applying(module.callable(callee), destination, operands, position + 1)
            elif op is CALL or op is RET:
                self.transfers[position] = (callee, steps.getter(operands), destination)
                step = _giving(~position)
            else:
                step = steps.step_for(op, destination, operands, position + 1, target)
            self.steps.append(step)

    def enter(self, call: "Invocation", args: Sequence[object]) -> Frame:
        frame = self.template.copy()
        frame[CALL_SLOT] = call
        for slot, value in zip(self.parameters, args, strict=True):
            frame[slot] = value
        # Made for each call, since keeping them would tie the module into a cycle and delay its release.
        for slot, function in self.function_slots:
            frame[slot] = Closure(call.module, function)
        return frame


class Invocation:
    """One call from the host. It is what the bytecode knows as the VM's state."""

    __slots__ = ("globals", "module")

    def __init__(self, module: LoadedModule, variables: list[object]) -> None:
        self.module = module
        self.globals = variables

    def invoke(self, index: int, args: Sequence[object]) -> object:
        """Calls any function, with arguments that the verifier has not seen."""
        function = self.module.program.functions[index]
        signature = function.signature
        try:
            if not signature.accepts(len(args)):
                raise InputError(f"it {signature.count_mismatch(len(args))}")
            types = signature.expand(len(args))
            args = [CONVERSIONS[t](arg) if t in CONVERSIONS else arg for t, arg in zip(types, args, strict=True)]
        except Error as error:
            raise InputError(error.cause, where=f"function {function.name!r}") from None
        try:
            return self.run(index, args) if function.kind == "bytecode" else self.module.callable(index)(*args)
        except RecursionError:
            raise RunError(_RECURSION) from None

    def run(self, index: int, args: Sequence[object]) -> object:
        routine = self.module.routine(index)
        frame = routine.enter(self, args)
        code = routine.steps
        callers: list[tuple[Routine, int, Frame]] = []
        position = 0
        try:
            while True:
                while position >= 0:
                    position = code[position](frame)
                position = ~position
                callee, operands, _ = routine.transfers[position]
                if callee is not None:
                    if len(callers) >= MAX_DEPTH:
                        raise RecursionError
                    inner = self.module.routine(callee)
                    callers.append((routine, position, frame))
                    routine, position, frame = inner, 0, inner.enter(self, operands(frame))
                elif callers:
                    routine, position, outer = callers.pop()
                    outer[routine.transfers[position][2]] = operands(frame)[0]
                    outer[DISCARD_SLOT] = None
                    position, frame = position + 1, outer
                else:
                    return operands(frame)[0]
                code = routine.steps
        except Exception as error:
            stack = [(routine.index, position), *((each.index, at) for each, at, _ in reversed(callers))]
            explained = self._explain(error, stack)
            if explained is error:
                raise
            raise explained from None if isinstance(error, RecursionError) else error

    def _explain(self, error: Exception, stack: list[tuple[int, int]]) -> Error:
        program = self.module.program
        function, position = stack[0]
        if isinstance(error, RecursionError):
            error = RunError(_RECURSION)
        elif not isinstance(error, Error):
            failed = self.module.code[function][position]
            name = program.functions[failed.args[0].value].name if failed.op is CALL else failed.op.name
            error = RunError(f"{name} raised {type(error).__name__}: {error}")
        assert isinstance(error, Error)
        error.where = error.where or "".join(program.location(function, position)[:1])
        lines = []
        for function, position in stack[:_SHOWN_FRAMES]:
            lines += [f"in {name!r}, inlined" for name in program.location(function, position)[1:]]
            lines.append(f"in {program.functions[function].name!r}, instruction {position}")
        lines += [f"and {len(stack) - _SHOWN_FRAMES} more"] * (len(stack) > _SHOWN_FRAMES)
        if error.cause.count("\n  in ") < _SHOWN_FRAMES:  # a closure or the host may have entered the VM again
            error.cause += "".join(f"\n  {line}" for line in lines)
        return error


def _giving(position: int) -> Step:
    return lambda frame: position


def _observed(index: int) -> Callable[..., object]:
    def observe(call: Invocation, *args: object) -> object:
        hook = call.module.instrument
        declared = call.module.program.functions[index]
        name, signature = declared.name, declared.signature
        function = Closure(call.module, index)
        if hook and hook(function, name, True, None, *args):
            if signature.result in CONVERSIONS:
                raise RunError(f"the call of {name!r} cannot be skipped, since its result must be {signature.result}")
            return None
        result = call.invoke(index, args)
        if hook:
            hook(function, name, False, result, *args)
        return result

    return observe
