"""Runs many rounds of a small loop in one kernel, since a round on the host would take longer than its arithmetic.

The host still loops over stretches of rounds. So a loop that never ends can be interrupted, and no GPU kernel runs
for longer than its driver allows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, TypeAlias

from castiron.compiler import symbolic
from castiron.compiler.graph import flow
from castiron.compiler.graph.flow import Iteration, Results
from castiron.compiler.graph.node import Node
from castiron.compiler.graph.scope import Item
from castiron.compiler.host import plan
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import folding, views
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.fusion import Element, KernelBuilder, ancestry
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.layout import full_index, long_shape
from castiron.compiler.kernels.procedure import Output, Phase, Procedure
from castiron.compiler.kernels.tensor import External, Pointwise, Reduction, Tensor
from castiron.compiler.symbolic import ONE, ZERO, Expr, Symbol
from castiron.format.dtypes import DType

Body: TypeAlias = Callable[[Expr, list[Item]], Iteration]

MOST_TENSORS: Final = 96  # a kernel's operands are limited
_LANES: Final = 32  # results of a reduction that one step advances
# Beyond these a round takes microseconds, and gains more from tiles, fusion and threads than it loses on the host.
_MOST_STEPS: Final = 3000
_MOST_ELEMENTS: Final = 8192
_STRETCH_STEPS: Final = 40_000  # lavapipe allows a shader 65,535


def loop(
    node: Node, trips: Expr | None, start: Expr, initial: Sequence[Item], body: Body
) -> tuple[list[Item], list[Item]]:
    """As `flow.loop`. Where the body's sizes are not fixed, each call chooses between the kernel and the host."""
    one_round = _lowered(node, trips, initial, body)

    def on_host() -> Results:
        last, stacked = flow.loop(node, trips, start, initial, body)
        return [*last, *stacked]

    if one_round is None:
        results = on_host()
    else:
        results = flow.branch(
            node,
            one_round.is_small,
            lambda: _in_kernels(node, trips, start, initial, one_round),
            on_host,
            may_fail=False,
        )
    items = [each for each in results if each is not None]
    return items[: len(initial)], items[len(initial) :]


@dataclass(frozen=True)
class _Round:
    """A body as tensors alone. They read `states` and `counter`, which only a kernel's own loop gives a meaning."""

    counter: Symbol
    states: Sequence[Tensor]
    following: Sequence[Tensor]
    rows: Sequence[Tensor]
    proceed: Tensor | None  # unless it always holds
    checks: Sequence[plan.Step]
    views: Sequence[Tensor]
    computed: dict[Tensor, Pointwise | Reduction]  # sources first, each with a form that a plain loop can compute

    @property
    def _written(self) -> list[Tensor]:
        return [*self.computed.values(), *self.states, *self.following, *self.rows]

    @property
    def steps(self) -> Expr:
        """How often the innermost loops of a round turn, or a little more."""
        return symbolic.total(map(_steps, self._written)) + 1

    @property
    def is_small(self) -> Expr:
        elements = symbolic.total(each.size for each in self._written)
        return symbolic.all_of(
            (symbolic.at_least(_MOST_STEPS, self.steps), symbolic.at_least(_MOST_ELEMENTS, elements))
        )

    def stretch(self, states: Sequence[Item], first: Expr, count: Expr) -> tuple[list[Output], list[Output], Output]:
        """Up to `count` rounds. Gives the states, room for the rows, and how many ran with whether more may follow."""
        current, following = ([Output(x.dtype, x.shape) for x in self.states] for _ in range(2))
        rows, progress = [Output(x.dtype, (count, *x.shape)) for x in self.rows], Output(DType.int64, [2])
        buffers = {x: Output(formats.compute_type(x.dtype), x.shape, x.order) for x in self.computed}
        stand_ins: dict[Tensor, Tensor] = {**buffers, **dict(zip(self.states, current, strict=True))}

        def run(b: KernelBuilder, _: Index) -> None:
            _copy(b, states, current)
            done, proceeds = b.variable(b.integer(0)), b.variable(b.constant(1, DType.bool))
            with b.repeat_while(lambda: proceeds.get() & (done.get() < b.integer(count))):
                place = b.index(done.get(), below=count)
                b.bind(self.counter, first + place)
                with b.standing_in(stand_ins), b.given({}, through=self.views):
                    for tensor, form in self.computed.items():
                        _compute(b, form, buffers[tensor])
                    for row, stacked in zip(self.rows, rows, strict=True):
                        _fill(b, row, row.load, stacked, place)
                    if self.proceed is not None:
                        proceeds.set(self.proceed.load(b, ()))
                    _copy(b, self.following, following)  # apart, since one may be a view of another's state
                _copy(b, following, current)
                done.set(done.get() + 1)
            progress.store(b, [0], done.get())
            progress.store(b, [1], b.convert(proceeds.get(), DType.int64))

        Procedure([*current, *following, *rows, progress, *buffers.values()], Phase([1], run))
        return current, rows, progress


