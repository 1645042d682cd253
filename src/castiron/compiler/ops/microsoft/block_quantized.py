"""Weights of a few bits each, with a scale for each block. They stay that small in the file and in memory."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import views
from castiron.compiler.kernels.contraction import contract
from castiron.compiler.kernels.fusion import Element, KernelBuilder
from castiron.compiler.kernels.indexing import Index, Shape, unflatten
from castiron.compiler.kernels.tensor import Pointwise, Reduction, Tensor
from castiron.compiler.ops.contrib import expect_attributes, positive, refuse_inputs, require_floats
from castiron.compiler.ops.microsoft.fused_layers import with_bias
from castiron.compiler.ops.registry import lowering
from castiron.compiler.ops.slicing import replaced
from castiron.compiler.symbolic import Expr, ceildiv, expr
from castiron.format.dtypes import DType

F32: Final = DType.float32
_MANTISSA: Final = 23
_EXPONENT_OF_ONE: Final = 127
_FEW_ROWS: Final = 3  # for which decoding the weights again costs less than storing and loading them
_PANEL: Final = 16  # columns that lie side by side, so that a product reads them as one stream of whole vectors


class _Compressed(Pointwise):
    is_compressed = True

    def __init__(self, dtype: DType, shape: Shape, element: Element) -> None:
        super().__init__(dtype, shape, element)
        self.constant_size = None


def _bits(node: Node) -> int:
    bits: int = node.attribute("bits", 4)
    if bits not in (2, 4, 8):
        node.fail(f"bits is {bits}", "quantize to 2, 4 or 8 bits")
    return bits


def _field(packed: Value, position: Expr, bits: int) -> Value:
    """One of the numbers in a byte or a word, counted from its low end, as an int32."""
    b = packed.builder
    return (b.convert(packed, DType.int32) >> b.integer(position * bits, DType.int32)) & ((1 << bits) - 1)


def _unpacked(x: Tensor, length: Expr, bits: int) -> Tensor:
    """Bytes along the last axis, as the `length` numbers that they hold."""
    per_byte = 8 // bits

    def element(b: KernelBuilder, index: Index) -> Value:
        byte = x.load(b, (*index[:-1], index[-1] // per_byte))
        return b.convert(_field(byte, index[-1] % per_byte, bits), DType.uint8)

    return _Compressed(DType.uint8, (*x.shape[:-1], length), element)


def _as_matrix(node: Node, x: Tensor, rows: int, length: int, name: str) -> Tensor:
    node.require(
        symbolic.equal(x.size, rows * length), name + " have {} elements, where {} are needed", x.size, rows * length
    )
    return views.reshape(x, (rows, length))


def _in_panels(x: Tensor) -> Tensor:
    """From [columns, length] to [panels, length, _PANEL]. The last panel repeats its last column."""
    columns, length = x.shape
    shape = (ceildiv(columns, _PANEL), length, _PANEL)
    return views.copy(views.view(x, shape, lambda i: (symbolic.minimum(i[0] * _PANEL + i[2], columns - 1), i[1])))


def _as_words(x: Tensor) -> Tensor:
    """Rows of bytes as rows of little-endian int32."""

    def element(b: KernelBuilder, index: Index) -> Value:
        parts = (b.convert(x.load(b, (index[0], 4 * index[1] + i)), DType.int32) << 8 * i for i in range(4))
        return reduce(operator.or_, parts)

    return Pointwise(DType.int32, (x.shape[0], x.shape[1] // 4), element)


@dataclass(frozen=True)
class _Weights:
    """A matrix [depth, columns]. Its tables are in panels, and uint8 zero points are packed like the codes."""

    depth: int
    columns: int
    bits: int
    block: int
    words: Tensor
    scales: Tensor
    zeros: Tensor | None

    def _zero(self, b: KernelBuilder, panel: Expr, block: Expr, lane: Expr) -> Value:
        if self.zeros is None:
            return b.constant(2 ** (self.bits - 1), F32)
        if self.zeros.dtype is not DType.uint8:
            return self.zeros.load(b, (panel, block, lane))
        per_byte = 8 // self.bits
        return b.convert(_field(self.zeros.load(b, (panel, block // per_byte, lane)), block % per_byte, self.bits), F32)

    def _element(self, b: KernelBuilder, index: Index) -> Value:
        k, panel, lane, per_word = index[0], index[1] // _PANEL, index[1] % _PANEL, 32 // self.bits
        code = b.convert(_field(self.words.load(b, (panel, k // per_word, lane)), k % per_word, self.bits), F32)
        return (code - self._zero(b, panel, k // self.block, lane)) * self.scales.load(
            b, (panel, k // self.block, lane)
        )

    def _centred(self, word: Value, zero: Value) -> Iterator[Value]:
        """Each code of a word less the zero point. Left where it is, a code is part of a float's mantissa."""
        is_whole = self.zeros is None or self.zeros.dtype is DType.uint8
        for half in (word, word >> 16):
            for shift in range(0, 16, self.bits):
                bias, exponent = 2.0 ** (_MANTISSA - shift), _EXPONENT_OF_ONE + _MANTISSA - shift
                biased = word.builder.bitcast(half & (2**self.bits - 1) << shift | exponent << _MANTISSA, F32)
                yield biased - (zero + bias) if is_whole else biased - bias - zero

    def _streamed(self, x: Tensor) -> Tensor:
        """The product, row by row, with each weight decoded in a register."""
        panels, blocks, _ = self.scales.shape
        per_word, words_in_block = 32 // self.bits, self.block * self.bits // 32
        if self.depth % self.block:
            x = views.pad(x, (0, 0), (0, -self.depth % self.block), 0, (0, 1))

        def term(b: KernelBuilder, index: Index, position: Index) -> Value:
            (row, panel, lane), block, word = index, position[0], position[0] * words_in_block + position[1]
            codes = self._centred(self.words.load(b, (panel, word, lane)), self._zero(b, panel, block, lane))
            total = x.load(b, (row, word * per_word)) * next(codes)
            for i, code in enumerate(codes, start=1):
                total = b.fma(x.load(b, (row, word * per_word + i)), code, total)
            return total * self.scales.load(b, (panel, block, lane))

        sums = Reduction(F32, (x.shape[0], panels, _PANEL), (blocks, words_in_block), "sum", term)
        sums.order = (0, 1, 2)
        return views.view(sums, (x.shape[0], self.columns), lambda i: (i[0], i[1] // _PANEL, i[1] % _PANEL))

    def _tiled(self, x: Tensor) -> Tensor:
        """The product, with each weight decoded once for many rows."""
        return contract(x, _Compressed(F32, (expr(self.depth), expr(self.columns)), self._element))

    def product(self, x: Tensor) -> Tensor:
        """Of [rows, depth]. If the rows are counted at run time, one of the two ways is given none."""
        rows = x.shape[0]
        are_few = symbolic.at_least(_FEW_ROWS, rows)
        if are_few.constant is not None:
            return self._streamed(x) if are_few.constant else self._tiled(x)
        streamed = self._streamed(views.view(x, (rows * are_few, self.depth), tuple))
        tiled = self._tiled(views.view(x, (rows * (1 - are_few), self.depth), tuple))

        def element(b: KernelBuilder, index: Index) -> Value:
            return b.choose(are_few, lambda: streamed.load(b, index), lambda: tiled.load(b, index))

        return Pointwise(F32, (rows, self.columns), element)


@lowering("com.microsoft.MatMulNBits")
def matmul_few_bits(
    node: Node,
    x: Tensor,
    weights: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The product is taken in float32, whatever accuracy_level allows. g_idx and pre-packed weights are refused."""
    expect_attributes(node, K=int, N=int, bits=int, block_size=int, accuracy_level=int, weight_prepacked=0)
    refuse_inputs(node, g_idx=groups)
    require_floats(node, x, scales)
    if x.dtype is DType.float64:
        node.fail("its input is float64", "cast it to float32")
    depth, columns, block, bits = positive(node, "K"), positive(node, "N"), positive(node, "block_size"), _bits(node)
    if block * bits % 32 or weights.dtype is not DType.uint8:
        node.fail("its weights are not uint8, in blocks of a multiple of 4 bytes", "use a block_size of 16 or more")
    node.require_rank(x, 1)
    node.require_equal(x.shape[-1], depth, "the input's last size and K")
    blocks = -(-depth // block)
    words = _in_panels(_as_words(_as_matrix(node, weights, columns, blocks * block * bits // 8, "the weights")))
    scales = _in_panels(_as_matrix(node, scales, columns, blocks, "the scales"))
    if zeros is not None:
        is_packed = zeros.dtype is DType.uint8
        require_floats(node, x, None if is_packed else zeros)
        length = -(-blocks * bits // 8) if is_packed else blocks
        zeros = _in_panels(_as_matrix(node, zeros, columns, length, "the zero points"))
    leading = x.shape[:-1]
    rows = views.view(x, (symbolic.product(leading), depth), lambda i: (*unflatten(i[0], leading), i[1]))
    product = _Weights(depth, columns, bits, block, words, scales, zeros).product(rows)
    return with_bias(node, views.converted(views.reshape(product, (*leading, columns)), x.dtype), bias)


@lowering("com.microsoft.GatherBlockQuantized")
def gather_few_bits(node: Node, table: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """Takes uint8, uint4 and int4, but no float8 or float4."""
    expect_attributes(node, bits=int, block_size=int, gather_axis=int, quantize_axis=int)
    require_floats(node, scales)
    node.require_same_type(table, *filter(None, [zeros]))
    axis = node.axis(node.attribute("quantize_axis", 1), table.rank)
    block, middle = positive(node, "block_size") if "block_size" in node.onnx.attributes else 128, 0
    if table.dtype is DType.uint8:
        bits = _bits(node)
        if axis != table.rank - 1:
            node.fail("uint8 data must be quantized along its last axis")
        table, middle = _unpacked(table, table.shape[-1] * (8 // bits), bits), 2 ** (bits - 1)
        if zeros is not None:
            blocks = ceildiv(table.shape[-1], block)
            node.require_shape(zeros, (*table.shape[:-1], ceildiv(blocks, 8 // bits)), "the zero points")
            zeros = _unpacked(zeros, blocks, bits)
    elif table.dtype not in (DType.uint4, DType.int4):
        node.fail(f"its data is {table.dtype}, where uint8, uint4 or int4 is needed")
    for each in filter(None, (scales, zeros)):
        node.require_shape(each, replaced(table.shape, axis, ceildiv(table.shape[axis], block)), "a blocked input")

    node.require_kind("i", indices)
    gathered, fault = node.axis(node.attribute("gather_axis", 0), table.rank), node.fault("an index is out of range")
    after = gathered + indices.rank

    def element(b: KernelBuilder, index: Index) -> Value:
        picked = b.checked_index(indices.load(b, index[gathered:after]), table.shape[gathered], fault)
        source = (*index[:gathered], picked, *index[after:])
        at = replaced(source, axis, source[axis] // block)
        step = scales.load(b, at)
        zero = middle if zeros is None else b.convert(zeros.load(b, at), step.dtype)
        return (b.convert(table.load(b, source), step.dtype) - zero) * step

    return Pointwise(scales.dtype, (*table.shape[:gathered], *indices.shape, *table.shape[gathered + 1 :]), element)
