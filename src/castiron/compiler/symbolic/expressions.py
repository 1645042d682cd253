"""The canonical form, and the operations that it has atoms for."""

from __future__ import annotations

import hashlib
import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, reduce
from typing import Final, Literal, TypeAlias, TypeVar

from castiron.compiler.symbolic.memory import remembered

INT64_MIN: Final = -(2**63)
INT64_MAX: Final = 2**63 - 1

Kind: TypeAlias = Literal["floordiv", "mod", "min", "max", "nonnegative", "zero", "select"]
Monomial: TypeAlias = "tuple[Atom, ...]"

_LARGEST_MERGED: Final = 1 << 31  # divisor that may be rewritten, which keeps its numerator within 64 bits
_NO_SYMBOLS: Final[frozenset[Symbol]] = frozenset()


class Atom:
    """A factor of a term. Atoms are interned, and `key` orders them the same way in every process."""

    key: str
    low: int
    high: int
    symbols: frozenset[Symbol]

    @cached_property
    def expr(self) -> Expr:
        return Expr((((self,), 1),))


class Symbol(Atom):
    name: str
    extent: Expr | None  # an index is below its extent

    def __repr__(self) -> str:
        return self.name


class Operation(Atom):
    """`nonnegative` and `zero` test their operand, and `select` takes (condition, if true, if false)."""

    kind: Kind
    operands: tuple[Expr, ...]

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.operands))})"


_atoms: Final[weakref.WeakValueDictionary[str, Atom]] = weakref.WeakValueDictionary()
_interning: Final = threading.Lock()  # or threads that compile at once could each get an atom for one key
_key_of: Final = operator.attrgetter("key")
_AtomT = TypeVar("_AtomT", bound=Atom)


def _intern(atom: _AtomT, key: str, low: int, high: int) -> _AtomT:
    # A digest keeps the keys of deeply nested expressions short.
    atom.key = key if len(key) < 80 else "~" + hashlib.blake2b(key.encode(), digest_size=16).hexdigest()
    atom.low, atom.high = max(low, INT64_MIN), min(high, INT64_MAX)
    with _interning:
        known = _atoms.setdefault(atom.key, atom)
    assert isinstance(known, type(atom))
    return known


@remembered
def symbol(name: str, low: int = 0, high: int = INT64_MAX, extent: Expr | None = None) -> Symbol:
    atom = Symbol()
    atom.name, atom.extent, atom.symbols = name, extent, frozenset((atom,))
    if extent is not None:
        high = max(extent.high - 1, 0)
    return _intern(atom, f"{name}[{low},{high if extent is None else extent.key}]", low, high)


def _operation(kind: Kind, operands: tuple[Expr, ...], low: int, high: int) -> Expr:
    if low == high:
        return expr(low)
    atom = Operation()
    atom.kind, atom.operands = kind, operands
    atom.symbols = frozenset().union(*(operand.symbols for operand in operands))
    return _intern(atom, f"{kind}({','.join(operand.key for operand in operands)})", low, high).expr


