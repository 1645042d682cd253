"""Instructions, their encoding as 64-bit words, and the flow of control between them."""

import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Final, NamedTuple

from castiron.format.opcodes import JUMP, JUMP_UNLESS, OPCODES, RET, Op
from castiron.format.signatures import INT, Signature

# An operand's kind is its word's low byte, and its value is the signed rest.
SCALAR: Final = 0
REFERENCE: Final = 1
IMMEDIATE: Final = 2
CONSTANT: Final = 3
FUNCTION: Final = 4
GLOBAL: Final = 5
VM_STATE: Final = 6
NOTHING: Final = 7

IMMEDIATES: Final = range(-(2**55), 2**55)

_BY_NUMBER: Final = {op.number: op for op in OPCODES}


class Arg(NamedTuple):
    """An instruction's operand or result."""

    kind: int
    value: int = 0

    @property
    def is_register(self) -> bool:
        return self.kind <= REFERENCE


VOID: Final = Arg(NOTHING)

Location = tuple[str, ...]
"""Empty, or the source's name and then the functions that the instruction was inlined from, innermost first."""


class Instruction(NamedTuple):
    op: Op
    result: Arg = VOID
    args: tuple[Arg, ...] = ()
    target: int | None = None  # the index of the instruction that a jump goes to
    location: Location = ()


class Function(SimpleNamespace):
    name: str
    kind: str
    signature: Signature
    parameter_names: int  # a list of texts
    words: range
    banks: tuple[int, int]
    locations: int  # a list of lists of texts


class InvalidCode(Exception):
    """The builder and the loader each turn this into their own kind of error."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index
        self.cause = cause


def parameter_registers(types: Iterable[str]) -> tuple[Arg, ...]:
    """Arguments arrive in the first registers of their banks."""
    used = [0, 0]
    registers = []
    for each in types:
        bank = SCALAR if each == INT else REFERENCE
        registers.append(Arg(bank, used[bank]))
        used[bank] += 1
    return tuple(registers)


def encode(code: Sequence[Instruction]) -> list[int]:
    words = []
    for index, (op, result, args, target, _) in enumerate(code):
        words.append(op.number | len(args) << 16)
        words += [arg.kind | arg.value << 8 for arg in ((result, *args) if op.signature.result else args)]
        if target is not None:
            words.append(target - index)
    return words


@lru_cache(maxsize=4096)
def _decode_arg(word: int) -> Arg:
    return Arg(word & 0xFF, word >> 8)


def decode(words: Sequence[int]) -> list[Instruction]:
    code: list[Instruction] = []
    position = 0
    while position < len(words):
        number, count = words[position] & 0xFFFF, words[position] >> 16
        op = _BY_NUMBER.get(number)
        if op is None:
            raise InvalidCode(len(code), f"there is no opcode {number:#x}")
        jumps = op is JUMP or op is JUMP_UNLESS
        first = position + (2 if op.signature.result else 1)
        position = first + count + jumps
        if count < 0 or position > len(words):
            raise InvalidCode(len(code), "the function ends inside this instruction")
        result = _decode_arg(words[first - 1]) if op.signature.result else VOID
        args = tuple(map(_decode_arg, words[first : first + count]))
        code.append(Instruction(op, result, args, len(code) + words[position - 1] if jumps else None))
    return code


def basic_blocks(code: Sequence[Instruction]) -> dict[int, range]:
    """Each run of instructions that is entered only at its start, by that start."""
    starts = {0, len(code)}
    for index, instruction in enumerate(code):
        if instruction.target is not None:
            starts.update((instruction.target, index + 1))
        elif instruction.op is RET:
            starts.add(index + 1)
    ordered = sorted(starts)
    return {start: range(start, stop) for start, stop in itertools.pairwise(ordered)}


def successors(code: Sequence[Instruction], index: int) -> tuple[int, ...]:
    instruction = code[index]
    if instruction.target is None:
        return () if instruction.op is RET else (index + 1,)
    return (instruction.target,) if instruction.op is JUMP else (index + 1, instruction.target)
