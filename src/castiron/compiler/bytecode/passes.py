"""Passes over verified bytecode with virtual registers. Each leaves code that the verifier accepts."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Final

from castiron.compiler.bytecode.code import DO_NOT_OPTIMIZE, PSEUDO_INSTRUCTIONS, ZERO, Body
from castiron.format.bytecode import IMMEDIATE, IMMEDIATES, SCALAR, VOID, Arg, Instruction, basic_blocks, successors
from castiron.format.liveness import Liveness, step_back
from castiron.format.opcodes import ACTS, CALL, JUMP, JUMP_UNLESS, MOVE, OPS, PURE, RET

INLINE_LIMIT: Final = 32  # instructions; beyond that, the cost of a call no longer shows

_ONE: Final = Arg(IMMEDIATE, 1)
_COMMUTATIVE: Final = frozenset(("add", "mul", "min", "max", "equal"))
_RIGHT_IDENTITIES: Final = {"add": ZERO, "sub": ZERO, "mul": _ONE, "floordiv": _ONE}


def lower_pseudo_instructions(body: Body) -> Body:
    def lower(instruction: Instruction) -> Instruction:
        if instruction.op not in PSEUDO_INSTRUCTIONS:
            return instruction
        op, args = PSEUDO_INSTRUCTIONS[instruction.op](*instruction.args)
        return instruction._replace(op=op, args=args)

    return replace(body, code=[lower(each) for each in body.code])


def drop_markers(body: Body) -> Body:
    """Comes after every pass that the marker holds off."""
    return body.spliced(
        [each] if each.op is not DO_NOT_OPTIMIZE else [] if each.result == VOID else [each._replace(op=MOVE)]
        for each in body.code
    )


def drop_debug_instructions(body: Body) -> Body:
    return body.spliced([] if each.op is OPS["trace"] else [each._replace(location=())] for each in body.code)


def remove_unreachable(body: Body) -> Body:
    reached, pending = {0}, [0]
    while pending:
        for following in successors(body.code, pending.pop()):
            if following not in reached:
                reached.add(following)
                pending.append(following)
    return body.spliced([each] if index in reached else [] for index, each in enumerate(body.code))


def optimize(bodies: Mapping[int, Body]) -> dict[int, Body]:
    """Takes and gives the module's bytecode functions, by their index."""
    done: dict[int, Body] = {}
    leaves: dict[int, Body] = {}
    for index in _callees_first(bodies):
        body = inline(bodies[index], leaves)
        while (simpler := remove_dead_code(remove_unreachable(number_values(body)))) != body:
            body = simpler
        done[index] = body
        # A function that still refers to bytecode may be recursive.
        if len(body.code) <= INLINE_LIMIT and bodies.keys().isdisjoint(body.functions()):
            leaves[index] = body
    return done


def _callees_first(bodies: Mapping[int, Body]) -> list[int]:
    order: list[int] = []
    seen: set[int] = set()
    pending = [(index, False) for index in reversed(list(bodies))]
    while pending:
        index, finished = pending.pop()
        if finished:
            order.append(index)
        elif index in bodies and index not in seen:
            seen.add(index)
            pending += [(index, True), *((callee, False) for callee in bodies[index].functions())]
    return order


def inline(body: Body, callees: Mapping[int, Body]) -> Body:
    groups: list[list[Instruction]] = []
    first_free = max(body.banks())
    for call in body.code:
        if call.op is CALL and call.args[0].value in callees:
            callee = callees[call.args[0].value].renumbered(first_free)
            first_free = max(first_free, *callee.banks())
            groups.append(_expand(call, callee))
        else:
            groups.append([call])
    starts = [0, *itertools.accumulate(map(len, groups))]
    code = []
    for original, group, start in zip(body.code, groups, starts, strict=False):
        if original.target is not None:
            code.append(original._replace(target=starts[original.target]))
        else:
            code += [each if each.target is None else each._replace(target=start + each.target) for each in group]
    return replace(body, code=code)


def _expand(call: Instruction, callee: Body) -> list[Instruction]:
    """Its jumps count from its own start."""
    code = [Instruction(MOVE, to, (arg,)) for to, arg in zip(callee.parameters, call.args[1:], strict=True)]
    starts = list(itertools.accumulate((2 if each.op is RET else 1 for each in callee.code), initial=len(code)))
    for each in callee.code:
        if each.op is RET:
            code += [Instruction(MOVE, call.result, each.args), Instruction(JUMP, target=starts[-1])]
        else:
            source, *inner = each.location or call.location[:1] or ("",)
            location = (source, *inner, callee.name, *call.location[1:])
            code.append(each._replace(target=None if each.target is None else starts[each.target], location=location))
    return code


