"""One set of a model's globals."""

import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NoReturn

from castiron.errors import InputError
from castiron.format.program import Program
from castiron.runtime import inputs
from castiron.runtime.export import UNSET, ModelExport, initial_globals, open_size, state_ports, zeros
from castiron.runtime.interpreter.builtins import clone
from castiron.runtime.linked import LinkedModule


class State(Mapping[str, Any]):
    """The values that a model carries from call to call, by their inputs' names. Reading one gives a copy."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init__(self, program: Program, variables: list[object]) -> None:
        self._program = program
        self._ports = state_ports(program)
        # A call replaces this list and never writes into its arrays, so copies of a state can share them.
        self._variables = variables
        self._turn = threading.RLock()
        _STATES.add(self)

    def __getitem__(self, name: str) -> Any:
        port, variables = self._ports[name], self._variables
        if variables[port.state] is not UNSET:
            return clone(variables[port.state])
        ports = self._ports.values()
        return zeros(self._program, port, inputs.match_shapes(ports, [variables[each.state] for each in ports]))

    def __contains__(self, name: object) -> bool:
        return name in self._ports

    def __iter__(self) -> Iterator[str]:
        return iter(self._ports)

    def __len__(self) -> int:
        return len(self._ports)

    def copy(self) -> "State":
        """A state that goes its own way from here. It takes no time or memory to speak of."""
        return State(self._program, self._variables)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "State":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        fix = "pickle dict(state), and give that to model.new_state()"
        raise InputError("a state belongs to one loaded model, so it cannot be pickled", fix=fix)

    def _advance(self, module: LinkedModule, export: ModelExport, args: Sequence[object]) -> tuple[object, ...]:
        if module.program is not self._program:
            raise InputError("the state belongs to another model", fix="use model.new_state(dict(state))")
        with self._turn:
            variables = self._variables.copy()
            results = export.call(module, args, variables)
            self._variables = variables
        return results


def new_state(module: LinkedModule, values: Mapping[str, object]) -> State:
    if not isinstance(values, Mapping):
        raise InputError(f"a state's first values must be a dict of arrays by name, not {type(values).__name__}")
    ports = state_ports(module.program)
    variables = initial_globals(module)
    for name, value in values.items():
        if name not in ports:
            fix = f"the state's values are {list(ports)}" if ports else "compile the model with `state`"
            raise InputError(f"the state has no value {name!r}", fix=fix)
        variables[ports[name].state] = clone(inputs.convert(ports[name], value))
    inputs.match_shapes(ports.values(), [variables[port.state] for port in ports.values()])
    for port in ports.values():
        if variables[port.state] is UNSET and (port.shape is None or None in port.shape):
            raise open_size(port, "a size")
    return State(module.program, variables)


def _renew_locks() -> None:
    """The thread that held one did not come along, and its call never committed."""
    for state in _STATES:
        state._turn = threading.RLock()


_STATES: Final[weakref.WeakSet[State]] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
