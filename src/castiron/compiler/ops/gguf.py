"""The block formats of GGUF files, each as a function from a place in a block to its value."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Final

from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Constant, Pointwise, Tensor
from castiron.compiler.ops.registry import lowering
from castiron.compiler.symbolic import Expr, Size, less
from castiron.format.dtypes import DType

_IQ4_LEVELS: Final = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4_LEVELS: Final = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Block:
    """Reads one block's fields, by their offsets in bytes. Integers are int32."""

    b: KernelBuilder
    data: Tensor
    start: Expr
    levels: Tensor

    def byte(self, at: Size) -> Value:
        return self.b.convert(self.data.load(self.b, [self.start + at]), DType.int32)

    def signed(self, at: Size) -> Value:
        return (self.byte(at) ^ 128) - 128

    def half(self, at: int) -> Value:
        return formats.decode(
            self.b, self.b.convert(self.byte(at) | self.byte(at + 1) << 8, DType.uint16), DType.float16
        )

    def field(self, at: int, number: Expr, bits: int, run: int = 1) -> Value:
        """Fields fill the low bits of a run of bytes, then its next bits, and so on, before the next run."""
        per_byte = 8 // bits
        byte = self.byte(at + number // (run * per_byte) * run + number % run)
        return (byte >> self.b.integer(number // run % per_byte * bits, DType.int32)) & ((1 << bits) - 1)

    def times(self, factor: Value, code: Value) -> Value:
        return factor * self.b.convert(code, DType.float32)

    def level(self, code: Value) -> Value:
        return self.levels.load(self.b, [self.b.index(code, below=self.levels.size)])


def _five_bits(block: _Block, at: int, i: Expr) -> Value:
    return block.field(at + 4, i, 4, 16) | block.field(at, i, 1) << 4


def _q2_k(block: _Block, i: Expr) -> Value:
    packed = block.byte(i // 16)
    step, least = block.times(block.half(80), packed & 15), block.times(block.half(82), packed >> 4)
    return block.times(step, block.field(16, i, 2, 32)) - least


def _q3_k(block: _Block, i: Expr) -> Value:
    scale = (block.field(96, i // 16, 4, 8) | block.field(104, i // 16, 2, 4) << 4) - 32
    code = (block.field(32, i, 2, 32) | block.field(0, i, 1, 32) << 2) - 4
    return block.times(block.times(block.half(108), scale), code)


def _with_six_bit_scales(block: _Block, i: Expr, code: Value) -> Value:
    group = i // 32

    def six_bits(which: int) -> Value:
        early = block.byte(4 + 4 * which + group % 4)
        late = (block.byte(12 + group % 4) >> 4 * which) & 15 | (early >> 6) << 4
        return block.b.select(less(group, 4), early & 63, late)

    return block.times(block.times(block.half(0), six_bits(0)), code) - block.times(block.half(2), six_bits(1))


def _q6_k(block: _Block, i: Expr) -> Value:
    code = (block.field(0, i, 4, 64) | block.field(128, i, 2, 32) << 4) - 32
    return block.times(block.times(block.half(208), block.signed(192 + i // 16)), code)


def _iq4_xs(block: _Block, i: Expr) -> Value:
    scale = (block.field(4, i // 32, 4) | block.field(2, i // 32, 2) << 4) - 32
    return block.times(block.half(0), scale) * block.level(block.field(8, i, 4, 16))


def _mxfp4(block: _Block, i: Expr) -> Value:
    b, exponent = block.b, block.byte(0)
    half_scale = b.select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    return b.bitcast(half_scale, DType.float32) * block.level(block.field(1, i, 4, 16))


@dataclass(frozen=True)
class _Format:
    elements: int
    size: int  # in bytes
    value: Callable[[_Block, Expr], Value]
    levels: tuple[int, ...] = ()


_FORMATS: Final[Mapping[str, _Format]] = {
    "gguf:q4_0": _Format(32, 18, lambda k, i: k.times(k.half(0), k.field(2, i, 4, 16) - 8)),
    "gguf:q4_1": _Format(32, 20, lambda k, i: k.times(k.half(0), k.field(4, i, 4, 16)) + k.half(2)),
    "gguf:q5_0": _Format(32, 22, lambda k, i: k.times(k.half(0), _five_bits(k, 2, i) - 16)),
    "gguf:q5_1": _Format(32, 24, lambda k, i: k.times(k.half(0), _five_bits(k, 4, i)) + k.half(2)),
    "gguf:q8_0": _Format(32, 34, lambda k, i: k.times(k.half(0), k.signed(2 + i))),
    "gguf:q8_1": _Format(32, 36, lambda k, i: k.times(k.half(0), k.signed(4 + i))),
    "gguf:q2_k": _Format(256, 84, _q2_k),
    "gguf:q3_k": _Format(256, 110, _q3_k),
    "gguf:q4_k": _Format(256, 144, lambda k, i: _with_six_bit_scales(k, i, k.field(16, i, 4, 32))),
    "gguf:q5_k": _Format(
        256, 176, lambda k, i: _with_six_bit_scales(k, i, k.field(48, i, 4, 32) | k.field(16, i, 1, 32) << 4)
    ),
    "gguf:q6_k": _Format(256, 210, _q6_k),
    "gguf:iq4_nl": _Format(32, 18, lambda k, i: k.half(0) * k.level(k.field(2, i, 4, 16)), _IQ4_LEVELS),
    "gguf:iq4_xs": _Format(256, 136, _iq4_xs, _IQ4_LEVELS),
    "gguf:tq2_0": _Format(256, 66, lambda k, i: k.times(k.half(64), k.field(0, i, 2, 32) - 1)),
    "gguf:mxfp4": _Format(32, 17, _mxfp4, _DOUBLED_FP4_LEVELS),
    "gguf:q1_0": _Format(128, 18, lambda k, i: k.times(k.half(0), k.field(2, i, 1) * 2 - 1)),
    "gguf:q2_0": _Format(64, 18, lambda k, i: k.times(k.half(0), k.field(2, i, 2) - 1)),
}


@lowering("DequantizePacked")
def dequantize_packed(node: Node, x: Tensor) -> Tensor:
    """q8_k, tq1_0, nvfp4 and the iq1, iq2 and iq3 formats are refused."""
    form, shape = _FORMATS[node.choice("format", *_FORMATS)], node.attribute("shape")
    dtype = node.dtype("output_dtype", DType.float32)
    if dtype.kind != "f" or dtype.bits < 16:
        node.fail(f"it cannot give {dtype}", "set output_dtype to float, double, float16 or bfloat16")
    if not shape or min(shape) < 0 or shape[-1] % form.elements or math.prod(shape) >= 2**62:
        node.fail(f"shape is {shape}, which does not end in whole blocks of {form.elements}")
    blocks, levels = math.prod(shape) // form.elements, Constant.of(form.levels, DType.float32)
    node.require_shape(x, [blocks * form.size], "the packed data")

    def element(b: KernelBuilder, index: Index) -> Value:
        return formats.cast(b, form.value(_Block(b, x, index[0] * form.size, levels), index[1]), dtype)

    return views.reshape(Pointwise(dtype, (blocks, form.elements), element), shape)
