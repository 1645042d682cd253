"""Transposes blocks in registers, which is several times as fast as gathering."""

from collections.abc import Callable
from functools import cache

from castiron.compiler.kernel_ir.builder import Builder
from castiron.compiler.kernel_ir.ir import Function, Value
from castiron.compiler.symbolic import INT64_MAX, Expr, Size, less, minimum
from castiron.compiler.targets.cpu.task import Task
from castiron.compiler.targets.panels import F32, PANEL
from castiron.format.dtypes import DType


def into_panel(b: Task, rows: Value, panel: Value, width: Size) -> None:
    """From PANEL rows of `width` values, which is a multiple of PANEL."""
    b.call(_routine(min(b.level.lanes * F32.itemsize // panel.dtype.itemsize, PANEL), panel.dtype), rows, panel, width)


def square(
    b: Task, shape: tuple[Expr, Expr], corner: tuple[Expr, Expr], element: Callable[[Expr, Expr], Value], panel: Value
) -> None:
    """Computes up to PANEL by PANEL elements in vectors along the second index, and stores them along the first."""
    (height, width), (top, left) = shape, corner
    rows = b.scratch(panel.dtype, PANEL * PANEL)
    with b.when(less(height, top + PANEL)):  # a product would find stale values, which could be subnormal and slow
        b.for_each(PANEL * PANEL, lambda i: b.store(rows, i, b.constant(0, panel.dtype)))
    with b.loop(minimum(top + PANEL, height), top, below=height) as row:
        b.for_each(width, lambda i: b.store(rows, (row - top) * PANEL + i - left, element(row, i)), left, PANEL)
    into_panel(b, rows, panel, PANEL)


@cache
def _routine(lanes: int, dtype: DType) -> Function:
    b = Builder()
    source, panel = (b.parameter(name, dtype, is_pointer=True) for name in ("source", "panel"))
    width = b.index(b.parameter("width"), below=INT64_MAX)
    half = lanes // 2
    with b.loop(width // lanes) as across, b.loop(PANEL // lanes) as down:
        rows = [b.load_vector(source, (down * lanes + row) * width + across * lanes, lanes) for row in range(lanes)]
        for _ in range(lanes.bit_length() - 1):  # a perfect shuffle, this often, is a transposition
            weaves = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
            rows = [b.shuffle(rows[row], rows[row + half], weave) for row in range(half) for weave in weaves]
        for column, values in enumerate(rows):
            b.store_vector(panel, (across * lanes + column) * PANEL + down * lanes, values)
    return b.finish(f"transpose_by_{lanes}_{dtype.name}")
