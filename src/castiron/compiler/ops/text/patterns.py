"""Parses regular expressions in RE2's syntax."""

import itertools
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Final, TypeAlias

Ranges: TypeAlias = tuple[tuple[int, int], ...]
"""Code points, each run from its first to its last, in order."""

_MOST_REPEATS: Final = 1000
_DEEPEST: Final = 100
_LAST_CASED: Final = 0x1E943
_CONTROLS: Final = {"a": 7, "f": 12, "n": 10, "r": 13, "t": 9, "v": 11}
_ASCII_CLASSES: Final = {  # as pairs of a first and a last character
    **{"alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f"},
    **{"digit": "09", "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  "},
    **{"upper": "AZ", "word": "09AZ__az", "xdigit": "09AFaf"},
}
_PERL_CLASSES: Final = {"d": "09", "s": "\t\n\f\r  ", "w": _ASCII_CLASSES["word"]}
_REPETITION: Final = r"([*+?])\??|\{(0|[1-9][0-9]{0,8})(,(0|[1-9][0-9]{0,8})?)?\}\??"


class PatternError(Exception):
    """It is not RE2's syntax, or is a part of it that is not supported."""


@dataclass(frozen=True)
class Characters:
    ranges: Ranges


@dataclass(frozen=True)
class Assertion:
    kind: str  # A, z, b and B as in RE2's escapes, and ^ and $ for the ends of a line


@dataclass(frozen=True)
class Sequence:
    parts: tuple["Pattern", ...]


@dataclass(frozen=True)
class Choice:
    parts: tuple["Pattern", ...]


@dataclass(frozen=True)
class Repeat:
    """Greed makes no difference to a full match, or to the longest."""

    part: "Pattern"
    least: int
    most: int | None


Pattern: TypeAlias = Characters | Assertion | Sequence | Choice | Repeat


def _union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            first, earlier = merged.pop()
            last = max(last, earlier)
        merged.append((first, last))
    return tuple(merged)


def _complement(ranges: Ranges) -> Ranges:
    gaps = itertools.pairwise([(-1, -1), *ranges, (sys.maxunicode + 1, 0)])
    return tuple((before[1] + 1, after[0] - 1) for before, after in gaps if before[1] + 1 < after[0])


def _pairs(text: str) -> Ranges:
    return tuple(zip(map(ord, text[::2]), map(ord, text[1::2]), strict=True))


WORD: Final = _pairs(_PERL_CLASSES["w"])
NEWLINE: Final = _pairs("\n\n")


@cache
def _case_orbits() -> list[list[int]]:
    """The characters that Unicode's simple case folding makes one."""
    orbits = defaultdict(list)
    for letter in map(chr, range(_LAST_CASED + 1)):
        orbits[next(form for form in (letter.casefold(), letter.lower(), letter) if len(form) == 1)].append(ord(letter))
    return [each for each in orbits.values() if len(each) > 1]


