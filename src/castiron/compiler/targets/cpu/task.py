"""The builder of one CPU kernel."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.builder import NotVectorizableError
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Constant, Tensor
from castiron.compiler.schedule.commands import Dispatch
from castiron.compiler.symbolic import INT64_MAX, Expr, Size
from castiron.compiler.targets.cpu import tied
from castiron.format.levels import Level


@dataclass(frozen=True)
class Context:
    level: Level
    precision: str
    stored: Collection[Tensor]
    operands: Collection[Tensor]  # those that another stage with the same outline would have others for
    tied: Mapping[Tensor, Blob]  # tables that are read from these panels


class Task(KernelBuilder):
    """Builds what one task does. `number` is which task it is."""

    def __init__(self, context: Context, width: int) -> None:
        super().__init__(width, context.stored)
        self.level = context.level
        self._operands, self._tied = context.operands, context.tied
        self.precision = context.precision
        self.converts_half = context.level.converts_half
        self.number = self.index(self.parameter("task", INDEX), below=INT64_MAX)

    def named(self, value: Expr, below: Size = INT64_MAX) -> Expr:
        """A value that is not negative, computed here and not taken apart again."""
        return value if value.constant is not None else self.index(self.computed(self.integer(value)), below)

    def fetch(self, tensor: Tensor, index: Index) -> Value:
        return tied.load(self, self._tied[tensor], index) if tensor in self._tied else super().fetch(tensor, index)

    def _read_anew(self, tensor: Tensor, index: Index) -> Value:
        if isinstance(tensor, Constant) and tensor in self._operands:
            return self.fetch(tensor, index)  # even at a known index, its value must stay out of the code
        return super()._read_anew(tensor, index)


def dispatch(context: Context, name: str, build: Callable[[Task], Expr]) -> Dispatch:
    """`build` returns the number of tasks."""
    try:
        tasks = build(b := Task(context, context.level.lanes))
    except NotVectorizableError:
        tasks = build(b := Task(context, 1))
    operands = tuple(key for key in b.parameters if isinstance(key, Tensor | Blob | Expr))
    return Dispatch(b.finish(name), tasks, operands, tuple(b.faults), b.scratch_bytes)
