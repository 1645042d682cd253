"""The text forms of a schedule, for `--dump`."""

from collections.abc import Iterable, Iterator

from castiron.compiler.kernels.indexing import any_index
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.schedule.schedule import Schedule


def tensors(schedule: Schedule) -> Iterator[str]:
    """In program order, each with what it reads, and where."""
    yield f"export {schedule.name}"
    for tensor in schedule.homes:
        reads = ", ".join(f"{read.tensor.name}{list(read.index)}" for read in tensor.reads)
        yield f"  {_declared(tensor)}{f' reads {reads}' * bool(reads)}{f'  # {tensor.source}' * bool(tensor.source)}"


def stages(schedule: Schedule) -> Iterator[str]:
    """What each kernel computes, and why each of its results is in memory."""
    for run in schedule.runs:
        yield f"run {run.name}({_names(run.arguments)})"
        for number, stage in enumerate(run.stages):
            yield f"  stage {number}{'' if stage.rows is None else f' by rows of {list(stage.rows)}'}  # {stage.source}"
            for unit in (member for each in stage.units for _, member in each.members):
                epilogue = f" as the epilogue of {_declared(unit.producer)}" * (unit.producer is not unit.result)
                for result in unit.results:
                    yield f"    {_declared(result)}{epilogue} from ({_names(unit.sources)})"
                    yield f"      stored because {schedule.stored[result]}"
                    memory, index = result.located(any_index(result.shape))
                    if memory is not result:
                        yield f"      at {list(index)} in {_declared(memory)}"


def _declared(tensor: Tensor) -> str:
    layout = "" if tensor.is_row_major else f" in the order {list(tensor.order)}"
    return f"{tensor.name}: {tensor}{layout}"


def _names(tensors: Iterable[Tensor]) -> str:
    return ", ".join(tensor.name for tensor in tensors)
