"""Products that a lowering spells out itself, with what the passes need to know of them."""

from collections.abc import Callable, Iterable

from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Pointwise, Reduction, Tensor
from castiron.compiler.symbolic import Size
from castiron.format.dtypes import DType


class StreamedProduct(Reduction):
    """Each row goes past the weights of one of `matrices`, and each term has so many `products`."""

    def __init__(
        self,
        shape: Iterable[Size],
        extents: Iterable[Size],
        term: Callable[[KernelBuilder, Index, Index], Value],
        *,
        products: int,
        matrices: int,
    ) -> None:
        super().__init__(DType.float32, shape, extents, "sum", term)
        self.products, self.matrices = products, matrices
        self.order = tuple(range(self.rank))


class RowWise(Pointwise):
    """`function(operand)`, where each row of the result needs only that row of the operand.

    If only some rows are read, the function is applied to those, and can choose the way that suits their number.
    """

    def __init__(self, operand: Tensor, function: Callable[[Tensor], Tensor]) -> None:
        self.operand, self.function = operand, function
        result = function(operand)
        super().__init__(result.dtype, result.shape, result.load)
