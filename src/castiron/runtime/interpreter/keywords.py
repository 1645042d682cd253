"""Keyword arguments for the host's functions, which is how a custom operator gets its node's attributes."""

import functools
import inspect
from collections.abc import Callable, Iterable

import numpy as np

from castiron.runtime.interpreter.values import Keywords


def passing_keywords(function: Callable[..., object]) -> Callable[..., object]:
    """The function gets those of a call's keywords that it takes."""
    taken = functools.cache(functools.partial(_taken, function))

    def call(*args: object) -> object:
        if not args or not isinstance(keywords := args[-1], Keywords):
            return function(*args)
        return function(*args[:-1], **{name: _own(keywords[name]) for name in taken(len(args) - 1, *keywords)})

    return call


def _taken(function: Callable[..., object], positional_count: int, *names: str) -> Iterable[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # as for many functions in C, which then get only their inputs
        return ()
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return names
    by_name = {
        each.name
        for position, each in enumerate(parameters)
        if each.kind is each.KEYWORD_ONLY or (each.kind is each.POSITIONAL_OR_KEYWORD and position >= positional_count)
    }
    return [name for name in names if name in by_name]


def _own(value: object) -> object:
    """The function may change or keep what it is given. A tuple becomes a list, as ONNX gives it."""
    if isinstance(value, tuple):
        return list(map(_own, value))
    return value.copy() if isinstance(value, np.ndarray) else value
