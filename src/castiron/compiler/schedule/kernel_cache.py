"""Finds stages that differ only in the tensors that they touch, so that equal layers are built once."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace

from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.ir import Function, Value
from castiron.compiler.kernels.indexing import Index, any_index
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.schedule.commands import Dispatch
from castiron.compiler.schedule.schedule import Stage
from castiron.compiler.symbolic import INT64_MAX, Expr, Symbol


class StageKey(Trace):
    """All that a stage computes for one element. If two stages have equal `value`s, one kernel serves both."""

    def __init__(self, stage: Stage, stored: Collection[Tensor]) -> None:
        super().__init__(lambda tensor: tensor not in stored)
        self.tensors: dict[Tensor, int] = {}
        self._facts: list[Hashable] = [stage.rows]
        for unit in stage.units:
            index = any_index(unit.producer.shape)
            self._facts.append(unit.producer.key())
            unit.store(self, index, unit.producer.traced(self, index))
        sizes = tuple(self._number(key) if isinstance(key, Tensor) else key for key in self.parameters)
        layouts = tuple((tensor.dtype, tensor.memory_type, tensor.shape, tensor.order) for tensor in self.tensors)
        code = Function("", list(self.parameters.values()), self.body).text
        self.value: Hashable = (code, sizes, layouts, *self._facts)

    def _number(self, tensor: Tensor) -> int:
        return self.tensors.setdefault(tensor, len(self.tensors))

    def _symbol(self, value: Value | None, low: int = 0, high: int = INT64_MAX, extent: Expr | None = None) -> Symbol:
        symbol = super()._symbol(value, low, high, extent)
        self.emit("bind", [] if value is None else [value])
        self._facts.append(symbol)
        return symbol

    def fetch(self, tensor: Tensor, index: Index) -> Value:
        value = super().fetch(tensor, index)
        self.emit("read", [value, *self._lanes.masks], detail=self._number(tensor))
        self._facts.append(index)
        return value

    def write(self, tensor: Tensor, index: Index, value: Value) -> None:
        self.emit("write", [value], detail=self._number(tensor))
        self._facts.append(index)


class KernelCache:
    """The dispatches that one target has built."""

    def __init__(self) -> None:
        self._built: dict[Hashable, tuple[StageKey, list[Blob], list[Dispatch]]] = {}

    def dispatches(
        self, key: StageKey, layouts: Mapping[Tensor, Blob], build: Callable[[], list[Dispatch]]
    ) -> list[Dispatch]:
        """`layouts` are the constants that the target has packed. `build` must not fold `key.tensors` into code."""
        blobs = list(layouts.values())
        whole = (
            key.value,
            *((key.tensors.get(tensor), blobs.index(blob), blob.key()) for tensor, blob in layouts.items()),
        )
        if whole not in self._built:
            self._built[whole] = key, blobs, build()
        first, first_blobs, built = self._built[whole]
        own = dict[object, Tensor | Blob](zip([*first.tensors, *first_blobs], [*key.tensors, *blobs], strict=True))
        faults = dict(zip(first.faults, key.faults, strict=True))
        return [
            replace(
                each,
                operands=tuple(own.get(operand) or operand for operand in each.operands),
                faults=tuple(faults.get(fault, fault) for fault in each.faults),
            )
            for each in built
        ]
