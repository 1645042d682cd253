"""Which axis of a state's value counts its positions, and which its sequences. The ports of any file tell."""

from collections.abc import Mapping

from castiron.errors import InputError
from castiron.format import notes
from castiron.format.program import Port, Program
from castiron.runtime import inputs
from castiron.runtime.export import first_size
from castiron.runtime.interpreter.values import Prefix


def _fed_shapes(program: Program) -> list[tuple[int | str | None, ...]]:
    ports = (port for export in program.exports.values() for port in export.inputs or ())
    return [port.shape for port in ports if port.state < 0 and port.shape]


def is_kept(program: Program, name: str) -> bool:
    """Whether the calls that lengthen other values leave it as it is, as they do an encoder's keys."""
    return any(notes.KEPT + name in export.attributes for export in program.exports.values())


def length_axes(program: Program, ports: Mapping[str, Port], variables: list[object]) -> dict[str, int]:
    """For each value that has one: the axis along which it has grown, or else the open one that no input has."""
    fed, axes = {size for shape in _fed_shapes(program) for size in shape if size is not None}, {}
    for name, port in ports.items():
        declared = () if "sequence" in port.containers else port.shape or ()
        shape = [first_size(program, size) if isinstance(size, str) else size for size in declared]
        own = [axis for axis, size in enumerate(shape) if not isinstance(size, int) and size not in fed]
        if own[1:] == [len(shape) - 1]:
            own.pop()  # a file of format 1.0 may leave the size of a head open
        if isinstance(value := variables[port.state], Prefix):
            axes[name] = value.axis
        elif len(own) == 1:
            axes[name] = own[0]
    return axes


def batch_axes(program: Program, ports: Mapping[str, Port]) -> dict[str, int]:
    """For each value that has one: the axis that is an input's first, or else the one that it shares with inputs."""
    fed = _fed_shapes(program)
    first, named = {shape[0] for shape in fed}, {size for shape in fed for size in shape if isinstance(size, str)}
    shapes = {name: port.shape or () for name, port in ports.items()}
    in_state = {size for shape in shapes.values() for size in shape}
    sizes = in_state & named & first or in_state & named or in_state & first
    fix = "say which axis counts the sequences, as in select(rows, axis=0)"
    if not sizes:
        raise InputError("the state shares no dimension with the inputs", fix=fix)
    axes = {}
    for name, shape in shapes.items():
        found = [axis for axis, size in enumerate(shape) if size in sizes]
        if len(found) > 1:
            cause = f"the axes {found} of {ports[name].type} could each count the sequences"
            raise InputError(cause, where=inputs.describe(ports[name]), fix=fix)
        if found:
            axes[name] = found[0]
    return axes
