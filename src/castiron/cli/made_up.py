"""Inputs made from a model's signature, for when the user has none at hand."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

import numpy as np

from castiron.errors import InputError
from castiron.format.dtypes import DType
from castiron.format.program import Port

_INNER_SIZE: Final = 32  # survives five halvings, as images must in most networks


def make_up_inputs(
    ports: Sequence[Port],
    given: Mapping[str, Any],
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[int | str]],
    seed: int | None,
) -> dict[str, Any]:
    """Adds the required inputs that `given` lacks, with sizes that agree with it."""
    declared = {port.name: port.shape for port in ports}
    _require_known(shapes, declared, "input")
    wanted: dict[str, Sequence[int | str | None] | None] = {**declared, **shapes}
    named = dict.fromkeys(axis for shape in wanted.values() for axis in shape or () if isinstance(axis, str))
    _require_known(dims, named, "dimension")

    if both := [name for name in shapes if name in given]:
        raise InputError("it has both a value and a shape", where=f"input {both[0]!r}", fix="leave it out of --shapes")

    sizes = dict(dims)
    for name, shape in ({name: getattr(value, "shape", ()) for name, value in given.items()} | {**shapes}).items():
        for axis, size in zip(declared[name] or (), shape, strict=False):
            if isinstance(axis, str) and isinstance(size, int):
                if dims.get(axis, size) != size:
                    cause = f"dimension {axis!r} is {size} here, but {dims[axis]} in --dims"
                    raise InputError(cause, where=f"input {name!r}", fix="leave it out of --dims")
                sizes.setdefault(axis, size)

    rng = np.random.default_rng(seed or 0)
    inputs = dict(given)
    for port in ports:
        if port.name not in given and (port.required or port.name in shapes):
            array = _values(port, _shape(port, wanted[port.name], sizes), rng)
            value = {"0" if port.key is DType.string else 0: array.item()} if port.key else array
            inputs[port.name] = [value] if "sequence" in port.containers else value
    return inputs


def _require_known(names: Mapping[str, object], known: Mapping[str, object], kind: str) -> None:
    for name in names:
        if name not in known:
            fix = f"its {kind}s are {', '.join(map(repr, known))}" if known else "leave the option out"
            raise InputError(f"the model has no {kind} named {name!r}", fix=fix)


def _shape(port: Port, axes: Sequence[int | str | None] | None, sizes: dict[str, int]) -> list[int]:
    if axes is None:
        raise InputError("its rank is unknown", where=f"input {port.name!r}", fix="give --shapes or --input for it")
    shape = []
    for position, axis in enumerate(axes):
        default = _INNER_SIZE if position else 1
        if isinstance(axis, str):
            # With an empty past, a decoder's other lengths are all equal, as these defaults make them.
            shape.append(sizes.setdefault(axis, 0 if "past" in axis and "+" not in axis else default))
        else:
            shape.append(default if axis is None else axis)
    return shape


def _values(port: Port, shape: list[int], rng: np.random.Generator) -> np.ndarray[Any, Any]:
    """Integers are 0 or 1, since they may index any table, and a mask hides nothing."""
    try:
        if port.element.kind == "f":
            return rng.standard_normal(shape, np.float32).astype(port.dtype)
        if port.element is DType.string:
            return np.array(rng.integers(0, 2, shape).astype(str), object)
        if "mask" in port.name:
            return np.ones(shape, port.dtype)
        return rng.integers(0, 2, shape, np.int8).astype(port.dtype)
    except (MemoryError, ValueError):
        raise InputError(f"cannot allocate {shape}", where=f"input {port.name!r}", fix="give smaller sizes") from None
