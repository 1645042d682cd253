"""Makes state that is only ever appended to grow in place, so that a call copies none of it."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Final

import onnx_ir as ir

from castiron.compiler import symbolic
from castiron.compiler.frontend.walk import Environment, Walker
from castiron.compiler.graph import flow
from castiron.compiler.graph.node import Node, qualified_name
from castiron.compiler.graph.scope import Item
from castiron.compiler.host.plan import Slot
from castiron.compiler.host.state_pairs import targets_of
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index, Shape
from castiron.compiler.kernels.procedure import Output, Phase, Procedure
from castiron.compiler.kernels.tensor import External, Tensor
from castiron.compiler.ops.registry import Lowering
from castiron.compiler.ops.slicing import replaced

# The room is a function of the length, and no size of its own, so that equal layers still share their kernels.
_STEP: Final = 256


class GrowingWalker(Walker):
    """Looks for a Concat of a state input and more, whose result goes back into that input."""

    def __init__(
        self, custom_ops: Collection[str], lowerings: Mapping[str, Lowering], state: Mapping[str, str]
    ) -> None:
        super().__init__(custom_ops, lowerings)
        self._state = state
        self._grown: dict[ir.Value, tuple[Slot, Output]] = {}

    def _result_slot(self, value: ir.Value, item: Item) -> Slot:
        if value not in self._grown:
            return self.scope.slot_of(item)
        grown, buffer = self._grown[value]
        self.scope.slot_of(buffer)  # it must be filled in, even if nothing reads it
        return grown

    def _lower_node(
        self, node: Node, operands: Sequence[Item | None], values: Environment, opsets: Mapping[str, int]
    ) -> flow.Results:
        results = super()._lower_node(node, operands, values, opsets)
        if not self._appends_to_state(node.onnx, values):
            return results
        if not all(each is not None and isinstance(values[each], Tensor) for each in node.onnx.inputs):
            return results  # an optional, or a tensor of unknown rank, is lowered in branches
        (past, *more), (joined,) = (each for each in operands if isinstance(each, Tensor)), results
        assert isinstance(past, External) and isinstance(joined, Tensor)
        axis = node.axis(node.attribute("axis"), past.rank)
        more = [each for each in more if each.shape[axis] != 0]
        if not more or past.shape[axis].constant is not None:
            return results
        return [self._grow(node, past, more, joined.shape, axis)]

    def _appends_to_state(self, node: ir.Node, values: Environment) -> bool:
        # The first scope has the model's inputs, and the second the values of its own graph.
        if qualified_name(node) != "Concat" or "Concat" in self.custom_ops or len(values.maps) != 2:
            return False
        past, present = node.inputs[0], node.outputs[0]
        if past is None or not (past.is_graph_input() and present.is_graph_output()):
            return False
        # Another reader would need a row-major copy after all.
        readers = [use.node for use in past.uses() if qualified_name(use.node) not in ("Shape", "Size")]
        return readers == [node] and targets_of(present.name or "", self._state) == {past.name}

    def _grow(self, node: Node, past: External, more: Sequence[Tensor], shape: Shape, axis: int) -> Tensor:
        def append(part: Tensor, start: symbolic.Expr) -> Phase:
            def body(b: KernelBuilder, index: Index) -> None:
                buffer.store(b, replaced(index, axis, start + index[axis]), part.load(b, index))

            return Phase(part.shape, body, is_light=True)

        capacity = symbolic.ceildiv(shape[axis], _STEP) * _STEP
        grown = flow.call(self.scope, "grow", past.slot, axis, shape[axis], capacity)
        buffer = Output(past.dtype, replaced(shape, axis, capacity))
        starts = itertools.accumulate((part.shape[axis] for part in more), initial=past.shape[axis])
        Procedure([buffer], *map(append, more, starts))
        buffer.source = node.where
        self.scope.slots[buffer] = flow.call(self.scope, "buffer_of", grown)
        self._grown[node.onnx.outputs[0]] = grown, buffer
        return views.view(buffer, shape, lambda index: index)
