"""The two things that a kernel's loops need: short ones are unrolled, and what never changes in one moves before it.

LLVM's passes for this spend most of their time finding out what the kernel IR says outright.
"""

from collections.abc import Iterator
from typing import Final

from castiron.compiler.kernel_ir.ir import Instruction, Value, walk
from castiron.compiler.kernel_ir.operations import OPERATIONS
from castiron.format.dtypes import DType

_MOST_UNROLLED: Final = 150  # machine instructions, as in LLVM's own rule
_REGISTER_BITS: Final = 256

# These may run where the kernel would not have run them.
_HARMLESS: Final = frozenset(
    {name for name, op in OPERATIONS.items() if op.fold} - {"div", "rem"}
    | {"bitcast", "splat", "iota", "any", "shuffle", "extract", "offset", "scratch", "get"}
)
_READS: Final = frozenset({"load", "gather"})
_WRITES: Final = frozenset({"store", "scatter", "call", "intrinsic"})
_FREE: Final = frozenset({"offset", "scratch", "variable", "get", "set", "bitcast", "iota"})


def trip_count(loop: Instruction) -> int | None:
    """Of a `for`, if it is fixed."""
    start, stop = loop.operands
    if start.constant is not None and stop.constant is not None:
        return max(int(stop.constant - start.constant), 0)
    total = stop.producer
    if total is not None and total.op == "add" and total.operands[0] is start:
        count = total.operands[1].constant
        return None if count is None else max(int(count), 0)
    return None


def unrolls(loop: Instruction) -> bool:
    return _unrolled_size([loop]) <= _MOST_UNROLLED


def _unrolled_size(body: list[Instruction]) -> float:
    """Infinite for code that calls or loops, since that hides a loop's own cost."""
    size = 0.0
    for each in body:
        if each.op in ("call", "while") or (each.op == "for" and not trip_count(each)):
            return float("inf")
        if each.bodies:
            count = trip_count(each) if each.op == "for" else 1
            size += (count or 0) * (sum(map(_unrolled_size, each.bodies)) + (each.op == "if"))
        elif each.op not in _FREE:
            size += _machine_instructions(each)
    return size


def _machine_instructions(each: Instruction) -> int:
    """A wide vector takes several registers, and the arithmetic of indices becomes part of the addresses."""
    value = each.result if each.result is not None else next(reversed(each.operands), None)
    if value is None:
        return 1
    if each.op in ("add", "mul") and value.dtype is DType.int64 and value.lanes == 1:
        return 0
    return max(value.lanes * value.dtype.bits // _REGISTER_BITS, 1)


def with_invariants_hoisted(body: list[Instruction]) -> list[Instruction]:
    """The same code, with each instruction outside as many loops as it can leave. `body` itself is not changed."""
    result = []
    for each in body:
        if not each.bodies:
            result.append(each)
        elif each.op == "if" and each.operands[0].constant is not None:
            result += with_invariants_hoisted(each.bodies[0 if each.operands[0].constant else 1])
        else:
            bodies = tuple(map(with_invariants_hoisted, each.bodies))
            copy = Instruction(each.op, each.result, each.operands, each.detail, bodies)
            result += [copy] if each.op == "if" else _Hoisting(copy).instructions()
    return result


def _memory(pointer: Value) -> Value | None:
    """The parameter that it points into, or None for the scratch memory."""
    while pointer.producer is not None and pointer.producer.op == "offset":
        pointer = pointer.producer.operands[0]
    return None if pointer.producer is not None else pointer


class _Hoisting:
    """Takes the invariant instructions out of one loop, whose inner loops have been done."""

    def __init__(self, loop: Instruction) -> None:
        self._loop = loop
        self._varying: set[Value | None] = {loop.result}
        self._written: set[Value | None] = set()
        for each in walk([loop]):
            if each.op == "set":
                self._varying.add(each.operands[0])
            elif each.op in _WRITES:
                self._written.update(_memory(value) for value in each.operands if value.is_pointer)
        self._moved: list[Instruction] = []
        self._needs_guard = False

    def instructions(self) -> Iterator[Instruction]:
        loop = self._loop
        loop.bodies = tuple(self._rest_of(body, always_runs=loop.op == "for") for body in loop.bodies)
        if not self._needs_guard or trip_count(loop):
            yield from (*self._moved, loop)
            return
        is_entered = Value(loop.operands[0].builder, DType.bool)
        yield Instruction("lt", is_entered, loop.operands)
        yield Instruction("if", None, (is_entered,), None, ([*self._moved, loop], []))

    def _rest_of(self, body: list[Instruction], *, always_runs: bool) -> list[Instruction]:
        """What could trap moves only if the loop's first round is sure to run it."""
        rest = []
        for each in body:
            if each.bodies or each.op == "check":
                if each.op == "if":
                    each.bodies = tuple(self._rest_of(inner, always_runs=False) for inner in each.bodies)
                always_runs = always_runs and not any(inner.op == "check" for inner in walk([each]))
            elif self._varying.isdisjoint(each.operands):
                is_division = each.op in ("div", "rem")
                if each.op in _HARMLESS or (is_division and _cannot_trap(each)):
                    self._moved.append(each)
                    continue
                is_steady = is_division or (each.op in _READS and _memory(each.operands[0]) not in self._written)
                if is_steady and always_runs:
                    self._moved.append(each)
                    self._needs_guard = True
                    continue
            self._varying.add(each.result)
            rest.append(each)
        return rest


def _cannot_trap(division: Instruction) -> bool:
    divisor = division.operands[1]
    return divisor.dtype.kind == "f" or (divisor.constant is not None and divisor.constant > 0)
