"""The host's side of a compiled model: what the VM does around the kernels, before it becomes bytecode.

Sizes are expressions over symbols. A symbol is bound once, by an input's dimension or by a step, and is known
in the rest of that block and in the blocks nested there. The same holds for slots.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from castiron.compiler.symbolic import Expr, Symbol
from castiron.format.dtypes import DType


@dataclass(eq=False)
class Slot:
    """A value that the VM holds: a row-major tensor, a sequence of tensors, or an absent optional."""

    name: str = ""


@dataclass(frozen=True, eq=False)
class Blob:
    """A constant that is made only when it is needed, so that all weights are never in memory at once."""

    dtype: DType
    shape: tuple[int, ...]
    produce: Callable[[], np.ndarray[Any, Any]]
    source: str  # the node or initializer that it came from

    def key(self) -> tuple[object, ...]:
        """All that a kernel which reads it may depend on."""
        return type(self), *(value for name, value in vars(self).items() if name not in ("produce", "source"))


@dataclass(frozen=True)
class Allocate:
    result: Slot
    dtype: DType
    shape: tuple[Expr, ...]


@dataclass(frozen=True)
class LoadConstant:
    result: Slot
    blob: Blob


@dataclass(frozen=True)
class BindShape:
    """Binds symbols to a tensor's dimensions; None skips an axis."""

    tensor: Slot
    symbols: tuple[Symbol | None, ...]


@dataclass(frozen=True)
class BindValues:
    """Binds symbols to the elements of a small integer or boolean tensor."""

    tensor: Slot
    symbols: tuple[Symbol, ...]


@dataclass(frozen=True)
class Require:
    """Fails the call where `condition` is 0. Each {} in `cause` stands for one of `values`."""

    condition: Expr
    where: str
    cause: str
    values: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Launch:
    """Calls a native function, which reads and writes `tensors` in place."""

    function: str
    tensors: tuple[Slot, ...]
    integers: tuple[Expr, ...]


@dataclass(frozen=True)
class Call:
    """Calls a builtin, or else an import. A result that is a symbol takes an integer."""

    function: str
    arguments: tuple[Slot | Expr | DType | str | tuple[object, ...] | None, ...]
    results: tuple[Slot | Symbol, ...]
    keywords: tuple[tuple[str, object], ...] = ()  # for an import: names, with values that can be constants


@dataclass(eq=False)
class Block:
    steps: list["Step"] = field(default_factory=list)
    results: tuple[Slot, ...] = ()


@dataclass(frozen=True)
class If:
    condition: Expr
    then: Block
    otherwise: Block
    results: tuple[Slot, ...]


@dataclass(frozen=True)
class Loop:
    """Runs `body` while `counter` < `trips` and the condition holds: `start` at first, and then `proceed`."""

    counter: Symbol
    trips: Expr | None
    start: Expr
    initial: tuple[Slot, ...]
    carried: tuple[Slot, ...]  # what the body sees: `initial`, and then its own last results
    body: Block
    proceed: Expr  # evaluated at the end of the body
    results: tuple[Slot, ...]


Step = Allocate | LoadConstant | BindShape | BindValues | Require | Launch | Call | If | Loop


@dataclass(frozen=True)
class Port:
    """An input or an output of an export."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None  # as the user sees it; None is an open size, or an open rank
    containers: tuple[str, ...] = ()  # "optional", "sequence" and the kinds of map, outermost first
    default: Blob | None = None  # an input's initializer


@dataclass(frozen=True)
class StringTable:
    """Numbers the strings of one call. It is made before the first step, and starts with the model's own."""

    slot: Slot = field(default_factory=Slot)
    numbers: dict[str, int] = field(default_factory=lambda: {"": 0})  # so that padding with zeros gives empty strings


@dataclass(frozen=True)
class Export:
    """Its inputs are checked against their ports, equal names for equal sizes, before `body` runs."""

    name: str
    inputs: tuple[Port, ...]
    parameters: tuple[Slot, ...]
    outputs: tuple[Port, ...]
    body: Block  # a result may be a parameter, a constant or another result: the caller then gets a copy
    metadata: Mapping[str, str]
    strings: StringTable | None = None


@dataclass(frozen=True)
class SizeFunction:
    """What a command list computes from the number of threads and its call's integers."""

    name: str
    parameters: tuple[Symbol, ...]
    results: tuple[Expr, ...]
