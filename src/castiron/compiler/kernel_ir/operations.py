"""What the IR's pure operations mean, in numpy. Each is exactly rounded, so every machine folds to the same bits."""

from collections.abc import Callable, Mapping
from typing import Any, Final, TypeAlias

import numpy as np

from castiron.format.dtypes import DType

Array: TypeAlias = np.ndarray[Any, Any]


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fma(a: Array, b: Array, c: Array) -> Any:
    return a.astype(np.float64) * b + c


_OPERATIONS: Final[Mapping[str, Callable[..., Any]]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "trunc": np.trunc,
    "fma": _fma,
    "select": np.where,
    "convert": np.asarray,
}


def compute(op: str, result: DType, *operands: Array) -> Array:
    if op == "bitcast":
        return operands[0].view(result.numpy)
    with np.errstate(all="ignore"):
        return np.asarray(_OPERATIONS[op](*operands)).astype(result.numpy, copy=False)
