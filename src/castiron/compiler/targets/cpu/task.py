"""The builder of one CPU kernel."""

from collections.abc import Callable
from typing import Final

from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.symbolic import INT64_MAX, Expr, Size, expr, minimum, unequal
from castiron.compiler.targets import panels
from castiron.compiler.targets.stage_builder import Job, StageBuilder
from castiron.format.dtypes import DType
from castiron.format.levels import Level

_SHUFFLES: Final = {16: "llvm.x86.ssse3.pshuf.b.128", 32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}


class Task(StageBuilder):
    """Builds what one task does. `number` is which task it is."""

    def __init__(self, job: Job, level: Level, width: int) -> None:
        super().__init__(job, width)
        self.level = level
        self.converts_half = level.converts_half
        self.number = self.index(self.parameter("task", INDEX), below=INT64_MAX)

    def named(self, value: Expr, below: Size = INT64_MAX) -> Expr:
        """A value that is not negative, computed here and not taken apart again."""
        return value if value.constant is not None else self.index(self.computed(self.integer(value)), below)

    def for_each_interleaved(
        self, ways: int, extent: Size, body: Callable[[Expr], object], first: Size = 0, count: Size | None = None
    ) -> None:
        """`for_each`, with so many registers to a vector as far as they are full. That divides `first` and `count`.

        A long chain of arithmetic waits for its own results, and a processor sees too little ahead to overlap two.
        """
        extent, narrow = expr(extent), self.width
        while ways > 1 and extent.high < narrow * ways:
            ways //= 2
        if narrow == 1 or ways == 1:
            self.for_each(extent, body, first, count)
            return
        self.width = wide = narrow * ways
        stop = extent if count is None else minimum(extent, expr(first) + count)
        steps = self.loop(stop // wide, expr(first) // wide, below=extent // wide)
        with steps as step, self.vector(step * wide, extent) as i:
            body(i)
        self.width = narrow
        if extent % wide != 0:
            with self.when(unequal(stop % wide, 0)):
                self.for_each(extent, body, stop // wide * wide, wide)

    def look_up(self, table: Tensor, code: Value) -> Value:
        """pshufb picks from a row of 16 bytes by the code's low bits. Each high bit then halves the candidates."""
        lanes = self.computed(code).lanes
        if self.level.architecture != "x86_64" or lanes not in _SHUFFLES or lanes > 4 * self.level.lanes:
            return super().look_up(table, code)
        column, picks = code & 15, []
        for start in range(0, 256, 16):
            row = Value(self, table.dtype, 16)
            self.emit("load", [self.offset(self.pointer(table), start)], row)  # The lanes' mask does not apply to it.
            rows = self.shuffle(row, row, [*range(16)] * (lanes // 16))
            picks.append(self.pure("intrinsic", table.dtype, lanes, [rows, column], _SHUFFLES[lanes]))
        for bit in (4, 5, 6, 7):
            is_set = self.bitcast(self.bitcast(code, DType.uint16) << 7 - bit, DType.int8) < 0
            picks = [self.select(is_set, high, low) for low, high in zip(picks[::2], picks[1::2], strict=True)]
        return picks[0]

    def fetch(self, tensor: Tensor, index: Index) -> Value:
        if tensor in self.job.layouts and tensor.constant_size is not None:  # a table that a product's panels hold
            return panels.element(self, self.job.layouts[tensor], 0, index[1], index[0])
        return super().fetch(tensor, index)
