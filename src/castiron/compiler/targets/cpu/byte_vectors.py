"""x86's instructions for vectors of bytes, which LLVM does not find by itself."""

from typing import Final

from castiron.compiler.kernel_ir.builder import Builder
from castiron.compiler.kernel_ir.ir import Value
from castiron.format.dtypes import DType
from castiron.format.levels import Level

_SHUFFLES: Final = {16: "llvm.x86.ssse3.pshuf.b.128", 32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}
# AVX-512 narrows a register in one instruction, so it needs none of these.
_NARROWINGS: Final = {
    4: ("llvm.x86.sse2.cvtps2dq", "llvm.x86.sse2.packssdw.128", "llvm.x86.sse2.packuswb.128"),
    8: ("llvm.x86.avx.cvt.ps2dq.256", "llvm.x86.avx2.packssdw", "llvm.x86.avx2.packuswb"),
}


def can_look_up(level: Level, lanes: int) -> bool:
    return level.architecture == "x86_64" and lanes in _SHUFFLES and lanes <= 4 * level.lanes


def look_up(b: Builder, table: Value, code: Value) -> Value:
    """pshufb picks from a row of 16 bytes by the code's low bits. Each high bit then halves the candidates."""
    column, picks = code & 15, []
    for start in range(0, 256, 16):
        row = Value(b, table.dtype, 16)
        b.emit("load", [b.offset(table, start)], row)  # The lanes' mask does not apply to it.
        rows = b.shuffle(row, row, [*range(16)] * (code.lanes // 16))
        picks.append(b.pure("intrinsic", table.dtype, code.lanes, [rows, column], _SHUFFLES[code.lanes]))
    for bit in (4, 5, 6, 7):
        is_set = b.bitcast(b.bitcast(code, DType.uint16) << 7 - bit, DType.int8) < 0
        picks = [b.select(is_set, high, low) for low, high in zip(picks[::2], picks[1::2], strict=True)]
    return picks[0]


def can_narrow(level: Level, lanes: int) -> bool:
    return level.architecture == "x86_64" and level.lanes in _NARROWINGS and level.lanes <= lanes <= 4 * level.lanes


def nearest_bytes(b: Builder, level: Level, value: Value, offset: Value) -> Value:
    """The packing saturates. NaN and whatever is too low for 32 bits convert to the least integer, and so give 0."""
    rounding, to_halves, to_bytes = _NARROWINGS[level.lanes]
    capped, offsets = b.select(value > 256, 256, value), b.splat(offset, value.lanes)
    registers = []
    for first in range(0, value.lanes, level.lanes):
        part, own = (b.shuffle(each, each, range(first, first + level.lanes)) for each in (capped, offsets))
        registers.append(b.pure("intrinsic", DType.int32, level.lanes, [part], rounding) + own)
    halves = [b.pure("intrinsic", DType.int16, 2 * level.lanes, (registers * 4)[i : i + 2], to_halves) for i in (0, 2)]
    packed = b.pure("intrinsic", DType.uint8, 4 * level.lanes, halves, to_bytes)
    # Each 128 bits are packed on their own.
    starts = (part + 4 * register for register in range(len(registers)) for part in range(0, packed.lanes, 16))
    return b.shuffle(packed, packed, [start + byte for start in starts for byte in range(4)])
