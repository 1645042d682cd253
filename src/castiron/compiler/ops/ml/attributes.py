"""Lists in attributes, and inputs as rows of features."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np
import onnx_ir as ir

from castiron.compiler.graph.node import Node, constant_from
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.kernels import views
from castiron.compiler.kernels.tensor import Constant, Tensor
from castiron.format.dtypes import DType

DOMAIN: Final = "ai.onnx.ml."
MALFORMED: Final = "export the model again"

_TYPES: Final = {
    ir.AttributeType.INTS: DType.int64,
    ir.AttributeType.INT: DType.int64,
    ir.AttributeType.FLOATS: DType.float32,
    ir.AttributeType.FLOAT: DType.float32,
}


def numbers(node: Node, name: str, dtype: type[np.number[Any]] = np.float32) -> Array:
    """A list or a tensor, which may also be called `name`_as_tensor. An absent one is empty."""
    value = node.attribute(name, [])
    if value == []:
        value = node.attribute(f"{name}_as_tensor", [])
    if isinstance(value, list):
        return np.array(value, dtype)
    constant = constant_from(value, node.where, node.scope)
    node.require_kind("fiu", constant)
    return constant.produce().astype(dtype).ravel()


def listed(node: Node, *names: str) -> Constant:
    """The one of these attributes that the node has, as a vector of its own type."""
    given = [name for name in names if node.attribute(name, []) != []]
    if len(given) != 1:
        node.fail(f"it needs exactly one of {', '.join(names)}, and has {len(given)}", MALFORMED)
    value, kind = node.attribute(given[0]), node.onnx.attributes[given[0]].type
    if kind == ir.AttributeType.TENSOR:
        tensor = constant_from(value, node.where, node.scope)
        return Constant.of(tensor.produce().ravel(), tensor.dtype)
    values = value if isinstance(value, list) else [value]
    return Constant.of(values, _TYPES[kind]) if kind in _TYPES else node.scope.string_constant(values)


def require_equal_lengths(node: Node, lists: Mapping[str, Array]) -> list[Array]:
    (first, length), *others = ((name, len(values)) for name, values in lists.items())
    for name, other in others:
        if other != length:
            node.fail(f"{name} has {other} entries, but {first} has {length}", MALFORMED)
    return list(lists.values())


def as_rows(node: Node, x: Tensor) -> Tensor:
    """A vector is one row."""
    node.require_rank(x, 1, 2)
    return x if x.rank == 2 else views.reshape(x, (1, *x.shape))
