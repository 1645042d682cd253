"""Exact sums of the products of unsigned and signed bytes, four to a word."""

from collections.abc import Callable
from typing import Final

from castiron.compiler.kernel_ir.builder import Builder
from castiron.compiler.kernel_ir.ir import Value
from castiron.format.dtypes import DType
from castiron.format.levels import Level

_PAIR_PRODUCTS: Final = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


def add_byte_products(b: Builder, level: Level, total: Value, unsigned: Value, signed: Value) -> Value:
    """All three are vectors of int32."""

    def by_bytes(part: Value, left: Value, right: Value) -> Value:
        operands = [part, b.bitcast(left, DType.uint8), b.bitcast(right, DType.int8)]
        return b.pure("intrinsic", DType.int32, level.lanes, operands, f"llvm.x86.avx512.vpdpbusd.{level.lanes * 32}")

    def by_halves(part: Value, left: Value, right: Value) -> Value:
        # The shorter way, through vpmaddubsw, saturates.
        left, right = b.bitcast(left, DType.uint16), b.bitcast(right, DType.int16)
        even = _pair_products(b, level, left & 0xFF, right << 8 >> 8)
        return part + even + _pair_products(b, level, left >> 8, right >> 8)

    return _by_register(b, level, by_bytes if level.multiplies_bytes else by_halves, total, unsigned, signed)


def _pair_products(b: Builder, level: Level, left: Value, right: Value) -> Value:
    """Of 16-bit lanes, summed two by two."""
    if level.architecture == "x86_64":
        return b.pure("intrinsic", DType.int32, level.lanes, [left, right], _PAIR_PRODUCTS[level.lanes])
    # A byte times a signed byte fits 16 bits.
    return b.pure(
        "intrinsic", DType.int32, 4, [b.bitcast(left, DType.int16) * right], "llvm.aarch64.neon.saddlp.v4i32.v8i16"
    )


def _by_register(b: Builder, level: Level, operation: Callable[..., Value], *operands: Value) -> Value:
    """An intrinsic takes one register, where a panel may fill several."""
    lanes = operands[0].lanes
    if lanes == level.lanes:
        return operation(*operands)
    low, high = (
        _by_register(b, level, operation, *(b.shuffle(x, x, range(start, start + lanes // 2)) for x in operands))
        for start in (0, lanes // 2)
    )
    return b.shuffle(low, high, range(lanes))
