"""Operators that the host supplies when it loads the model."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from castiron.compiler import symbolic
from castiron.compiler.graph import flow, strings
from castiron.compiler.graph.node import NOT_COMPUTED, Node, UndecodedText, attribute_text, dtype_of, qualified_name
from castiron.compiler.graph.scope import Item
from castiron.compiler.graph.signature import containers_of, declared_shape
from castiron.compiler.host import plan
from castiron.compiler.host.plan import Slot
from castiron.compiler.ops.registry import CUSTOM, lowering
from castiron.format.dtypes import DType
from castiron.format.signatures import BUILTIN_PREFIX


@lowering(CUSTOM)
def custom(node: Node, *operands: Item | None) -> flow.Results:
    """The model must declare each output's type and rank. What the host returns is checked against them."""
    scope, name = node.scope, qualified_name(node.onnx)
    if name.startswith(BUILTIN_PREFIX):
        node.fail("its name is one that the virtual machine keeps for itself", "give it another domain")
    slots = tuple(Slot(node.where) for _ in node.onnx.outputs)
    inputs = tuple(None if item is None else strings.for_host(scope, item) for item in operands)
    attributes = tuple((key, _plain(node, key, each.value)) for key, each in node.onnx.attributes.items())
    scope.emit(plan.Call(name, inputs, slots, attributes))
    results: list[Item | None] = []
    for value, slot in zip(node.onnx.outputs, slots, strict=True):
        if not (value.uses() or value.is_graph_output()):
            results.append(None)
            continue
        shape, where = declared_shape(value), f"output {value.name!r} of {node.where}"
        if value.dtype is None or shape is None or containers_of(value.type, where):
            fix = "declare it as a tensor in the graph's value_info; its sizes may be left open"
            node.fail(f"the type or the rank of its output {value.name!r} is unknown", fix)
        dtype = dtype_of(value.dtype, where)
        if dtype is DType.string:
            slot = flow.call(scope, "number_strings", scope.string_table(), slot)
        checked = flow.call(scope, "expect_tensor", slot, dtype, len(shape), where)
        found = scope.tensor_in(checked, dtype, [None] * len(shape)).shape
        sizes = [wanted if isinstance(wanted, int) else size for wanted, size in zip(shape, found, strict=True)]
        for axis, (wanted, size) in enumerate(zip(sizes, found, strict=True)):
            scope.require(
                symbolic.equal(size, wanted), where, f"axis {axis} has size {{}}, but {wanted} is declared", [size]
            )
        results.append(scope.tensor_in(checked, dtype, sizes))
    return results


def _plain(node: Node, name: str, value: Any) -> object:
    """An attribute's value, as a constant of the bytecode."""
    if isinstance(value, tuple | list):
        return tuple(_plain(node, name, each) for each in value)
    if isinstance(value, bytes):
        return _plain(node, name, attribute_text(value))
    if isinstance(value, int | float | str):
        return value.data if isinstance(value, UndecodedText) else value
    if isinstance(value, ir.Graph | ir.TypeAndShape):
        kind, fix = (
            "a graph" if isinstance(value, ir.Graph) else "a type",
            "remove it, and let the function do its work",
        )
    elif value.dtype == ir.DataType.STRING:
        texts, shape = np.array(value.raw.string_data[:], object), value.shape.numpy()
        if texts.size != math.prod(shape) or min(shape, default=0) < 0:
            node.fail(f"its attribute {name!r} has {texts.size} strings for the shape {list(shape)}", "export it again")
        return _plain(node, name, texts.reshape(shape).tolist())
    elif value.dtype in NOT_COMPUTED:
        kind, fix = "a complex tensor", "store its real and imaginary parts as floats"
    else:
        return value.numpy()
    node.fail(f"its attribute {name!r} is {kind}, which a custom operator cannot be given", fix)
