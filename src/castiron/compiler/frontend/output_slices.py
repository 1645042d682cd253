"""The `slices` option, as nodes at the end of a graph. The narrowing pass then leaves out what they drop."""

from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Final

import numpy as np
import onnx_ir as ir

from castiron.compiler.graph.signature import unknown_name
from castiron.compiler.symbolic import INT64_MAX, INT64_MIN
from castiron.errors import CompileError
from castiron.format import notes
from castiron.format.notes import Subscript

_OPSET: Final = 13
_EXAMPLE: Final = "write it as in {'logits': np.s_[:, -1:]}"


def slice_outputs(models: Sequence[ir.Model], slices: Mapping[str, object]) -> None:
    if not isinstance(slices, Mapping):
        raise CompileError(f"slices must be a dict by name, not {type(slices).__name__}", fix=_EXAMPLE)
    names = {value.name or "" for model in models for value in model.graph.outputs}
    for name, given in slices.items():
        if name not in names:
            raise unknown_name("slices", name, "output", names)
        subscript = _checked(name, given)
        for model in models:
            for position, whole in enumerate(model.graph.outputs):
                if whole.name == name:
                    model.graph.outputs[position] = _sliced(model.graph, whole, subscript)
                    model.metadata_props[notes.SLICE + name] = notes.subscript_text(subscript)


def _checked(name: str, given: object) -> Subscript:
    def refuse(cause: str) -> CompileError:
        return CompileError(cause, where=f"slices {name!r}", fix=_EXAMPLE)

    def integer(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise refuse(f"{value!r} is not a whole number, a slice of those, or ...")
        return max(-INT64_MAX, min(int(value), INT64_MAX - 1))

    def item(value: object) -> int | slice | EllipsisType:
        if not isinstance(value, slice):
            return value if isinstance(value, EllipsisType) else integer(value)
        if isinstance(value.step, int | np.integer) and value.step == 0:
            raise refuse("a step is 0")
        return slice(*(None if each is None else integer(each) for each in (value.start, value.stop, value.step)))

    subscript = tuple(map(item, given if isinstance(given, tuple) else [given]))
    if subscript.count(...) > 1:
        raise refuse("it has more than one ...")
    return subscript


def _sliced(graph: ir.Graph, whole: ir.Value, subscript: Subscript) -> ir.Value:
    name = whole.name

    def node(op: str, inputs: Sequence[ir.Value], **attributes: int | ir.TensorProtocol) -> ir.Value:
        graph.append(made := ir.node(op, inputs, attributes, version=_OPSET, name=f"slices[{name}]"))
        return made.outputs[0]

    def constant(values: int | Sequence[int]) -> ir.Value:
        return node("Constant", [], value=ir.tensor(np.array(values, np.int64)))

    def cut(x: ir.Value, bounds: Mapping[int, tuple[int, int, int]]) -> ir.Value:
        starts, stops, steps = zip(*bounds.values(), strict=True)
        return node("Slice", [x, *map(constant, (starts, stops, list(bounds), steps))])

    # What follows an ellipsis is counted from the last axis.
    split = subscript.index(...) if ... in subscript else len(subscript)
    items = {i if i < split else i - len(subscript): each for i, each in enumerate(subscript) if i != split}
    ranges = {axis: each if isinstance(each, slice) else slice(None) for axis, each in items.items()}
    # ONNX clamps a backward slice's start otherwise than numpy does, so such an axis is reversed first.
    backward = {axis: (-1, INT64_MIN, -1) for axis, each in ranges.items() if (each.step or 1) < 0}
    part = cut(whole, backward) if backward else whole
    part = cut(part, {axis: _forward(each) for axis, each in ranges.items()}) if ranges else node("Identity", [part])
    for axis in sorted(items, key=abs, reverse=True):  # in this order, no axis that is dropped renumbers another
        if isinstance(position := items[axis], int):
            part = node("Gather", [part, constant(position)], axis=axis)
    part.name, part.type = name, whole.type
    return part


def _forward(bounds: slice) -> tuple[int, int, int]:
    """A start, a stop and a step. Those of a backward slice are for the reversed axis."""
    step = bounds.step or 1
    start, stop = (each if each is None or step > 0 else -1 - each for each in (bounds.start, bounds.stop))
    return start or 0, INT64_MAX if stop is None else stop, abs(step)
