"""Searches in constant tables. A string is a number inside a call, so these serve strings too."""

import numpy as np

from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Number, Value
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Constant, Pointwise, Tensor
from castiron.format.dtypes import DType


def count_below(b: KernelBuilder, table: Tensor, value: Value, first: Number, last: Number, longest: int) -> Value:
    """How many of the sorted entries from `first` to before `last`, at most `longest`, are below `value`.

    The entry at `last` is read too. If that is below `value`, the result may be too large.
    """
    count = b.constant(0, INDEX)
    for bit in reversed(range(longest.bit_length())):
        probe = b.index(b.minimum(count + first + (2**bit - 1), last), table.shape[0])
        count += b.convert(table.load(b, [probe]) < value, INDEX) << bit  # lavapipe miscompiles a select here
    return count


class Dictionary:
    """From keys to positions. The last of equal keys counts, and NaN equals NaN."""

    def __init__(self, keys: Array, dtype: DType) -> None:
        distinct, from_end = np.unique(keys[::-1], return_index=True)
        self._count = len(distinct)
        self._keys = Constant.of(distinct, dtype)
        self._positions = Constant.of(len(keys) - 1 - from_end, INDEX)
        self._of_nan = int(len(keys) - 1 - from_end[-1]) if self._count and distinct[-1] != distinct[-1] else -1

    def find(self, b: KernelBuilder, key: Value) -> Value:
        """-1 for a key that is not there."""
        if not self._count:
            return b.constant(-1, INDEX)
        last = self._count - 1
        place = [b.index(b.minimum(count_below(b, self._keys, key, 0, last, last), last), self._count)]
        position = b.select(self._keys.load(b, place).eq(key), self._positions.load(b, place), -1)
        return position if self._of_nan < 0 else b.select(key.ne(key), self._of_nan, position)

    def positions(self, x: Tensor) -> Tensor:
        return Pointwise(INDEX, x.shape, lambda b, index: self.find(b, x.load(b, index)))


def taken(values: Tensor, positions: Tensor, offset: int = 0) -> Tensor:
    """The vector's elements at positions that are known to be in range, once `offset` is added."""

    def element(b: KernelBuilder, index: Index) -> Value:
        return values.load(b, [b.index(positions.load(b, index) + offset, values.shape[0])])

    return Pointwise(values.dtype, positions.shape, element)
