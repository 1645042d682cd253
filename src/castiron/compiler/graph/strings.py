"""Strings, which kernels know by their numbers in a table that the host keeps for each call."""

from typing import Final

from castiron.compiler.graph import flow
from castiron.compiler.graph.node import Node
from castiron.compiler.graph.scope import Container, Item, Scope
from castiron.compiler.host.plan import Slot
from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernels import views
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.symbolic import Size
from castiron.format.dtypes import MAP_KEYS, DType

# Those that only move strings or test them for equality, and those that are written for them. Any other operator
# would take their numbers at face value.
_TAKE_STRINGS: Final = frozenset(
    """CenterCropPad Compress Concat ConcatFromSequence DepthToSpace Equal Expand Flatten Gather GatherElements GatherND
    Identity If Loop OneHot Optional OptionalGetElement OptionalHasElement Pad Reshape ReverseSequence Scan Scatter
    ScatterElements ScatterND SequenceAt SequenceConstruct SequenceErase SequenceInsert SequenceLength SequenceMap Shape
    Size Slice SpaceToDepth Split SplitToSequence Squeeze Tile Transpose Trilu Unsqueeze Where Cast CastLike
    RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer Tokenizer MurmurHash3
    ArrayFeatureExtractor CastMap CategoryMapper DictVectorizer LabelEncoder OneHotEncoder""".split()  # noqa: SIM905
)
_TAKE_MAPS: Final = ("CastMap", "DictVectorizer", "Identity")


def is_map(item: Item | None) -> bool:
    """Or a sequence of maps."""
    return isinstance(item, Container) and not MAP_KEYS.keys().isdisjoint(item.kinds)


def check_operand(node: Node, item: Item, *, is_custom: bool) -> None:
    if is_map(item) and (is_custom or node.op not in _TAKE_MAPS):
        node.fail("an input is a map, which it cannot take", "use a tensor, as the converters do with zipmap=False")
    only_moves = node.op in _TAKE_STRINGS and node.attribute("reduction", "none") == "none"
    if item.dtype is DType.string and not (only_moves or is_custom):
        node.fail("an input holds strings, which it cannot take", "turn them into numbers first, with a LabelEncoder")


def call(node: Node, builtin: str, *arguments: Item | Size | DType | str) -> Slot:
    """Of a builtin that takes the table first."""
    return flow.call(node.scope, builtin, node.scope.string_table(), *arguments)


def for_host(scope: Scope, item: Item) -> Slot:
    """Where the host finds an item, with real strings in place of their numbers."""
    if item.dtype is not DType.string or is_map(item):
        return scope.slot_of(item)
    return flow.call(scope, "pick_strings", scope.string_table(), item)


def flat(x: Tensor) -> Tensor:
    return views.reshape(x, [x.size])


def encoded(node: Node, x: Tensor, unit: DType) -> tuple[Tensor, Tensor]:
    """The strings end to end, as int32 code points or as UTF-8, and the bounds between them from 0 on."""
    scope, pair = node.scope, call(node, "encode_strings", x, unit)
    units, bounds = (flow.call(scope, "tuple_getitem", pair, which) for which in (0, 1))
    return scope.tensor_in(units, unit, [None]), scope.tensor_in(bounds, DType.int64, [x.size + 1])


def cast(node: Node, x: Tensor, dtype: DType, float_template: str = "%.8g") -> Tensor:
    """From strings or to them, with as many digits as ONNX Runtime writes."""
    if x.dtype is dtype:
        return x
    number = dtype if x.dtype is DType.string else x.dtype
    wide = DType.float64 if number.kind == "f" else DType.uint64 if number is DType.uint64 else DType.int64
    if dtype is DType.string:
        slot = call(node, "format_numbers", views.converted(x, wide), float_template if number.kind == "f" else "%d")
        return node.scope.tensor_in(slot, dtype, x.shape)
    parsed = node.scope.tensor_in(call(node, "parse_strings", x, wide), wide, x.shape)
    return node.pointwise(lambda value: formats.cast(value.builder, value, dtype), parsed, dtype=dtype)
