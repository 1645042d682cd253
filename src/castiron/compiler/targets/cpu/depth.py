"""How a product walks the depth of its left operand."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index, any_index, flatten, unflatten
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.symbolic import Expr, Symbol, ceildiv, maximum, minimum
from castiron.compiler.targets.panels import PANEL
from castiron.format.dtypes import DType


@dataclass(frozen=True)
class InPlace:
    """A left operand that is a strided view of stored memory, and ends in a run of neighbours."""

    tensor: Tensor
    origin: Expr  # the offset at depth 0, in terms of `variables`
    variables: Index  # batch and rows
    axes: list[tuple[Expr, Expr]]  # of the depth: (size, stride)

    def row_offset(self, index: Index) -> Expr:
        pairs = zip(self.variables, index, strict=True)
        return self.origin.substitute({i.atom: value for i, value in pairs if isinstance(i.atom, Symbol)})

    def copy_row(self, b: KernelBuilder, index: Index, copy: Value) -> None:
        """Lays its runs end to end. They have a fixed length, and each one's last vector overlaps the one before."""
        sizes, run = [size for size, _ in self.axes[:-1]], int(self.axes[-1][0])
        lanes = min(1 << run.bit_length() - 1, 32 // copy.dtype.itemsize)
        row = b.offset(b.pointer(self.tensor), symbolic.without_remainders(self.row_offset(index)))
        with b.loops(sizes) as outer, b.loop(ceildiv(run, lanes)) as vector:
            start = symbolic.total(i * stride for i, (_, stride) in zip(outer, self.axes, strict=False))
            first = minimum(vector * lanes, run - lanes)
            b.store_vector(copy, flatten(outer, sizes) * run + first, b.load_vector(row, start + first, lanes))


def in_place(product: Contraction, stored: Collection[Tensor], dtype: DType, multiple: int) -> InPlace | None:
    """None unless the memory holds this type, in runs whose length is a multiple of `multiple`."""
    trace, index = Trace(lambda tensor: tensor not in stored), any_index(product.lhs.shape)
    value = product.lhs.load(trace, index)
    if len(trace.reads) != 1 or trace.cost(value):
        return None
    ((read, loaded),) = trace.reads.items()
    if loaded is not value or read.masked or read.tensor.memory_type is not dtype:
        return None
    split = len(index) - len(product.depth)
    origin, variables = read.tensor.offset(read.index), {i.atom for i in index}
    axes: list[tuple[Expr, Expr]] = []
    for i, size in zip(index[split:], product.depth, strict=True):
        if isinstance(i.atom, Symbol):
            line = origin.linear_in(i.atom)
            if line is None or line[1].symbols & variables or line[1].low < 0:
                return None
            origin, stride = line
            merges = bool(axes) and axes[-1][1] == stride * size
            axes.append((axes.pop()[0] * size if merges else size, stride))
    if not axes or axes[-1][1] != 1:
        if len(product.depth) == 1 and axes:
            return None  # a transposed matrix is worth copying
        axes.append((symbolic.ONE, symbolic.ONE))
    return InPlace(read.tensor, origin, index[:split], axes) if axes[-1][0] % multiple == 0 else None


@dataclass(frozen=True)
class DepthBlock:
    start: Expr  # counted along the whole depth
    offset: Expr  # of that start in the left operand
    length: Expr
    segments: Expr
    segment_stride: Expr

    @property
    def size(self) -> Expr:
        return self.length * self.segments


class Depth:
    """Cuts the depth into blocks of at most `limit`: pieces of a long run, or several short runs together."""

    def __init__(self, axes: Sequence[tuple[Expr, Expr]], limit: int) -> None:
        self._run = axes[-1][0]
        self._is_segmented = len(axes) > 1 and self._run.high <= limit // 2
        *self._outer, (self._extent, self._stride) = axes[:-1] if self._is_segmented else axes
        most = limit // max(self._run.high, 1) if self._is_segmented else limit
        self._pieces = maximum(ceildiv(self._extent, most), 1)
        even = 1 if self._is_segmented else PANEL
        self.piece = minimum(ceildiv(self._extent, self._pieces * even) * even, most)
        self.blocks = symbolic.product(size for size, _ in self._outer) * self._pieces

    @property
    def sizes(self) -> list[int]:
        """Of all the blocks, if the depth is fixed."""
        return [int(self.block(symbolic.expr(number)).size) for number in range(int(self.blocks))]

    def block(self, number: Expr) -> DepthBlock:
        sizes = [size for size, _ in self._outer]
        *outer, piece = unflatten(number, [*sizes, self._pieces])
        first = piece * self.piece
        is_even = self.piece * self._pieces == self._extent
        count = self.piece if is_even else symbolic.clamp(self._extent - first, 0, self.piece)
        start = flatten(outer, sizes) * self._extent + first
        offset = symbolic.total(i * stride for i, (_, stride) in zip(outer, self._outer, strict=True))
        offset += first * self._stride
        if self._is_segmented:
            return DepthBlock(start * self._run, offset, self._run, count, self._stride)
        return DepthBlock(start, offset, count, symbolic.ONE, symbolic.ZERO)
