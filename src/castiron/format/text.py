"""A program as text, and as plain data."""

from collections.abc import Iterator
from typing import Any

from castiron.format import bytecode
from castiron.format.bytecode import VOID, Arg, Instruction
from castiron.format.dtypes import DType
from castiron.format.liveness import Liveness, step_back
from castiron.format.program import Port, Program, TensorIndex
from castiron.format.tables import SCOPES
from castiron.format.variants import StoredVariant


def printable(text: str) -> str:
    """Names come from the model, so they may hold anything, a terminal's control codes included."""
    return text if text.isprintable() else repr(text)


def as_text(program: Program, *, annotated: bool = False) -> str:
    return "".join(f"{line.rstrip()}\n" for line in _lines(program, annotated))


def as_data(program: Program) -> dict[str, Any]:
    """What json can write."""
    return {
        "versions": {part: str(version) for part, version in program.versions.items()},
        "types": program.types,
        "exports": [
            {
                "name": export.name,
                "inputs": None if export.inputs is None else [_port_data(port) for port in export.inputs],
                "outputs": [_port_data(port) for port in export.outputs],
                "metadata": dict(export.attributes),
            }
            for export in program.exports.values()
        ],
        "globals": [each.name for each in program.globals],
        "constants": [_constant(program, each) for each in program.constants],
        "tensors": [
            vars(tensor) | {"dtype": tensor.dtype.name}
            for tensor in map(program.tensor, range(len(program.tables["tensors"])))
        ],
        "functions": [
            {
                "name": function.name,
                "kind": function.kind,
                "signature": str(function.signature),
                "convention": function.signature.convention,
                "scalar_registers": function.banks[0],
                "reference_registers": function.banks[1],
                "code": [_instruction(program, each) for each in program.code(index)] if function.words else [],
            }
            for index, function in enumerate(program.functions)
        ],
        "variants": [
            {"target": each.target, "features": list(each.features), "kernels": len(each.entry_points)}
            for each in program.variants
        ],
    }


def _port_data(port: Port) -> dict[str, Any]:
    return {
        "name": port.name,
        "dtype": port.element.name,
        "shape": None if port.shape is None else list(port.shape),
        "containers": list(port.containers),
        "has_default": port.initializer >= 0,
        "state": port.state >= 0,
    }


def _lines(program: Program, annotated: bool) -> Iterator[str]:
    yield "module " + ", ".join(f"{part} {version}" for part, version in program.versions.items())
    for index, value in enumerate(program.constants):
        yield f"constant c{index} = {_constant(program, value)}"
    for index, each in enumerate(program.globals):
        yield f"global g{index} {printable(each.name)}" + f" = c{each.initial}" * (each.initial >= 0)
    for function in program.functions:
        if function.kind != "bytecode":
            yield f"{function.kind} @{printable(function.name)}{function.signature}"
    for index, function in enumerate(program.functions):
        if function.kind == "bytecode":
            yield ""
            yield from _function(program, index, annotated)
    for variant in program.variants:
        yield ""
        yield from _variant(program, variant)


def _function(program: Program, index: int, annotated: bool) -> Iterator[str]:
    function = program.functions[index]
    export = next((each for each in program.exports.values() if each.function == index), None)
    names = program.pools.texts(function.parameter_names)
    types = function.signature.parameters
    parameters = [
        " ".join([_arg(program, register), *map(printable, names[n : n + 1])]) + f": {types[n]}"
        for n, register in enumerate(bytecode.parameter_registers(types))
    ]
    head = f"@{printable(function.name)}({', '.join(parameters)}) -> {function.signature.result}"
    yield f"{'export' if export else 'internal'} {head}"
    if export:
        for port in export.inputs or ():
            yield f"  {'state' if port.state >= 0 else 'input'} {printable(port.name)}: {printable(port.type)}"
        for port in export.outputs:
            yield f"  output {printable(port.name)}: {printable(port.type)}"
    code = program.code(index)
    notes = {}
    if annotated:
        scalars, references = function.banks
        yield f"  ; convention {function.signature.convention}, registers: {scalars} scalar, {references} reference"
        liveness = Liveness(code)
        for start, block in liveness.blocks.items():
            live = set(liveness.after[start])
            for position in reversed(block):
                notes[position] = f"; live: {' '.join(_arg(program, each) for each in sorted(live)) or '-'}"
                step_back(live, code[position])
                if origin := " in ".join(printable(each) for each in program.location(index, position) if each):
                    notes[position] += f"; from {origin}"
    for position, instruction in enumerate(code):
        yield f"{position:5}  {_instruction(program, instruction):59} {notes.get(position, '')}"


def _variant(program: Program, variant: StoredVariant) -> Iterator[str]:
    yield f"variant {printable(variant.target)} needs {printable(' '.join(variant.features))}"
    for index, commands in variant.command_lists(program.functions).items():
        native, sizes = (printable(program.functions[each].name) for each in (index, commands.sizes))
        yield f"  commands of @{native}, sized by @{sizes}"
        for position, (entry, source) in enumerate(commands.commands[["entry", "source"]].tolist()):
            name = program.pools.text(int(variant.entry_points["name"][entry])) or f"#{entry}"
            yield f"{position:5}  {printable(name):24} {printable(program.pools.text(source))}"


def _instruction(program: Program, instruction: Instruction) -> str:
    op, result, args, target, _ = instruction
    operands = [_arg(program, each) for each in args] + [f"-> {target}"] * (target is not None)
    return f"{_arg(program, result)} = " * (result != VOID) + f"{op.name} {', '.join(operands)}".rstrip()


def _arg(program: Program, arg: Arg) -> str:
    if arg.kind == bytecode.FUNCTION:
        return "@" + printable(program.functions[arg.value].name)
    return ("i{}", "r{}", "{}", "c{}", "", "g{}", "vm", "void")[arg.kind].format(arg.value)


def _constant(program: Program, value: object) -> str:
    if isinstance(value, TensorIndex):
        tensor = program.tensor(value.row)
        text = f"{tensor.dtype}{list(tensor.shape)}"
        if tensor.segment >= 0:
            scope = next(
                name for name, kind in SCOPES.items() if kind == program.tables["segments"]["kind"][tensor.segment]
            )
            text += f" in {scope} segment {tensor.segment} at {tensor.offset}"
        return text + f" from {printable(tensor.source)}" * bool(tensor.source)
    if isinstance(value, tuple):
        return f"({', '.join(_constant(program, each) for each in value)}{',' * (len(value) == 1)})"
    if isinstance(value, int) and value.bit_length() > 64:
        return hex(value)  # Python limits the length of decimal text
    return value.name if isinstance(value, DType) else repr(value)
