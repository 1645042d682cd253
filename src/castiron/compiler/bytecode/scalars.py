"""Emits symbolic expressions as scalar instructions."""

import functools
import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Final

from castiron.compiler.bytecode.builder import ExecBuilder
from castiron.compiler.symbolic import ZERO, Atom, Expr, Monomial, Operation, Symbol
from castiron.format.bytecode import Arg
from castiron.format.signatures import BUILTIN_PREFIX

_INSTRUCTIONS: Final = {"zero": "is_zero", "select": "select"}
_MANY_TERMS: Final = 16


class ScalarEmitter:
    """Emits each subexpression once for a scope and the scopes inside it, and hands out the function's registers."""

    def __init__(self, builder: ExecBuilder, parameter_count: int) -> None:
        self._builder = builder
        self._numbers = itertools.count(parameter_count)
        self._known: ChainMap[object, Arg] = ChainMap()
        self._last_long_sum = ZERO

    def fresh(self) -> Arg:
        return self._builder.r(next(self._numbers))

    def builtin(self, name: str, *args: object) -> Arg:
        result = self.fresh()
        self._builder.emit_call(BUILTIN_PREFIX + name, args, result)
        return result

    def bind(self, symbol: Symbol, value: Arg) -> None:
        self._known[symbol] = value

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def emit(self, value: Expr) -> Arg:
        if value.constant is not None:
            return self._builder.imm(value.constant)
        return self._sum(value) if len(value.terms) < _MANY_TERMS else self._long_sum(value)

    def _long_sum(self, value: Expr) -> Arg:
        """An arena's offsets each add one size to the last, so each is computed from the one before."""
        if value not in self._known:
            step = value - self._last_long_sum if self._last_long_sum in self._known else value
            if len(step.terms) < _MANY_TERMS:
                self._known[value] = self._once("add", self._known[self._last_long_sum], self.emit(step))
            else:
                self._known[value] = self._sum(value)
        self._last_long_sum = value
        return self._known[value]

    def _sum(self, value: Expr) -> Arg:
        # The constant term comes last, since sums that differ only in it are common.
        terms = sorted(value.terms, key=lambda term: (not term[0], term[1] < 0))
        total = self._term(*terms[0])
        for monomial, factor in terms[1:]:
            subtract = factor < 0 and bool(monomial)
            total = self._once(
                "sub" if subtract else "add", total, self._term(monomial, -factor if subtract else factor)
            )
        return total

    def _term(self, monomial: Monomial, factor: int) -> Arg:
        if not monomial:
            return self._builder.imm(factor)
        product = self._fold("mul", [self._atom(atom) for atom in monomial])
        if abs(factor) == 1:
            return product if factor == 1 else self._once("neg", product)
        return self._once("mul", product, self._builder.imm(factor))

    def _atom(self, atom: Atom) -> Arg:
        if atom not in self._known:
            assert isinstance(atom, Operation), f"symbol {atom} is not bound here"
            operands = [self.emit(each) for each in atom.operands]
            if atom.kind == "nonnegative":
                self._known[atom] = self._once("greater_equal", operands[0], self._builder.imm(0))
            elif atom.kind in _INSTRUCTIONS:
                self._known[atom] = self._once(_INSTRUCTIONS[atom.kind], *operands)
            else:
                self._known[atom] = self._fold(atom.kind, operands)
        return self._known[atom]

    def _fold(self, name: str, operands: Sequence[Arg]) -> Arg:
        return functools.reduce(functools.partial(self._once, name), operands)

    def _once(self, name: str, *operands: Arg) -> Arg:
        if (name, operands) not in self._known:
            self._known[name, operands] = self.builtin(name, *operands)
        return self._known[name, operands]
