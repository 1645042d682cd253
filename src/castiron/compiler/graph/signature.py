"""An export's inputs and outputs."""

import difflib
import numbers
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from castiron.compiler.graph import flow
from castiron.compiler.graph.node import MapType, constant_from, dtype_of
from castiron.compiler.graph.scope import Container, Item, Scope
from castiron.compiler.host.plan import Blob, Port, Slot
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.symbolic import INT64_MAX, Expr, expr
from castiron.errors import CompileError
from castiron.format.dtypes import MAP_KEYS, DType

Dimension = int | str | None


def _dimension(size: Dimension) -> Dimension:
    if isinstance(size, numbers.Integral):
        return int(size) if size >= 0 else None
    return None if size in ("", "?", "-1") else size


def declared_shape(value: ir.Value) -> tuple[Dimension, ...] | None:
    if value.shape is None:
        return None
    return tuple(_dimension(size if isinstance(size, int) else size.value) for size in value.shape)


def containers_of(declared: ir.TypeProtocol | None, where: str) -> tuple[str, ...]:
    kinds: list[str] = []
    while isinstance(declared, ir.SequenceType | ir.OptionalType):
        kinds.append("sequence" if isinstance(declared, ir.SequenceType) else "optional")
        declared = declared.elem_type
    if isinstance(declared, MapType):
        kinds.append(f"{dtype_of(declared.key, where)}_map")
        if kinds[-1] in MAP_KEYS and kinds[:-1] in ([], ["sequence"]):
            return tuple(kinds)
    if kinds not in ([], ["sequence"], ["optional"], ["optional", "sequence"]):
        raise CompileError(f"the type {' of '.join(kinds)} is not supported", where=where)
    return tuple(kinds)


def unknown_name(option: str, name: object, what: str, known: Collection[str]) -> CompileError:
    nearest = [repr(each) for each in difflib.get_close_matches(str(name), known, n=12, cutoff=0)]
    fix = f"the {what}s are {', '.join(nearest)}{', ...' * (len(known) > 12)}" if known else f"it has no {what}s"
    return CompileError(f"the model has no {what} {name!r}", where=option, fix=fix)


def check_options(
    graphs: Sequence[ir.Graph], dims: Mapping[str, int], shapes: Mapping[str, Sequence[Dimension]]
) -> None:
    """Each name must be that of something in at least one of the graphs."""
    for option, given in (("dims", dims), ("shapes", shapes)):
        if not isinstance(given, Mapping):
            raise CompileError(f"{option} must be a dict by name, not {type(given).__name__}")
    inputs = [value for graph in graphs for value in graph.inputs]
    for name, shape in shapes.items():
        if name not in (names := {value.name or "" for value in inputs}):
            raise unknown_name("shapes", name, "input", names)
        if not isinstance(shape, list | tuple) or not all(
            isinstance(size, str | None) or _is_size(size, -1) for size in shape
        ):
            fix = "give a list of sizes and names, such as ['batch', 128]"
            raise CompileError(f"{shape!r} is not a shape for {name!r}", where="shapes", fix=fix)
    shown = [shape for value in inputs for shape in (shapes.get(value.name or ""), declared_shape(value)) if shape]
    for name, size in dims.items():
        if name not in (names := {each for shape in shown for each in shape if isinstance(each, str)}):
            raise unknown_name("dims", name, "named dimension", names)
        if not _is_size(size, 0):
            raise CompileError(
                f"{size!r} is not a size for {name!r}", where="dims", fix="give a whole number from 0 up"
            )


def _is_size(size: object, least: int) -> bool:
    return isinstance(size, numbers.Integral) and not isinstance(size, bool) and least <= int(size) <= INT64_MAX


def input_port(value: ir.Value, dims: Mapping[str, int], shapes: Mapping[str, Sequence[Dimension]]) -> Port:
    name = value.name or ""
    where = f"input {name!r}"
    if value.dtype is None:
        fix = "declare it as a tensor, a sequence of tensors, an optional or a map of scalars"
        raise CompileError("it has no type, or is a sparse tensor", where=where, fix=fix)
    dtype, containers = dtype_of(value.dtype, where), containers_of(value.type, where)
    shape = tuple(map(_dimension, shapes[name])) if name in shapes else declared_shape(value)
    if shape is not None:
        shape = tuple(_dimension(dims.get(size, size)) if isinstance(size, str) else size for size in shape)
    elif not containers:
        raise CompileError("its rank is unknown", where=where, fix=f"give its shape: shapes={{{name!r}: ['n', 128]}}")
    if value.const_value is None:
        return Port(name, dtype, shape, containers)
    constant = constant_from(value.const_value, f"initializer {name!r}")
    sizes = tuple(map(int, constant.shape))
    fits = shape is not None and len(shape) == len(sizes) and constant.dtype is dtype and not containers
    if not fits or any(a != b for a, b in zip(shape or (), sizes, strict=True) if isinstance(a, int)):
        cause = f"it is {dtype}{list(shape or ())}, but its initializer is {constant.dtype}{list(sizes)}"
        raise CompileError(cause, where=where, fix="give them one type and shape")
    return Port(name, dtype, shape, containers, Blob(dtype, sizes, constant.produce, constant.source))


class Dimensions:
    """The inputs' named sizes."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.by_name: dict[str, Expr] = {}

    def bind(self, port: Port, slot: Slot) -> Item:
        if port.dtype is DType.string and MAP_KEYS.keys().isdisjoint(port.containers):
            slot = flow.call(self.scope, "number_strings", self.scope.string_table(), slot)
        if port.containers:
            fixed = tuple(expr(size) if isinstance(size, int) else None for size in port.shape or ())
            return Container(slot, port.containers, port.dtype, None if port.shape is None else (fixed,))
        assert port.shape is not None
        known = [self.by_name.get(size) if isinstance(size, str) else size for size in port.shape]
        tensor = self.scope.tensor_in(slot, port.dtype, known)
        pairs = list(zip(port.shape, tensor.shape, strict=True))
        # A name may stand twice in one shape.
        sizes = [self.by_name.setdefault(name, size) if isinstance(name, str) else size for name, size in pairs]
        return self.scope.tensor_in(slot, port.dtype, sizes)

    def output_port(self, value: ir.Value, item: Item) -> Port:
        names = {size: name for name, size in self.by_name.items()}
        declared = declared_shape(value)

        def dimension(axis: int, size: Expr | None) -> Dimension:
            if size is not None and (size.constant is not None or size in names):
                return names.get(size, size.constant)
            name = declared[axis] if declared is not None and item.shape and len(declared) == len(item.shape) else None
            return name if isinstance(name, str) else None

        shape = None if item.shape is None else tuple(dimension(axis, size) for axis, size in enumerate(item.shape))
        return Port(value.name or "", item.dtype, shape, () if isinstance(item, Tensor) else item.kinds)
