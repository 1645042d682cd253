"""Decides where floats of 16 bits or fewer are rounded, so that each has one value for all its readers.

Kernels compute them in float32. A value that only goes into further arithmetic keeps that precision and range, as in
ONNX Runtime. Any other is rounded where it is made, since a reader could tell it from what memory would hold.
"""

from collections.abc import Collection
from typing import Final

import onnx_ir as ir

from castiron.compiler.graph.node import qualified_name
from castiron.compiler.graph.scope import Item
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernels.tensor import Pointwise, Tensor

# These make a new number from their inputs, without a jump, or do not look at the numbers at all.
_ARITHMETIC: Final = frozenset(
    """Add Sub Mul Div Pow Sqrt Reciprocal Exp Log Erf Tanh Sin Cos Sigmoid Softplus Gelu Swish Sum Mean MatMul Gemm
    Einsum Conv ConvTranspose Softmax LogSoftmax ReduceSum ReduceMean ReduceL2 ReduceSumSquare AveragePool
    GlobalAveragePool LayerNormalization RMSNormalization BatchNormalization InstanceNormalization GroupNormalization
    IsNaN Shape Size""".split()  # noqa: SIM905
)
# These pass their inputs' numbers on, so it depends on who reads their results.
_PASSING: Final = frozenset(
    "Identity Reshape Transpose Squeeze Unsqueeze Flatten Expand Slice Split Where Neg Abs Relu".split()  # noqa: SIM905
)
_CASTS: Final = ("Cast", "CastLike", "BitCast")


class Rounding:
    """For one graph. `custom_ops` may do anything, whatever their names."""

    def __init__(self, graph: ir.Graph, custom_ops: Collection[str]) -> None:
        self._observed: set[ir.Value] = set()
        self._exact: set[Tensor] = set()

        def observes(reader: ir.Node, position: int) -> bool:
            name = qualified_name(reader)
            if (name, position) == ("CastLike", 1) and name not in custom_ops:
                return False  # only its type is read
            if (name in _PASSING or _may_keep_its_type(reader)) and name not in custom_ops and reader.graph is graph:
                return not self._observed.isdisjoint(reader.outputs)
            return name not in _ARITHMETIC or name in custom_ops

        for node in reversed(graph):
            for value in node.outputs:
                if value.is_graph_output() or any(observes(use.node, use.idx) for use in value.uses()):
                    self._observed.add(value)

    def applied(self, node: ir.Node, value: ir.Value, item: Item) -> Item:
        """What the readers of one of the node's outputs get."""
        if not isinstance(item, Pointwise) or item.dtype.kind != "f" or item.dtype.bits > 16:
            return item
        is_cast = qualified_name(node) in _CASTS and not item.source  # only a new tensor has no source yet
        if not is_cast and not self._is_exact(item):
            if value not in self._observed:
                return item
            item = _rounded(item)
        self._exact.add(item)
        return item

    def _is_exact(self, tensor: Tensor) -> bool:
        while tensor not in self._exact and tensor.is_view and tensor.reads[0].tensor.dtype is tensor.dtype:
            tensor = tensor.reads[0].tensor
        return tensor in self._exact or not isinstance(tensor, Pointwise)


def _may_keep_its_type(node: ir.Node) -> bool:
    """Exporters leave casts from a 16-bit float to itself, which do nothing."""
    return qualified_name(node) == "Cast" and node.attributes.get_int("to") in (
        ir.DataType.FLOAT16,
        ir.DataType.BFLOAT16,
    )


def _rounded(x: Tensor) -> Pointwise:
    result = Pointwise(x.dtype, x.shape, lambda b, index: formats.cast(b, x.load(b, index), x.dtype))
    result.source, result.is_compressed = x.source, x.is_compressed
    return result
