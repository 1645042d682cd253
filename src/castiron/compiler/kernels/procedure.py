"""Tensors that code of any form fills in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.fusion import KernelBuilder, Tensor
from castiron.compiler.kernels.indexing import Index, any_index
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.symbolic import Size, expr


class Output(Tensor):
    """Memory that a Procedure fills in as it likes."""

    procedure: Procedure  # it may do anything, so as a part of the key it is like no other

    def traced(self, b: KernelBuilder, index: Index) -> Value:
        return Value(b, formats.compute_type(self.dtype))

    def store(self, b: KernelBuilder, index: Iterable[Size], value: Value) -> None:
        b.write(*self.located(tuple(map(expr, index))), value)


@dataclass(frozen=True)
class Phase:
    """`body` runs for every index below `shape`, in parallel. If `is_light`, it is short and worth vectorising."""

    shape: Sequence[Size]
    body: Callable[[KernelBuilder, Index], None]
    is_light: bool = False


class Procedure:
    """For what is no index function, such as a scatter, a scan or a sort. Its phases run one after another."""

    def __init__(self, outputs: Sequence[Output], *phases: Phase) -> None:
        self.outputs = tuple(outputs)
        self.phases = phases
        trace = Trace()
        trace.writes = self.outputs
        for phase in phases:
            phase.body(trace, any_index(tuple(map(expr, phase.shape))))
        for output in outputs:
            output.procedure = self
            output.reads = tuple(read for read in trace.reads if read.tensor not in self.outputs)
