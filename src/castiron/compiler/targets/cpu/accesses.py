"""Finds where in memory a kernel's body reads and writes."""

from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.symbolic import Expr, Symbol


class Accesses(Trace):
    def __init__(self, b: KernelBuilder) -> None:
        super().__init__(lambda tensor: tensor not in b.stored)
        self.offsets: list[tuple[Tensor, Expr]] = []

    def fetch(self, tensor: Tensor, index: Index) -> Value:
        self.offsets.append((tensor, tensor.offset(index)))
        return super().fetch(tensor, index)

    def write(self, tensor: Tensor, index: Index, value: Value) -> None:
        self.offsets.append((tensor, tensor.offset(index)))
        self.computed(value)

    def strided(self, position: Expr) -> int:
        """How many of the accesses would be gathers or scatters in a vector along this position."""
        assert isinstance(position.atom, Symbol)
        lines = (offset.linear_in(position.atom) for _, offset in self.offsets)
        return sum(line is None or line[1].low < 0 or line[1].high > 1 for line in lines)
