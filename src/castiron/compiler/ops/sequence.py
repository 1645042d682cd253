"""Sequences and optionals. A sequence whose tensors are known at compile time costs nothing at run time."""

from collections.abc import Sequence
from functools import partial
from typing import Final

import onnx_ir as ir

from castiron.compiler import symbolic
from castiron.compiler.graph import flow
from castiron.compiler.graph.flow import Iteration, Results, Type
from castiron.compiler.graph.node import Node, dtype_of
from castiron.compiler.graph.scope import Container, Item, Scope, Sizes
from castiron.compiler.graph.signature import containers_of
from castiron.compiler.kernels import constants, views
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.ops.control import subgraph
from castiron.compiler.ops.registry import lowering
from castiron.compiler.symbolic import Expr, expr
from castiron.format.dtypes import DType

_SEQUENCE: Final = ("sequence",)


def _sequence(node: Node, item: Container) -> Container:
    if "sequence" not in item.kinds:
        node.fail("an input is a tensor, where a sequence is needed", "export the model again")
    value = item if item.kinds == _SEQUENCE else flow.value_of(node, item)
    assert isinstance(value, Container)
    return value


def _shapes_of(node: Node, dtype: DType, tensors: Sequence[Item]) -> list[tuple[Sizes, ...] | None]:
    types = [flow.type_of(x) for x in tensors]
    if wrong := next((each for each in types if each.kinds or each.dtype is not dtype), None):
        node.fail(f"a sequence of {dtype} cannot hold {wrong}", "give all of its tensors one type")
    return [each.shapes for each in types]


def _listed(node: Node, dtype: DType, tensors: Sequence[Item]) -> Container:
    shapes = flow.merged_shapes(*_shapes_of(node, dtype, tensors))
    make = partial(flow.call, node.scope, "sequence_make", *tensors)
    return Container(
        make,
        _SEQUENCE,
        dtype,
        shapes,
        expr(len(tensors)),
        lambda position: tensors[int(position)] if position.constant is not None else None,
    )


def _elements(sequence: Container) -> list[Item] | None:
    """Its tensors, if they are known and few."""
    if sequence.length is None or sequence.length.constant not in range(constants.SMALL):
        return None
    items = [item for position in range(int(sequence.length)) if (item := sequence.element(expr(position)))]
    return items if len(items) == sequence.length else None


def _length(scope: Scope, sequence: Container) -> Expr:
    return flow.ask(scope, "sequence_length", sequence) if sequence.length is None else sequence.length


def _position(node: Node, position: Expr, length: Expr, last: Expr) -> Expr:
    """Counted from the start."""
    inside = symbolic.all_of((symbolic.at_least(position, -length), symbolic.at_least(last, position)))
    node.require(inside, "position {} is outside a sequence of {}", position, length)
    return symbolic.select(symbolic.less(position, 0), position + length, position)


def _at(node: Node, sequence: Container, position: Expr) -> Item:
    known = (
        sequence.element(position)
        if sequence.length is not None and symbolic.within(position, sequence.length) != 0
        else None
    )
    if known is not None:
        return known
    slot = flow.call(node.scope, "sequence_at", sequence, position)
    return flow.item_in(node.scope, slot, Type((), sequence.dtype, sequence.shapes))


@lowering("SequenceEmpty")
def sequence_empty(node: Node) -> Container:
    return _listed(node, node.dtype("dtype", DType.float32), [])


@lowering("SequenceConstruct")
def sequence_construct(node: Node, *tensors: Item) -> Container:
    return _listed(node, tensors[0].dtype, tensors)


@lowering("SequenceLength")
def sequence_length(node: Node, sequence: Container) -> Tensor:
    return views.vector([_length(node.scope, _sequence(node, sequence))], shape=())


@lowering("SequenceAt")
def sequence_at(node: Node, sequence: Container, position: Tensor) -> Item:
    """The rank of the sequence's tensors must be declared, or follow from how it was made."""
    sequence = _sequence(node, sequence)
    length = _length(node.scope, sequence)
    return _at(node, sequence, _position(node, node.integer(position), length, length - 1))


@lowering("SequenceInsert")
def sequence_insert(node: Node, sequence: Container, x: Item, position: Tensor | None = None) -> Container:
    sequence = _sequence(node, sequence)
    length = _length(node.scope, sequence)
    at = length if position is None else _position(node, node.integer(position), length, length)
    if at.constant is not None and (tensors := _elements(sequence)) is not None:
        return _listed(node, sequence.dtype, [*tensors[: int(at)], x, *tensors[int(at) :]])
    shapes = flow.merged_shapes(sequence.shapes, *_shapes_of(node, sequence.dtype, [x]))
    return Container(flow.call(node.scope, "sequence_insert", sequence, x, at), _SEQUENCE, x.dtype, shapes, length + 1)


@lowering("SequenceErase")
def sequence_erase(node: Node, sequence: Container, position: Tensor | None = None) -> Container:
    sequence = _sequence(node, sequence)
    length = _length(node.scope, sequence)
    at = _position(node, expr(-1) if position is None else node.integer(position), length, length - 1)
    if at.constant is not None and (tensors := _elements(sequence)) is not None:
        return _listed(node, sequence.dtype, [*tensors[: int(at)], *tensors[int(at) + 1 :]])
    return Container(flow.call(node.scope, "sequence_erase", sequence, at), _SEQUENCE, sequence.dtype, sequence.shapes)


