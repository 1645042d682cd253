"""Turns protobuf graphs into onnx-ir's: in order, without what no output needs, and with local functions inlined.

Each node carries the version of its own domain, since a function may import other opsets than its caller.
"""

import graphlib
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, TypeAlias

import onnx
import onnx_ir as ir

from castiron.compiler.frontend import files
from castiron.compiler.frontend.weights import Weights
from castiron.compiler.graph.node import MapType, attribute_text, declared_type
from castiron.errors import CompileError

MAX_INLINED: Final = 200_000
"""How many nodes a model's local functions may come to."""

MAX_CALL_DEPTH: Final = 64

_MALFORMED: Final = "export the model again"
_FunctionKey: TypeAlias = tuple[str, str, str]
_Kind: TypeAlias = onnx.AttributeProto


def text(name: str | bytes) -> str:
    """Protobuf hands over a string as bytes if it is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in proto.opset_import}


@dataclass(frozen=True)
class Frame:
    """What the names in a graph or in a function's body stand for."""

    opsets: Mapping[str, int]
    values: ChainMap[str, ir.Value | None] = field(default_factory=ChainMap)  # None for an omitted input
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)  # those of the function's call
    call: str = ""  # the name of the call, which the names of a function's nodes start with
    nesting: int = 0


class Converter:
    def __init__(
        self,
        weights: Weights,
        functions: Iterable[onnx.FunctionProto] = (),
        ir_version: int = 4,
        custom_ops: Collection[str] = (),
    ) -> None:
        self._weights = weights
        self._functions = {(_domain(each.domain), text(each.name), text(each.overload)): each for each in functions}
        # The user supplies these, so only the defaults of their attributes count.
        self._supplied = {
            key: self._functions.pop(key) for key in [*self._functions] if f"{key[0]}.{key[1]}" in custom_ops
        }
        self._has_defaults = ir_version >= 4  # before that, every initializer had to be listed as an input
        self._calls = 0

    def main_graph(self, proto: onnx.GraphProto, outputs: Sequence[onnx.ValueInfoProto], frame: Frame) -> ir.Graph:
        self._check_calls(proto.node)
        return self._graph(proto, outputs, frame)

    def function_body(
        self, proto: onnx.FunctionProto, given: Sequence[bool], wanted: Sequence[int], frame: Frame
    ) -> ir.Graph:
        """A graph from the inputs that are `given` to the outputs at the positions `wanted`."""
        inputs = {name: ir.Value(name=name) for name, is_given in zip(proto.input, given, strict=False) if is_given}
        frame = replace(frame, values=frame.values.new_child({name: inputs.get(name) for name in proto.input}))
        outputs = [onnx.ValueInfoProto(name=proto.output[position]) for position in wanted]
        return self._finish(list(inputs.values()), [], outputs, list(self._nodes(proto, outputs, frame)), frame)

    def _graph(self, proto: onnx.GraphProto, outputs: Sequence[onnx.ValueInfoProto], frame: Frame) -> ir.Graph:
        frame = replace(frame, values=frame.values.new_child())
        stored: dict[str, Any] = {text(each.name): each for each in proto.initializer}
        stored |= {text(each.values.name): each for each in proto.sparse_initializer}
        inputs = [
            self._define(text(each.name), each, frame)
            for each in proto.input
            if self._has_defaults or text(each.name) not in stored
        ]
        for name in stored:
            if name not in frame.values.maps[0]:
                self._define(name, None, frame)
        nodes = list(self._nodes(proto, outputs, frame))
        needed = {*inputs, *(frame.values.get(text(each.name)) for each in outputs)}
        initializers = []
        for name, tensor in stored.items():
            value = frame.values[name]
            if value is not None and (value.uses() or value in needed):
                read = self._weights.tensor if isinstance(tensor, onnx.TensorProto) else self._weights.sparse_tensor
                value.const_value = read(tensor, f"initializer {name!r}")
                if value.type is None:
                    value.dtype = value.const_value.dtype
                if value.shape is None:
                    value.shape = ir.Shape(value.const_value.shape.numpy())
                initializers.append(value)
        return self._finish(inputs, initializers, outputs, nodes, frame)

    def _finish(
        self,
        inputs: Sequence[ir.Value],
        initializers: Sequence[ir.Value],
        outputs: Sequence[onnx.ValueInfoProto],
        nodes: list[ir.Node],
        frame: Frame,
    ) -> ir.Graph:
        results, own = [], {*inputs, *initializers, *(value for node in nodes for value in node.outputs)}
        for info in outputs:
            name = text(info.name)
            value = frame.values.get(name)
            if value is None:
                raise CompileError(f"nothing computes the output {name!r}", fix=_MALFORMED)
            if value not in own or value.name != frame.call + name:
                source, value = value, _declared(ir.Value(name=frame.call + name), info)
                nodes.append(
                    ir.Node("", "Identity", [source], outputs=[value], name="", version=onnx.defs.onnx_opset_version())
                )
            results.append(value)
        return ir.Graph(inputs, results, nodes=nodes, initializers=initializers, opset_imports=dict(frame.opsets))

    def _define(self, name: str, info: onnx.ValueInfoProto | None, frame: Frame) -> ir.Value:
        if not name or name in frame.values.maps[0]:
            raise CompileError(f"the name {name!r} is empty or stands for two values", fix=_MALFORMED)
        value = frame.values[name] = _declared(ir.Value(name=frame.call + name), info)
        return value

    def _nodes(
        self, body: onnx.GraphProto | onnx.FunctionProto, outputs: Sequence[onnx.ValueInfoProto], frame: Frame
    ) -> Iterator[ir.Node]:
        infos = {text(each.name): each for each in (*body.value_info, *outputs) if each.HasField("type")}
        for proto in _needed_in_order(body.node, [text(each.name) for each in outputs], frame.nesting):
            where = _describe(proto, frame)
            inputs = []
            for name in map(text, proto.input):
                if name and name not in frame.values:
                    raise CompileError(f"nothing computes its input {name!r}", where=where, fix=_MALFORMED)
                inputs.append(frame.values.get(name))
            attributes = [found for each in proto.attribute if (found := self._attribute(each, frame, where))]
            if _key(proto) in self._functions:
                yield from self._inline(proto, inputs, attributes, frame)
                continue
            if function := self._supplied.get(_key(proto)):
                attributes = list(self._with_defaults(function, attributes, frame, where).values())
            if _key(proto) == ("", "Constant", ""):  # a sparse tensor has been made dense
                attributes = [ir.Attr(each.name.removeprefix("sparse_"), each.type, each.value) for each in attributes]
            results = [
                self._define(name, infos.get(name), frame) if name else ir.Value(name="")
                for name in map(text, proto.output)
            ]
            domain, name = _domain(proto.domain), proto.name and frame.call + text(proto.name)
            yield ir.Node(
                domain,
                text(proto.op_type),
                inputs,
                attributes,
                outputs=results,
                name=name,
                version=frame.opsets.get(domain),
            )

    def _inline(
        self, call: onnx.NodeProto, inputs: Sequence[ir.Value | None], attributes: Sequence[ir.Attr], frame: Frame
    ) -> Iterator[ir.Node]:
        function, where = self._functions[_key(call)], _describe(call, frame)
        if len(inputs) > len(function.input) or len(call.output) > len(function.output):
            raise CompileError("it has more inputs or outputs than its function", where=where, fix=_MALFORMED)
        given = self._with_defaults(function, attributes, frame, where)
        if any(each.type == ir.AttributeType.GRAPH for each in given.values()):
            raise CompileError("a local function cannot take a graph as an attribute", where=where, fix="inline it")
        self._calls += 1
        inner = Frame(
            {**frame.opsets, **opsets_of(function)},
            ChainMap({text(name): inputs[i] if i < len(inputs) else None for i, name in enumerate(function.input)}),
            given,
            f"{text(call.name or call.op_type)}#{self._calls}/",
            frame.nesting,
        )
        pairs = [(text(outer), text(name)) for outer, name in zip(call.output, function.output, strict=False) if outer]
        yield from self._nodes(function, [onnx.ValueInfoProto(name=name) for _, name in pairs], inner)
        for outer, name in pairs:
            if name not in inner.values:
                raise CompileError(f"nothing in its function computes {name!r}", where=where, fix=_MALFORMED)
            self._define(outer, None, frame)
            frame.values[outer] = inner.values[name]

    def _with_defaults(
        self, function: onnx.FunctionProto, attributes: Sequence[ir.Attr], frame: Frame, where: str
    ) -> dict[str, ir.Attr]:
        defaults = [found for each in function.attribute_proto if (found := self._attribute(each, frame, where))]
        return {each.name: each for each in (*defaults, *attributes)}

    def _attribute(self, proto: onnx.AttributeProto, frame: Frame, where: str) -> ir.Attr | None:
        name, kind = text(proto.name), ir.AttributeType(proto.type)
        if proto.ref_attr_name:
            found = frame.attributes.get(text(proto.ref_attr_name))
            return found and ir.Attr(name, found.type, found.value)
        value: object
        match proto.type:
            case _Kind.INT | _Kind.FLOAT | _Kind.INTS | _Kind.FLOATS:
                value = onnx.helper.get_attribute_value(proto)
            case _Kind.STRING:
                value = attribute_text(proto.s)
            case _Kind.STRINGS:
                value = [attribute_text(each) for each in proto.strings]
            case _Kind.TENSOR:
                value = self._weights.tensor(proto.t, where)
            case _Kind.TENSORS:
                value = [self._weights.tensor(each, where) for each in proto.tensors]
            case _Kind.SPARSE_TENSOR:
                value, kind = self._weights.sparse_tensor(proto.sparse_tensor, where), ir.AttributeType.TENSOR
            case _Kind.SPARSE_TENSORS:
                value = [self._weights.sparse_tensor(each, where) for each in proto.sparse_tensors]
                kind = ir.AttributeType.TENSORS
            case _Kind.GRAPH:
                if frame.nesting >= files.MAX_NESTING:
                    raise files.too_deep(where)
                value = self._graph(proto.g, proto.g.output, replace(frame, nesting=frame.nesting + 1))
            case _Kind.TYPE_PROTO:
                declared = _declared(ir.Value(), onnx.ValueInfoProto(type=proto.tp))
                value = ir.TypeAndShape(declared.type, declared.shape)
            case _:
                raise CompileError(f"the attribute {name!r} is of the unsupported type {kind.name}", where=where)
        return ir.Attr(name, kind, value)

    def _check_calls(self, nodes: Sequence[onnx.NodeProto]) -> None:
        """Counts what inlining would make before making any of it."""
        known: dict[_FunctionKey, tuple[int, int]] = {}

        def measure(key: _FunctionKey, callers: tuple[_FunctionKey, ...]) -> tuple[int, int]:
            where = f"function {key[1]!r}"
            if key in callers:
                raise CompileError("it calls itself", where=where, fix="use a Loop instead")
            if key not in known and len(callers) < MAX_CALL_DEPTH:
                inner = [
                    measure(each, (*callers, key)) if each in self._functions else (0, 0)
                    for each in map(_key, _all_nodes(self._functions[key].node))
                ]
                known[key] = sum(1 + size for size, _ in inner), 1 + max((depth for _, depth in inner), default=0)
            if key not in known or len(callers) + known[key][1] > MAX_CALL_DEPTH:
                raise CompileError(f"calls are nested more than {MAX_CALL_DEPTH} deep", where=where, fix="inline some")
            return known[key]

        keys = map(_key, _all_nodes(nodes)) if self._functions else ()
        if (size := sum(measure(key, ())[0] for key in keys if key in self._functions)) > MAX_INLINED:
            cause = f"the model's local functions come to {size} nodes, and the limit is {MAX_INLINED}"
            raise CompileError(cause, fix="use a Loop for what repeats")


