"""One export on its way from tensors to command lists. Each pass fills in its own part."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from castiron.compiler import symbolic
from castiron.compiler.host.plan import Block, Slot
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.fusion import KernelBuilder, ancestry
from castiron.compiler.kernels.indexing import Index, Shape
from castiron.compiler.kernels.procedure import Output
from castiron.compiler.kernels.tensor import Pointwise, Tensor


@dataclass(eq=False)
class Unit:
    """Computes `producer` and stores `result`, which is the same tensor or an index function fused after it."""

    producer: Tensor
    result: Tensor
    place: Callable[[Index], Index] = lambda index: index  # from the producer's index to the result's
    sources: list[Tensor] = field(default_factory=list)  # the stored tensors that it reads
    nodes: list[str] = field(default_factory=list)

    @property
    def results(self) -> Sequence[Tensor]:
        return self.result.procedure.outputs if isinstance(self.result, Output) else (self.result,)

    @property
    def members(self) -> Sequence[tuple[int, "Unit"]]:
        """The units whose results it stores, each with its first column."""
        return [(0, self)]

    def store(self, b: KernelBuilder, index: Index, value: Value) -> None:
        at = self.place(index)
        if self.result is not self.producer:
            assert isinstance(self.result, Pointwise)
            with b.given({self.producer: value}):
                value = self.result.element(b, at)
        b.write(*self.result.located(at), value)


@dataclass(eq=False)
class MergedUnit(Unit):
    """A product whose columns are those of several others, side by side."""

    units: Sequence[Unit] = ()

    @property
    def results(self) -> Sequence[Tensor]:
        return [unit.result for unit in self.units]

    @property
    def members(self) -> Sequence[tuple[int, Unit]]:
        starts = accumulate((int(unit.producer.shape[-1]) for unit in self.units), initial=0)
        return list(zip(starts, self.units, strict=False))

    def store(self, b: KernelBuilder, index: Index, value: Value) -> None:
        for start, unit in self.members:
            with b.when(symbolic.within(index[-1] - start, unit.producer.shape[-1])):
                unit.store(b, (*index[:-1], index[-1] - start), value)


@dataclass(eq=False)
class Stage:
    """If it has `rows`, each row of a unit needs only the same row of the earlier ones, so they run row by row."""

    units: list[Unit]
    rows: Shape | None = None

    @property
    def results(self) -> list[Tensor]:
        return [tensor for unit in self.units for tensor in unit.results]

    @property
    def sources(self) -> list[Tensor]:
        return [tensor for unit in self.units for tensor in unit.sources]

    @property
    def source(self) -> str:
        """The nodes that were fused into it."""
        return ", ".join(dict.fromkeys(node for unit in self.units for node in unit.nodes if node))


@dataclass(eq=False)
class Run:
    """The stages of one native function."""

    name: str
    stages: list[Stage]
    stored: Mapping[Tensor, str]
    arguments: list[Tensor] = field(default_factory=list)  # what the VM holds; the other results are temporary


@dataclass(eq=False)
class Schedule:
    name: str
    root: Block
    homes: dict[Tensor, Block]  # every tensor, sources first, with the branch or loop that it belongs to
    needs: Mapping[tuple[Block, int], Sequence[Tensor]]  # what must be ready before a block's step
    slots: dict[Tensor, Slot]  # what the VM holds
    fuses: bool

    stored: dict[Tensor, str] = field(default_factory=dict)  # what is in memory, sources first, and why
    joined: list[Output] = field(default_factory=list)  # paddings and concatenations whose parts are written in place
    sole_readers: dict[Tensor, Tensor] = field(default_factory=dict)  # for what just one kernel reads, once
    units: dict[Tensor, Unit] = field(default_factory=dict)  # by their results
    runs: list[Run] = field(default_factory=list)
    launches: list[tuple[Block, int, Run | Tensor]] = field(default_factory=list)  # a run, or a constant, and its step

    def __post_init__(self) -> None:
        for position, tensor in enumerate(self.homes):
            tensor.name = f"t{position}"

    def needed(self, follows: Callable[[Tensor], bool]) -> list[Tensor]:
        """What the VM holds and all that goes into it, sources first. It stops at what `follows` refuses."""
        return list(filter(set(ancestry(self.slots, follows)).__contains__, self.homes))
