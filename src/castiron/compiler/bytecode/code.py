"""A bytecode function while it is being compiled, and the instructions that exist only then."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final

from castiron.format.bytecode import FUNCTION, IMMEDIATE, Arg, Instruction
from castiron.format.opcodes import ACTS, NOP, OPS, PURE, Op
from castiron.format.signatures import ANY, INT, Signature

ZERO: Final = Arg(IMMEDIATE, 0)

DO_NOT_OPTIMIZE: Final = Op(-1, "do_not_optimize", Signature((ANY,)), ACTS, "a, which no pass may look through or drop")

Rewrite = Callable[..., tuple[Op, tuple[Arg, ...]]]

PSEUDO_INSTRUCTIONS: Final[dict[Op, Rewrite]] = {
    Op(-2, "greater", Signature((INT, INT), INT), PURE, "a > b"): lambda a, b: (OPS["less"], (b, a)),
    Op(-3, "greater_equal", Signature((INT, INT), INT), PURE, "a >= b"): lambda a, b: (OPS["less_equal"], (b, a)),
    Op(-4, "neg", Signature((INT,), INT), PURE, "-a"): lambda a: (OPS["sub"], (ZERO, a)),
    Op(-5, "is_zero", Signature((INT,), INT), PURE, "a = 0"): lambda a: (OPS["equal"], (a, ZERO)),
}


@dataclass(frozen=True)
class Body:
    name: str
    signature: Signature
    parameters: tuple[Arg, ...]
    code: Sequence[Instruction]

    def operands(self) -> Iterator[Arg]:
        """Parameters, operands and results, in the order in which they appear."""
        yield from self.parameters
        for instruction in self.code:
            yield from instruction.args
            yield instruction.result

    def functions(self) -> list[int]:
        return [arg.value for arg in self.operands() if arg.kind == FUNCTION]

    def banks(self) -> tuple[int, int]:
        sizes = [0, 0]
        for arg in self.operands():
            if arg.is_register:
                sizes[arg.kind] = max(sizes[arg.kind], arg.value + 1)
        return sizes[0], sizes[1]

    def renamed(self, rename: Callable[[Arg], Arg]) -> "Body":
        parameters = tuple(map(rename, self.parameters))
        code = [each._replace(args=tuple(map(rename, each.args)), result=rename(each.result)) for each in self.code]
        return replace(self, parameters=parameters, code=code)

    def renumbered(self, first: int = 0) -> "Body":
        """With registers numbered by their first appearance."""
        numbers: dict[Arg, int] = {}
        return self.renamed(
            lambda arg: Arg(arg.kind, numbers.setdefault(arg, first + len(numbers))) if arg.is_register else arg
        )

    def spliced(self, replacements: Iterable[Sequence[Instruction]]) -> "Body":
        """Replaces each instruction with any number of others, whose jumps still name the old positions."""
        code: list[Instruction] = []
        starts = []
        for index, group in enumerate(replacements):
            starts.append(len(code))
            target = group[0].target if group else None
            if target is not None and target <= index and starts[target] == len(code):
                code.append(Instruction(NOP))  # an empty endless loop still may not jump to itself
            code += group
        retargeted = [each if each.target is None else each._replace(target=starts[each.target]) for each in code]
        return replace(self, code=retargeted)