@dataclass
class _Values:
    """What is known at a point. A value is a constant operand, or a serial number for something unknown."""

    held: dict[Arg, Arg | int] = field(default_factory=dict)
    holders: dict[int, Arg] = field(default_factory=dict)
    computed: dict[tuple[object, ...], int] = field(default_factory=dict)

    def copy(self) -> "_Values":
        return _Values(dict(self.held), dict(self.holders), dict(self.computed))

    def holder(self, value: Arg | int) -> Arg | None:
        if isinstance(value, Arg):
            return value
        register = self.holders.get(value)
        return register if register and self.held[register] == value else None

    def write(self, register: Arg, value: Arg | int) -> None:
        self.held[register] = value
        if isinstance(value, int) and not self.holder(value):
            self.holders[value] = register


def number_values(body: Body) -> Body:
    """Folds constants, and reuses copies and common subexpressions along every run of blocks without a join."""
    blocks = basic_blocks(body.code)
    entries = Counter([0, *(each for block in blocks.values() for each in successors(body.code, block[-1]))])
    writes = Counter([*body.parameters, *(each.result for each in body.code)])
    # Every read follows a write, so a register that is written once, with a constant, always has that value.
    constants = {
        each.result: each.args[0]
        for each in body.code
        if each.op is MOVE and each.result.is_register and writes[each.result] == 1 and not each.args[0].is_register
    }
    serials = itertools.count()
    inherited: dict[int, _Values] = {}
    groups = []
    for start, block in blocks.items():
        values = inherited.pop(start, None) or _Values()
        for index in block:
            instruction = body.code[index]
            args = tuple(constants.get(arg, arg) for arg in instruction.args)
            groups.append(_simplify(instruction._replace(args=args), values, serials))
        for following in successors(body.code, block[-1]):
            if entries[following] == 1:
                inherited[following] = values.copy()
    return body.spliced(groups)


def _simplify(instruction: Instruction, values: _Values, serials: "itertools.count[int]") -> list[Instruction]:
    def value_of(arg: Arg) -> Arg | int:
        if arg.is_register and arg not in values.held:
            values.write(arg, next(serials))
        return values.held.get(arg, arg)

    def best(arg: Arg) -> Arg:
        holder = values.holder(value_of(arg)) or arg
        # An integer that is also held as a reference has to be read from the scalar bank.
        return arg if arg.kind == SCALAR and holder.is_register and holder.kind != SCALAR else holder

    op, result = instruction.op, instruction.result
    args = tuple(map(best, instruction.args))
    instruction = instruction._replace(args=args)
    if op is JUMP_UNLESS and args[0].kind == IMMEDIATE:
        return [] if args[0].value else [instruction._replace(op=JUMP, args=())]
    if op is OPS["require"] and args[0].kind == IMMEDIATE and args[0].value:
        return []
    if result == VOID:
        return [instruction]
    same = _fold(instruction)
    value: Arg | int = next(serials)
    if same is None and op.effect == PURE:
        operands = [value_of(arg) for arg in args]
        key = (op.name, frozenset(operands) if op.name in _COMMUTATIVE else tuple(operands))
        assert isinstance(value, int)
        value = values.computed.setdefault(key, value)
        same = values.holder(value)
        if same and same.kind != SCALAR:
            same = None
    if same is None:
        values.write(result, value)
        return [instruction]
    values.write(result, value_of(same))
    return [] if same == result else [instruction._replace(op=MOVE, args=(same,))]


def _fold(instruction: Instruction) -> Arg | None:
    """An operand that is known to equal the result."""
    op, args = instruction.op, instruction.args
    if op is MOVE or (op.name == "to_int" and args[0].kind in (SCALAR, IMMEDIATE)):
        return args[0]
    if op.name == "truth" and args[0].kind == IMMEDIATE:
        return _ONE if args[0].value else ZERO
    if op.name == "select" and args[0].kind == IMMEDIATE:
        return args[1] if args[0].value else args[2]
    if op.evaluate and all(arg.kind == IMMEDIATE for arg in args):
        value = op.evaluate(*(arg.value for arg in args))
        return Arg(IMMEDIATE, value) if value in IMMEDIATES else None
    if (identity := _RIGHT_IDENTITIES.get(op.name)) in args:
        return args[0] if args[1] == identity else args[1] if op.name in _COMMUTATIVE else None
    return None


def remove_dead_code(body: Body) -> Body:
    liveness = Liveness(body.code)
    groups: list[list[Instruction]] = [[] for _ in body.code]
    for start, block in liveness.blocks.items():
        live = liveness.after[start]
        for index in reversed(block):
            instruction = body.code[index]
            used = instruction.result in live
            if instruction.target != index + 1 and (used or instruction.op.effect == ACTS):
                groups[index].append(instruction if used else instruction._replace(result=VOID))
                step_back(live, instruction)
    return body.spliced(groups)
