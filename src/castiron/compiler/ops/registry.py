"""The table of lowerings."""

from collections.abc import Callable, Sequence
from typing import Final, TypeVar

from castiron.compiler.graph.scope import Item

Lowering = Callable[..., Item | Sequence[Item | None]]
"""Takes a Node and then the operator's inputs, with None for an omitted one. Its docstring states its limits."""

CUSTOM: Final = "a custom operator"

LOWERINGS: Final[dict[str, Lowering]] = {}
_LoweringT = TypeVar("_LoweringT", bound=Lowering)


def lowering(*operators: str) -> Callable[[_LoweringT], _LoweringT]:
    """Outside ONNX's own domain, an operator's name starts with its domain: com.microsoft.Gelu."""

    def register(function: _LoweringT) -> _LoweringT:
        for operator in operators:
            assert operator not in LOWERINGS, f"{operator} has two lowerings"
            LOWERINGS[operator] = function
        return function

    return register
