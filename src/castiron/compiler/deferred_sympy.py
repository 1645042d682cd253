"""onnx_ir imports sympy for arithmetic on shapes, which we never ask of it. That would be half of our import time."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Final

_DEFERRED: Final = ("sympy", "onnx_ir._symbolic_shapes")  # the second uses the first as it is imported


class _Deferred(ModuleType):
    """Stands for a module until somebody uses it."""

    def __getattr__(self, name: str) -> object:
        _withdraw(self)
        return getattr(importlib.import_module(self.__name__), name)


def _withdraw(module: _Deferred) -> None:
    if sys.modules.get(module.__name__) is module:
        sys.modules.pop(module.__name__, None)


@contextlib.contextmanager
def sympy_deferred() -> Iterator[None]:
    """What is imported in the block loads sympy on first use. Later imports of it are as usual."""
    modules = [_Deferred(name) for name in _DEFERRED]
    for module in modules:
        sys.modules.setdefault(module.__name__, module)
    try:
        yield
    finally:
        for module in modules:
            _withdraw(module)
