"""Fetches activations ahead of a tile, which touches too little of each row for hardware to see a stream."""

from collections.abc import Callable
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.builder import Builder
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index, Shape, any_index
from castiron.compiler.symbolic import Size, Symbol, ceildiv
from castiron.compiler.targets.cpu.accesses import Accesses

_LINE: Final = 64


def fetch_run(b: Builder, pointer: Value, start: Size, count: Size) -> None:
    per_line = _LINE // pointer.dtype.itemsize
    with b.loop(ceildiv(count, per_line)) as line:
        b.prefetch(pointer, start + line * per_line, level=2)


def fetch_row(
    b: KernelBuilder, shape: Shape, body: Callable[[KernelBuilder, Index], object], first: Index, count: Size
) -> None:
    """What `body` touches at `count` indices along the last axis, leaving out what other rows touch too."""
    index, trace = any_index(shape, "p"), Accesses(b)
    body(trace, index)
    values = {i.atom: value for i, value in zip(index, first, strict=True) if isinstance(i.atom, Symbol)}
    column = index[-1].atom
    for tensor, offset in trace.offsets:
        if isinstance(column, Symbol) and offset.symbols.issuperset(values) and not trace.depends_on_data(offset):
            line = offset.linear_in(column)
            if line is not None and line[1] == 1:
                fetch_run(b, b.pointer(tensor), symbolic.without_remainders(offset.substitute(values)), count)
