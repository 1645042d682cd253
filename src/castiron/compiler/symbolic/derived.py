"""Operations that are spelled with those of the canonical form."""

import math
from collections.abc import Iterable
from functools import lru_cache

from castiron.compiler.symbolic.expressions import (
    ONE,
    ZERO,
    Atom,
    Expr,
    Operation,
    Size,
    Symbol,
    at_least,
    equal,
    expr,
    maximum,
    minimum,
)
from castiron.compiler.symbolic.memory import remembered


def clamp(value: Size, low: Size, high: Size) -> Expr:
    return minimum(maximum(value, low), high)


def ceildiv(value: Size, divisor: Size) -> Expr:
    """For a positive divisor."""
    return (expr(value) + divisor - 1) // divisor


def less(a: Size, b: Size) -> Expr:
    return at_least(b, expr(a) + 1)


def unequal(a: Size, b: Size) -> Expr:
    return 1 - equal(a, b)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return minimum(ONE, *conditions)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return maximum(ZERO, *conditions)


def within(value: Size, limit: Size) -> Expr:
    """0 <= value < limit."""
    return all_of((at_least(value, 0), less(value, limit)))


@remembered
def without_remainders(value: Expr) -> Expr:
    """Cancels x // n * n + x % n, which is what a reshape of contiguous memory comes to."""

    def expand(atom: Atom) -> Expr:
        if isinstance(atom, Operation) and atom.kind == "mod":
            numerator, divisor = atom.operands
            return numerator.rebuild(expand) - numerator // divisor * divisor
        return atom.expr

    def operations(e: Expr) -> int:
        return sum(isinstance(atom, Operation) for monomial, _ in e.terms for atom in monomial)

    for monomial, factor in value.terms:
        for atom in monomial:
            if isinstance(atom, Operation) and atom.kind == "mod":
                term = Expr(((monomial, factor),))
                expanded = value - term + term.rebuild(expand)
                if operations(expanded) < operations(value):
                    return without_remainders(expanded)
    return value


def step_range(value: Expr, variable: Symbol) -> tuple[float, float]:
    """Bounds on how much `value` rises when `variable` rises by 1."""
    low = high = 0.0
    for atoms, factor in value.terms:
        if any(variable in atom.symbols for atom in atoms):
            steps = _atom_step_range(atoms[0], variable) if len(atoms) == 1 else (-math.inf, math.inf)
            low, high = low + min(factor * step for step in steps), high + max(factor * step for step in steps)
    return low, high


@lru_cache(1 << 12)  # nested operations share their operands
def _atom_step_range(atom: Atom, variable: Symbol) -> tuple[float, float]:
    if not isinstance(atom, Operation):
        return 1, 1
    lows, highs = zip(*(step_range(each, variable) for each in atom.operands), strict=True)
    if atom.kind in ("min", "max"):
        return min(lows), max(highs)
    if atom.kind == "mod" and lows[0] >= 0 and atom.operands[1].low >= 0 and variable not in atom.operands[1].symbols:
        return -math.inf, highs[0]
    return -math.inf, math.inf