@cache
def _categories() -> dict[str, list[tuple[int, int]]]:
    found, first = defaultdict(list, Any=[(0, sys.maxunicode)]), 0
    for name, run in itertools.groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        after = first + len(list(run))
        for each in (name, name[0]) if name != "Cn" else ():
            found[each].append((first, after - 1))
        first = after
    return dict(found)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at, self._flags = text, 0, frozenset[str]()

    def whole(self) -> Pattern:
        pattern = self._choice(0)
        if self._at < len(self._text):
            raise PatternError("a ) closes no group")
        return pattern

    def _take(self, expression: str) -> re.Match[str] | None:
        match = re.compile(expression, re.DOTALL).match(self._text, self._at)
        self._at = match.end() if match else self._at
        return match

    def _unsupported(self, what: str) -> PatternError:
        return PatternError(f"{what}, at {self._text[self._at : self._at + 12]!r}, is not supported")

    def _choice(self, depth: int) -> Pattern:
        if depth > _DEEPEST:
            raise PatternError(f"its groups nest more than {_DEEPEST} deep")
        options: list[list[Pattern]] = [[]]
        can_repeat = False
        while not self._take(r"(?=\)|\Z)"):
            if self._take(r"\|"):
                options.append([])
                can_repeat = False
            elif match := self._take(_REPETITION):
                if not can_repeat:
                    raise PatternError(f"the repetition {match[0]!r} follows nothing that can be repeated")
                options[-1].append(_repeated(options[-1].pop(), match))
                can_repeat = False
            else:
                atoms = self._atoms(depth)
                options[-1] += atoms
                can_repeat = bool(atoms)
        return Choice(tuple(Sequence(tuple(each)) for each in options))

    def _atoms(self, depth: int) -> list[Pattern]:
        if match := self._take(r"\(\?([imsU]*)(?:-([imsU]+))?([:)])"):
            flags = self._flags.union(match[1]).difference(match[2] or "")
            if match[3] == ":":
                return [self._group(flags, depth)]
            self._flags = flags
            return []
        if self._take(r"\((?:\?P?<\w+>|(?!\?))"):
            return [self._group(self._flags, depth)]
        if self._take(r"(?=\()"):
            raise self._unsupported("a lookaround or another special group")
        if match := self._take(r"\\Q(.*?)(?:\\E|\Z)"):
            return [Characters(self._folded([(ord(each), ord(each))])) for each in match[1]]
        if match := self._take(r"\\([AzbB])|[$^]"):
            return [Assertion(match[1] or (match[0] if "m" in self._flags else {"^": "A", "$": "z"}[match[0]]))]
        if self._take(r"\."):
            return [Characters(_complement(() if "s" in self._flags else NEWLINE))]
        if match := self._take(r"\[(\^?)"):
            return [Characters(_complement(self._bracketed()) if match[1] else self._bracketed())]
        if (named := self._named_class()) is not None:
            return [Characters(named)]
        code = self._character()
        return [Characters(self._folded([(code, code)]))]

    def _group(self, flags: frozenset[str], depth: int) -> Pattern:
        outer, self._flags = self._flags, flags
        pattern = self._choice(depth + 1)
        if not self._take(r"\)"):
            raise PatternError("a ) is missing")
        self._flags = outer
        return pattern

    def _folded(self, ranges: Iterable[tuple[int, int]], *, negated: bool = False) -> Ranges:
        result = _union(ranges)
        if "i" in self._flags:
            inside = {code for first, last in result for code in range(first, min(last, _LAST_CASED) + 1)}
            others = (code for orbit in _case_orbits() if not inside.isdisjoint(orbit) for code in orbit)
            result = _union([*result, *((code, code) for code in others)])
        return _complement(result) if negated else result

    def _named_class(self) -> Ranges | None:
        if match := self._take(r"\\([dswDSW])"):
            return self._folded(_pairs(_PERL_CLASSES[match[1].lower()]), negated=match[1].isupper())
        if match := self._take(r"\\([pP])(?:\{(\^?)([^}]*)\}|(.))"):
            if (ranges := _categories().get(match[4] or match[3])) is None:
                raise PatternError(f"{match[0]} is not a general category of Unicode, and scripts are not supported")
            return self._folded(ranges, negated=(match[1] == "P") != bool(match[2]))
        return None

    def _bracketed(self) -> Ranges:
        ranges: list[tuple[int, int]] = []
        start = self._at
        while self._at == start or not self._take(r"\]"):
            if match := self._take(r"\[:(\^?)(.*?):\]"):
                if match[2] not in _ASCII_CLASSES:
                    raise PatternError(f"there is no class {match[0]}")
                ranges += self._folded(_pairs(_ASCII_CLASSES[match[2]]), negated=bool(match[1]))
            elif (named := self._named_class()) is not None:
                ranges += named
            else:
                first = self._character()
                last = self._character() if self._take(r"-(?=[^\]])") else first
                if last < first:
                    raise PatternError(f"the range {chr(first)}-{chr(last)} runs backwards")
                ranges += self._folded([(first, last)])
        return _union(ranges)

    def _character(self) -> int:
        if match := self._take(r"[^\\]|\\[\x00-/:-@\[-`{-\x7f]"):
            return ord(match[0][-1])
        if match := self._take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return int(match[1], 8)
        if match := self._take(r"\\x(?:([0-9a-fA-F]{2})|\{0*((?:10|[0-9a-fA-F]?)[0-9a-fA-F]{1,4})\})"):
            return int(match[1] or match[2], 16)
        if match := self._take(r"\\([afnrtv])"):
            return _CONTROLS[match[1]]
        raise self._unsupported("an escape") if self._at < len(self._text) else PatternError("a ] is missing")


def _repeated(part: Pattern, match: re.Match[str]) -> Repeat:
    if match[1]:
        return Repeat(part, int(match[1] == "+"), 1 if match[1] == "?" else None)
    least = int(match[2])
    most = int(match[4]) if match[4] else None if match[3] else least
    if not least <= (least if most is None else most) <= _MOST_REPEATS:
        raise PatternError(f"the counts in {match[0]} must be in order, and at most {_MOST_REPEATS}")
    return Repeat(part, least, most)


def parse(text: str) -> Pattern:
    return _Parser(text).whole()
