"""Builds a kernel's control flow and memory accesses.

Index functions are written for one element. Inside `vector`, one index stands for a run of consecutive ones, and
whatever depends on it becomes a vector, so the same function serves scalar code, SIMD code and GPUs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from itertools import zip_longest
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.arithmetic import BOOL, INDEX, Arithmetic
from castiron.compiler.kernel_ir.ir import Function, Instruction, Number, Value, without_dead_code
from castiron.compiler.symbolic import INT64_MAX, INT64_MIN, Atom, Expr, Operation, Size, Symbol, expr
from castiron.format.dtypes import DType
from castiron.format.native import ALIGNMENT, Fault

_MOST_LOADS: Final = 4  # of whole vectors, in the place of one gather
_REGISTERS: Final = 4  # as many as the cycles that an addition takes


class NotVectorizableError(Exception):
    """Control flow depends on the lane. The caller builds the kernel again with one lane."""


@dataclass(frozen=True)
class Variable:
    cell: Value

    def get(self) -> Value:
        value = Value(self.cell.builder, self.cell.dtype, self.cell.lanes)
        value.builder.emit("get", [self.cell], value)
        return value

    def set(self, number: Number) -> None:
        b = self.cell.builder
        value = number if isinstance(number, Value) else b.constant(number, self.cell.dtype)
        assert value.dtype is self.cell.dtype
        if b.computed(value).lanes > self.cell.lanes:
            raise NotVectorizableError
        b.emit("set", [self.cell, b.splat(value, self.cell.lanes)])


@dataclass(frozen=True)
class _Lanes:
    """Which lanes are running."""

    count: int = 1
    lane: Symbol | None = None
    index: Symbol | None = None  # stands for `position`, and is known to be below its extent
    position: Expr = symbolic.ZERO
    tail: Value | None = None  # at least one lane of it is true
    masks: tuple[Value, ...] = ()


class Builder(Arithmetic):
    def __init__(self, width: int = 1) -> None:
        super().__init__()
        self.width = width  # of the vectors that `vector` makes
        self.parameters: dict[Hashable, Value] = {}  # by what the caller must pass
        self.faults: list[Fault] = []
        self.scratch_bytes = 0
        self._bound: dict[Symbol, Value | None] = {}
        self._lanes = _Lanes()

    def finish(self, name: str) -> Function:
        return Function(name, list(self.parameters.values()), without_dead_code(self.body, set()), tuple(self.faults))

    def parameter(self, key: Hashable, dtype: DType = INDEX, *, is_pointer: bool = False) -> Value:
        if key not in self.parameters:
            self.parameters[key] = Value(self, dtype, is_pointer=is_pointer)
        return self.parameters[key]

    # Indices

    def _symbol(self, value: Value | None, low: int = 0, high: int = INT64_MAX, extent: Expr | None = None) -> Symbol:
        name = symbolic.symbol(f"i{len(self._bound):03}", low, high, extent)
        self._bound[name] = value
        return name

    def index(self, value: Value, below: Size | None = None) -> Expr:
        """An integer as an index. `below` promises that 0 <= value < below wherever it is used."""
        value = self.convert(value, INDEX)
        if value.expr is not None:
            return value.expr
        return self._symbol(value, INT64_MIN).expr if below is None else self._symbol(value, extent=expr(below)).expr

    def bind(self, symbol: Symbol, value: Size) -> None:
        """From here on the kernel computes this symbol itself, where the host would otherwise pass it."""
        self._bound[symbol] = self.computed(self.integer(value))

    def _atom(self, atom: Atom) -> Value:
        if atom.symbols.isdisjoint(self._bound):
            return self.parameter(atom.expr)  # a size: the host computes it once
        if isinstance(atom, Symbol):
            value = self._bound[atom]
            assert value is not None
            return value
        assert isinstance(atom, Operation)
        lane = self._lanes.lane
        if atom.kind == "nonnegative" and lane is not None and lane in atom.symbols:
            base, slope = self._along_lanes(atom.operands[0]) or (None, None)
            if base is not None and slope in (1, -1):  # compare 32-bit lanes with one scalar
                limit = self.computed(self.integer(symbolic.clamp(-base * slope, -1, self._lanes.count), DType.int32))
                lanes = self.pure("iota", DType.int32, self._lanes.count, [], self._lanes.count)
                return self.convert(lanes >= limit if slope == 1 else lanes <= limit, INDEX)
        return super()._atom(atom)

    def _expand_anew(self, value: Expr) -> Value:
        if self._lanes.index in value.symbols:
            return self._expand(self._by_lane(value))
        return super()._expand_anew(value)

    def _by_lane(self, value: Expr) -> Expr:
        return value if self._lanes.index is None else value.substitute({self._lanes.index: self._lanes.position})

    def _along_lanes(self, offset: Expr) -> tuple[Expr, Expr] | None:
        """(the first lane's offset, the step from lane to lane), if the step is even."""
        if self._lanes.lane is None:
            return offset, symbolic.ZERO
        offset = self._by_lane(offset)
        return None if self._has_vectors(offset) else offset.linear_in(self._lanes.lane)

    def _has_vectors(self, offset: Expr) -> bool:
        """Whether it depends on values that differ by lane, other than the lane's own number."""
        values = (self._bound.get(each) for each in offset.symbols if each is not self._lanes.lane)
        return any(value is not None and value.lanes > 1 for value in values)

    # Control flow

    @contextmanager
    def _inside(self, body: list[Instruction]) -> Iterator[None]:
        outer = self.body, self._known
        self.body, self._known = body, self._known.copy()
        yield
        self.body, self._known = outer

    def _uniform(self, value: Value) -> Value:
        value = self.computed(value)
        if value.lanes > 1:
            raise NotVectorizableError
        return value

    @contextmanager
    def loop(self, stop: Size, start: Size = 0, *, below: Size | None = None, unroll: int = 0) -> Iterator[Expr]:
        """Counts from `start` up to `stop`. `below` promises that 0 <= counter < below."""
        start, stop = expr(start), expr(stop)
        if stop - start == 1:
            yield start
            return
        counter, first, count = Value(self, INDEX), self._uniform(self.integer(start)), (stop - start).constant
        # A fixed number of rounds stays visible, for unrolling.
        last = self._uniform(self.integer(stop)) if count is None else self._raw("add", first, count)
        loop = self.emit("for", [first, last], counter)
        loop.bodies, loop.detail = ([],), unroll or None
        with self._inside(loop.bodies[0]):
            low = 0 if below is not None else min(start.low, 0)
            yield self._symbol(counter, low, extent=stop if below is None else expr(below)).expr

    @contextmanager
    def loops(self, shape: Sequence[Size]) -> Iterator[tuple[Expr, ...]]:
        with ExitStack() as nest:
            yield tuple(nest.enter_context(self.loop(size)) for size in shape)

    @contextmanager
    def when(self, condition: Value | Expr) -> Iterator[None]:
        branch = self.emit("if", [self._uniform(self.condition(condition))])
        branch.bodies = ([], [])
        with self._inside(branch.bodies[0]):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Directly after a `when`."""
        assert self.body[-1].op == "if"
        with self._inside(self.body[-1].bodies[1]):
            yield

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        loop = self.emit("while", [])
        loop.bodies = ([], [])
        with self._inside(loop.bodies[0]):
            loop.operands = (self._uniform(condition()),)
        with self._inside(loop.bodies[1]):
            yield

    def variable(self, initial: Value, lanes: int | None = None) -> Variable:
        cell = Value(self, initial.dtype, lanes or max(self._lanes.count, self.computed(initial).lanes))
        self.emit("variable", [], cell)
        variable = Variable(cell)
        variable.set(initial)
        return variable

    def call(self, function: Function, *arguments: Value | Size) -> None:
        """A fault of the routine becomes one of the caller."""
        status = Value(self, DType.int32)
        self.emit("call", [a if isinstance(a, Value) else self.integer(a) for a in arguments], status, function)
        for code, fault in enumerate(function.faults, 1):
            self.check(status.ne(code), fault)

    # Vectors and masks

    @contextmanager
    def _running(self, lanes: _Lanes) -> Iterator[None]:
        outer, self._lanes = self._lanes, lanes
        yield
        self._lanes = outer

    @contextmanager
    def vector(self, first: Size, extent: Size, *, partial: bool = False) -> Iterator[Expr]:
        """One index for `width` consecutive ones. If `partial`, those from `extent` on, not all, are masked off."""
        if self.width == 1:
            yield expr(first)
            return
        assert self._lanes.count == 1
        lane = self._symbol(self.pure("iota", INDEX, self.width, [], self.width), extent=expr(self.width))
        index = self._symbol(None, extent=expr(extent))
        lanes = replace(self._lanes, count=self.width, lane=lane, index=index, position=lane.expr + first)
        with self._running(lanes):
            tail = self.computed(self.condition(symbolic.less(lanes.position, extent))) if partial else None
        with self._running(replace(lanes, tail=tail)):
            yield index.expr

    @contextmanager
    def widened(self, extent: Size) -> Iterator[None]:
        """Vectors span several registers if `extent` fills those, so that a running total has independent parts."""
        narrow = self.width
        if narrow > 1 and expr(extent).low >= narrow * _REGISTERS:
            self.width *= _REGISTERS
        yield
        self.width = narrow

    def for_each(
        self, extent: Size, body: Callable[[Expr], object], first: Size = 0, count: Size | None = None
    ) -> None:
        """Calls `body` for the indices below `extent`, in vectors unless this is inside one.

        `first` and `count`, which are multiples of `width`, pick a part of them. On a GPU the indices do not run in
        lockstep, so none may read or write what another writes.
        """
        extent = expr(extent)
        stop = extent if count is None else symbolic.minimum(extent, expr(first) + count)
        if self.width == 1 or self._lanes.count > 1 or extent == 1:
            with self.loop(stop, first, below=extent) as i:
                body(i)
            return
        whole = stop // self.width
        if whole != 0:
            steps = self.loop(whole, expr(first) // self.width, below=extent // self.width)
            with steps as step, self.vector(step * self.width, extent) as i:
                body(i)
        if extent % self.width != 0:
            with (
                self.when(symbolic.unequal(stop % self.width, 0)),
                self.vector(whole * self.width, extent, partial=True) as i,
            ):
                body(i)

    @contextmanager
    def masked(self, condition: Value | Expr) -> Iterator[None]:
        """Loads, stores and checks happen only where `condition` holds. Elsewhere, values are arbitrary."""
        mask = self.computed(self.condition(condition))
        with self._running(
            self._lanes if mask.constant == 1 else replace(self._lanes, masks=(*self._lanes.masks, mask))
        ):
            yield

    def choose(self, condition: Value | Expr, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
        """Like `select`, but only the chosen side reads memory."""
        condition = self.condition(condition)
        truth = self.computed(condition)
        if truth.constant is not None:
            return if_true() if truth.constant else if_false()
        if not self.branches_on(truth):
            with self.masked(truth):
                a = if_true()
            with self.masked(~truth):
                return self.select(condition, a, if_false())
        declarations = len(self.body)
        with self.when(truth):
            a = if_true()
            result = Variable(Value(self, a.dtype, self._lanes.count))
            result.set(a)
        with self.otherwise():
            result.set(if_false())
        self.body.insert(declarations, Instruction("variable", result.cell, ()))
        return result.get()

    def branches_on(self, condition: Value) -> bool:
        return condition.lanes == 1

    def _mask(self, lanes: int) -> list[Value]:
        """The mask of an access, if it needs one."""
        masks = [*self._lanes.masks]
        if self._lanes.tail is not None and (lanes > 1 or any(mask.lanes > 1 for mask in masks)):
            masks.append(self._lanes.tail)
        if not masks:
            return []
        mask = self._chain("and", masks)
        return [self.any(mask) if lanes == 1 else mask]

    def where_running(self, value: Value, otherwise: Number) -> Value:
        """`value`, but `otherwise` in the lanes that are masked off."""
        masks = self._mask(self._lanes.count)
        return self.select(masks[0], value, otherwise) if masks else value

    def check(self, condition: Value | Expr, fault: Fault) -> None:
        failed = self.where_running(~self.condition(condition), 0)
        if failed.constant != 0:
            if fault not in self.faults:
                self.faults.append(fault)
            self.emit("check", [~self.any(failed)], detail=self.faults.index(fault) + 1)

    def checked_index(self, value: Value, size: Size, fault: Fault, *, from_end: bool = True) -> Expr:
        """`value` as an index below `size`, or else the fault. A negative one counts from the end."""
        value, limit = self.convert(value, INDEX), self.integer(size)
        if from_end:
            value = self.select(value < 0, value + limit, value)
        self.check((value >= 0) & (value < limit), fault)
        return self.index(value, below=size)

    # Memory

    def scratch(self, dtype: DType, count: int) -> Value:
        pointer = Value(self, dtype, is_pointer=True)
        self.emit("scratch", [], pointer, self.scratch_bytes)
        self.scratch_bytes += -(-count * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        return pointer

    def offset(self, pointer: Value, elements: Size) -> Value:
        if elements == 0:
            return pointer
        return self.pure("offset", pointer.dtype, 1, [pointer, self._uniform(self.integer(elements))])

    def _read(self, op: str, operands: list[Value], lanes: int) -> Value:
        result = Value(self, operands[0].dtype, lanes)
        self.emit(op, [*operands, *self._mask(lanes)], result)
        return result

    def load_vector(self, pointer: Value, offset: Size, lanes: int) -> Value:
        return self._read("load", [self.offset(pointer, offset)], lanes)

    def store_vector(self, pointer: Value, offset: Size, value: Value) -> None:
        self.emit("store", [self.offset(pointer, offset), value, *self._mask(self.computed(value).lanes)])

    def load(self, pointer: Value, offset: Size) -> Value:
        """The element at `offset`, for each lane."""
        offset, lanes = symbolic.without_remainders(expr(offset)), self._lanes.count
        base, step = self._along_lanes(offset) or (symbolic.ZERO, symbolic.ZERO - 1)
        if step in (0, 1):
            return self.load_vector(pointer, base, lanes if step == 1 else 1)
        if pattern := self._pattern(offset):
            return self._load_pattern(pointer, *pattern)

        def gather() -> Value:
            offsets = self.splat(self.integer(self._by_lane(offset) - base), lanes)
            return self._read("gather", [self.offset(pointer, base), offsets], lanes)

        if (run := self._run_along_lanes(offset)) is not None:
            start, is_run = run
            return self.choose(is_run, lambda: self.load_vector(pointer, start, lanes), gather)
        if not step.low <= 1 <= step.high:
            return gather()
        result = self.variable(self.constant(0, pointer.dtype))
        with self.when(symbolic.equal(step, 1)):
            result.set(self.load_vector(pointer, base, lanes))
        with self.otherwise():
            result.set(self.load_vector(pointer, base, 1) if (step.low, step.high) == (0, 1) else gather())
        return result.get()

    def _run_along_lanes(self, offset: Expr) -> tuple[Expr, Expr] | None:
        """(the first lane's offset, whether the others follow it), for an index that wraps or stops at an edge."""
        offset, lane, last = self._by_lane(offset), self._lanes.lane, self._lanes.count - 1
        if lane is None or self._has_vectors(offset) or symbolic.step_range(offset, lane)[1] != 1:
            return None
        # With no step above 1, the ends are this far apart only if every step is 1.
        first, final = (offset.substitute({lane: expr(each)}) for each in (0, last))
        return first, symbolic.equal(final - first, last)

    def _pattern(self, offset: Expr) -> tuple[Expr, list[int]] | None:
        """(the lowest lane's offset, each lane's distance from it), if those are fixed and small."""
        offset, lanes = self._by_lane(offset), self._lanes.count
        if self._lanes.lane is None or self._has_vectors(offset):
            return None
        first, distances = offset.substitute({self._lanes.lane: symbolic.ZERO}), []
        for lane in range(lanes):
            if (distance := (offset.substitute({self._lanes.lane: expr(lane)}) - first).constant) is None:
                return None
            distances.append(distance)
        lowest = min(distances)
        is_close = max(distances) - lowest < _MOST_LOADS * lanes
        return (first + lowest, [each - lowest for each in distances]) if is_close else None

    def _load_pattern(self, pointer: Value, base: Expr, places: Sequence[int]) -> Value:
        """A few loads and shuffles are quicker than a gather. None reaches past the last place."""
        lanes, span = len(places), max(places) + 1
        masks, none = [self.splat(mask, lanes) for mask in self._mask(lanes)], self.splat(self.constant(0, BOOL), lanes)
        result = self.splat(self.constant(0, pointer.dtype), lanes)
        for start in (min(each, max(span - lanes, 0)) for each in range(0, span, lanes)):
            readers = [[lane for lane, place in enumerate(places) if place == start + i] for i in range(lanes)]
            needed = []
            if masks:  # an element is needed if any of the lanes that read it is running
                turns = zip_longest(*readers, fillvalue=lanes)
                needed = [reduce(Value.__or__, (self.shuffle(masks[0], none, each) for each in turns), none)]
            elif span < lanes:
                needed = [self.computed(self.pure("iota", DType.int32, lanes, [], lanes) < span)]
            loaded = Value(self, pointer.dtype, lanes)
            self.emit("load", [self.offset(pointer, base + start), *needed], loaded)
            picks = [lanes + at - start if 0 <= at - start < lanes else lane for lane, at in enumerate(places)]
            result = self.shuffle(result, loaded, picks)
        return result

    def store(self, pointer: Value, offset: Size, value: Value) -> None:
        assert value.dtype is pointer.dtype and value.dtype is not BOOL
        offset, lanes = symbolic.without_remainders(expr(offset)), self._lanes.count
        base, step = self._along_lanes(offset) or (symbolic.ZERO, None)
        value = self.splat(value, lanes)
        if lanes == 1 or step == 1:
            self.store_vector(pointer, base, value)
        else:
            offsets = self.splat(self.integer(self._by_lane(offset) - base), lanes)
            self.emit("scatter", [self.offset(pointer, base), offsets, value, *self._mask(lanes)])

    def prefetch(self, pointer: Value, offset: Size, level: int) -> None:
        self.emit("prefetch", [self.offset(pointer, offset)], detail=level)
