"""Packs constants into as few buffers as a target allows, in the order in which they are given."""

import math
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from castiron.compiler.bytecode.constants import Content, Spool, SpooledTensor
from castiron.errors import CompileError
from castiron.format.native import ALIGNMENT
from castiron.format.opcodes import INT64_MAX


@dataclass(frozen=True)
class BufferLimits:
    """In bytes. A buffer is one allocation, and each constant is bound as a range of it."""

    max_allocation: int = INT64_MAX
    max_binding: int = INT64_MAX
    offset_alignment: int = ALIGNMENT
    range_alignment: int = ALIGNMENT

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, numbers.Integral) or int(value) < 1:
                raise CompileError(f"{name} must be positive and whole, not {value!r}", fix="give a number of bytes")


@dataclass(eq=False)
class Buffer:
    scope: str
    size: int = 0
    offsets: dict[Content, int] = field(default_factory=dict)

    def chunks(self, spool: Spool) -> Iterator[bytes]:
        end = 0
        for content, offset in self.offsets.items():
            yield bytes(offset - end)
            yield from spool.chunks(content)
            end = offset + content.size
        yield bytes(self.size - end)


def pack(tensors: Iterable[SpooledTensor], limits: BufferLimits) -> dict[tuple[str, Content], Buffer]:
    """The buffer of each scope's distinct contents. An empty tensor needs none."""
    homes: dict[tuple[str, Content], Buffer] = {}
    open_buffers: dict[str, Buffer] = {}
    tensors = list(tensors)
    element_sizes: dict[Content, int] = {}  # equal bytes may be read as several types
    for tensor in tensors:
        element_sizes[tensor.content] = max(element_sizes.get(tensor.content, 1), tensor.dtype.itemsize)
    for tensor in tensors:
        if not tensor.content.size or (tensor.scope, tensor.content) in homes:
            continue
        length = _round_up(tensor.content.size, limits.range_alignment)
        if length > (most := min(limits.max_allocation, limits.max_binding)):
            raise CompileError(
                f"a constant needs {length} bytes, and the target's buffers hold at most {most}",
                where=tensor.source,
                fix="split it, or compile for another target",
            )
        # While the order is kept, no packing has fewer buffers than the one that fills each in turn.
        buffer = open_buffers.setdefault(tensor.scope, Buffer(tensor.scope))
        offset = _round_up(buffer.size, math.lcm(limits.offset_alignment, element_sizes[tensor.content]))
        if _round_up(offset + length, limits.range_alignment) > limits.max_allocation:
            buffer = open_buffers[tensor.scope] = Buffer(tensor.scope)
            offset = 0
        buffer.offsets[tensor.content] = offset
        buffer.size = _round_up(offset + length, limits.range_alignment)
        homes[tensor.scope, tensor.content] = buffer
    return homes


def _round_up(size: int, alignment: int) -> int:
    return size + -size % alignment
