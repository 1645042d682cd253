"""Products on AMX's tile registers, in the blocks that GemmKernel cuts.

A float32 is the sum of three bfloat16 parts, each 2^-8 of the one before. The precision says how many of the
products of those parts are taken.
"""

import math
from functools import cache
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.builder import Builder
from castiron.compiler.kernel_ir.ir import Function, Value
from castiron.compiler.schedule.schedule import Unit
from castiron.compiler.symbolic import INT64_MAX, Expr, ceildiv, expr, minimum
from castiron.compiler.targets.cpu import tiles
from castiron.compiler.targets.cpu.gemm import ROW_BLOCK, GemmKernel
from castiron.compiler.targets.cpu.micro_kernels import Tile
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.cpu.tiles import Ahead, Left, Sums
from castiron.compiler.targets.panels import F32, PANEL, Packing, Right
from castiron.format.dtypes import DType

_PARTS: Final = {"highest": 3, "high": 2, "medium": 1}
_SIDE: Final = 16  # a tile register has this many rows, of as many words
_TILE: Final = Tile(2 * _SIDE, 2)  # four registers of sums, and two for each operand
_BLOCK_STEPS: Final = 128  # all the parts of both operands then fit the first cache
_LEFT_PART: Final = (ROW_BLOCK + _TILE.rows) * _BLOCK_STEPS  # in words; the last tile may read past the last row
_RIGHT_PANEL: Final = _BLOCK_STEPS * PANEL
_RIGHT_PART: Final = _TILE.panels * _RIGHT_PANEL


