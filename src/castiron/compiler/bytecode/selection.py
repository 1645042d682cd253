"""Gives the builder's untyped calls their types: picks opcodes and banks, and inserts conversions."""

import itertools
from collections import defaultdict
from dataclasses import replace
from typing import Final

from castiron.compiler.bytecode.code import DO_NOT_OPTIMIZE, PSEUDO_INSTRUCTIONS, Body
from castiron.format.bytecode import REFERENCE, SCALAR, VOID, Arg, Instruction, InvalidCode
from castiron.format.opcodes import CALL, JUMP, JUMP_UNLESS, MOVE, NOP, OPCODES, OPS, RELEASE, RET
from castiron.format.signatures import ANY, BUILTIN_PREFIX, INT, TENSOR
from castiron.format.verifier import Declarations, verify

TYPED_BUILTINS: Final = {
    BUILTIN_PREFIX + ("copy" if op is MOVE else op.name): op
    for op in (*OPCODES, *PSEUDO_INSTRUCTIONS, DO_NOT_OPTIMIZE)
    if op not in (NOP, RELEASE, JUMP, JUMP_UNLESS, CALL, RET)
}
"""The names under which the builder's users call instructions."""

_CONVERSIONS: Final = {INT: OPS["to_int"], TENSOR: OPS["to_tensor"]}


def select_instructions(body: Body, scope: Declarations) -> Body:
    """The result is verified, and an InvalidCode counts instructions as they were emitted."""
    types = _register_types(body, scope)
    fresh = itertools.count(max(body.banks()))

    def register(number: int, of_type: str) -> Arg:
        return Arg(SCALAR if of_type == INT else REFERENCE, number)

    def banked(arg: Arg) -> Arg:
        return register(arg.value, types.get(arg, ANY)) if arg.is_register else arg

    code: list[Instruction] = []
    parameters = []
    for parameter, declared in zip(body.parameters, body.signature.parameters, strict=True):
        parameters.append(register(parameter.value, declared))
        if parameters[-1] != banked(parameter):  # an integer whose register later takes something else
            code.append(Instruction(MOVE, banked(parameter), (parameters[-1],)))
    origins = [0] * len(code)
    starts = []
    for index, instruction in enumerate(body.code):
        starts.append(len(code))
        args = []
        for arg, wanted in zip(instruction.args, _wanted(instruction, body, scope), strict=True):
            found = types.get(arg, ANY) if arg.is_register else scope.type_of(arg)
            conversion = _CONVERSIONS.get(wanted) if found == ANY else None
            if instruction.op is JUMP_UNLESS and found != INT:
                conversion = OPS["truth"]
            if conversion:
                args.append(register(next(fresh), wanted))
                code.append(Instruction(conversion, args[-1], (banked(arg),), None, instruction.location))
            else:
                args.append(banked(arg))
        code.append(instruction._replace(result=banked(instruction.result), args=tuple(args)))
        origins += [index] * (len(code) - len(origins))
    for position, (instruction, origin) in enumerate(zip(code, origins, strict=True)):
        if (target := instruction.target) is not None:
            # A bad jump has to stay bad, for the verifier to report it.
            target = position if target == origin else starts[target] if 0 <= target < len(starts) else -1
            code[position] = instruction._replace(target=target)
    typed = replace(body, parameters=tuple(parameters), code=code)
    try:
        verify(_marker_as_move(code), parameters, body.signature, typed.banks(), scope)
    except InvalidCode as error:
        raise InvalidCode(origins[error.index] if origins else 0, error.cause) from None
    return typed


def _marker_as_move(code: list[Instruction]) -> list[Instruction]:
    return [each._replace(op=MOVE) if each.op is DO_NOT_OPTIMIZE else each for each in code]


def _wanted(instruction: Instruction, body: Body, scope: Declarations) -> tuple[str, ...]:
    if instruction.op is CALL:
        return (ANY, *scope.functions[instruction.args[0].value][1].expand(len(instruction.args) - 1))
    return (body.signature.result,) if instruction.op is RET else instruction.op.signature.expand(len(instruction.args))


def _register_types(body: Body, scope: Declarations) -> dict[Arg, str]:
    """A register has the type that all its writes agree on, or else `any`."""
    pending = list(zip(body.parameters, body.signature.parameters, strict=True))
    copies: defaultdict[Arg, list[Arg]] = defaultdict(list)
    for op, result, args, _, _ in body.code:
        if result == VOID:
            continue
        if (op is MOVE or op is DO_NOT_OPTIMIZE) and len(args) == 1:
            if args[0].is_register:
                copies[args[0]].append(result)
            else:
                pending.append((result, scope.type_of(args[0]) or ANY))
        else:
            pending.append((result, (scope.functions[args[0].value][1] if op is CALL else op.signature).result))
    types: dict[Arg, str] = {}
    while pending:
        register, written = pending.pop()
        joined = written if types.get(register, written) == written else ANY
        if types.get(register) != joined:
            types[register] = joined
            pending += [(copy, joined) for copy in copies[register]]
    return types
