"""ONNX's sequences of tensors, and the builtins on them. These move data, and compute nothing."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from castiron.errors import RunError
from castiron.format.tables import Array
from castiron.runtime.device import DeviceTensor
from castiron.runtime.interpreter.values import to_tensor


class TensorSequence:
    """Immutable: the first `length` items of a list that it may share with longer sequences."""

    __slots__ = ("items", "length")

    def __init__(self, items: list[Array]) -> None:
        self.items = items
        self.length = len(items)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Array]:
        return itertools.islice(self.items, self.length)

    def appended(self, tensor: Array) -> "TensorSequence":
        """Takes constant time unless this sequence has been appended to before, so a loop stays linear."""
        if len(self.items) == self.length:
            self.items.append(tensor)
        if self.items[self.length] is not tensor:
            return TensorSequence([*self, tensor])
        longer = TensorSequence(self.items)
        longer.length = self.length + 1
        return longer


def sequence_make(*tensors: Array) -> TensorSequence:
    return TensorSequence(list(tensors))


def sequence_length(sequence: object) -> int:
    return _sequence(sequence).length


def sequence_at(sequence: object, position: int) -> Array:
    sequence = _sequence(sequence)
    return sequence.items[_position(position, sequence.length, sequence.length - 1)]


def sequence_insert(sequence: object, tensor: Array, position: int) -> TensorSequence:
    sequence = _sequence(sequence)
    position = _position(position, sequence.length, sequence.length)
    if position == sequence.length:
        return sequence.appended(tensor)
    items = list(sequence)
    items.insert(position, tensor)
    return TensorSequence(items)


def sequence_erase(sequence: object, position: int) -> TensorSequence:
    items = list(_sequence(sequence))
    del items[_position(position, len(items), len(items) - 1)]
    return TensorSequence(items)


def sequence_concat(sequence: object, axis: int, new_axis: int) -> Array:
    items = list(map(np.asarray, _sequence(sequence)))
    if not items:
        raise RunError("an empty sequence cannot be concatenated")
    try:
        joined = np.stack(items, axis) if new_axis else np.concatenate(items, axis)
    except ValueError:
        shapes = list(dict.fromkeys(each.shape for each in items))
        raise RunError(f"tensors of the shapes {shapes[:8]} cannot be joined along axis {axis}") from None
    return np.asarray(joined, order="C")


def sequence_split(tensor: Array, lengths: Any, axis: int, keepdims: int) -> TensorSequence:
    """`lengths` is the length of each part, or one for all, in which case the last part takes what is left.

    As in ONNX, `keepdims` counts only where the model gives no lengths, which the integer 1 stands for.
    """
    keepdims = keepdims or not isinstance(lengths, int) or lengths != 1
    if not -tensor.ndim <= axis < tensor.ndim:
        raise RunError(f"a tensor of rank {tensor.ndim} has no axis {axis}")
    tensor, size = np.asarray(tensor), tensor.shape[axis]
    sizes = np.asarray(lengths).tolist()
    if not isinstance(sizes, list):
        if sizes < 1:
            raise RunError(f"the parts of a split cannot have length {sizes}")
        sizes = [min(sizes, size - start) for start in range(0, size, sizes)]
    if min(sizes, default=0) < 0 or sum(sizes) != size:
        raise RunError(f"an axis of size {size} cannot be split into lengths {sizes}")
    ends = itertools.accumulate(sizes)
    before = (slice(None),) * (axis % tensor.ndim)
    parts = (tensor[(*before, slice(end - length, end))] for length, end in zip(sizes, ends, strict=True))
    return TensorSequence([np.asarray(part if keepdims else part.squeeze(axis), order="C") for part in parts])


def stack(sequence: object, dtype: Any, *shape_if_empty: int) -> Array:
    """`shape_if_empty` is the whole shape of the result for an empty sequence."""
    return sequence_concat(sequence, 0, 1) if _sequence(sequence).length else np.zeros(shape_if_empty, dtype)


def _sequence(value: object) -> TensorSequence:
    if isinstance(value, TensorSequence):
        return value
    if isinstance(value, list | tuple) and all(isinstance(each, np.ndarray | DeviceTensor) for each in value):
        return TensorSequence([to_tensor(each) for each in value])
    raise RunError(
        f"expected a sequence of tensors, not {'an absent value' if value is None else type(value).__name__}"
    )


def _position(position: int, length: int, last: int) -> int:
    if not -length <= position <= last:
        raise RunError(f"position {position} is outside a sequence of {length}")
    return position + length if position < 0 else position
