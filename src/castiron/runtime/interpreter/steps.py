"""Turns verified instructions into closures, each of which acts on a frame and gives the next one's index.

Translating to Python source would run about twice as fast, but compiling it costs more than a hundred calls save.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from castiron.errors import InputError, RunError
from castiron.format.opcodes import INT64_MAX, INT64_MIN, Op
from castiron.format.tables import Array
from castiron.runtime.interpreter.values import to_int, to_tensor

Frame = list[Any]
"""The running call, a slot for discarded results, the two banks, and then the operands that are constant."""
Step = Callable[[Frame], int]

CALL_SLOT: Final = 0
DISCARD_SLOT: Final = 1


def dim(tensor: Any, axis: int) -> int:
    shape: tuple[int, ...] = tensor.shape
    if not 0 <= axis < len(shape):
        raise RunError(f"a tensor of rank {len(shape)} has no axis {axis}")
    return shape[axis]


def _element(tensor: Array, index: int) -> int:
    if not 0 <= index < tensor.size:
        raise RunError(f"a tensor of shape {list(tensor.shape)} has no element {index}")
    return to_int(tensor.item(index))


def _require(condition: int, cause: object, *values: int) -> None:
    if not condition:
        # The text may quote the model's names, so it is no format string.
        first, *rest = str(cause).split("{}", len(values))
        raise InputError(first + "".join(f"{value}{text}" for value, text in zip(values, rest, strict=False)))


_AS_FUNCTIONS: Final[dict[str, Callable[..., object]]] = {
    "nop": lambda: None,
    "to_int": to_int,
    "to_tensor": to_tensor,
    "truth": lambda value: int(bool(value)),
    "rank": np.ndim,
    "dim": dim,
    "element": _element,
    "require": _require,
    "trace": lambda *values: print(*values, file=sys.stderr),
}


def getter(slots: Sequence[int]) -> Callable[[Frame], Sequence[Any]]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def applying(function: Callable[..., object], result: int, slots: Sequence[int], following: int) -> Step:
    arguments = getter(slots)

    def apply(frame: Frame) -> int:
        frame[result] = function(*arguments(frame))
        return following

    def discard(frame: Frame) -> int:
        function(*arguments(frame))
        return following

    return discard if result == DISCARD_SLOT else apply


def step_for(op: Op, result: int, slots: Sequence[int], following: int, target: int | None) -> Step:
    """For every instruction but call and ret."""
    if op.evaluate:
        if len(slots) == 2:
            return _binary(op.evaluate, result, slots[0], slots[1], following)
        return applying(op.evaluate, result, slots, following)
    if op.name in _AS_FUNCTIONS:
        return applying(_AS_FUNCTIONS[op.name], result, slots, following)
    if target is not None:
        if not slots:
            return lambda frame: target
        condition = slots[0]
        return lambda frame: following if frame[condition] else target
    if op.name == "release":
        return _release(slots, following)
    if op.name == "move":
        return _move(result, slots[0], following)
    accessor = _load_global if op.name == "load_global" else _store_global
    return applying(accessor, result, (CALL_SLOT, *slots), following)


def _binary(evaluate: Callable[..., int], result: int, left: int, right: int, following: int) -> Step:
    def step(frame: Frame) -> int:
        frame[result] = value = evaluate(frame[left], frame[right])
        if INT64_MIN <= value <= INT64_MAX:
            return following
        raise RunError("an integer overflows 64 bits", fix="use smaller sizes")

    return step


def _move(result: int, source: int, following: int) -> Step:
    def step(frame: Frame) -> int:
        frame[result] = frame[source]
        return following

    return step


def _release(slots: Sequence[int], following: int) -> Step:
    def step(frame: Frame) -> int:
        for slot in slots:
            frame[slot] = None
        return following

    return step


def _load_global(call: Any, index: int) -> object:
    return call.globals[index]


def _store_global(call: Any, index: int, value: object) -> None:
    call.globals[index] = value
