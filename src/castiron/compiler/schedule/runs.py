"""Cuts an export's kernels into straight runs, each as late as it can be, and adds their launches to the plan."""

from collections.abc import Callable, Iterable, Iterator

from castiron.compiler.host import plan
from castiron.compiler.host.plan import Blob, Block, Slot
from castiron.compiler.kernels.tensor import External, Tensor
from castiron.compiler.schedule.schedule import Run, Schedule, Stage
from castiron.compiler.symbolic import Symbol


def cut_runs(schedule: Schedule) -> None:
    """Gives each unit a stage, in the run before the first step that needs it."""
    units, done = schedule.units, set[Tensor]()
    positions = {tensor: position for position, tensor in enumerate(schedule.homes)}

    def needs(block: Block, position: int) -> Iterator[Tensor]:
        yield from schedule.needs.get((block, position), ())
        for inner in _blocks_of(block, position):
            for each in range(len(inner.steps) + 1):
                yield from needs(inner, each)

    def place(block: Block) -> None:
        for position in range(len(block.steps) + 1):
            found, pending = set(), list(needs(block, position))
            while pending:
                tensor = pending.pop()
                if tensor not in found and tensor not in done:
                    found.add(tensor)
                    pending += units[tensor].sources if tensor in units else ()
            stages = []
            for tensor in sorted((t for t in found if schedule.homes[t] is block), key=positions.__getitem__):
                if tensor in units and tensor not in done:
                    stages.append(Stage([units[tensor]]))
                    done.update(units[tensor].results)
                elif tensor in schedule.slots and tensor not in done:
                    schedule.launches.append((block, position, tensor))
                    done.add(tensor)
            if stages:
                schedule.runs.append(Run(f"{schedule.name}.run{len(schedule.runs)}", stages, schedule.stored))
                schedule.launches.append((block, position, schedule.runs[-1]))
            for inner in _blocks_of(block, position):
                place(inner)

    place(schedule.root)


def find_arguments(schedule: Schedule) -> None:
    """What outlives its run gets a slot. Everything else is a temporary in the run's arena."""
    runs, slots = schedule.runs, schedule.slots
    owners = {tensor: run for run in runs for stage in run.stages for tensor in stage.results}
    used = {run: [t for stage in run.stages for t in (*stage.sources, *stage.results)] for run in runs}
    for run, tensors in used.items():
        for tensor in tensors:
            if isinstance(tensor, External):
                slots[tensor] = tensor.slot
            elif owners.get(tensor, run) is not run:
                slots.setdefault(tensor, Slot(tensor.source))
    for run, tensors in used.items():
        run.arguments = [t for t in dict.fromkeys(tensors) if t in slots and t.constant_size is None]


def insert_launches(
    schedule: Schedule, integers: Callable[[Run], Iterable[Symbol]], blob: Callable[[Tensor], Blob]
) -> None:
    slots = schedule.slots
    for block, position, item in reversed(schedule.launches):
        steps: list[plan.Step] = []
        if isinstance(item, Tensor):
            steps.append(plan.LoadConstant(slots[item], blob(item)))
        else:
            for tensor in (t for stage in item.stages for t in stage.results if t in slots):
                order = range(tensor.rank) if tensor.is_row_major else tensor.order
                steps.append(plan.Allocate(slots[tensor], tensor.memory_type, tuple(tensor.shape[a] for a in order)))
            arguments = tuple(slots[tensor] for tensor in item.arguments)
            steps.append(plan.Launch(item.name, arguments, tuple(each.expr for each in integers(item))))
        block.steps[position:position] = steps


def _blocks_of(block: Block, position: int) -> Iterator[Block]:
    for step in block.steps[position : position + 1]:
        if isinstance(step, plan.If):
            yield from (step.then, step.otherwise)
        elif isinstance(step, plan.Loop):
            yield step.body
