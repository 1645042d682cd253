"""Regular expressions as deterministic automata, which take one step for each character and never go back."""

from collections.abc import Iterable
from typing import Final

import numpy as np

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Constant, Pointwise, Tensor
from castiron.compiler.ops.ml.lookup import count_below
from castiron.compiler.ops.text import patterns
from castiron.compiler.ops.text.patterns import NEWLINE, WORD, Pattern, PatternError, Ranges
from castiron.compiler.symbolic import Expr
from castiron.format.dtypes import DType

_MOST_POSITIONS: Final = 100_000  # in a pattern whose repetitions are written out
_MOST_WORK: Final = 5_000_000  # visits to positions while the automaton is built: a few seconds
_MATCH: Final = 0  # the position after the pattern
_DEAD: Final = 0  # the state from which nothing matches
_EDGE: Final = 0  # the class that stands for what lies before and after the text
_TOO_LARGE: Final = "its automaton would be too large"


class _Positions:
    """Thompson's construction. A position reads a character, tests an assertion or only leads on."""

    def __init__(self, pattern: Pattern) -> None:
        self.tests: list[patterns.Characters | patterns.Assertion | None] = [None]
        self.successors: list[list[int]] = [[]]
        self.start = self._before(pattern, _MATCH)

    def _add(self, test: patterns.Characters | patterns.Assertion | None, *successors: int) -> int:
        if len(self.tests) > _MOST_POSITIONS:
            raise PatternError(_TOO_LARGE)
        self.tests.append(test)
        self.successors.append(list(successors))
        return len(self.tests) - 1

    def _before(self, pattern: Pattern, following: int) -> int:
        match pattern:
            case patterns.Sequence(parts):
                for part in reversed(parts):
                    following = self._before(part, following)
                return following
            case patterns.Choice(parts):
                return self._add(None, *(self._before(part, following) for part in parts))
            case patterns.Repeat(part, least, most):
                rest = self._add(None, following)
                if most is None:
                    self.successors[rest].append(self._before(part, rest))
                for _ in range((most or least) - least):
                    rest = self._add(None, following, self._before(part, rest))
                return self._before(patterns.Sequence((part,) * least), rest)
        return self._add(pattern, following)

    def reachable(self, positions: Iterable[int], before: str, after: str) -> set[int]:
        """Without reading, between neighbours that are each an edge, a newline, a word character or another."""
        holds = {"A": before == "edge", "z": after == "edge", "b": (before == "word") != (after == "word")}
        holds |= {"^": before in ("edge", "newline"), "$": after in ("edge", "newline"), "B": not holds["b"]}
        found, pending = set(), list(positions)
        while pending:
            if (position := pending.pop()) not in found:
                found.add(position)
                test = self.tests[position]
                if test is None or (isinstance(test, patterns.Assertion) and holds[test.kind]):
                    pending += self.successors[position]
        return found


def _classes(sets: list[Ranges]) -> tuple[Array, Array, Array]:
    """The last code point of each run that no set tells apart, the run's class, and which sets hold each class."""
    ends = np.unique([0x10FFFF, *(end for ranges in sets for first, last in ranges for end in (first - 1, last))])
    ends = ends[ends >= 0]
    if len(ends) * len(sets) > 4 * _MOST_WORK:
        raise PatternError(_TOO_LARGE)
    edges = ([edge for first, last in ranges for edge in (first, last + 1)] for ranges in sets)
    is_inside = np.stack([np.searchsorted(each, ends, "right") % 2 == 1 for each in edges], 1)
    members, classes = np.unique(is_inside, axis=0, return_inverse=True)
    return ends, classes.ravel() + 1, np.concatenate([np.zeros_like(members[:1]), members])


def _tables(pattern: Pattern) -> tuple[Array, Array, list[int], list[list[int]]]:
    """The subset construction. Gives the runs' ends and classes, the first state after each class, and the moves.

    A move is twice the next state, plus 1 if the text before the character is a match.
    """
    positions = _Positions(pattern)
    readers = {at: test.ranges for at, test in enumerate(positions.tests) if isinstance(test, patterns.Characters)}
    sets = {ranges: number for number, ranges in enumerate(dict.fromkeys([WORD, NEWLINE, *readers.values()]))}
    ends, classes, members = _classes(list(sets))
    accepted = [np.flatnonzero(column).tolist() for column in members.T]
    classes_read = {at: accepted[sets[ranges]] for at, ranges in readers.items()}
    kinds = ["edge", *("word" if row[0] else "newline" if row[1] else "other" for row in members[1:])]
    if not any(isinstance(test, patterns.Assertion) for test in positions.tests):
        kinds = ["other"] * len(kinds)
    states: list[tuple[frozenset[int], str]] = [(frozenset(), "")]
    numbers: dict[tuple[frozenset[int], str], int] = {}

    def state(reached: Iterable[int], before: str) -> int:
        key = frozenset(reached), before
        if key[0] and key not in numbers:
            numbers[key] = len(states)
            states.append(key)
        return numbers.get(key, _DEAD)

    starts, moves, work = [state([positions.start], kind) for kind in kinds], [], 0
    for current, before in states:  # which grows
        following: list[list[int]] = [[] for _ in kinds]
        is_match = {}
        for after in dict.fromkeys(kinds):
            reachable = positions.reachable(current, before, after)
            is_match[after] = _MATCH in reachable
            for at in reachable:
                work += 1 + len(classes_read.get(at, ()))
                for each in classes_read.get(at, ()):
                    following[each] += positions.successors[at] if kinds[each] == after else ()
        moves.append(
            [2 * state(reached, kind) + is_match[kind] for reached, kind in zip(following, kinds, strict=True)]
        )
        if (work := work + 4 * len(kinds)) > _MOST_WORK:
            raise PatternError(_TOO_LARGE)
    return ends, classes, starts, moves


class Matcher:
    """Finds one pattern in a vector of code points."""

    def __init__(self, node: Node, pattern: str, characters: Tensor) -> None:
        try:
            ends, classes, starts, moves = _tables(patterns.parse(pattern))
        except PatternError as error:
            node.fail(f"in the pattern {pattern[:200]!r}, {error}", "write it more simply, in RE2's syntax")
        self._starts, self._moves = Constant.of(starts, DType.int32), Constant.of(moves, DType.int32)
        bounds, of_run, last = Constant.of(ends, DType.int32), Constant.of(classes, DType.int32), len(ends) - 1

        def classify(b: KernelBuilder, index: Index) -> Value:
            return of_run.load(b, [b.index(count_below(b, bounds, characters.load(b, index), 0, last, last))])

        self._classes = Pointwise(DType.int32, characters.shape, classify)

    def longest(self, b: KernelBuilder, start: Expr, text: tuple[Expr, Expr]) -> Value:
        """The end of the longest match from `start`, or -1. `text` is the start and the end of what it may see."""

        def class_at(place: Expr) -> Expr:
            is_inside = symbolic.within(place - text[0], text[1] - text[0])
            edge = b.constant(_EDGE, DType.int32)
            return b.index(b.choose(is_inside, lambda: self._classes.load(b, [place]), lambda: edge))

        state = b.variable(self._starts.load(b, [class_at(start - 1)]))
        place, end = b.variable(b.integer(start)), b.variable(b.constant(-1, INDEX))
        with b.repeat_while(lambda: state.get().ne(_DEAD)):
            here = place.get()
            move = self._moves.load(b, (b.index(state.get()), class_at(b.index(here))))
            end.set(b.select((move & 1).ne(0), here, end.get()))
            state.set(move >> 1)
            place.set(here + 1)
        return end.get()
