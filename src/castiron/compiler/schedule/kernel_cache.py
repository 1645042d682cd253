"""Finds stages that differ only in the tensors that they touch, so that equal layers are built once."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace

from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.ir import Function, Value
from castiron.compiler.kernels.attention import Attention
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.indexing import Index, any_index
from castiron.compiler.kernels.tensor import Pointwise, Reduction, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.schedule.commands import Dispatch
from castiron.compiler.schedule.stages import Stage, Unit
from castiron.compiler.symbolic import INT64_MAX, Expr, Symbol


class Outline(Trace):
    """All that a stage computes for one element. If two keys are equal, one kernel serves both stages."""

    def __init__(self, stage: Stage, stored: Collection[Tensor]) -> None:
        super().__init__(lambda tensor: tensor not in stored)
        self.tensors: dict[Tensor, int] = {}
        self._facts: list[Hashable] = [stage.rows]
        for unit in stage.units:
            self._trace(unit)
        sizes = tuple(self._number(key) if isinstance(key, Tensor) else key for key in self.parameters)
        layouts = tuple((tensor.dtype, tensor.memory_type, tensor.shape, tensor.order) for tensor in self.tensors)
        code = Function("", list(self.parameters.values()), self.body).text
        self.key: Hashable = (code, sizes, layouts, *self._facts)

    def _trace(self, unit: Unit) -> None:
        producer, index = unit.producer, any_index(unit.producer.shape)
        value = Value(self, producer.dtype)
        self._facts.append((type(producer).__name__, producer.dtype, producer.shape, producer.order))
        if isinstance(producer, Pointwise):
            value = producer.element(self, index)
        elif isinstance(producer, Reduction):
            self._facts.append((producer.combiner, producer.extents))
            self.emit("term", [producer.term(self, index, producer.position)], value)
        elif isinstance(producer, Contraction):
            self._facts.append((producer.batch, producer.depth, producer.rhs.dtype))
            self.emit("product", [self._operand(read.tensor) for read in producer.reads], value)
        elif isinstance(producer, Attention):
            self._facts.append(producer.is_guarded)
            dot = Value(self, producer.dtype)
            self.emit("dot", [self._operand(x) for x in (producer.queries, producer.keys, producer.values)], dot)
            self.emit("attention", [producer.score(self, producer.score_index, dot)], value)
        else:  # a procedure may do anything, so it is like no other
            self._facts.append(producer)
            return
        unit.store(self, index, value)

    def _operand(self, tensor: Tensor) -> Value:
        self._facts.append((tensor.dtype, tensor.shape))
        return tensor.load(self, any_index(tensor.shape))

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
        self._built: dict[Hashable, tuple[Outline, Blob | None, list[Dispatch]]] = {}

    def dispatches(self, outline: Outline, weights: Blob | None, build: Callable[[], list[Dispatch]]) -> list[Dispatch]:
        """`weights` are a product's, which the target has packed. `build` must not fold `outline.tensors` into code."""
        key = (outline.key, weights and (weights.dtype, weights.shape))
        if key not in self._built:
            self._built[key] = outline, weights, build()
        first, first_weights, built = self._built[key]
        own: Mapping[object, Tensor | Blob | None] = {
            first_weights: weights,
            **dict(zip(first.tensors, outline.tensors, strict=True)),
        }
        faults = dict(zip(first.faults, outline.faults, strict=True))
        return [
            replace(
                each,
                operands=tuple(own.get(operand) or operand for operand in each.operands),
                faults=tuple(faults.get(fault, fault) for fault in each.faults),
            )
            for each in built
        ]
