"""The builder of one CPU kernel."""

from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.symbolic import INT64_MAX, Expr, Size
from castiron.compiler.targets import panels
from castiron.compiler.targets.stage_builder import Job, StageBuilder
from castiron.format.levels import Level


class Task(StageBuilder):
    """Builds what one task does. `number` is which task it is."""

    def __init__(self, job: Job, level: Level, width: int) -> None:
        super().__init__(job, width)
        self.level = level
        self.converts_half = level.converts_half
        self.number = self.index(self.parameter("task", INDEX), below=INT64_MAX)

    def named(self, value: Expr, below: Size = INT64_MAX) -> Expr:
        """A value that is not negative, computed here and not taken apart again."""
        return value if value.constant is not None else self.index(self.computed(self.integer(value)), below)

    def fetch(self, tensor: Tensor, index: Index) -> Value:
        if tensor in self.job.layouts and tensor.constant_size is not None:  # a table that a product's panels hold
            return panels.element(self, self.job.layouts[tensor], 0, index[1], index[0])
        return super().fetch(tensor, index)