def _lowered(node: Node, trips: Expr | None, initial: Sequence[Item], body: Body) -> _Round | None:
    """One round, if it needs nothing of the host, keeps its shapes, and could be small."""
    scope = node.scope
    states = [External(x.dtype, x.shape, plan.Slot()) for x in initial if isinstance(x, Tensor)]
    if len(states) < len(initial) or trips == 0 or not scope.fuses:
        return None
    counter, checkpoint = flow.counter_below(scope, trips), scope.checkpoint()
    with scope.nested() as block:
        step = body(counter.expr, [*states])
        proceed = step.proceed and node.scalar(step.proceed)
    scope.roll_back(checkpoint)
    following, rows = ([x for x in items if isinstance(x, Tensor)] for items in (step.carried, step.rows))
    keeps_shapes = list(map(flow.type_of, step.carried)) == list(map(flow.type_of, states))
    if not keeps_shapes or len(rows) < len(step.rows) or not all(_is_check(each, counter) for each in block.steps):
        return None
    known = proceed and folding.known_element(proceed, ())
    proceed = None if known and known.value == 1 and not known.assumptions else proceed

    def is_own(x: Tensor) -> bool:
        return x not in scope.homes and x.constant_size is None and not isinstance(x, External)

    reached = ancestry([*following, *rows, *filter(None, [proceed])], is_own)
    own = list(filter(is_own, reached))
    if len(reached) + 2 * len(states) + len(rows) > MOST_TENSORS:
        return None
    if any(counter in size.symbols for x in own for size in x.shape):
        return None
    computed: dict[Tensor, Pointwise | Reduction] = {}
    for x in (x for x in own if not x.is_view):
        form = x.as_reduction() if isinstance(x, Contraction) and x.dtype is DType.float32 else x
        if not isinstance(form, Pointwise | Reduction):
            return None
        computed[x] = form
    found = _Round(counter, states, following, rows, proceed, block.steps, [x for x in own if x.is_view], computed)
    is_small = found.is_small
    return None if is_small.substitute(dict.fromkeys(is_small.symbols, ONE)) == 0 else found


def _is_check(step: plan.Step, counter: Symbol) -> bool:
    """Whether it is a check that every round would pass or fail alike."""
    return isinstance(step, plan.Require) and all(counter not in x.symbols for x in (step.condition, *step.values))


def _in_kernels(node: Node, trips: Expr | None, start: Expr, initial: Sequence[Item], one_round: _Round) -> Results:
    scope, length = node.scope, symbolic.maximum(_STRETCH_STEPS // one_round.steps, 1)

    def stretch(number: Expr, states: list[Item]) -> Iteration:
        first = number * length
        count = length if trips is None else symbolic.clamp(trips - first, 0, length)
        scope.block.steps += one_round.checks
        last, rows, progress = one_round.stretch(states, first, count)
        if one_round.proceed is None:
            return Iteration(last, rows)
        done, proceeds = scope.integers(progress, node.where, low=0)
        filled = [views.view(x, (done, *x.shape[1:]), list) for x in rows]
        return Iteration(last, filled, views.vector([symbolic.unequal(proceeds, 0)], DType.bool, ()))

    if start == 1 and trips is not None and trips.low > 0 and trips.high <= length.low:
        only = stretch(ZERO, list(initial))
        return [*only.carried, *only.rows]
    # Not by rounding up, which would overflow for the largest integer, as exporters write for no limit.
    stretches = None if trips is None else trips // length + symbolic.unequal(trips % length, 0)
    last, parts = flow.loop(node, stretches, start, initial, stretch, None, stacks=False)
    total = symbolic.select(start, trips, 0) if trips is not None and one_round.proceed is None else None
    for row, sequence in zip(one_round.rows, parts, strict=True):
        never_empty = flow.call(scope, "sequence_insert", sequence, views.filled(row.dtype, (0, *row.shape), 0), 0)
        joined = flow.call(scope, "sequence_concat", never_empty, 0, 0)
        last.append(scope.tensor_in(joined, row.dtype, (total, *row.shape)))
    return last


def _steps(x: Tensor) -> Expr:
    *outer, last = long_shape(x) or [ONE]
    terms = x.extents if isinstance(x, Reduction) else ()
    return symbolic.product(size + 1 for size in (*outer, symbolic.ceildiv(last, _LANES), *terms) if size != 1) + 1


def _fill(b: KernelBuilder, like: Tensor, element: Element, result: Output, *leading: Expr) -> None:
    """Stores an element for each index of `like`."""

    def store(*long_index: Expr) -> None:
        index = full_index(like, long_index)
        result.store(b, (*leading, *index), element(b, index))

    shape = long_shape(like)
    if not shape:
        store()
        return
    with b.loops(shape[:-1]) as outer:
        b.for_each(shape[-1], lambda i: store(*outer, i))


def _copy(b: KernelBuilder, sources: Sequence[Item], results: Sequence[Output]) -> None:
    for source, result in zip(sources, results, strict=True):
        assert isinstance(source, Tensor)
        _fill(b, result, source.load, result)


def _compute(b: KernelBuilder, x: Pointwise | Reduction, result: Output) -> None:
    if isinstance(x, Pointwise):
        _fill(b, x, x.element, result)
        return

    def reduced(b: KernelBuilder, index: Index) -> Value:
        total = b.variable(x.identity(b))
        with b.loops(x.extents) as position:
            total.set(x.combine(total.get(), x.term(b, index, position)))
        return total.get()

    with b.widened(symbolic.product(long_shape(x)[-1:])):
        _fill(b, x, reduced, result)
