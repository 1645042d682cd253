"""Computes whole tensors one after another inside a single kernel, and counts the steps that this takes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.fusion import Element, KernelBuilder
from castiron.compiler.kernels.indexing import Index, unflatten
from castiron.compiler.kernels.layout import full_index, long_shape
from castiron.compiler.kernels.procedure import Output, Phase
from castiron.compiler.kernels.tensor import Pointwise, Reduction, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.symbolic import ONE, ZERO, Expr, Size, expr

_LANES: Final = 8  # of a typical CPU
_UNKNOWN: Final = expr(1 << 20)  # rounds of a loop that data may prolong


def _in_vectors(b: KernelBuilder, shape: Sequence[Size], body: Callable[[Index], None]) -> None:
    if not shape:
        body(())
        return
    if expr(shape[-1]).high < _LANES:  # such rows would leave most lanes idle
        b.for_each(symbolic.product(shape), lambda i: body(unflatten(i, shape)))
        return
    with b.loops(shape[:-1]) as outer:
        b.for_each(shape[-1], lambda i: body((*outer, i)))


def fill(b: KernelBuilder, like: Tensor, element: Element, result: Output, *leading: Expr) -> None:
    """Stores an element for each index of `like`."""

    def store(long_index: Index) -> None:
        index = full_index(like, long_index)
        result.store(b, (*leading, *index), element(b, index))

    _in_vectors(b, long_shape(like), store)


def compute(b: KernelBuilder, x: Pointwise | Reduction, result: Output) -> None:
    if isinstance(x, Pointwise):
        fill(b, x, x.element, result)
        return

    def reduced(b: KernelBuilder, index: Index) -> Value:
        total = b.variable(x.identity(b))
        with b.loops(x.extents) as position:
            total.set(x.combine(total.get(), x.term(b, index, position)))
        return total.get()

    with b.widened(symbolic.product(long_shape(x)[-1:])):
        fill(b, x, reduced, result)


def run_phases(b: KernelBuilder, phases: Sequence[Phase]) -> None:
    for phase in phases:
        if phase.is_light:
            _in_vectors(b, phase.shape, partial(phase.body, b))
        else:
            with b.loops(phase.shape) as index:
                phase.body(b, index)


class StepCounter(Trace):
    """`steps` is how often the loops of what it has built turn in all, where a vector is one turn."""

    def __init__(self) -> None:
        super().__init__()
        self.steps, self._repeats, self._vector = ZERO, ONE, _LANES

    @contextmanager
    def _counted(self, rounds: Expr) -> Iterator[None]:
        outer = self._repeats
        self._repeats *= _UNKNOWN if self.depends_on_data(rounds) else rounds
        self.steps += outer + self._repeats  # the test that ends a loop is a step too
        yield
        self._repeats = outer

    @contextmanager
    def loop(self, stop: Size, start: Size = 0, *, below: Size | None = None, unroll: int = 0) -> Iterator[Expr]:
        rounds = symbolic.maximum(expr(stop) - start, 0)
        if below is not None and self.depends_on_data(rounds):
            rounds = expr(below)
        with self._counted(rounds), super().loop(stop, start, below=below) as i:
            yield i

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self._counted(_UNKNOWN), super().repeat_while(condition):
            yield

    @contextmanager
    def widened(self, extent: Size) -> Iterator[None]:
        self.width = _LANES
        with super().widened(extent):
            self._vector, self.width = self.width, 1
            yield
        self._vector, self.width = _LANES, 1

    def for_each(
        self, extent: Size, body: Callable[[Expr], object], first: Size = 0, count: Size | None = None
    ) -> None:
        length, lanes = expr(extent) if count is None else symbolic.minimum(extent, count), self._vector
        with self._counted(symbolic.ceildiv(length, lanes)):
            self._vector = 1  # a loop inside a vector takes one index at a time
            body(self.index(Value(self, INDEX), below=extent))
            self._vector = lanes