def _key(node: onnx.NodeProto) -> _FunctionKey:
    return _domain(node.domain), text(node.op_type), text(node.overload)


def _describe(node: onnx.NodeProto, frame: Frame) -> str:
    return f"{text(node.op_type)} node {frame.call + text(node.name or next(filter(None, node.output), ''))!r}"


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.type == _Kind.GRAPH]


def _all_nodes(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    found = list(nodes)
    for node in found:
        found += [inner for graph in _subgraphs(node) for inner in graph.node]
    return found


def _names_read(node: onnx.NodeProto, nesting: int) -> Collection[str]:
    """Its inputs, and the outer values that its subgraphs use."""
    names = dict.fromkeys(map(text, node.input))
    for graph in _subgraphs(node):
        if nesting >= files.MAX_NESTING:
            raise files.too_deep()
        own = [
            each.name
            for each in (*graph.input, *graph.initializer, *(each.values for each in graph.sparse_initializer))
        ]
        defined = {text(name) for name in (*own, *(name for inner in graph.node for name in inner.output))}
        used = [name for inner in graph.node for name in _names_read(inner, nesting + 1)]
        names |= {name: None for name in (*used, *(text(each.name) for each in graph.output)) if name not in defined}
    return names


def _needed_in_order(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], nesting: int) -> list[onnx.NodeProto]:
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in map(text, filter(None, node.output)):
            if producers.setdefault(name, position) != position:
                raise CompileError(f"two nodes compute the value {name!r}", fix=_MALFORMED)
    sources: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (position := pending.pop()) not in sources:
            sources[position] = [producers[name] for name in _names_read(nodes[position], nesting) if name in producers]
            pending += sources[position]
    if all(source < position for position, earlier in sources.items() for source in earlier):
        return [nodes[position] for position in sorted(sources)]
    try:
        return [nodes[position] for position in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        where = _describe(nodes[error.args[1][0]], Frame({}))
        raise CompileError("it depends on its own output", where=where, fix=_MALFORMED) from None


def _declared(value: ir.Value, info: onnx.ValueInfoProto | None) -> ir.Value:
    """Gives a value its type and shape. A sparse tensor, or a map of anything but tensors, gets none."""
    if info is None:
        return value
    wrappers, inner = [], info.type
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        wrappers.append(ir.SequenceType if kind == "sequence_type" else ir.OptionalType)
        inner = getattr(inner, kind).elem_type
    where, is_map = f"value {value.name!r}", kind == "map_type"
    if code := (inner.map_type.value_type if is_map else inner).tensor_type.elem_type:
        dtype = declared_type(code, where)
        result: ir.TypeProtocol = (
            MapType(declared_type(inner.map_type.key_type, where), dtype) if is_map else ir.TensorType(dtype)
        )
        for wrapper in reversed(wrappers):
            result = wrapper(result)
        value.type = result
    if is_map or inner.tensor_type.HasField("shape"):
        dims = inner.tensor_type.shape.dim
        value.shape = ir.Shape(
            [each.dim_value if each.HasField("dim_value") else text(each.dim_param) or None for each in dims]
        )
    return value
