"""Tensors in a device's own memory."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from castiron.format.tables import Array


class DeviceTensor:
    """A row-major tensor that the host cannot address. Nothing changes it once the list that makes it has run.

    It has as much of an array's interface as the VM uses. Whatever needs its values gets a copy.
    """

    __slots__ = ("address", "dtype", "nbytes", "shape")
    address: int  # of its first byte, on the device
    dtype: np.dtype[Any]
    nbytes: int
    shape: tuple[int, ...]

    def reshape(self, shape: Sequence[int]) -> "DeviceTensor":
        raise NotImplementedError

    def item(self, index: int) -> object:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.nbytes // self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __index__(self) -> int:
        array = np.asarray(self)
        return operator.index(array.astype(np.uint8) if array.dtype == np.bool else array)


def address_of(tensor: Array | DeviceTensor) -> int:
    return tensor.address if isinstance(tensor, DeviceTensor) else int(tensor.__array_interface__["data"][0])
