"""The kernel IR: structured control flow over scalars, explicit vectors and pointers. Every emitter reads this."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from castiron.compiler.symbolic import Expr
from castiron.format.dtypes import DType
from castiron.format.native import Fault

if TYPE_CHECKING:  # a value's operators are its builder's methods
    from castiron.compiler.kernel_ir.arithmetic import Arithmetic

Number: TypeAlias = "Value | float"


@dataclass(eq=False, slots=True)
class Value:
    """A scalar, a vector or a pointer. Python numbers that meet one take its type."""

    builder: Arithmetic
    dtype: DType
    lanes: int = 1
    constant: float | None = None
    expr: Expr | None = None  # an integer or a condition that is known in terms of sizes and indices
    is_pointer: bool = False
    producer: Instruction | None = None

    def __add__(self, other: Number) -> Value:
        return self.builder.apply("add", self, other)

    def __radd__(self, other: float) -> Value:
        return self.builder.apply("add", other, self)

    def __sub__(self, other: Number) -> Value:
        return self.builder.apply("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.builder.apply("sub", other, self)

    def __mul__(self, other: Number) -> Value:
        return self.builder.apply("mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return self.builder.apply("mul", other, self)

    def __truediv__(self, other: Number) -> Value:
        return self.builder.divide(self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.builder.divide(other, self)

    def __and__(self, other: Number) -> Value:
        return self.builder.apply("and", self, other)

    def __or__(self, other: Number) -> Value:
        return self.builder.apply("or", self, other)

    def __xor__(self, other: Number) -> Value:
        return self.builder.apply("xor", self, other)

    def __lshift__(self, other: Number) -> Value:
        return self.builder.apply("shl", self, other)

    def __rshift__(self, other: Number) -> Value:
        return self.builder.apply("shr", self, other)

    def __lt__(self, other: Number) -> Value:
        return self.builder.apply("lt", self, other)

    def __le__(self, other: Number) -> Value:
        return self.builder.apply("le", self, other)

    def __gt__(self, other: Number) -> Value:
        return self.builder.apply("lt", other, self)

    def __ge__(self, other: Number) -> Value:
        return self.builder.apply("le", other, self)

    def eq(self, other: Number) -> Value:
        return self.builder.apply("eq", self, other)

    def ne(self, other: Number) -> Value:
        return self.builder.apply("ne", self, other)

    def __neg__(self) -> Value:
        return self.builder.apply("neg", self) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.builder.apply("abs", self) if self.dtype.kind == "f" else self.builder.select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a value has no truth value until run time: use select or when")

    def __repr__(self) -> str:
        return f"<{self.type}>"

    @property
    def type(self) -> str:
        return f"{self.dtype.name}*" if self.is_pointer else self.dtype.name + f"x{self.lanes}" * (self.lanes > 1)


@dataclass(eq=False, slots=True)
class Instruction:
    op: str  # a key of `operations.OPERATIONS`
    result: Value | None
    operands: tuple[Value, ...]
    detail: Any = None
    bodies: tuple[list[Instruction], ...] = ()


@dataclass(eq=False)
class Function:
    """A kernel, or a routine that kernels call. Memory that one parameter writes is reached through no other."""

    name: str
    parameters: list[Value] = field(default_factory=list)
    body: list[Instruction] = field(default_factory=list)
    faults: tuple[Fault, ...] = ()  # what each status from 1 on means

    @cached_property
    def callees(self) -> dict[str, Function]:
        return {each.detail.name: each.detail for each in walk(self.body) if each.op == "call"}

    @cached_property
    def text(self) -> str:
        """Without the name, so that equal functions have equal texts."""
        names: dict[Value, str] = {}

        def name(value: Value) -> str:
            return repr(value.constant) if value.constant is not None else names.setdefault(value, f"%{len(names)}")

        def lines(body: list[Instruction], indent: str) -> Iterator[str]:
            for each in body:
                result = f"{name(each.result)}: {each.result.type} = " if each.result is not None else ""
                detail = each.detail.name if isinstance(each.detail, Function) else each.detail
                # A constant operand's type is not always the result's.
                operands = (name(v) + f":{v.type}" * (v.constant is not None) for v in each.operands)
                yield f"{indent}{result}{each.op}{'' if detail is None else f'[{detail}]'} {', '.join(operands)}"
                for position, inner in enumerate(each.bodies):
                    if position and inner:
                        yield indent + ("else" if each.op == "if" else "do")
                    yield from lines(inner, indent + "  ")

        header = ", ".join(f"{name(value)}: {value.type}" for value in self.parameters)
        return "\n".join((f"({header})", *lines(self.body, "  ")))


def walk(body: list[Instruction]) -> Iterator[Instruction]:
    pending = body[::-1]
    while pending:
        yield (instruction := pending.pop())
        for inner in instruction.bodies[::-1]:
            pending += inner[::-1]


def routines(functions: Iterable[Function]) -> dict[str, Function]:
    """All that these call, by name."""
    called = {name: callee for function in functions for name, callee in function.callees.items()}
    return {**routines(called.values()), **called} if called else {}


def without_dead_code(body: list[Instruction], live: set[Value]) -> list[Instruction]:
    """Drops the instructions that have no effect and whose results are not used, or in `live`."""
    kept = []
    for each in reversed(body):
        if each.result is None or each.bodies or each.op == "call" or each.result in live:
            live.update(each.operands)
            if each.bodies:
                each.bodies = tuple(without_dead_code(inner, live) for inner in each.bodies[::-1])[::-1]
            kept.append(each)
    return kept[::-1]
