"""Cuts an export's kernels into straight runs, each as late as it can be, and adds their launches to the plan."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from castiron.compiler.graph.scope import Scope
from castiron.compiler.host import plan
from castiron.compiler.host.plan import Blob, Block, Slot
from castiron.compiler.kernels.tensor import External, Tensor
from castiron.compiler.schedule.narrowing import narrow
from castiron.compiler.schedule.stages import Stage, Unit, make_stages, make_units
from castiron.compiler.schedule.storage import choose_storage
from castiron.compiler.symbolic import Symbol


@dataclass(eq=False)
class Run:
    """The stages of one native function."""

    name: str
    stages: list[Stage]
    stored: set[Tensor]
    arguments: list[Tensor] = field(default_factory=list)  # what the VM holds; the other results are temporary


class Schedule:
    def __init__(self, name: str, scope: Scope, *, fuse: bool) -> None:
        self.runs: list[Run] = []
        self._name, self._scope, self._fuse = name, scope, fuse
        self._slots = dict(scope.slots)
        self._starts = [serial for serial, _ in scope.history]
        if fuse:
            narrow(scope.slots)
        self._storage = choose_storage(scope.slots, self._home, fuse=fuse)
        self._units = make_units(self._storage)
        self._done: set[Tensor] = set()
        self._before: list[tuple[Block, int, Run | Tensor]] = []  # a run, or a constant to load, before a step
        self._place(scope.root)
        self._find_arguments()

    def _home(self, tensor: Tensor) -> Block:
        return self._scope.history[max(bisect.bisect(self._starts, tensor.serial) - 1, 0)][1]

    def _needs(self, block: Block, position: int) -> Iterator[Tensor]:
        yield from self._scope.needs.get((id(block), position), ())
        for inner in _blocks_of(block.steps[position : position + 1]):
            for each in range(len(inner.steps) + 1):
                yield from self._needs(inner, each)

    def _place(self, block: Block) -> None:
        for position in range(len(block.steps) + 1):
            found, pending = set(), list(self._needs(block, position))
            while pending:
                tensor = pending.pop()
                if tensor not in found and tensor not in self._done:
                    found.add(tensor)
                    pending += self._units[tensor].sources if tensor in self._units else ()
            units: dict[Unit, None] = {}
            for tensor in sorted((t for t in found if self._home(t) is block), key=lambda t: t.serial):
                if tensor in self._units:
                    units[self._units[tensor]] = None
                    self._done.update(self._units[tensor].results)
                elif tensor in self._slots:
                    self._before.append((block, position, tensor))
                    self._done.add(tensor)
            if units:
                stages = make_stages(list(units), self._storage.stored, fuse=self._fuse)
                self.runs.append(Run(f"{self._name}.run{len(self.runs)}", stages, self._storage.stored))
                self._before.append((block, position, self.runs[-1]))
            for inner in _blocks_of(block.steps[position : position + 1]):
                self._place(inner)

    def _find_arguments(self) -> None:
        owners = {tensor: run for run in self.runs for stage in run.stages for tensor in stage.results}
        used = {run: [t for stage in run.stages for t in (*stage.sources, *stage.results)] for run in self.runs}
        for run, tensors in used.items():
            for tensor in tensors:
                if isinstance(tensor, External):
                    self._slots[tensor] = tensor.slot
                elif owners.get(tensor, run) is not run:
                    self._slots.setdefault(tensor, Slot(tensor.source))
        for run, tensors in used.items():
            run.arguments = [t for t in dict.fromkeys(tensors) if t in self._slots and t.constant_size is None]

    def insert_launches(self, integers: Callable[[Run], Iterable[Symbol]], blob: Callable[[Tensor], Blob]) -> None:
        for block, position, item in reversed(self._before):
            steps: list[plan.Step] = []
            if isinstance(item, Tensor):
                steps.append(plan.LoadConstant(self._slots[item], blob(item)))
            else:
                for tensor in (t for stage in item.stages for t in stage.results if t in self._slots):
                    order = range(tensor.rank) if tensor.is_row_major else tensor.order
                    steps.append(
                        plan.Allocate(self._slots[tensor], tensor.memory_type, tuple(tensor.shape[a] for a in order))
                    )
                slots = tuple(self._slots[tensor] for tensor in item.arguments)
                steps.append(plan.Launch(item.name, slots, tuple(each.expr for each in integers(item))))
            block.steps[position:position] = steps


def _blocks_of(steps: Iterable[plan.Step]) -> Iterator[Block]:
    for step in steps:
        if isinstance(step, plan.If):
            yield from (step.then, step.otherwise)
        elif isinstance(step, plan.Loop):
            yield step.body
