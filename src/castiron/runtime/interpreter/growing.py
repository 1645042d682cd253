"""State that grows in place, such as a decoder's keys and values."""

from typing import Any

import numpy as np

from castiron.errors import RunError
from castiron.format.tables import Array
from castiron.runtime.device.tensor import DeviceTensor
from castiron.runtime.interpreter.invocation import Invocation
from castiron.runtime.interpreter.steps import dim
from castiron.runtime.interpreter.values import Prefix


def grow(call: Invocation, value: Any, axis: int, length: int, capacity: int) -> Prefix:
    """A longer tensor that starts with `value`. The caller fills in the rest, through `buffer_of`."""
    old_length = size_of(value, axis)
    if not old_length <= length <= capacity:
        raise RunError(f"a tensor of length {old_length} cannot grow to {length} in room for {capacity}")
    is_prefix = type(value) is Prefix
    if is_prefix and value.axis == axis and value.buffer.shape[axis] == capacity:
        try:
            return Prefix(value.room.pop(), axis, length)
        except IndexError:
            pass
    buffer = call.module.memory.allocate((*value.shape[:axis], capacity, *value.shape[axis + 1 :]), value.dtype)
    if not isinstance(buffer, np.ndarray):
        raise RunError("a tensor can grow in place only on the CPU")
    Prefix(buffer, axis, old_length).view()[...] = value.view() if is_prefix else value
    return Prefix(buffer, axis, length)


def buffer_of(value: object) -> Array:
    if type(value) is not Prefix:
        raise RunError(f"expected a tensor that has grown, not {type(value).__name__}")
    return value.buffer


def size_of(value: object, axis: int) -> int:
    """Like the instruction `dim`, without making a grown tensor row-major first."""
    if not isinstance(value, Prefix | np.ndarray | DeviceTensor):
        raise RunError(f"expected a tensor, not {type(value).__name__}")
    return dim(value, axis)
