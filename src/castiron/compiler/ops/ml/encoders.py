"""Operators that turn categories and maps into features, and scores into maps."""

from functools import partial

import numpy as np

from castiron.compiler import symbolic
from castiron.compiler.graph import flow, strings
from castiron.compiler.graph.node import Node
from castiron.compiler.graph.scope import Container
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.procedure import Output, Phase, Procedure
from castiron.compiler.kernels.tensor import Constant, Pointwise, Tensor
from castiron.compiler.ops.ml.attributes import DOMAIN, MALFORMED, as_rows, listed
from castiron.compiler.ops.ml.lookup import Dictionary, taken
from castiron.compiler.ops.registry import lowering
from castiron.format.dtypes import MAP_KEYS, DType


def _default(node: Node, dtype: DType) -> Constant:
    if node.attribute("default_tensor", None) is not None:
        default = listed(node, "default_tensor")
        if default.dtype is not dtype or default.size != 1:
            node.fail(f"default_tensor is {default.dtype}[{default.size}], where {dtype}[1] is needed", MALFORMED)
        return default
    if dtype is DType.string:
        return node.scope.string_constant([node.attribute("default_string", "_Unused")])
    number = node.attribute("default_float", -0.0) if dtype.kind == "f" else node.attribute("default_int64", -1)
    return Constant.of(np.array([number]).astype(dtype.numpy), dtype)


def _encoded(node: Node, x: Tensor, keys: Constant, values: Constant, *, last_counts: bool = True) -> Tensor:
    if x.dtype is not keys.dtype:
        node.fail(f"its input is {x.dtype}, but its keys are {keys.dtype}", f"cast the input to {keys.dtype}")
    if keys.size != values.size:
        node.fail(f"it has {keys.size} keys and {values.size} values", MALFORMED)
    way = 1 if last_counts else -1
    table = Constant.of(np.append(_default(node, values.dtype).produce(), values.produce()[::way]), values.dtype)
    return taken(table, Dictionary(keys.produce()[::way], keys.dtype).positions(x), 1)


def _either_way(node: Node, x: Tensor, names: Constant, codes: Constant) -> Tensor:
    return _encoded(node, x, names, codes) if x.dtype is DType.string else _encoded(node, x, codes, names)


@lowering(DOMAIN + "LabelEncoder")
def label_encoder(node: Node, x: Tensor) -> Tensor:
    """Of equal keys the first counts in opsets 2 and 3, and otherwise the last. A NaN key matches any NaN."""
    if node.opset < 2:
        names = listed(node, "classes_strings")
        return _either_way(node, x, names, Constant.of(range(int(names.size)), INDEX))
    keys, values = (
        listed(node, *(f"{side}_{kind}" for kind in ("strings", "int64s", "floats", "tensor")))
        for side in ("keys", "values")
    )
    return _encoded(node, x, keys, values, last_counts=node.opset >= 4)


@lowering(DOMAIN + "CategoryMapper")
def category_mapper(node: Node, x: Tensor) -> Tensor:
    return _either_way(node, x, listed(node, "cats_strings"), listed(node, "cats_int64s"))


@lowering(DOMAIN + "OneHotEncoder")
def one_hot_encoder(node: Node, x: Tensor) -> Tensor:
    categories = listed(node, "cats_strings" if x.dtype is DType.string else "cats_int64s")
    dictionary, allows_unknown = Dictionary(categories.produce(), categories.dtype), node.attribute("zeros", 1)
    fault = node.fault("an input value is an unknown category, and the encoder was not made to ignore those")

    def find(b: KernelBuilder, index: Index) -> Value:
        value = x.load(b, index)
        position = dictionary.find(b, value if x.dtype is DType.string else b.convert(value, INDEX))
        if x.dtype.kind == "f":
            position = b.select(abs(value) < 2.0**63, position, -1)
        if not allows_unknown:
            b.check(position >= 0, fault)
        return b.convert(position, DType.int32)

    positions = Pointwise(DType.int32, x.shape, find)

    def element(b: KernelBuilder, index: Index) -> Value:
        return b.convert(positions.load(b, index[:-1]).eq(b.fitting(index[-1], DType.int32)), DType.float32)

    return Pointwise(DType.float32, (*x.shape, categories.size), element)


