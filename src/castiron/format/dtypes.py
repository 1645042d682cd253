"""Element types. The numbers are ONNX's, and the names are numpy's or those of ml_dtypes."""

import enum
import importlib
from functools import cached_property
from typing import Any, Final

import numpy as np

from castiron.errors import LoadError


class DType(enum.Enum):
    """In memory an element fills whole bytes, as in numpy: the narrower types use the low bits of one.

    A string is its number in the table of the running call.
    """

    float32 = 1
    uint8 = 2
    int8 = 3
    uint16 = 4
    int16 = 5
    int32 = 6
    int64 = 7
    string = 8
    bool = 9
    float16 = 10
    float64 = 11
    uint32 = 12
    uint64 = 13
    bfloat16 = 16
    float8_e4m3fn = 17
    float8_e4m3fnuz = 18
    float8_e5m2 = 19
    float8_e5m2fnuz = 20
    uint4 = 21
    int4 = 22
    float4_e2m1fn = 23
    float8_e8m0fnu = 24
    uint2 = 25
    int2 = 26
    float6_e2m3fn = 27
    float6_e3m2fn = 28

    __hash__ = object.__hash__  # Enum's is written in Python, and the compiler looks types up all the time

    @property
    def _in_memory(self) -> str:
        return "uint32" if self is DType.string else self.name

    @cached_property
    def bits(self) -> int:
        digits = self._in_memory.partition("_")[0].lstrip("abfilnotu")
        return int(digits or 8)

    @cached_property
    def itemsize(self) -> int:
        return max(self.bits // 8, 1)

    @cached_property
    def kind(self) -> str:
        """numpy's letter: f, i, u or b. It is s for a string."""
        return "f" if "float" in self.name else self.name[0]

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        # ml_dtypes is needed only by the models that take or give one of its types.
        try:
            home = np if hasattr(np, self._in_memory) else importlib.import_module("ml_dtypes")
        except ModuleNotFoundError:
            raise LoadError(f"arrays of {self} need the package ml_dtypes", fix="pip install ml-dtypes") from None
        dtype: np.dtype[Any] = np.dtype(getattr(home, self._in_memory))
        return dtype

    def __str__(self) -> str:
        return self.name


MAP_KEYS: Final = {"int64_map": DType.int64, "string_map": DType.string}
"""The kinds of container that are maps, each with the type of its keys."""
