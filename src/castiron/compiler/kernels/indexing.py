"""Shapes and indices, whose parts are symbolic expressions."""

from collections.abc import Sequence
from typing import TypeAlias

from castiron.compiler import symbolic
from castiron.compiler.symbolic import Expr, Size

Shape: TypeAlias = tuple[Expr, ...]
Index: TypeAlias = tuple[Expr, ...]


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Expr:
    flat = symbolic.ZERO
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return symbolic.without_remainders(flat)


def unflatten(flat: Expr, shape: Sequence[Size]) -> Index:
    index: list[Expr] = []
    for axis in reversed(range(len(shape))):
        is_outermost = all(size == 1 for size in shape[:axis]) and shape[axis] != 1
        index.append(flat if is_outermost else flat % shape[axis])
        flat = symbolic.ZERO if is_outermost else flat // shape[axis]
    return tuple(reversed(index))


def any_index(shape: Sequence[Expr], prefix: str = "d") -> Index:
    """An index that stands for all those of a shape."""
    return tuple(
        symbolic.ZERO if size == 1 else symbolic.symbol(f"{prefix}{axis}", extent=size).expr
        for axis, size in enumerate(shape)
    )
