"""Arithmetic and mathematical functions, element by element."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Final

from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir import mathematics
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Pointwise, Reduction, Tensor
from castiron.compiler.ops.registry import lowering
from castiron.format.dtypes import DType

_LARGEST_FLOAT32: Final = 3.4028234663852886e38

_ARITHMETIC: Final[Mapping[str, Callable[[Value, Value], Value]]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
}


@lowering(*_ARITHMETIC)
def arithmetic(node: Node, a: Tensor, b: Tensor) -> Tensor:
    node.require_same_type(a, b)
    node.require_kind("fiu", a)
    for x, other in ((a, b), (b, a)) if node.op == "Add" else ():
        if isinstance(x, _Erf) and other.size == 1 and node.constant(other) == 1:  # as exporters spell GELU
            return node.pointwise(lambda value, _: mathematics.one_plus_erf(value), x.argument, other)
    return node.pointwise(_ARITHMETIC[node.op], a, b)


_VARIADIC: Final[Mapping[str, Callable[[Value, Value], Value]]] = {
    "Max": lambda a, b: a.builder.maximum(a, b),
    "Min": lambda a, b: a.builder.minimum(a, b),
    "Sum": operator.add,
    "Mean": operator.add,
}


@lowering(*_VARIADIC)
def variadic(node: Node, first: Tensor, *others: Tensor) -> Tensor:
    node.require_same_type(first, *others)
    node.require_kind("f" if node.op == "Mean" else "fiu", first)
    shape = node.broadcast_shape(*(x.shape for x in (first, *others)))

    def settled(x: Tensor) -> Tensor:
        """Sizes in doubt meet once for all the operands, and not again at each step."""
        pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=True)
        return views.broadcast_to(x, [size if size == 1 else full for size, full in pairs])

    operands = map(settled, (first, *others))
    result = functools.reduce(lambda a, b: node.pointwise(_VARIADIC[node.op], a, b), operands)
    return node.pointwise(lambda total: total / (len(others) + 1), result) if node.op == "Mean" else result


def _sign(x: Value) -> Value:
    b = x.builder
    return b.select(x > 0, b.constant(1, x.dtype), b.select(x < 0, -1, x))


_OF_ANY_NUMBER: Final[Mapping[str, Callable[[Value], Value]]] = {
    "Abs": abs,
    "Neg": operator.neg,
    "Sign": _sign,
}


@lowering(*_OF_ANY_NUMBER)
def exact_function(node: Node, x: Tensor) -> Tensor:
    node.require_kind("fiu", x)
    return node.pointwise(_OF_ANY_NUMBER[node.op], x)


_OF_FLOATS: Final[Mapping[str, Callable[[Value], Value]]] = {
    "Ceil": lambda x: x.builder.apply("ceil", x),
    "Floor": lambda x: x.builder.apply("floor", x),
    "Round": lambda x: x.builder.apply("rint", x),
    "Reciprocal": lambda x: 1 / x,
    "Sqrt": mathematics.sqrt,
    "Exp": mathematics.exp,
    "Expm1": mathematics.expm1,
    "Log1p": mathematics.log1p,
    "Sin": mathematics.sin,
    "Cos": mathematics.cos,
    "Tan": mathematics.tan,
    "Asin": mathematics.asin,
    "Acos": mathematics.acos,
    "Atan": mathematics.atan,
    "Sinh": mathematics.sinh,
    "Cosh": mathematics.cosh,
    "Tanh": mathematics.tanh,
    "Asinh": mathematics.asinh,
    "Acosh": mathematics.acosh,
    "Atanh": mathematics.atanh,
}


@lowering(*_OF_FLOATS)
def function(node: Node, x: Tensor) -> Tensor:
    node.require_kind("f", x)
    return node.pointwise(_OF_FLOATS[node.op], x)


@lowering("Log")
def log(node: Node, x: Tensor) -> Tensor:
    return logarithm(x)


def logarithm(x: Tensor) -> Tensor:
    """Of a sum, the terms that are 1 are counted apart. A log-softmax has one, beside which the others would vanish."""
    if not isinstance(x, Reduction) or x.combiner != "sum":
        return Pointwise(x.dtype, x.shape, lambda b, index: mathematics.log(x.load(b, index)))

    def sum_of(part: Callable[[Value], Value]) -> Tensor:
        return Reduction(x.dtype, x.shape, x.extents, "sum", lambda b, index, at: part(x.term(b, index, at)))

    ones = sum_of(lambda term: term.builder.convert(term.eq(1), term.dtype))
    others = sum_of(lambda term: term.builder.select(term.eq(1), 0, term))

    def element(b: KernelBuilder, index: Index) -> Value:
        count, rest = ones.load(b, index), others.load(b, index)
        return b.select(count > 0, mathematics.log1p(count - 1 + rest), mathematics.log(rest))

    return Pointwise(x.dtype, x.shape, element)


def in_floats(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """Extends a function of floats to integers, with a result that is truncated."""

    def extended(x: Value) -> Value:
        b = x.builder
        return function(x) if x.dtype.kind == "f" else b.convert(function(b.convert(x, DType.float64)), x.dtype)

    return extended


class _Erf(Pointwise):
    def __init__(self, argument: Tensor) -> None:
        self.argument = argument
        super().__init__(argument.dtype, argument.shape, lambda b, index: mathematics.erf(argument.load(b, index)))


@lowering("Erf")
def erf(node: Node, x: Tensor) -> Tensor:
    node.require_kind("fiu", x)
    return _Erf(x) if x.dtype.kind == "f" else node.pointwise(in_floats(mathematics.erf), x)


@lowering("Pow")
def power(node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    node.require_kind("fiu", base, exponent)
    return node.pointwise(_power, base, exponent)


def _power(x: Value, y: Value) -> Value:
    b = x.builder
    if x.dtype.kind == "f" and y.constant is not None and b.constant(y.constant, x.dtype).constant == y.constant:
        y = b.constant(y.constant, x.dtype)
    if x.dtype.kind == "f" and y.dtype is x.dtype:
        return mathematics.power(x, y)
    if x.dtype.kind != "f" and y.dtype.kind != "f":
        return _integer_power(x, y)
    wide_x, wide_y = b.convert(x, DType.float64), b.convert(y, DType.float64)
    result = mathematics.power(wide_x, wide_y)
    if x.dtype.kind != "f":  # a whole result that came out a little low must not be truncated to the one below
        nearest = b.apply("rint", result)
        result = b.select(abs(result - nearest) <= abs(result) * 2.0**-51, nearest, result)
    elif y.dtype.kind != "f":  # a float64 does not keep the last bit of every integer
        result = b.select((y & 1).ne(0), mathematics.copysign(result, wide_x), result)
    return b.convert(result, x.dtype)


def _integer_power(x: Value, y: Value) -> Value:
    """Wraps around, as in numpy. A negative power is 0 unless x is 1 or -1."""
    b = x.builder
    result, square = b.constant(1, x.dtype), x
    for bit in range(y.dtype.bits if y.constant is None or y.constant < 0 else int(y.constant).bit_length()):
        result = b.select(((y >> bit) & 1).ne(0), result * square, result)
        square = square * square
    return b.select((y < 0) & abs(x).ne(1), 0, result)


@lowering("Mod")
def modulo(node: Node, a: Tensor, b: Tensor) -> Tensor:
    node.require_same_type(a, b)
    node.require_kind("fiu", a)
    if (truncates := node.attribute("fmod", 0)) not in (0, 1):
        node.fail(f"fmod is {truncates}", "use 0 or 1")
    if a.dtype.kind == "f":
        return node.pointwise(lambda x, y: mathematics.remainder(x, y, floored=not truncates), a, b)
    return node.pointwise(lambda x, y: x.builder.remainder(x, y, floored=not truncates), a, b)


@lowering("Clip")
def clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    node.require_kind("fiu", x)
    node.require_same_type(x, *filter(None, (low, high)))
    if node.opset < 11:
        node.require_kind("f", x)
        low = views.filled(x.dtype, (), node.attribute("min", -_LARGEST_FLOAT32))
        high = views.filled(x.dtype, (), node.attribute("max", _LARGEST_FLOAT32))
    for bound, extreme in ((low, _VARIADIC["Max"]), (high, _VARIADIC["Min"])):
        if bound is not None:
            x = node.pointwise(extreme, x, node.scalar(bound))
    return x
