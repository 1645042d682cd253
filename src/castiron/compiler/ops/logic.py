"""Comparisons, and operators on truth values and on bits."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Final

from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir.arithmetic import BOOL
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.ops.registry import lowering

_COMPARISONS: Final[Mapping[str, Callable[[Value, Value], Value]]] = {
    "Equal": Value.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_CONNECTIVES: Final[Mapping[str, Callable[[Value, Value], Value]]] = {
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
}


@lowering(*_COMPARISONS)
def compare(node: Node, a: Tensor, b: Tensor) -> Tensor:
    node.require_same_type(a, b)
    node.require_kind("fiubs" if node.op == "Equal" else "fiu", a)
    return node.pointwise(_COMPARISONS[node.op], a, b, dtype=BOOL)


@lowering(*_CONNECTIVES)
def connect(node: Node, a: Tensor, b: Tensor) -> Tensor:
    node.require_same_type(a, b)
    node.require_kind("iu" if node.op.startswith("Bitwise") else "b", a)
    return node.pointwise(_CONNECTIVES[node.op], a, b)


@lowering("Not", "BitwiseNot")
def invert(node: Node, x: Tensor) -> Tensor:
    node.require_kind("b" if node.op == "Not" else "iu", x)
    return node.pointwise(operator.invert, x)


@lowering("BitShift")
def bit_shift(node: Node, x: Tensor, places: Tensor) -> Tensor:
    node.require_same_type(x, places)
    node.require_kind("iu", x)
    node.attribute("direction")  # it has no default
    is_left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"

    def shift(value: Value, by: Value) -> Value:
        b, last = value.builder, value.dtype.bits - 1
        fits = (by & ~last).eq(0)
        if not is_left and value.dtype.kind == "i":
            return value >> b.select(fits, by, last)
        return b.select(fits, value << (by & last) if is_left else value >> (by & last), 0)

    return node.pointwise(shift, x, places)


@lowering("Where")
def where(node: Node, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    node.require_kind("b", condition)
    node.require_same_type(a, b)
    return node.pointwise(lambda truth, x, y: truth.builder.select(truth, x, y), condition, a, b, dtype=a.dtype)


@lowering("IsNaN")
def is_nan(node: Node, x: Tensor) -> Tensor:
    node.require_kind("f", x)
    return node.pointwise(lambda value: value.ne(value), x, dtype=BOOL)


@lowering("IsInf")
def is_inf(node: Node, x: Tensor) -> Tensor:
    node.require_kind("f", x)
    positive, negative = (bool(node.attribute(name, 1)) for name in ("detect_positive", "detect_negative"))
    return node.pointwise(lambda v: (v.eq(math.inf) & positive) | (v.eq(-math.inf) & negative), x, dtype=BOOL)
