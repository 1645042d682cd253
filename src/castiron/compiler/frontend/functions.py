"""Operators that ONNX defines in terms of others."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from castiron.compiler.frontend import schemas
from castiron.compiler.frontend.convert import Converter, Frame, opsets_of
from castiron.compiler.frontend.weights import Weights
from castiron.compiler.graph.node import Node
from castiron.compiler.graph.scope import Item
from castiron.compiler.kernels.tensor import Tensor


def definition(node: ir.Node) -> Any:
    """The operator's schema, if that holds a function."""
    schema: Any = schemas.schema_of(node)
    return schema if schema and (schema.has_function or schema.has_context_dependent_function) else None


def expand(node: Node, operands: Sequence[Item | None], opsets: Mapping[str, int]) -> ir.Graph:
    """The node's definition, for its own attributes and types, from the inputs that it has to the outputs it has."""
    schema = definition(node.onnx)
    if schema is None:
        node.fail("the operator is not supported")
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((each for each in versions if each <= node.opset), default=min(versions))
    if schema.has_context_dependent_function:
        proto = ir.serde.serialize_node(node.onnx)
        types = [_type_of(operands[i] if i < len(operands) else None) for i in range(len(proto.input))]
        try:
            data = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
        except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError) as error:
            node.fail(f"ONNX does not define it for these attributes and types: {error}")
    else:
        data = schema.get_function_with_opset_version(version)
    if not data:
        node.fail("ONNX does not define it for these attributes and types")
    function = onnx.FunctionProto.FromString(data)
    defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    attributes = {name: ir.serde.deserialize_attribute(value) for name, value in defaults.items()}
    # A definition may hold copies of the node's subgraphs, which use the values around it.
    graphs = [each.as_graph() for each in node.onnx.attributes.values() if each.type == ir.AttributeType.GRAPH]
    outer = {
        value.name or "": value for graph in graphs for inner in graph.all_nodes() for value in inner.inputs if value
    }
    frame = Frame(
        {**opsets, **opsets_of(function)},
        ChainMap({**outer}),
        attributes | dict(node.onnx.attributes),
        f"{node.onnx.name or node.op}/",
    )
    wanted = [position for position in range(len(function.output)) if node.wants(position)]
    return Converter(Weights(None)).function_body(function, [item is not None for item in operands], wanted, frame)


def _type_of(item: Item | None) -> bytes:
    if item is None:
        return b""
    shape = None if item.shape is None else [None if size is None else size.constant for size in item.shape]
    result = onnx.helper.make_tensor_type_proto(item.dtype.value, shape)
    for kind in () if isinstance(item, Tensor) else reversed(item.kinds):
        wrap = onnx.helper.make_sequence_type_proto if kind == "sequence" else onnx.helper.make_optional_type_proto
        result = wrap(result)
    return bytes(result.SerializeToString())
