"""The one verifier, for the builder and the loader. The VM relies on what it establishes:

- Every operand names something that exists, and a result is a register or is discarded.
- An instruction, and the function that it calls, get the right number of operands, of the right types.
- Only integers enter the scalar bank.
- A jump lands on another instruction of its function, and no path runs off the end.
- On every path, a register is written before it is read, and is not read after its release.
"""

from collections.abc import Sequence

from castiron.format import bytecode, signatures
from castiron.format.bytecode import REFERENCE, SCALAR, VOID, Arg, Instruction, InvalidCode
from castiron.format.opcodes import CALL, INT64_MAX, INT64_MIN, MOVE, RELEASE, RET
from castiron.format.signatures import ANY, INT, Signature

Banks = tuple[int, int]  # the number of scalar registers and of reference registers
_Types = dict[Arg, str]


class Declarations:
    """What the operands of a module's instructions can name."""

    def __init__(self, functions: Sequence[tuple[str, Signature]], constant_types: Sequence[str], global_count: int):
        self.functions, self.constant_types, self.global_count = functions, constant_types, global_count

    def type_of(self, arg: Arg) -> str | None:
        """For anything but a register. None means that there is no such thing."""
        kind, value = arg
        if kind == bytecode.IMMEDIATE:
            return INT
        if kind == bytecode.CONSTANT and 0 <= value < len(self.constant_types):
            return self.constant_types[value]
        if kind == bytecode.FUNCTION and 0 <= value < len(self.functions):
            return signatures.FUNCTION
        if kind == bytecode.GLOBAL and 0 <= value < self.global_count:
            return signatures.GLOBAL
        if kind == bytecode.VM_STATE and value == 0:
            return signatures.VM
        return ANY if arg == VOID else None


def constant_type(value: object) -> str:
    """For constants other than tensors."""
    if type(value) is int and INT64_MIN <= value <= INT64_MAX:
        return INT
    return type(value).__name__ if type(value) in (float, str, bytes, tuple) else ANY


def verify(
    code: Sequence[Instruction], parameters: Sequence[Arg], signature: Signature, banks: Banks, module: Declarations
) -> None:
    if not code:
        raise InvalidCode(0, "the function has no instructions, so it runs off its end")
    known = _check_operands(code, banks, module)
    blocks = bytecode.basic_blocks(code)
    entries = {0: dict(zip(parameters, signature.parameters, strict=True))}
    pending = {0}
    while pending:
        block = blocks[min(pending)]
        pending.remove(block.start)
        written = dict(entries[block.start])
        for index in block:
            _check_types(index, code[index], written, known, signature.result, module)
        for following in bytecode.successors(code, block[-1]):
            if following == len(code):
                raise InvalidCode(block[-1], "a path runs off the end of the function without a ret")
            old = entries.get(following)
            new = written
            if old is not None:
                new = {each: kind if written[each] == kind else ANY for each, kind in old.items() if each in written}
            if new != old:
                entries[following] = new
                pending.add(following)


def _check_operands(code: Sequence[Instruction], banks: Banks, module: Declarations) -> _Types:
    """Checks what does not depend on the path, and gives the type of each operand that is not a register."""
    known: _Types = {}
    seen: set[Arg] = set()
    for index, (op, result, args, target, _) in enumerate(code):
        for arg in (result, *args):
            if arg in seen:
                continue
            seen.add(arg)
            if arg.is_register:
                if not 0 <= arg.value < banks[arg.kind]:
                    raise InvalidCode(index, f"register {arg.value} is outside its bank of {banks[arg.kind]}")
            elif found := module.type_of(arg):
                known[arg] = found
            else:
                nouns = {bytecode.CONSTANT: "constant", bytecode.FUNCTION: "function", bytecode.GLOBAL: "global"}
                raise InvalidCode(index, f"there is no {nouns.get(arg.kind, f'operand {arg.kind}:')} {arg.value}")
        if result != VOID and not (op.signature.result and result.is_register):
            cause = "a result must go into a register" if op.signature.result else f"{op.name} has no result"
            raise InvalidCode(index, cause)
        if not op.signature.accepts(len(args)):
            raise InvalidCode(index, f"{op.name} {op.signature.count_mismatch(len(args))}")
        if op is CALL:
            if args[0].kind != bytecode.FUNCTION:
                raise InvalidCode(index, "a call must name a function")
            name, callee = module.functions[args[0].value]
            if not callee.accepts(len(args) - 1):
                raise InvalidCode(index, f"{name!r} {callee.count_mismatch(len(args) - 1)}")
        elif op is RELEASE and any(arg.kind != REFERENCE for arg in args):
            raise InvalidCode(index, "only a reference register can be released")
        elif target == index:
            raise InvalidCode(index, "the jump lands on itself")
        elif target is not None and not 0 <= target < len(code):
            raise InvalidCode(index, "the jump lands outside the function")
    return known


def _check_types(
    index: int, instruction: Instruction, written: _Types, known: _Types, returns: str, module: Declarations
) -> None:
    op, result, args, _, _ = instruction
    if op is RELEASE:
        for arg in args:
            written.pop(arg, None)
        return
    name, signature = op.name, op.signature
    if op is CALL:
        (name, signature), args = module.functions[args[0].value], args[1:]
    wanted = (returns,) if op is RET else signature.expand(len(args)) if signature.rest else signature.parameters
    found: str | None = None
    for position, arg in enumerate(args):
        found = written.get(arg) or known.get(arg)
        if found is None:
            raise InvalidCode(index, f"register {arg.value} is read before it is written")
        if found != wanted[position] and (wanted[position] != ANY or found == signatures.GLOBAL):
            raise InvalidCode(index, f"argument {position} of {name!r} must be {wanted[position]}, not {found}")
    gives = found if op is MOVE and found else signature.result
    if result.kind == SCALAR:
        if gives != INT:
            raise InvalidCode(index, f"a scalar register cannot hold {gives}")
        written[result] = INT
    elif result.kind == REFERENCE:
        written[result] = ANY if gives == INT else gives
