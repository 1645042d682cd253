"""Takes the builder's functions through the passes, to code that is ready for encoding."""

from dataclasses import replace

from castiron.compiler.bytecode import passes
from castiron.compiler.bytecode.code import Body
from castiron.compiler.bytecode.constants import SpooledTensor
from castiron.compiler.bytecode.declarations import Declaration, Options, Source
from castiron.compiler.bytecode.registers import allocate_registers
from castiron.compiler.bytecode.selection import select_instructions
from castiron.errors import CompileError
from castiron.format.bytecode import InvalidCode
from castiron.format.native import Space
from castiron.format.signatures import UNDECLARED
from castiron.format.verifier import Declarations


def compile_functions(source: Source, options: Options) -> list[Declaration]:
    """Gives every function its kind and its signature, and its final code if it is bytecode."""
    functions = [replace(f, kind=f.kind or "import", signature=f.signature or UNDECLARED) for f in source.functions]
    signatures = [(f.name, f.signature or UNDECLARED) for f in functions]
    scope = Declarations(signatures, source.pool.types(), len(source.globals))
    _check_variants(source)
    bodies: dict[int, Body] = {}
    for index, function in enumerate(functions):
        if function.body:
            bodies[index] = _lower(function.body, scope, options)
        elif function.kind == "bytecode":
            fix = "define it, or leave it undeclared to make it an import"
            raise CompileError(f"function {function.name!r} is declared as bytecode but never defined", fix=fix)
    if options.optimize:
        bodies = passes.optimize(bodies)
    for index, body in bodies.items():
        functions[index] = replace(functions[index], body=allocate_registers(passes.drop_markers(body)))
    return functions


def _lower(body: Body, scope: Declarations, options: Options) -> Body:
    try:
        body = select_instructions(body, scope)
    except InvalidCode as error:
        raise CompileError(error.cause, where=f"function {body.name!r}, instruction {error.index}") from None
    body = passes.lower_pseudo_instructions(passes.remove_unreachable(body)).renumbered()
    return passes.drop_debug_instructions(body) if options.strip else body


def _check_variants(source: Source) -> None:
    natives = sorted(each.name for each in source.functions if each.kind == "native")
    defined = {each.name for each in source.functions if each.body}
    tensors = {index for index, value in enumerate(source.pool.values) if isinstance(value, SpooledTensor)}
    if natives and not source.variants:
        raise CompileError(f"native function {natives[0]!r} has no code", fix="call add_variant")
    for variant in source.variants:
        where = f"variant {variant.target!r}"
        if sorted(each.function for each in variant.command_lists) != natives:
            raise CompileError(f"it needs one command list for each of {natives}", where=where)
        for commands in variant.command_lists:
            if commands.sizes not in defined:
                raise CompileError(f"its function for sizes, {commands.sizes!r}, is not defined", where=where)
            for command in commands.commands:
                if any(each.space == Space.CONSTANT and each.ordinal not in tensors for each in command.operands):
                    raise CompileError("an operand names a constant that is not a tensor", where=where)
