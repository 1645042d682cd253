"""Tells whether computing an expression in 64 bits could overflow."""

import math
from typing import Final

from castiron.compiler.symbolic.expressions import INT64_MAX, INT64_MIN, Atom, Expr, Operation
from castiron.compiler.symbolic.memory import remembered

LONGEST_AXIS: Final = 2**48
"""No memory holds a longer one. An empty tensor may have one, so a size is checked before a model computes with it."""


@remembered
def stays_in_64_bits(value: Expr) -> bool:
    """Whether every step does, given that each symbol that cannot be negative is at most LONGEST_AXIS."""
    if value.constant is not None:
        return INT64_MIN <= value.constant <= INT64_MAX
    return _magnitude(value) <= INT64_MAX and all(map(stays_in_64_bits, operands_in(value)))


def operands_in(value: Expr) -> list[Expr]:
    """Those of the operations that are its factors."""
    atoms = (atom for monomial, _ in value.terms for atom in monomial)
    return [operand for atom in atoms if isinstance(atom, Operation) for operand in atom.operands]


@remembered
def _magnitude(value: Expr) -> int:
    return sum(abs(factor) * math.prod(map(_of_atom, atoms)) for atoms, factor in value.terms)


def _of_atom(atom: Atom) -> int:
    bound = max(-atom.low, atom.high)
    if not isinstance(atom, Operation):
        return bound if atom.low < 0 else min(bound, LONGEST_AXIS)
    if atom.kind in ("floordiv", "mod"):
        return min(bound, _magnitude(atom.operands[atom.kind == "mod"]))
    return bound if atom.kind in ("zero", "nonnegative") else min(bound, max(map(_magnitude, atom.operands)))
