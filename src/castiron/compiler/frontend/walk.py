"""Lowers a graph, node by node."""

import inspect
import math
import typing
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any, Final

import onnx_ir as ir

from castiron.compiler.frontend import functions, schemas
from castiron.compiler.frontend.rounding import Rounding
from castiron.compiler.graph import flow, strings
from castiron.compiler.graph.flow import Results
from castiron.compiler.graph.node import Node, constant_from, qualified_name
from castiron.compiler.graph.scope import Container, Item, Scope
from castiron.compiler.graph.signature import Dimension, Dimensions, input_port
from castiron.compiler.host.plan import Export, Slot
from castiron.compiler.kernels import folding
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.ops.registry import CUSTOM, LOWERINGS, Lowering

Environment = ChainMap[ir.Value, Item]

_TOO_MANY: Final = 2**60  # elements, whose bytes 64 bits could not count


class Walker:
    def __init__(self, custom_ops: Collection[str], lowerings: Mapping[str, Lowering]) -> None:
        """`lowerings` are for those of the custom operators that the host does not supply."""
        self.scope = Scope()
        self.custom_ops = custom_ops
        self.lowerings = lowerings

    def lower_export(
        self, name: str, model: ir.Model, dims: Mapping[str, int], shapes: Mapping[str, Sequence[Dimension]]
    ) -> Export:
        graph, dimensions = model.graph, Dimensions(self.scope)
        # Before IR version 4, every initializer had to be listed as an input.
        inputs = [value for value in graph.inputs if value.const_value is None or model.ir_version >= 4]
        # A default of strings has no place in the file, so it stays a constant.
        inputs = [value for value in inputs if value.const_value is None or value.dtype != ir.DataType.STRING]
        ports = tuple(input_port(value, dims, shapes) for value in inputs)
        slots = tuple(Slot(port.name) for port in ports)
        given = dict(zip(inputs, map(dimensions.bind, ports, slots), strict=True))
        self.scope.record(given.values())
        results = self.lower_graph(graph, [], outer=ChainMap(given), opsets=model.opset_imports)
        for item in results:
            if isinstance(item, Tensor):
                self.scope.slot_of(item)  # one run computes them all, before the host makes strings or maps of any
        self.scope.root.results = tuple(strings.for_host(self.scope, item) for item in results)
        output_ports = tuple(map(dimensions.output_port, graph.outputs, results))
        return Export(name, ports, slots, output_ports, self.scope.root, dict(model.metadata_props), self.scope.strings)

    def lower_graph(
        self, graph: ir.Graph, inputs: Sequence[Item], *, outer: Environment, opsets: Mapping[str, int]
    ) -> list[Item]:
        """`inputs` are for the graph's first inputs. The others must be in `outer`, or have initializers."""
        values = outer.new_child(dict(zip(graph.inputs, inputs, strict=False)))
        for name, value in graph.initializers.items():
            if value not in values and value.const_value is not None:
                values[value] = constant_from(value.const_value, f"initializer {name!r}", self.scope)
        self.scope.record(values.maps[0].values())
        lower_graph = partial(self.lower_graph, outer=values, opsets=opsets)
        rounding = Rounding(graph, self.custom_ops)
        for onnx_node in graph:
            node = Node(onnx_node, onnx_node.version or opsets.get(onnx_node.domain, 1), self.scope, lower_graph)
            operands = [None if value is None else values[value] for value in onnx_node.inputs]
            while operands and operands[-1] is None:
                operands.pop()
            name = qualified_name(onnx_node)
            if name not in self.custom_ops:
                schemas.check_inputs(node, operands)
            for operand in filter(None, operands):
                strings.check_operand(node, operand, is_custom=name in self.custom_ops and name not in self.lowerings)
            self.scope.source = node.where
            results = self._lower_node(node, operands, values, opsets)
            self.scope.source = node.where  # its subgraphs' nodes have had their turn
            for position, value in enumerate(onnx_node.outputs):
                if position < len(results) and (item := results[position]) is not None:
                    values[value] = rounding.applied(onnx_node, value, _with_declared_rank(node, value, item))
                    self.scope.record([values[value]])
                elif value.uses() or value.is_graph_output():
                    node.fail(f"it cannot give the output {value.name!r}", "export the model without that output")
        self.scope.source = ""
        return [values[value] for value in graph.outputs]

    def _lower_node(
        self, node: Node, operands: Sequence[Item | None], values: Environment, opsets: Mapping[str, int]
    ) -> Results:
        name = qualified_name(node.onnx)
        lower = self.lowerings.get(name) or LOWERINGS.get(CUSTOM if name in self.custom_ops else name)

        def again(old: Item, new: Item) -> Results:
            return self._lower_node(node, [new if item is old else item for item in operands], values, opsets)

        kinds = [Tensor | None] * len(operands) if lower is None else _kinds(node, lower, len(operands))
        for position, (item, kind) in enumerate(zip(operands, kinds, strict=True)):
            if isinstance(item, Container) and not isinstance(item, kind) and item.kinds in ((), ("optional",)):
                if item.kinds:
                    return again(item, flow.value_of(node, item))
                return flow.with_known_rank(node, item, partial(again, item))
            if not isinstance(item, kind):
                found = "omitted" if item is None else "a tensor" if isinstance(item, Tensor) else "a sequence"
                needed = "a tensor" if issubclass(Tensor, kind) else "a sequence"
                node.fail(f"its input {position} is {found}, where {needed} is needed", "export the model again")
        if lower is None:
            body = functions.expand(node, operands, opsets)
            given = [item for item in operands if item is not None]
            outputs = iter(self.lower_graph(body, given, outer=values, opsets=body.opset_imports))
            return [next(outputs, None) if node.wants(position) else None for position in range(len(node.onnx.outputs))]
        lowered = lower(node, *operands)
        results = list(lowered) if isinstance(lowered, Sequence) else [lowered]
        for position, item in enumerate(results):
            if isinstance(item, Tensor) and item not in self.scope.homes:
                if math.prod(max(size.low, 1) for size in item.shape) >= _TOO_MANY:
                    node.fail(f"a result of the shape {list(item.shape)} is too large for any memory")
                results[position] = folding.folded(self.scope.with_short_sizes(item))
        return results


@cache
def _signature(lower: Lowering) -> tuple[inspect.Signature, list[Any]]:
    signature, hints = inspect.signature(lower), typing.get_type_hints(lower)
    return signature, [hints[name] for name in signature.parameters][1:]


def _kinds(node: Node, lower: Lowering, count: int) -> list[Any]:
    """What a lowering's annotations allow for each of its operands."""
    signature, kinds = _signature(lower)
    try:
        signature.bind(*range(count + 1))
    except TypeError:
        node.fail(f"it cannot take {count} inputs", "export the model again")
    return [kinds[min(position, len(kinds) - 1)] for position in range(count)]


def _with_declared_rank(node: Node, value: ir.Value, item: Item) -> Item:
    """What the model says of a value counts only where nothing else is known, and is checked at run time."""
    if isinstance(item, Tensor) or item.kinds or item.shapes or value.shape is None:
        return item
    slot = flow.call(node.scope, "expect_tensor", item, item.dtype, len(value.shape), node.where)
    return node.scope.tensor_in(slot, item.dtype, [None] * len(value.shape))
