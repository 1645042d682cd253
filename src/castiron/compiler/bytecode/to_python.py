"""Writes the Python script that tells a builder the same program again."""

import math
import struct
from collections.abc import Iterator
from typing import Final

from castiron.compiler.bytecode.constants import Spool, SpooledTensor
from castiron.compiler.bytecode.declarations import Declaration, Options, Source
from castiron.compiler.bytecode.packing import BufferLimits
from castiron.compiler.bytecode.selection import TYPED_BUILTINS
from castiron.format import bytecode
from castiron.format.bytecode import VOID, Arg, Instruction
from castiron.format.dtypes import DType
from castiron.format.native import Operand, Space, Variant
from castiron.format.opcodes import CALL, JUMP, JUMP_UNLESS, RET
from castiron.format.program import Port
from castiron.format.signatures import BUILTINS

_BUILTIN_NAMES: Final = {op: name for name, op in TYPED_BUILTINS.items()}


def as_python(source: Source, options: Options) -> str:
    return "".join(f"{line}\n" for line in _lines(source, options))


def _lines(source: Source, options: Options) -> Iterator[str]:
    yield from ("import numpy as np", "", "import castiron", "from castiron.format.dtypes import DType")
    if source.variants:
        yield "from castiron.format.native import Command, CommandList, EntryPoint, Fault, Operand, Space, Variant"
    if any(each.reflection for each in source.functions):
        yield "from castiron.format.program import Port"
    yield from ("", "ib = castiron.ExecBuilder()")
    for index, value in enumerate(source.pool.values):
        tensor = next(_tensors(value), None)
        placement = f", {tensor.scope!r}, source={tensor.source!r}" if tensor else ""
        yield f"c{index} = ib.convert_constant({_value(value, source.pool.spool)}{placement})"
    for index, each in enumerate(source.globals):
        yield f"g{index} = ib.declare_global({each.name!r}{f', c{each.initial}' * (each.initial >= 0)})"
    for function in source.functions:
        yield _declaration(function)
    for function in source.functions:
        yield from _definition(function, source)
    for variant in source.variants:
        yield from _variant(variant)
    limits = f", limits=castiron.{options.limits!r}" * (options.limits != BufferLimits())
    yield f"module = ib.get(optimize={options.optimize!r}, strip={options.strip!r}{limits})"


def _tensors(value: object) -> Iterator[SpooledTensor]:
    if isinstance(value, SpooledTensor):
        yield value
    elif isinstance(value, tuple):
        for each in value:
            yield from _tensors(each)


def _value(value: object, spool: Spool) -> str:
    if isinstance(value, SpooledTensor):
        data = b"".join(spool.chunks(value.content)).hex()
        return f"np.frombuffer(bytes.fromhex({data!r}), DType.{value.dtype}.numpy).reshape({value.shape})"
    if isinstance(value, tuple):
        return f"({''.join(f'{_value(each, spool)}, ' for each in value).rstrip()})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"np.frombuffer({struct.pack('<d', value)!r}, '<f8').item()"
    if isinstance(value, int) and value.bit_length() > 64:
        return hex(value)
    return f"DType.{value}" if isinstance(value, DType) else repr(value)


def _declaration(function: Declaration) -> str:
    if function.kind is None or function.name in BUILTINS:
        return f"ib.f({function.name!r})"
    types = ""
    if signature := function.signature:
        types = f", param_types={list(signature.parameters)}" * (not signature.rest)
        types += f", result_type={signature.result!r}"
    return f"ib.declare_function({function.name!r}, {function.kind!r}{types})"


def _definition(function: Declaration, source: Source) -> Iterator[str]:
    if not function.body:
        return
    body = function.body.renumbered()
    names = f", param_names={list(function.parameter_names)}" * bool(function.parameter_names)
    export = ", export=False" * (not function.export)
    yield f"with ib.function({function.name!r}, num_inputs={len(body.parameters)}{names}{export}):"
    location: bytecode.Location = ()
    for index, instruction in enumerate(body.code):
        if instruction.location and instruction.location != location:
            yield f"    with ib.location({instruction.location[0]!r}):"
        location = instruction.location
        yield " " * (8 if location else 4) + _instruction(instruction, index, source)
    if reflection := function.reflection:
        inputs, outputs = (", ".join(map(_port, ports)) for ports in (reflection.inputs, reflection.outputs))
        yield f"ib.reflect({function.name!r}, [{inputs}], [{outputs}], {reflection.attributes!r})"


def _instruction(instruction: Instruction, index: int, source: Source) -> str:
    op, result, args, target, _ = instruction
    operands = [_arg(each, source) for each in args]
    if op is RET:
        return f"ib.emit_ret({operands[0]})"
    if target is not None:
        return f"ib.{ {JUMP: 'emit_goto', JUMP_UNLESS: 'emit_if'}[op] }({', '.join([*operands, str(target - index)])})"
    name, operands = (
        (source.functions[args[0].value].name, operands[1:]) if op is CALL else (_BUILTIN_NAMES[op], operands)
    )
    return f"ib.emit_call({name!r}, [{', '.join(operands)}]{f', dst={_arg(result, source)}' * (result != VOID)})"


def _arg(arg: Arg, source: Source) -> str:
    if arg.kind == bytecode.FUNCTION:
        return f"ib.f({source.functions[arg.value].name!r})"
    return ("", "ib.r({})", "ib.imm({})", "c{}", "", "g{}", "ib.vm_state()", "ib.void_arg()")[arg.kind].format(
        arg.value
    )


def _port(port: Port) -> str:
    initializer = f"c{port.initializer}.value" if port.initializer >= 0 else -1
    return (
        f"Port({port.name!r}, DType.{port.element}, {port.shape!r}, {port.containers!r}, {initializer}, {port.state})"
    )


def _variant(variant: Variant) -> Iterator[str]:
    yield "lists = ("
    for commands in variant.command_lists:
        yield f"    CommandList({commands.function!r}, {commands.sizes!r}, {_operand(commands.arena)}, ("
        for each in commands.commands:
            operands = "".join(f"{_operand(operand)}, " for operand in each.operands)
            tail = f"{each.faults}, {each.source!r}"
            yield f"        Command({each.entry}, {_operand(each.tasks)}, ({operands}), {tail}),"
        yield "    )),"
    yield ")"
    yield f"code = bytes.fromhex({variant.executable.hex()!r})"
    head = f"{variant.target!r}, {variant.features!r}"
    yield f"ib.add_variant(Variant({head}, code, {variant.entry_points!r}, {variant.scratch}, lists))"


def _operand(operand: Operand) -> str:
    ordinal = f"c{operand.ordinal}.value" if operand.space == Space.CONSTANT else operand.ordinal
    return f"Operand(Space.{operand.space.name}, {ordinal}, {operand.size}, {operand.offset})"