@lowering(DOMAIN + "ZipMap")
def zip_map(node: Node, x: Tensor) -> Container:
    labels, x = listed(node, "classlabels_int64s", "classlabels_strings"), as_rows(node, x)
    node.require_equal(x.shape[1], labels.size, "the numbers of scores and of labels")
    keys = node.attribute("classlabels_strings" if labels.dtype is DType.string else "classlabels_int64s")
    columns = dict(sorted((key, column) for column, key in enumerate(keys)))  # ONNX Runtime's maps are sorted
    if list(columns) != keys:
        source, order = x, Constant.of(list(columns.values()), INDEX)
        x = Pointwise(
            x.dtype, (x.shape[0], len(columns)), lambda b, i: source.load(b, (i[0], b.index(order.load(b, i[1:]))))
        )
    kind = next(kind for kind, key in MAP_KEYS.items() if key is labels.dtype)
    # The maps are made as late as can be, so that they do not cut the run of kernels in two.
    node.scope.record([x])
    return Container(partial(flow.call, node.scope, "zip_maps", tuple(columns), x), ("sequence", kind), x.dtype, ((),))


def _entries(node: Node, mapping: Container) -> tuple[Tensor, Tensor]:
    """A map's keys in their order, and its values."""
    if len(mapping.kinds) != 1 or mapping.kinds[0] not in MAP_KEYS:
        node.fail("its input is not a map", MALFORMED)
    scope, columns = node.scope, list[Tensor]()
    for which, dtype in enumerate((MAP_KEYS[mapping.kinds[0]], mapping.dtype)):
        if dtype is DType.string:
            slot = flow.call(scope, "map_strings", scope.string_table(), mapping, which)
        else:
            slot = flow.call(scope, "map_numbers", mapping, which, dtype)
        columns.append(scope.tensor_in(slot, dtype, columns[0].shape if columns else [None]))
    return columns[0], columns[1]


def _placed(keys: Tensor, values: Tensor, wanted: Constant, filling: int = 0) -> Tensor:
    """One row with the value of each wanted key."""
    dictionary = Dictionary(wanted.produce(), wanted.dtype)
    places, row = dictionary.positions(keys), Output(values.dtype, wanted.shape)
    blank = views.filled(values.dtype, (), filling)

    def place(b: KernelBuilder, index: Index) -> None:
        position = places.load(b, index)
        with b.masked(position >= 0):
            row.store(b, [b.index(position, wanted.size)], values.load(b, index))

    clear = Phase(row.shape, lambda b, index: row.store(b, index, blank.load(b, ())), is_light=True)
    Procedure([row], clear, Phase(keys.shape, place, is_light=True))
    is_distinct = len(np.unique(wanted.produce())) == int(wanted.size)
    return views.reshape(row if is_distinct else taken(row, dictionary.positions(wanted)), (1, wanted.size))


@lowering(DOMAIN + "DictVectorizer")
def dict_vectorizer(node: Node, mapping: Container) -> Tensor:
    keys, values = _entries(node, mapping)
    return _placed(keys, values, listed(node, f"{keys.dtype}_vocabulary"))


@lowering(DOMAIN + "CastMap")
def cast_map(node: Node, mapping: Container) -> Tensor:
    keys, values = _entries(node, mapping)
    if keys.dtype is not INDEX:
        node.fail(f"its keys are {keys.dtype}, where int64 is needed", MALFORMED)
    types = {"TO_FLOAT": DType.float32, "TO_STRING": DType.string, "TO_INT64": INDEX}
    dtype = types[node.choice("cast_to", *types)]
    if DType.string in (dtype, values.dtype):
        values = strings.cast(node, values, dtype, "%f")
    values = views.converted(values, dtype)
    if node.choice("map_form", "DENSE", "SPARSE") == "DENSE":
        return views.reshape(values, (1, values.size))
    length = node.attribute("max_map", 1)
    node.require(symbolic.within(symbolic.expr(length - 1), 2**24), "max_map is {}, which is out of range", length)
    filling = (
        int(node.scope.string_constant(["0.f"]).produce()[0]) if dtype is DType.string else 0
    )  # as ONNX Runtime pads
    fault = node.fault("a key is negative")

    def checked(b: KernelBuilder, index: Index) -> Value:
        b.check(keys.load(b, index) >= 0, fault)
        return keys.load(b, index)

    return _placed(Pointwise(INDEX, keys.shape, checked), values, Constant.of(range(length), INDEX), filling)
