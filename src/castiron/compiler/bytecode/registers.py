"""Register allocation: a linear scan over each bank, and then a release after each reference's last use."""

import heapq
from collections import defaultdict

from castiron.compiler.bytecode.code import Body
from castiron.format.bytecode import REFERENCE, Arg, Instruction, successors
from castiron.format.liveness import Liveness, step_back
from castiron.format.opcodes import MOVE, RELEASE, RET


def allocate_registers(body: Body) -> Body:
    body = body.renumbered()
    copied_from = {each.result: each.args[0] for each in body.code if each.op is MOVE}
    assigned: dict[Arg, Arg] = {}
    free: tuple[set[int], set[int]] = (set(), set())
    counts = [0, 0]
    active: list[tuple[int, Arg]] = []
    for start, register, end in sorted((span[0], register, span[1]) for register, span in _spans(body).items()):
        while active and active[0][0] < start:
            bank, number = heapq.heappop(active)[1]
            free[bank].add(number)
        bank = register.kind
        if not free[bank]:
            free[bank].add(counts[bank])
            counts[bank] += 1
        # Taking over the source's register makes a move vanish.
        source = assigned.get(copied_from.get(register, register))
        number = source.value if source and source.kind == bank and source.value in free[bank] else min(free[bank])
        free[bank].remove(number)
        assigned[register] = Arg(bank, number)
        heapq.heappush(active, (end, assigned[register]))
    body = body.renamed(lambda arg: assigned.get(arg, arg))
    return _release(
        body.spliced([] if each.op is MOVE and each.args == (each.result,) else [each] for each in body.code)
    )


def _spans(body: Body) -> dict[Arg, tuple[int, int]]:
    """Instruction n reads at time 2n and writes at 2n + 1. Parameters come first, and so get the first registers."""
    times: defaultdict[Arg, list[int]] = defaultdict(list, {each: [-1] for each in body.parameters})
    liveness = Liveness(body.code)
    for start, block in liveness.blocks.items():
        for register in liveness.before[start]:
            times[register].append(2 * start)
        for register in liveness.after[start]:
            times[register].append(2 * block[-1] + 1)
    for index, instruction in enumerate(body.code):
        for arg in instruction.args:
            times[arg].append(2 * index)
        times[instruction.result].append(2 * index + 1)
    return {arg: (min(each), max(each)) for arg, each in times.items() if arg.is_register}


def _release(body: Body) -> Body:
    def release(registers: set[Arg]) -> list[Instruction]:
        references = tuple(sorted(each for each in registers if each.kind == REFERENCE))
        return [Instruction(RELEASE, args=references)] if references else []

    liveness = Liveness(body.code)
    arriving: defaultdict[int, set[Arg]] = defaultdict(set, {0: set(body.parameters)})
    for start, block in liveness.blocks.items():
        for following in successors(body.code, block[-1]):
            arriving[following] |= liveness.after[start]
    groups = [[each] for each in body.code]
    for start, block in liveness.blocks.items():
        live = set(liveness.after[start])
        for index in reversed(block):
            instruction = body.code[index]
            # A return empties the whole frame.
            if instruction.op is not RET and body.code[min(index + 1, block[-1])].op is not RET:
                groups[index] += release({instruction.result, *instruction.args} - live)
            step_back(live, instruction)
        if body.code[start].op is not RET:
            groups[start][:0] = release(arriving[start] - live)  # what only another branch would have read
    return body.spliced(groups)
