"""Finds what an index function reads and costs, by running it. So index functions must be pure."""

from __future__ import annotations

from collections.abc import Callable

from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.ir import Value, walk, without_dead_code
from castiron.compiler.kernels.fusion import KernelBuilder, Read, Tensor
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.symbolic import Expr, Symbol


class Trace(KernelBuilder):
    """Records what functions read. It looks inside the tensors that `inlines` accepts."""

    def __init__(self, inlines: Callable[[Tensor], bool] = lambda tensor: False) -> None:
        super().__init__()
        self.inlines = inlines
        self.reads: dict[Read, Value] = {}
        self._top = self.body

    def computes(self, tensor: Tensor) -> bool:
        return self.inlines(tensor)

    def branches_on(self, condition: Value) -> bool:
        return False

    def fetch(self, tensor: Tensor, index: Index) -> Value:
        read = Read(tensor, index, bool(self._lanes.masks), nested=self.body is not self._top)
        return self.reads.setdefault(read, Value(self, formats.compute_type(tensor.dtype)))

    def write(self, tensor: Tensor, index: Index, value: Value) -> None:
        assert value.dtype is formats.compute_type(tensor.dtype)

    def is_indirect(self, read: Read) -> bool:
        """Whether its index comes from data, or from a loop inside the traced function."""
        return any(map(self.depends_on_data, read.index))

    def depends_on_data(self, value: Expr) -> bool:
        return not value.symbols.isdisjoint(self._bound)

    def cost(self, result: Value) -> int:
        return sum(1 + 8 * bool(each.bodies) for each in walk(without_dead_code(self.body, {result})))

    def sizes_used(self, result: Value) -> set[Symbol]:
        """The symbols that came from outside the trace."""
        used = [key for key in self.parameters if isinstance(key, Expr)]
        used += [i for read in self.reads for i in read.index]
        if result.expr is not None:
            used.append(result.expr)
        return {each for value in used for each in value.symbols if each not in self._bound}
