"""Works out which outputs and inputs the `state` option pairs up, and what the model tells of their values."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from castiron.compiler import symbolic
from castiron.compiler.host.plan import BindShape, Export, Port, Require
from castiron.compiler.symbolic import Expr, Symbol
from castiron.errors import CompileError
from castiron.format import notes
from castiron.format.dtypes import MAP_KEYS, DType
from castiron.format.program import START


def targets_of(output: str, state: Mapping[str, str]) -> set[str]:
    """The inputs that the option sends an output to."""
    return {name for pair in _pairs(state) if (name := _target(output, *pair)) is not None}


def carried_values(exports: Sequence[Export], state: Mapping[str, str]) -> dict[str, str]:
    """The input that each matching output becomes in the next call."""
    carried: dict[str, str] = {}
    outputs = list(dict.fromkeys(port.name for export in exports for port in export.outputs))
    inputs = list(dict.fromkeys(port.name for export in exports for port in export.inputs))
    for pattern, template in _pairs(state):
        where = f"state {pattern!r}: {template!r}"
        matches = {output: name for output in outputs if (name := _target(output, pattern, template)) is not None}
        if not matches:
            raise CompileError("it matches no output", where=where, fix=f"the outputs are {_some(outputs)}")
        for output, name in matches.items():
            if name not in inputs:
                fix = f"the inputs are {_some(inputs)}"
                raise CompileError(f"output {output!r} has no input {name!r} to go to", where=where, fix=fix)
            if carried.setdefault(output, name) != name:
                raise CompileError(f"output {output!r} already goes to {carried[output]!r}", where=where)
    _check_ports(exports, carried)
    return carried


def with_known_state(exports: Sequence[Export], carried: Mapping[str, str]) -> list[Export]:
    """Gives the state's ports the sizes that the models demand of them, and notes the values that none advances."""
    names = set(carried.values())
    targets = [{carried.get(port.name) for port in export.outputs} for export in exports]
    advanced = {p.name for export, own in zip(exports, targets, strict=True) for p in export.inputs if p.name in own}
    open_sizes = [_OpenSizes(export, names) for export in exports]
    sizes = [each.fixed() for each in open_sizes]
    numbers = {place: size for each in sizes for place, size in each.items() if isinstance(size, int)}

    def known(export: Export, fixed: Mapping[tuple[str, int], int | str], starts: Mapping[str, str]) -> Export:
        def port_with_sizes(port: Port) -> Port:
            shape = port.shape and tuple(fixed.get((port.name, axis), size) for axis, size in enumerate(port.shape))
            return replace(port, shape=shape)

        kept = {notes.KEPT + port.name: "" for port in export.inputs if port.name in names - advanced}
        return replace(
            export, inputs=tuple(map(port_with_sizes, export.inputs)), metadata={**export.metadata, **kept, **starts}
        )

    return [
        known(export, numbers | own, each.starts())
        for export, own, each in zip(exports, sizes, open_sizes, strict=True)
    ]