class AmxKernel(GemmKernel):
    block_steps = _BLOCK_STEPS

    def __init__(self, b: Task, unit: Unit, weights: Blob | None, precision: str) -> None:
        super().__init__(b, unit, weights)
        self._is_float = self.micro.right is Packing.float32
        self._part_type = DType.uint16 if self._is_float else DType.uint8
        self._per_word = 4 // self._part_type.itemsize
        self._left_parts = _PARTS[precision] if self._is_float else 1
        self._right_parts = 1 if self.weights and self.weights.packing is Packing.bfloat16 else self._left_parts
        self._lefts = b.scratch(self._part_type, self._left_parts * _LEFT_PART * self._per_word)
        self._rights = b.scratch(DType.uint32, self._right_parts * _RIGHT_PART)
        self._result = b.scratch(self.micro.accumulator, _TILE.rows * _TILE.columns)

    def widen_tile(self, panel_bytes: Expr) -> None:
        self.tile, self.register_tile = _TILE, Tile(self.register_tile.rows, _TILE.panels)

    def build(self) -> Expr:
        b = self.b
        # Palette 1, then 16 bits of bytes per row and 8 bits of rows for each of the eight registers.
        layout = bytes([1, *[0] * 15, *[4 * _SIDE, 0] * 8, *[0] * 16, *[_SIDE] * 8, *[0] * 8])
        configuration = b.scratch(DType.uint8, len(layout))
        for position, byte in enumerate(layout):
            b.store(configuration, position, b.constant(byte, DType.uint8))
        _instruction(b, "ldtilecfg", configuration)
        tasks = super().build()
        _instruction(b, "tilerelease")
        return tasks

    def _tiles_deep(self, depth: Expr) -> Expr:
        return ceildiv(depth, _SIDE * self._per_word)

    def _split(self, value: Value, count: int) -> list[Value]:
        """Words whose upper halves are the parts, each rounded to nearest. An overflow shows in the sums."""
        b, parts = self.b, []
        for _ in range(count):
            # The carry of a NaN's payload must not reach its sign, which would leave a zero.
            parts.append(b.select(value.ne(value), 0x7FC00000, b.bitcast(value, DType.uint32) + 0x8000 & 0xFFFF0000))
            value -= b.bitcast(parts[-1], F32)
        return parts

    def prepare_left(self, left: Left, rows: Expr) -> None:
        b, depth = self.b, expr(left.length) * left.segments
        span = _SIDE * self._per_word
        with b.when(1 - self.streams), b.loop(rows) as row:
            starts = [(part * _LEFT_PART + row * _BLOCK_STEPS) * self._per_word for part in range(self._left_parts)]
            with b.when(symbolic.unequal(depth % span, 0)):
                for start in starts:
                    b.store_vector(
                        self._lefts, start + depth // span * span, b.splat(b.constant(0, self._part_type), span)
                    )
            source = b.offset(left.base, b.index(b.load(left.rows, row)))
            with b.loop(left.segments) as segment:

                def split(k: Expr) -> None:
                    value = b.load(source, segment * left.segment_stride + k)
                    parts = [each >> 16 for each in self._split(value, len(starts))] if self._is_float else [value]
                    for start, part in zip(starts, parts, strict=True):
                        b.store(self._lefts, start + segment * left.length + k, b.convert(part, self._part_type))

                b.for_each(left.length, split)

    def prepare_right(self, right: Right, width: Expr, depth: Expr) -> None:
        b = self.b
        with b.when(1 - self.streams), b.loop(width) as panel, b.loop(self._tiles_deep(depth) * _SIDE) as line:

            def step(number: Expr) -> Value:
                with b.masked(symbolic.less(number, depth // self.micro.depth)):  # which loads zeros
                    return b.load_vector(right.panels, panel * right.stride + number * PANEL, PANEL)

            if self._is_float:
                lows, highs = (self._split(step(2 * line + half), self._right_parts) for half in (0, 1))
                words = [low >> 16 | high for low, high in zip(lows, highs, strict=True)]
            else:
                words = [b.bitcast(step(line), DType.uint32)]
            for part, word in enumerate(words):
                b.store_vector(self._rights, part * _RIGHT_PART + panel * _RIGHT_PANEL + line * PANEL, word)

    def multiply(
        self, row: Expr, size: tuple[Expr, Expr], left: Left, right: Right, sums: Sums, ahead: Ahead | None
    ) -> None:
        b, depth = self.b, expr(left.length) * left.segments
        if ahead is not None:
            with b.loop(ceildiv(depth // (2 * self.micro.depth) * ahead.step, PANEL)) as line:
                for panel in range(_TILE.panels):
                    b.prefetch(ahead.panels, panel * ahead.stride + line * PANEL, level=2)
        lefts = b.offset(self._lefts, row * _BLOCK_STEPS * self._per_word)
        routine = _routine(self._part_type, self.micro.accumulator, self._left_parts, self._right_parts)
        b.call(routine, lefts, self._rights, self._result, self._tiles_deep(depth))
        if not self._is_float:
            self._add_result(size, sums)
            return
        with b.when(self._is_finite(size)):
            self._add_result(size, sums)
        with b.otherwise():  # an infinity times a part that is zero has made a NaN
            self._multiply_again(size, left, right, sums)

    def _is_finite(self, size: tuple[Expr, Expr]) -> Value:
        b = self.b
        seen = b.variable(b.constant(False, DType.bool), PANEL)
        with b.loops(size) as (row, panel):
            value = b.load_vector(self._result, row * _TILE.columns + panel * PANEL, PANEL)
            seen.set(seen.get() | ~(abs(value) < math.inf))
        return ~b.any(seen.get())

    def _add_result(self, size: tuple[Expr, Expr], sums: Sums) -> None:
        b = self.b
        with b.loops(size) as (row, panel):
            place = row * sums.stride + panel * PANEL
            with b.masked(symbolic.unequal(sums.accumulate, 0)):
                before = b.load_vector(sums.start, place, PANEL)
            b.store_vector(sums.start, place, before + b.load_vector(self._result, place, PANEL))

    def _multiply_again(self, size: tuple[Expr, Expr], left: Left, right: Right, sums: Sums) -> None:
        b, (height, width), tile = self.b, size, self.register_tile
        with b.loop(ceildiv(height, tile.rows)) as group:
            top = group * tile.rows
            part = Left(left.base, b.offset(left.rows, top), left.length, left.segments, left.segment_stride)
            own = Sums(b.offset(sums.start, top * sums.stride), sums.stride, sums.accumulate)
            tiles.multiply(
                b, self.micro, tile, (b.named(minimum(height - top, tile.rows), tile.rows + 1), width), part, right, own
            )


def _instruction(b: Builder, name: str, *operands: int | Value) -> None:
    """Integers are the numbers of tile registers."""
    values = [each if isinstance(each, Value) else b.constant(each, DType.int8) for each in operands]
    b.emit("intrinsic", values, detail=f"llvm.x86.{name}")


@cache
def _routine(part_type: DType, accumulator: DType, left_parts: int, right_parts: int) -> Function:
    b, per_word = Builder(), 4 // part_type.itemsize
    lefts, rights, result = (
        b.parameter(name, dtype, is_pointer=True)
        for name, dtype in (("lefts", part_type), ("rights", DType.uint32), ("result", accumulator))
    )
    count = b.index(b.parameter("count"), below=INT64_MAX)
    corners = [(down, across) for down in (0, 1) for across in (0, 1)]
    for register in range(len(corners)):
        _instruction(b, "tilezero", register)
    terms = [(i, j) for i in range(left_parts) for j in range(right_parts) if i + j < left_parts]
    for i, j in sorted(terms, key=sum, reverse=True):  # the smallest first, so that they are not rounded away
        with b.loop(count) as step:
            for half in (0, 1):
                left = b.offset(lefts, (i * _LEFT_PART + (half * _BLOCK_STEPS + step) * _SIDE) * per_word)
                right = b.offset(rights, j * _RIGHT_PART + half * _RIGHT_PANEL + step * _SIDE * PANEL)
                _instruction(b, "tileloadd64", 4 + half, left, b.integer(4 * _BLOCK_STEPS))
                _instruction(b, "tileloadd64", 6 + half, right, b.integer(4 * PANEL))
            for register, (down, across) in enumerate(corners):
                _instruction(b, "tdpbf16ps" if per_word == 2 else "tdpbusd", register, 4 + down, 6 + across)
    for register, (down, across) in enumerate(corners):
        corner = b.offset(result, down * _SIDE * _TILE.columns + across * PANEL)
        _instruction(b, "tilestored64", register, corner, b.integer(4 * _TILE.columns))
    return b.finish(f"amx_{part_type.name}_{left_parts}x{right_parts}")
