"""Turns a back end's dispatches into a command list."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from castiron.compiler import symbolic
from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.ir import Function
from castiron.compiler.kernels import constants
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.schedule.memory import Arena, plan_memory
from castiron.compiler.schedule.schedule import Run
from castiron.compiler.symbolic import Expr
from castiron.format.native import Command, CommandList, Fault, Operand, Space

THREADS: Final = symbolic.symbol("threads", 1, 1 << 16)
"""May decide how work is cut into tasks, but never the order of a sum."""

_T = TypeVar("_T", bound=Blob | None)


@dataclass(frozen=True)
class Dispatch:
    kernel: Function
    tasks: Expr
    operands: tuple[Tensor | Blob | Expr, ...]  # a tensor that no stage makes is a temporary of the back end's own
    faults: tuple[Fault, ...]
    scratch: int
    source: str = ""


class Blobs:
    """The constants that the variants of a module share."""

    def __init__(self) -> None:
        self.ordinals: dict[Blob, int] = {}  # of those that kernels read, in the order of their first use
        self._by_layout: dict[tuple[Tensor, Hashable], Any] = {}

    def in_layout(self, tensor: Tensor, layout: Hashable, make: Callable[[], _T]) -> _T:
        if (tensor, layout) not in self._by_layout:
            self._by_layout[tensor, layout] = make()
        made: _T = self._by_layout[tensor, layout]
        return made

    def plain(self, tensor: Tensor) -> Blob:
        order = range(tensor.rank) if tensor.is_row_major else tensor.order
        shape = tuple(int(tensor.shape[axis]) for axis in order)
        blob = Blob(tensor.dtype, shape, lambda: constants.evaluate(tensor).transpose(order), tensor.source)
        return self.in_layout(tensor, None, lambda: blob)


def command_list(
    run: Run,
    dispatches: Sequence[Dispatch],
    entry: Callable[[Function], int],
    blobs: Blobs,
    sizes_name: str,
    *,
    may_straddle: bool,
) -> tuple[CommandList, tuple[Expr, ...], Arena]:
    """The list, the sizes that it needs computed, and its memory plan."""
    arguments = {tensor: ordinal for ordinal, tensor in enumerate(run.arguments)}
    temporaries = [
        [x for x in dispatch.operands if isinstance(x, Tensor) and x.constant_size is None and x not in arguments]
        for dispatch in dispatches
    ]
    arena = plan_memory(temporaries, may_straddle=may_straddle)
    sizes: dict[Expr, int] = {}

    def number(value: Expr, space: Space = Space.NUMBER) -> Operand:
        if value.constant is not None:
            # A fixed size beyond 64 bits fails as any other that cannot be allocated.
            return Operand(space, offset=min(value.constant, symbolic.INT64_MAX))
        return Operand(space, size=sizes.setdefault(value, len(sizes)))

    def operand(item: Tensor | Blob | Expr) -> Operand:
        if isinstance(item, Expr):
            return number(item)
        if isinstance(item, Tensor):
            if item.constant_size is None:
                return (
                    Operand(Space.ARGUMENT, arguments[item])
                    if item in arguments
                    else number(arena.offsets[item], Space.ARENA)
                )
            item = blobs.plain(item)
        return Operand(Space.CONSTANT, blobs.ordinals.setdefault(item, len(blobs.ordinals)))

    commands = tuple(
        Command(entry(each.kernel), number(each.tasks), tuple(map(operand, each.operands)), each.faults, each.source)
        for each in dispatches
    )
    return CommandList(run.name, sizes_name, number(arena.size), commands), tuple(sizes), arena
