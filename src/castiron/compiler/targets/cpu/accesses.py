"""Finds where in memory a kernel's body reads and writes."""

from typing import Final

from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.symbolic import Expr, Symbol

MOST_WAYS: Final = 4  # more would not fit the registers
_LONG_CHAIN: Final = 6  # multiply-adds, as in the polynomial of any math function


class Accesses(Trace):
    def __init__(self, b: KernelBuilder) -> None:
        super().__init__(lambda tensor: tensor not in b.stored)
        self.offsets: list[tuple[Tensor, Expr]] = []
        self.writes_bytes = False  # it takes four vectors of results to fill a register with them

    def fetch(self, tensor: Tensor, index: Index) -> Value:
        self.offsets.append((tensor, tensor.offset(index)))
        return super().fetch(tensor, index)

    def write(self, tensor: Tensor, index: Index, value: Value) -> None:
        self.offsets.append((tensor, tensor.offset(index)))
        self.writes_bytes |= self.computed(value).dtype.bits == 8

    def ways(self, position: Expr, *, always: bool = False) -> int:
        """How many vectors along this position are worth interleaving."""
        is_plain = position != 0 and not self.strided(position) and not any(each.bodies for each in self.body)
        is_long = sum(each.op == "fma" for each in self.body) >= _LONG_CHAIN
        return MOST_WAYS if is_plain and (always or is_long or self.writes_bytes) else 1

    def strided(self, position: Expr) -> int:
        """How many of the accesses would be gathers or scatters in a vector along this position."""
        assert isinstance(position.atom, Symbol)
        lines = (offset.linear_in(position.atom) for _, offset in self.offsets)
        return sum(line is None or line[1].low < 0 or line[1].high > 1 for line in lines)