class Expr:
    """A sum of terms, each a coefficient times a monomial. The constant term, if any, comes first."""

    __slots__ = ("_hash", "_key", "constant", "high", "low", "symbols", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms, self._key = terms, ""
        self.constant: int | None = 0 if not terms else terms[0][1] if len(terms) == 1 and not terms[0][0] else None
        self._hash = hash(terms if self.constant is None else self.constant)
        self.low, self.high, self.symbols = _summary(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self.terms == other.terms
        return self.constant is not None and self.constant == other

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until run time: compare it with 0 or 1")

    def __int__(self) -> int:
        assert self.constant is not None, f"{self} is not a constant"
        return self.constant

    def __repr__(self) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            return "*".join([str(factor)] * (factor != 1 or not monomial) + [repr(atom) for atom in monomial])

        return " + ".join(term(*each) for each in reversed(self.terms)).replace("+ -", "- ") or "0"

    @property
    def key(self) -> str:
        if not self._key:
            self._key = "+".join([f"{factor}*{'*'.join(map(_key_of, monomial))}" for monomial, factor in self.terms])
        return self._key

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is nothing more."""
        if len(self.terms) == 1 and self.terms[0][1] == 1 and len(self.terms[0][0]) == 1:
            return self.terms[0][0][0]
        return None

    def __add__(self, other: Size) -> Expr:
        return _add(self, other)

    __radd__ = __add__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Size) -> Expr:
        return self + -other

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __mul__(self, other: Size) -> Expr:
        return _multiply(self, other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Expr:
        return _floordiv(self, expr(other))

    def __rfloordiv__(self, other: int) -> Expr:
        return _floordiv(expr(other), self)

    def __mod__(self, other: Size) -> Expr:
        return _mod(self, expr(other))

    def __rmod__(self, other: int) -> Expr:
        return _mod(expr(other), self)

    def rebuild(self, replace: Callable[[Atom], Expr]) -> Expr:
        """The same polynomial over other atoms."""
        terms: list[tuple[Monomial, int]] = []
        for monomial, factor in self.terms:
            value = replace(monomial[0]) if len(monomial) == 1 else product(map(replace, monomial))
            terms += [(atoms, coefficient * factor) for atoms, coefficient in value.terms]
        return _collect(terms)

    def substitute(self, values: Mapping[Symbol, Expr]) -> Expr:
        done: dict[Atom, Expr] = dict(values.items())

        def replace(atom: Atom) -> Expr:
            if atom not in done:
                if isinstance(atom, Operation) and not atom.symbols.isdisjoint(values):
                    done[atom] = _CONSTRUCTORS[atom.kind](*(operand.rebuild(replace) for operand in atom.operands))
                else:
                    done[atom] = atom.expr
            return done[atom]

        return self if self.symbols.isdisjoint(values) else self.rebuild(replace)

    def linear_in(self, variable: Symbol) -> tuple[Expr, Expr] | None:
        """(base, slope) such that this is base + slope * variable, if there are such."""
        slope, base = _split(self, (variable,), 1)
        return None if variable in slope.symbols or variable in base.symbols else (base, slope)


Size: TypeAlias = Expr | int


def _summary(terms: Iterable[tuple[Monomial, int]]) -> tuple[int, int, frozenset[Symbol]]:
    """The least value, the greatest, and the symbols."""
    low, high, symbols = 0, 0, _NO_SYMBOLS
    for monomial, factor in terms:
        least = most = factor
        for atom in monomial:
            symbols = symbols | atom.symbols if symbols else atom.symbols
            if least >= 0 and atom.low >= 0:
                least, most = least * atom.low, most * atom.high
            else:
                corners = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
                least, most = min(corners), max(corners)
        low, high = low + least, high + most
    if low != high:  # the VM traps on sizes that leave 64 bits
        low, high = low if low > INT64_MIN else INT64_MIN, high if high < INT64_MAX else INT64_MAX
    return low, high, symbols


def expr(value: Size) -> Expr:
    return value if isinstance(value, Expr) else _number(operator.index(value))


@remembered
def _number(value: int) -> Expr:
    return Expr((((), value),) if value else ())


ZERO: Final = expr(0)
ONE: Final = expr(1)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Expr:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: tuple(map(_key_of, term[0])))
    return Expr(tuple(kept))


@remembered
def _add(a: Expr, b: Size) -> Expr:
    b = expr(b)
    return _collect(a.terms + b.terms) if a.terms and b.terms else a if a.terms else b


@remembered
def _multiply(a: Expr, b: Size) -> Expr:
    b = expr(b)
    if a.constant is not None:
        a, b = b, a
    if (by := b.constant) is not None:  # the terms keep their order
        return a if by == 1 else Expr(tuple([(monomial, factor * by) for monomial, factor in a.terms])) if by else ZERO
    pairs = itertools.product(a.terms, b.terms)
    return _collect((tuple(sorted(left + right, key=_key_of)), x * y) for (left, x), (right, y) in pairs)


def total(values: Iterable[Size]) -> Expr:
    return _collect(term for value in values for term in expr(value).terms)


def product(values: Iterable[Size]) -> Expr:
    return reduce(operator.mul, values, ONE)


@remembered
def _split(value: Expr, monomial: Monomial, factor: int) -> tuple[Expr, Expr]:
    """(quotient, rest): the terms that factor * monomial divides, so divided, and the others."""
    quotient, rest = [], []
    for atoms, coefficient in value.terms:
        left = list(atoms)
        for atom in monomial:
            if atom in left:
                left.remove(atom)
        if coefficient % factor == 0 and len(left) + len(monomial) == len(atoms):
            quotient.append((tuple(left), coefficient // factor))
        else:
            rest.append((atoms, coefficient))
    return _collect(quotient), Expr(tuple(rest))


def _divide_terms(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """(quotient, rest) with value == quotient * divisor + rest."""
    if len(divisor.terms) == 1:
        return _split(value, *divisor.terms[0])
    quotient, _ = _split(value, *max(divisor.terms, key=lambda term: len(term[0])))
    rest = value - quotient * divisor
    return (quotient, rest) if len(rest.terms) < len(value.terms) else (ZERO, value)


def _ceilings(atom: Atom) -> tuple[Expr, ...]:
    """Expressions that an atom never exceeds."""
    if isinstance(atom, Symbol):
        return () if atom.extent is None else (atom.extent - 1,)
    assert isinstance(atom, Operation)
    if atom.kind == "min":
        return atom.operands
    if atom.kind == "mod" and atom.operands[1].low > 0:
        return (atom.operands[1] - 1,)
    if atom.kind == "floordiv" and isinstance(index := atom.operands[0].atom, Symbol) and index.extent is not None:
        quotient, rest = _divide_terms(index.extent, atom.operands[1])
        if rest == 0 and atom.operands[1].low >= 0:
            return (quotient - 1,)
    return ()


@remembered
def is_nonnegative(value: Expr, depth: int = 6) -> bool:
    """True only where it can be proved."""
    if value.low >= 0 or value.high < 0 or depth == 0:
        return value.low >= 0
    for monomial, factor in value.terms:
        for position, atom in enumerate(monomial):
            others = monomial[:position] + monomial[position + 1 :]
            if any(other.low < 0 for other in others):
                continue
            if factor < 0:
                bounds = _ceilings(atom)
            else:
                bounds = atom.operands if isinstance(atom, Operation) and atom.kind == "max" else ()
            if bounds:
                weight = Expr(((others, factor),))
                return any(is_nonnegative(value + weight * (bound - atom.expr), depth - 1) for bound in bounds)
    return False


def _is_below(value: Expr, limit: Size) -> bool:
    return value.low >= 0 and is_nonnegative(limit - 1 - value)


def _common_factor(value: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """(g, coarse, fine) with value == g * coarse + fine, where g divides `divisor` and 0 <= fine < g."""
    for factor in sorted({math.gcd(coefficient, divisor) for _, coefficient in value.terms} - {1}, reverse=True):
        coarse, fine = _split(value, (), factor)
        if _is_below(fine, factor):
            return factor, coarse, fine
    return None


def _without_whole_steps(value: Expr, by: int) -> tuple[int, Expr]:
    """(steps, rest) with value == steps * by + rest, and a constant term from 0 to by - 1 where the others are >= 0.

    A strided window's (n - 1) // 2 + 1 becomes (n + 1) // 2, so that products of such sizes are plainly not negative.
    """
    constant = 0 if value.terms[0][0] else value.terms[0][1]
    steps = constant // by if by < _LARGEST_MERGED and (value - constant).low >= 0 else 0
    return steps, value - steps * by


@remembered
def _floordiv(value: Expr, divisor: Expr) -> Expr:
    by = divisor.constant
    if by == 0:
        return ZERO
    if by is not None and value.constant is not None:
        return expr(value.constant // by)
    quotient, rest = _divide_terms(value, divisor)
    if rest == 0 or _is_below(rest, divisor):
        return quotient
    if by is not None and rest.constant is not None:
        return quotient + rest // by
    if rest.low < 0 <= value.low:  # a numerator that stays positive divides more cheaply
        quotient, rest = ZERO, value
    inner = rest.atom
    if isinstance(inner, Operation) and inner.kind == "floordiv" and min(divisor.low, inner.operands[1].low) >= 0:
        return quotient + inner.operands[0] // (inner.operands[1] * divisor)
    if by is not None and by > 0:
        steps, rest = _without_whole_steps(rest, by)
        quotient += steps
        inner = Expr(rest.terms[-1:]).atom
        if isinstance(inner, Operation) and inner.kind == "floordiv":
            shift, first = (rest - inner.expr).constant, inner.operands[1].constant
            if shift is not None and first is not None and 0 <= shift < by and 0 < first * by < _LARGEST_MERGED:
                return quotient + (inner.operands[0] + shift * first) // (first * by)
        if common := _common_factor(rest, by):
            return quotient + common[1] // (by // common[0])
        low, high = rest.low // by, rest.high // by
    elif divisor.low >= 0:
        low, high = min(rest.low, 0), max(rest.high, 0)
    else:
        low, high = INT64_MIN, INT64_MAX
    return quotient + _operation("floordiv", (rest, divisor), low, high)


@remembered
def _mod(value: Expr, divisor: Expr) -> Expr:
    by = divisor.constant
    if by == 0:
        return ZERO
    if by is not None and value.constant is not None:
        return expr(value.constant % by)
    _, rest = _divide_terms(value, divisor)
    if rest == 0 or _is_below(rest, divisor):
        return rest
    if by is not None and rest.constant is not None:
        return rest % by
    if rest.low < 0 <= value.low:
        rest = value
    if by is not None and by > 0:
        _, rest = _without_whole_steps(rest, by)
        if _is_below(rest, by):
            return rest
        if common := _common_factor(rest, by):
            factor, coarse, fine = common
            return coarse % (by // factor) * factor + fine
    return _operation("mod", (rest, divisor), min(divisor.low + 1, 0), max(divisor.high - 1, 0))


@remembered
def _extreme(kind: Literal["min", "max"], values: tuple[Size, ...]) -> Expr:
    def covers(a: Expr, b: Expr) -> bool:
        small, large = (a, b) if kind == "min" else (b, a)
        return small.high <= large.low or is_nonnegative(large - small)

    kept: list[Expr] = []
    for value in map(expr, values):
        inner = value.atom
        for each in inner.operands if isinstance(inner, Operation) and inner.kind == kind else (value,):
            if not any(covers(other, each) for other in kept):
                kept = [other for other in kept if not covers(each, other)] + [each]
    if len(kept) == 1:
        return kept[0]
    pick = min if kind == "min" else max
    return _operation(kind, tuple(sorted(kept, key=_key_of)), pick(e.low for e in kept), pick(e.high for e in kept))


def minimum(*values: Size) -> Expr:
    return _extreme("min", values)


def maximum(*values: Size) -> Expr:
    return _extreme("max", values)


@remembered
def _nonnegative(value: Expr) -> Expr:
    if is_nonnegative(value):
        return ONE
    if is_nonnegative(-1 - value):
        return ZERO
    # 16*tile + lane - 32 >= 0 does not depend on the lane.
    if common := _common_factor(value, 0):
        value = common[1]
    return _operation("nonnegative", (value,), 0, 1)


@remembered
def _zero(value: Expr) -> Expr:
    if value.constant is not None:
        return expr(value.constant == 0)
    if is_nonnegative(value - 1) or is_nonnegative(-1 - value):
        return ZERO
    if (value.low, value.high) == (0, 1):
        return 1 - value
    divisor = math.gcd(*(factor for monomial, factor in value.terms if monomial))
    if value.terms[0][1] % divisor:
        return ZERO
    return _operation("zero", (value // (divisor if value.terms[-1][1] > 0 else -divisor),), 0, 1)


def at_least(a: Size, b: Size) -> Expr:
    a, b = expr(a), expr(b)
    # Deciding by bounds first keeps INT64_MIN and INT64_MAX out of differences.
    return ONE if a.low >= b.high else ZERO if a.high < b.low else _nonnegative(a - b)


def equal(a: Size, b: Size) -> Expr:
    return _zero(expr(a) - b)


@remembered
def select(condition: Expr, if_true: Size, if_false: Size) -> Expr:
    a, b = expr(if_true), expr(if_false)
    if condition.constant is not None or a == b:
        return b if condition == 0 else a
    return _operation("select", (condition, a, b), min(a.low, b.low), max(a.high, b.high))


_CONSTRUCTORS: Final[Mapping[Kind, Callable[..., Expr]]] = {
    "floordiv": _floordiv,
    "mod": _mod,
    "min": minimum,
    "max": maximum,
    "nonnegative": _nonnegative,
    "zero": _zero,
    "select": select,
}
