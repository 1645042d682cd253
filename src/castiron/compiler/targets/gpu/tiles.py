"""The heart of every GPU product: operands pass through workgroup memory, and sums stay in registers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final, Protocol

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.symbolic import Expr, Size, ceildiv, expr
from castiron.compiler.targets.gpu.workgroup import Workgroup
from castiron.format.dtypes import DType

_UNROLLED: Final = 4  # steps of the depth: enough to hide the loop, and a driver still compiles it quickly
_PADDING: Final = 4  # words after a line of workgroup memory: lines then start in different banks, and stay aligned


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a tile. Thread t has t, t + threads and so on, so that neighbours store together."""

    threads: int
    each: int

    @property
    def size(self) -> int:
        return self.threads * self.each

    def owned(self, thread: Expr) -> list[Expr]:
        return [thread + self.threads * i for i in range(self.each)]


@dataclass(frozen=True)
class Tile:
    rows: Side
    columns: Side
    step: int = 16  # of the depth, staged at a time

    @property
    def invocations(self) -> int:
        return self.rows.threads * self.columns.threads

    def threads_of(self, invocation: Expr) -> tuple[Expr, Expr]:
        return invocation // self.columns.threads, invocation % self.columns.threads


class Lines:
    """Workgroup memory with a line along `side` for each step of the depth."""

    def __init__(self, b: Workgroup, dtype: DType, side: Side, count: int) -> None:
        self._b, self._side = b, side
        self._stride = side.size + _PADDING
        self._memory = b.shared(dtype, count * self._stride)

    def write(self, line: Expr, i: Expr, value: Value) -> None:
        # What one thread owns lies side by side, for the driver to read as a vector.
        place = i % self._side.threads * self._side.each + i // self._side.threads
        self._b.store(self._memory, line * self._stride + place, value)

    def read(self, line: Expr, thread: Expr) -> list[Value]:
        first = line * self._stride + thread * self._side.each
        return [self._b.load(self._memory, first + i) for i in range(self._side.each)]


class Operand(Protocol):
    def fetch(self, first: Expr) -> Callable[[], None]:
        """Loads a step of the depth into registers. The result puts it into workgroup memory."""

    def read(self, first: Expr, k: Expr, thread: Expr) -> list[Value]:
        """What a thread owns at depth `first + k`."""


@dataclass(frozen=True)
class Resident:
    """An operand that is in workgroup memory whole."""

    lines: Lines

    def fetch(self, first: Expr) -> Callable[[], None]:
        return lambda: None

    def read(self, first: Expr, k: Expr, thread: Expr) -> list[Value]:
        return self.lines.read(first + k, thread)


class Streamed:
    """An operand that is staged step by step.

    `line(i)` gives the function from a depth to the element at place i of the side. It is called once, ahead of the
    loop. `along_depth` says in which direction neighbouring invocations find neighbours in memory.
    """

    def __init__(
        self,
        b: Workgroup,
        dtype: DType,
        side: Side,
        step: int,
        depth: Expr,
        line: Callable[[Expr], Callable[[Expr], Value]],
        *,
        along_depth: bool,
    ) -> None:
        self._b, self._dtype, self._step, self._depth = b, dtype, step, depth
        self._lines = Lines(b, dtype, side, step)
        self._shares: list[tuple[Expr, Expr, Expr]] = []  # (whether this invocation has it, i, k)
        for first in range(0, side.size * step, b.invocations):
            slot = b.invocation + first
            i, k = (slot // step % side.size, slot % step) if along_depth else (slot % side.size, slot // side.size)
            self._shares.append((symbolic.less(slot, side.size * step), i, k))
        self._loads = {i: line(i) for i in dict.fromkeys(i for _, i, _ in self._shares)}

    def fetch(self, first: Expr) -> Callable[[], None]:
        b = self._b
        depths = {k: b.clamped(first + k, self._depth) for k in dict.fromkeys(k for _, _, k in self._shares)}
        values = [self._loads[i](depths[k]) for _, i, k in self._shares]

        def put() -> None:
            for (is_mine, i, k), loaded in zip(self._shares, values, strict=True):
                value = b.convert(loaded, self._dtype)
                if self._depth % self._step != 0:
                    value = b.select(symbolic.less(first + k, self._depth), value, 0)
                with b.masked(is_mine):
                    self._lines.write(k, i, value)

        return put

    def read(self, first: Expr, k: Expr, thread: Expr) -> list[Value]:
        return self._lines.read(k, thread)


class Sums:
    """An invocation's part of a tile, by row and then by column."""

    def __init__(self, b: Workgroup, tile: Tile, dtype: DType) -> None:
        self._b, self._tile, self._dtype = b, tile, dtype
        self.row_thread, self.column_thread = tile.threads_of(b.invocation)
        zero = b.constant(0, dtype)
        self.cells = [[b.variable(zero) for _ in range(tile.columns.each)] for _ in range(tile.rows.each)]

    def add_product(self, left: Operand, right: Operand, depth: Expr) -> None:
        """Each round issues the loads of one step, and multiplies the step before while they are on their way."""
        b, step = self._b, self._tile.step
        with b.loop(symbolic.select(symbolic.less(0, depth), ceildiv(depth, step) + 1, 0)) as turn:
            puts = [operand.fetch(turn * step) for operand in (left, right)]
            with (
                b.when(symbolic.less(0, turn)),
                b.loop(step // _UNROLLED) as run,
                b.loop(_UNROLLED, unroll=_UNROLLED) as i,
            ):
                first, k = (turn - 1) * step, run * _UNROLLED + i
                self._add_outer(left.read(first, k, self.row_thread), right.read(first, k, self.column_thread))
            b.barrier()
            for put in puts:
                put()
            b.barrier()

    def _add_outer(self, column: Sequence[Value], row: Sequence[Value]) -> None:
        for factor, cells in zip(column, self.cells, strict=True):
            for other, cell in zip(row, cells, strict=True):
                cell.set(self._b.fma(factor, other, cell.get()))

    @contextmanager
    def each(self, origin: tuple[Size, Size], limits: tuple[Size, Size]) -> Iterator[tuple[Expr, Expr, Value]]:
        """(row, column, sum) for the sums within `limits`. It is a loop, so an epilogue's code is there only once."""
        b, rows, columns = self._b, self._tile.rows, self._tile.columns
        spilled = b.scratch(self._dtype, rows.each * columns.each)
        for place, cell in enumerate(cell for cells in self.cells for cell in cells):
            b.store(spilled, place, cell.get())
        top, left = expr(origin[0]) + self.row_thread, expr(origin[1]) + self.column_thread
        with (
            b.loop(rows.each) as i,
            b.within(top + i * rows.threads, limits[0]) as row,
            b.loop(columns.each) as j,
            b.within(left + j * columns.threads, limits[1]) as column,
        ):
            yield row, column, b.load(spilled, i * columns.each + j)