@lowering("SplitToSequence")
def split_to_sequence(node: Node, x: Tensor, split: Tensor | None = None) -> Container:
    axis = node.axis(node.attribute("axis", 0), x.rank)
    size, keeps = x.shape[axis], split is not None or bool(node.attribute("keepdims", 1))

    def shape_with(length: Expr | None) -> Sizes:
        return (*x.shape[:axis], *[length] * keeps, *x.shape[axis + 1 :])

    def part(start: Expr, length: Expr) -> Tensor:
        def source(index: Index) -> Index:
            return (*index[:axis], start + index[axis] if keeps else start, *index[axis + keeps :])

        return views.view(x, (*x.shape[:axis], *[length] * keeps, *x.shape[axis + 1 :]), source)

    if split is not None and split.rank:
        node.require_rank(split, 1, 1)
        if split.shape[0].constant not in range(constants.SMALL):
            return Container(
                flow.call(node.scope, "sequence_split", x, split, axis, 1), _SEQUENCE, x.dtype, (shape_with(None),)
            )
        lengths = [node.size(each, "a part's length") for each in node.integers(split)]
        for length in lengths:  # which keeps their sum from overflowing
            node.require(symbolic.at_least(size, length), "a part of {} is longer than the axis, of {}", length, size)
        node.require_equal(symbolic.total(lengths), size, "the sum of the parts' lengths and the axis")
        parts = [part(symbolic.total(lengths[:i]), length) for i, length in enumerate(lengths)]
        return _listed(node, x.dtype, parts)
    step = symbolic.ONE if split is None else node.integer(split)
    node.require(symbolic.at_least(step, 1), "the parts cannot have the length {}", step)
    step = symbolic.maximum(step, 1)
    is_even = size % step == 0

    def element(position: Expr) -> Tensor:
        return part(position * step, step if is_even else symbolic.clamp(size - position * step, 0, step))

    make = partial(flow.call, node.scope, "sequence_split", x, step, axis, int(keeps))
    count = size // step + symbolic.unequal(size % step, 0)
    return Container(make, _SEQUENCE, x.dtype, (shape_with(step if is_even else None),), count, element)


@lowering("ConcatFromSequence")
def concat_from_sequence(node: Node, sequence: Container) -> Item:
    sequence, is_new = _sequence(node, sequence), bool(node.attribute("new_axis", 0))
    length = _length(node.scope, sequence)
    node.require(symbolic.at_least(length, 1), "an empty sequence cannot be concatenated")
    shapes: tuple[Sizes, ...] | None = None
    if sequence.shape is not None:
        axis, sizes = node.axis(node.attribute("axis"), len(sequence.shape) + is_new), list(sequence.shape)
        sizes[axis:axis] = [symbolic.ONE] * is_new
        each = sizes[axis]
        shapes = ((*sizes[:axis], None if each is None else each * length, *sizes[axis + 1 :]),)
    elif sequence.shapes:
        shapes = tuple((None,) * (len(shape) + is_new) for shape in sequence.shapes)
    slot = flow.call(node.scope, "sequence_concat", sequence, node.attribute("axis"), int(is_new))
    return flow.item_in(node.scope, slot, Type((), sequence.dtype, shapes))


@lowering("SequenceMap")
def sequence_map(node: Node, first: Container, *others: Item) -> Results:
    body = subgraph(node, "body", 1 + len(others), len(node.onnx.outputs))
    inputs: list[Item] = [_sequence(node, first)]
    inputs += [_sequence(node, x) if isinstance(x, Container) and "sequence" in x.kinds else x for x in others]
    sequences = [x for x in inputs if isinstance(x, Container) and x.kinds == _SEQUENCE]
    length, *lengths = (_length(node.scope, x) for x in sequences)
    for other in lengths:
        node.require_equal(length, other, "the lengths of its sequences")

    def iteration(position: Expr, _: list[Item]) -> Iteration:
        items = [_at(node, x, position) if isinstance(x, Container) and x in sequences else x for x in inputs]
        rows = node.lower_graph(body, items)
        return Iteration([], rows, listed=len(rows))

    return flow.loop(node, length, symbolic.ONE, [], iteration)[1]


@lowering("Optional")
def optional(node: Node, x: Item | None = None) -> Container:
    if x is None:
        declared: ir.TypeAndShape = node.attribute("type")
        if declared.type is None or declared.type.dtype is None:
            node.fail("its type is not that of a tensor or a sequence of tensors")
        kinds, dtype = (
            containers_of(ir.OptionalType(declared.type), node.where),
            dtype_of(declared.type.dtype, node.where),
        )
        shapes = () if declared.shape is None else ((None,) * len(declared.shape),)
        return Container(flow.call(node.scope, "none"), kinds, dtype, shapes)
    known = flow.type_of(x)
    if "optional" in known.kinds:
        node.fail("an optional cannot hold another one")
    return Container(partial(node.scope.slot_of, x), ("optional", *known.kinds), x.dtype, known.shapes)


def _is_optional(x: Item | None) -> bool:
    return isinstance(x, Container) and "optional" in x.kinds


@lowering("OptionalHasElement")
def optional_has_element(node: Node, x: Item | None = None) -> Tensor:
    has_value = flow.ask(node.scope, "has_value", x, 0, 1) if x and _is_optional(x) else int(x is not None)
    return views.vector([has_value], DType.bool, ())


@lowering("OptionalGetElement")
def optional_get_element(node: Node, x: Item) -> Item:
    return flow.value_of(node, x) if isinstance(x, Container) and _is_optional(x) else x
