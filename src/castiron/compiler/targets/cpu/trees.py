"""Decision trees on a CPU.

One walk waits for two loads at every step, so several go at once: rows through one tree, or one row through several
trees where too few rows are left. A task takes its block of rows through every tree, from keys that it makes once.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Final

from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.trees import IDENTITIES, TreeWalk
from castiron.compiler.schedule.commands import THREADS
from castiron.compiler.symbolic import Expr, Size, ceildiv, maximum, minimum
from castiron.compiler.targets.cpu.task import Task

_WALKS: Final = 10  # each needs a general register
_SMALL_TREE: Final = 1024  # nodes, which leave room for the keys in the first cache
_KEYS_FOR_SMALL_TREES: Final = 16 << 10  # bytes
_KEYS_FOR_LARGE_TREES: Final = 128 << 10  # bytes: more rows share the cost of fetching each tree
_MOST_ROWS: Final = 1024
_TASKS_PER_THREAD: Final = 2


class TreeKernel:
    def __init__(self, b: Task, walk: TreeWalk) -> None:
        self._b, self._walk, self._forest = b, walk, walk.forest
        self._trees, self._columns = int(walk.forest.steps.size), walk.keys.columns
        self._targets = int(walk.totals.shape[1])
        is_small = int(walk.forest.nodes.size) <= _SMALL_TREE * self._trees
        room = _KEYS_FOR_SMALL_TREES if is_small else _KEYS_FOR_LARGE_TREES
        self._most_groups = max(min(room // (8 * self._columns), _MOST_ROWS) // _WALKS, 1)
        self._keys = b.scratch(INDEX, self._most_groups * _WALKS * self._columns)
        self._sums = b.scratch(walk.totals.dtype, self._most_groups * _WALKS * self._targets)

    def build(self) -> Expr:
        """Gives the number of tasks."""
        b, totals = self._b, self._walk.totals
        rows = totals.shape[0]
        share = ceildiv(rows, THREADS.expr * _TASKS_PER_THREAD * _WALKS)
        block = minimum(maximum(share, 1), self._most_groups) * _WALKS
        first = b.named(b.number * block)
        count = b.named(minimum(rows - first, block))
        with b.loop(count) as row:
            self._make_keys(first + row, row)
        identity = b.constant(IDENTITIES[self._forest.combiner], totals.dtype)
        b.for_each(count * self._targets, lambda i: b.store(self._sums, i, identity))
        with b.when(b.integer(count) >= _WALKS), b.loop(self._trees) as tree:
            self._rows_through_tree(count // _WALKS, tree)
        with b.loop(count, count // _WALKS * _WALKS) as row:
            with b.loop(self._trees // _WALKS) as group:
                self._row_through_trees(row, group * _WALKS, _WALKS)
            if rest := self._trees % _WALKS:
                self._row_through_trees(row, self._trees - rest, rest)
        with b.loop(count) as row, b.loop(self._targets) as target:
            totals.store(b, (first + row, target), b.load(self._sums, row * self._targets + target))
        return ceildiv(rows, block)

    def _make_keys(self, source: Expr, row: Expr) -> None:
        b, keys, start = self._b, self._walk.keys, row * self._columns

        def convert(feature: Expr) -> None:
            key, is_missing = keys.read(b, source, feature)
            for copy, of_missing in enumerate(keys.of_missing):
                shifted = b.select(is_missing, of_missing, key) << self._forest.column_bits
                b.store(self._keys, start + 1 + copy * keys.features + feature, shifted)

        b.store(self._keys, start, b.constant(0, INDEX))
        b.for_each(keys.features, convert)

    def _rows_through_tree(self, groups: Expr, tree: Expr) -> None:
        b = self._b
        steps, target = self._forest.steps.load(b, [tree]), b.index(self._forest.first_targets.load(b, [tree]))
        with b.loop(groups) as group:
            leaves = self._leaves(group * _WALKS, [(i, tree) for i in range(_WALKS)], steps)
            sums = b.offset(self._sums, group * _WALKS * self._targets + target)
            for i, leaf in enumerate(leaves):
                self._add(b.offset(sums, i * self._targets), leaf)

    def _row_through_trees(self, row: Expr, first: Size, count: int) -> None:
        b, trees = self._b, [first + i for i in range(count)]
        steps = reduce(b.maximum, (self._forest.steps.load(b, [tree]) for tree in trees))
        for tree, leaf in zip(trees, self._leaves(row, [(0, tree) for tree in trees], steps), strict=True):
            target = b.index(self._forest.first_targets.load(b, [tree])) if self._forest.span < self._targets else 0
            self._add(b.offset(self._sums, row * self._targets + target), leaf)

    def _leaves(self, first_row: Expr, walks: Sequence[tuple[int, Size]], steps: Value) -> list[Value]:
        """Each walk is a row, counted from the first, and a tree."""
        b, forest = self._b, self._forest
        nodes, keys = b.pointer(forest.nodes), b.offset(self._keys, first_row * self._columns)
        words = [b.variable(b.load(nodes, tree)) for _, tree in walks]

        def descend() -> None:
            for (row, _), word in zip(walks, words, strict=True):
                key = b.load(b.offset(keys, row * self._columns), b.index(forest.column(word.get())))
                word.set(b.load(nodes, forest.next_place(b, word.get(), key)))

        with b.loop(b.index(steps)):
            descend()
        with b.repeat_while(lambda: forest.column(reduce(operator.or_, (word.get() for word in words))).ne(0)):
            descend()
        return [word.get() for word in words]

    def _add(self, sums: Value, leaf: Value) -> None:
        b = self._b
        b.for_each(self._forest.span, lambda i: b.store(sums, i, self._forest.combine(b, b.load(sums, i), leaf, i)))
