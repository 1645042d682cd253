"""Results that are kept during a compile, since a model's layers ask the same questions over and over."""

from collections.abc import Callable
from functools import lru_cache
from typing import Final, TypeVar, cast

_FunctionT = TypeVar("_FunctionT", bound=Callable[..., object])

_MOST_RESULTS: Final = 1 << 14  # of each function
_clearers: Final[list[Callable[[], None]]] = []


def remembered(function: _FunctionT) -> _FunctionT:
    cached = lru_cache(_MOST_RESULTS)(function)
    _clearers.append(cached.cache_clear)
    return cast(_FunctionT, cached)


def forget() -> None:
    """Otherwise they would stay in the process, and the cycle collector would go through them again and again."""
    for clear in _clearers:
        clear()