class _OpenSizes:
    """The sizes that only an export's state has, and the checks that every call makes of them."""

    def __init__(self, export: Export, state: Collection[str]) -> None:
        ports, steps = dict(zip(export.parameters, export.inputs, strict=True)), export.body.steps
        fed = {size for port in export.inputs if port.name not in state for size in port.shape or ()}
        self._checks = [each for each in steps if isinstance(each, Require)]
        self._fed: dict[Expr, str] = {}
        self._names: dict[Symbol, str] = {}
        self._places: dict[Symbol, list[tuple[str, int]]] = {}
        for step in (each for each in steps if isinstance(each, BindShape) and each.tensor in ports):
            port = ports[step.tensor]
            for axis, (symbol, name) in enumerate(zip(step.symbols, port.shape or (), strict=False)):
                if symbol and isinstance(name, str) and name in fed:
                    self._fed[symbol.expr] = name
                elif symbol and isinstance(name, str):
                    self._names[symbol] = name
                    alike = ((p.name, a) for p in export.inputs for a, size in enumerate(p.shape or ()) if size == name)
                    self._places[symbol] = list(alike)
                elif symbol and port.name in state:
                    self._places[symbol] = [(port.name, axis)]
        pairs = ((each.condition, each.values) for each in self._checks if len(each.values) == 2)
        zeros = [a - b for condition, (a, b) in pairs if condition == symbolic.equal(a, b)]
        self._solved: dict[Symbol, Expr] = {}
        while found := self._solution([each.substitute(self._solved) for each in zeros]):
            self._solved |= found

    def _solution(self, zeros: Sequence[Expr]) -> dict[Symbol, Expr]:
        """One open size with the positive number, or the input's dimension, that makes one of the expressions zero."""
        for zero in zeros:
            for symbol in (each for each in self._places if each in zero.symbols):
                if line := zero.linear_in(symbol):
                    size = -line[0] // line[1]
                    if (size in self._fed or (size.constant or 0) > 0) and zero.substitute({symbol: size}) == 0:
                        return {symbol: size}
        return {}

    def fixed(self) -> dict[tuple[str, int], int | str]:
        """For each value's axis that must be a number, or a dimension of the inputs."""
        sizes = {symbol: self._fed.get(size) or int(size) for symbol, size in self._solved.items()}
        return {place: size for symbol, size in sizes.items() for place in self._places[symbol]}

    def starts(self) -> dict[str, str]:
        """Notes for the dimensions that have a choice, as in a broadcast, but cannot be 0."""
        starts: dict[str, str] = {}
        for symbol, name in self._names.items():
            checks = [each for each in self._checks if symbol in each.condition.symbols and symbol not in self._solved]
            conditions = [each.condition.substitute(self._solved) for each in checks]
            numbers = [size for each in checks for size in each.values if (size.constant or 0) > 0]
            for size in (*numbers, *self._fed):
                # Beside an input's size of 0 or 1, an empty axis may pass a check that it fails otherwise.
                empty = {symbol: symbolic.ZERO} | dict.fromkeys(size.symbols, symbolic.expr(symbolic.LONGEST_AXIS))
                fails_if_empty = any(each.substitute(empty) == 0 for each in conditions)
                if fails_if_empty and all(each.substitute({symbol: size}) == 1 for each in conditions):
                    starts.setdefault(START + name, self._fed.get(size) or str(size))
        return starts


def _pairs(state: Mapping[str, str]) -> list[tuple[str, str]]:
    if not (isinstance(state, Mapping) and all(isinstance(name, str) for pair in state.items() for name in pair)):
        fix = 'write it as in {"present.*": "past_key_values.*"}'
        raise CompileError("it must be a dict from outputs' names to inputs' names", where="state", fix=fix)
    for pattern, template in state.items():
        if pattern.count("*") != template.count("*"):
            where = f"state {pattern!r}: {template!r}"
            raise CompileError("the two sides have different numbers of *", where=where, fix="give each the same")
    return list(state.items())


def _target(output: str, pattern: str, template: str) -> str | None:
    match = re.fullmatch("(.*)".join(map(re.escape, pattern.split("*"))), output, re.DOTALL)
    if match is None:
        return None
    return "".join(a + b for a, b in zip(template.split("*"), (*match.groups(), ""), strict=True))


def _check_ports(exports: Sequence[Export], carried: Mapping[str, str]) -> None:
    ports: dict[str, list[Port]] = {name: [] for name in carried.values()}
    for export in exports:
        stored = [port for port in export.outputs if port.name in carried]
        targets = [carried[port.name] for port in stored]
        for port, target in zip(stored, targets, strict=True):
            if targets.count(target) > 1:
                raise CompileError(f"several outputs go to input {target!r}", where="state", fix="keep only one")
            ports[target].append(port)
        for port in export.inputs:
            if port.name in ports:
                ports[port.name].append(port)
    for first, *others in ports.values():
        if first.dtype is DType.string or not MAP_KEYS.keys().isdisjoint(first.containers):
            raise CompileError(f"{first.name!r} holds strings or maps", where="state", fix="pass it in with each call")
        for other in others:
            if not _compatible(first, other):
                found = " and ".join(
                    f"{each.name!r} is {each.dtype}{list(each.shape or ())}" for each in (first, other)
                )
                raise CompileError(found, where="state", fix="pair only values of the same type and shape")


def _compatible(a: Port, b: Port) -> bool:
    if a.dtype != b.dtype or a.containers.count("sequence") != b.containers.count("sequence"):
        return False
    if a.shape is None or b.shape is None:
        return True
    return len(a.shape) == len(b.shape) and all(
        x == y for x, y in zip(a.shape, b.shape, strict=True) if isinstance(x, int) and isinstance(y, int)
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)
