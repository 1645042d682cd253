"""A module that is ready to run: verified, with its imports, its variant and its constants in place."""

import itertools
import operator
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Final

from castiron.errors import LoadError, RunError
from castiron.format import bytecode
from castiron.format.abi import Space
from castiron.format.container import Container
from castiron.format.signatures import BUILTIN_PREFIX, TENSOR
from castiron.format.tables import damaged
from castiron.format.variants import StoredCommandList
from castiron.runtime.builtins import IMPLEMENTATIONS, on_host
from castiron.runtime.constants import Constants
from castiron.runtime.device import CpuCode, Executable, Memory, choose_cpu_variant, open_accelerator
from castiron.runtime.interpreter import Call, Routine
from castiron.runtime.keywords import passing_keywords
from castiron.runtime.recycling import RecyclingMemory
from castiron.runtime.steps import CONVERSIONS

_MASK: Final = 2**64 - 1


class LinkedModule:
    """Nothing that it holds refers back to it, so dropping the last reference frees its memory at once."""

    def __init__(
        self,
        container: Container,
        imports: Mapping[str, Callable[..., object]] | None,
        imports_option: str,
        *,
        threads: int | None,
        device: str,
        seed: int | None,
        constants: str,
        verify: bool,
    ) -> None:
        if not isinstance(imports, Mapping | None):
            raise LoadError(f"{imports_option} must be a dict from names to functions, not {type(imports).__name__}")
        threads, self._seed = _optional_integer("threads", threads), _optional_integer("seed", seed)
        self.program = program = container.program
        self.instrument: Callable[..., object] | None = None
        self.memory: Memory = RecyclingMemory()
        self.target: str | None = None
        self.executable: Executable | None = None
        self.command_lists: dict[int, StoredCommandList] = {}
        self.on_cpu = device == "cpu"
        self._callables = self._link_imports(imports or {}, imports_option)
        if not self.on_cpu:
            self.memory, variant, self.executable = open_accelerator(container, device)
        else:
            variant = choose_cpu_variant(program.variants) if program.variants else None
        if variant:
            self.target = variant.target
            self.command_lists = variant.command_lists(program.functions)
            self.executable = self.executable or CpuCode(container, variant, threads)
        elif any(each.kind == "native" for each in program.functions):
            raise damaged("it has native functions, and no code for them")
        self.code = self._verify_reachable()
        self.constants = Constants(container, self.memory, constants, threads=threads, verify=verify)
        self._routines: dict[int, Routine] = {}
        self._draws = itertools.count(1)

    def routine(self, index: int) -> Routine:
        # Two threads may both link a function, which does no harm and needs no lock that a fork could strand.
        if index not in self._routines:
            self._routines[index] = Routine(self, index)
        return self._routines[index]

    def callable(self, index: int) -> Callable[..., Any]:
        """An import or a native function."""
        if index not in self._callables:
            self._callables[index] = self._prepare(index)
        return self._callables[index]

    def set_instrument(self, hook: Callable[..., object] | None) -> None:
        self.instrument = hook if hook is None or self.on_cpu else _taking_arrays(hook)
        self._routines = {}

    def next_seed(self, default: int | None = None) -> int:
        seed = default if self._seed is None else self._seed
        if seed is None:
            return int.from_bytes(os.urandom(8)) >> 1  # so that forked workers differ too
        # SplitMix64
        bits = (seed + next(self._draws) * 0x9E3779B97F4A7C15) & _MASK
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
        return (bits ^ bits >> 31) >> 1

    def _link_imports(self, imports: Mapping[str, Callable[..., object]], option: str) -> dict[int, Callable[..., Any]]:
        linked: dict[int, Callable[..., Any]] = {}
        missing = []
        has_keywords = any(each.name == BUILTIN_PREFIX + "make_keywords" for each in self.program.functions)
        for index, each in enumerate(self.program.functions):
            if each.kind != "import":
                continue
            name = each.name
            if name in IMPLEMENTATIONS:
                linked[index] = IMPLEMENTATIONS[name]
            elif name not in imports:
                missing.append(name)
            elif not callable(imports[name]):
                raise LoadError(f"{option} gives {name!r} a {type(imports[name]).__name__}, which cannot be called")
            else:
                function = passing_keywords(imports[name]) if has_keywords else imports[name]
                function = function if self.on_cpu else _taking_arrays(function)
                linked[index] = _converting(function, CONVERSIONS.get(each.signature.result))
        if missing:
            fix = f"pass {option}={{{', '.join(f'{name!r}: function' for name in missing[:3])}}}"
            if any(name.startswith(BUILTIN_PREFIX) for name in missing):
                fix += ", or check the builtin's name"
            raise LoadError(f"the module imports {', '.join(map(repr, missing))}, which the host must supply", fix=fix)
        return linked

    def _verify_reachable(self) -> dict[int, list[bytecode.Instruction]]:
        """Leaves out what only other variants need."""
        program = self.program
        pending = [each.function for each in program.exports.values()]
        pending += [each.sizes for each in self.command_lists.values()]
        code: dict[int, list[bytecode.Instruction]] = {}
        for index in pending:  # which grows
            if index not in code and program.functions[index].kind == "bytecode":
                code[index] = program.code(index)
                pending += {arg.value for each in code[index] for arg in each.args if arg.kind == bytecode.FUNCTION}
        return code

    def _prepare(self, index: int) -> Callable[..., None]:
        assert self.executable is not None
        commands, program, module = self.command_lists[index], self.program, weakref.proxy(self)

        def sizes(*integers: int) -> tuple[int, ...]:
            values = Call(module, [None] * len(program.globals)).run(commands.sizes, integers)
            if not isinstance(values, tuple) or len(values) < commands.size_count:
                name = program.functions[commands.sizes].name
                raise RunError(f"{name!r} must return a tuple of {commands.size_count} sizes")
            return values

        def on_fault(command: int, status: int) -> Exception:
            source, faults = commands.commands[command, 3:].tolist()
            unlisted = (program.pools.text(source), f"a kernel failed with status {status}")
            where, cause = dict(enumerate(program.pools.pairs(faults), 1)).get(status, unlisted)
            return RunError(cause, where=where, fix="check the input values that reach this node")

        space, ordinal = commands.operands.T[:2]
        self.constants.wait_for(ordinal[space == Space.CONSTANT.value])
        tensor_count = program.functions[index].signature.parameters.count(TENSOR)
        return self.executable.prepare(commands, self.constants.addresses, tensor_count, sizes, on_fault)


def _taking_arrays(function: Callable[..., object]) -> Callable[..., object]:
    return lambda *args: function(*map(on_host, args))


def _converting(function: Callable[..., object], convert: Callable[[Any], object] | None) -> Callable[..., object]:
    return function if convert is None else lambda *args: convert(function(*args))


def _optional_integer(name: str, value: int | None) -> int | None:
    try:
        return None if value is None else operator.index(value)
    except TypeError:
        raise LoadError(f"{name} must be an integer or None, not {value!r}") from None
