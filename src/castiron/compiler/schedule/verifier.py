"""Checks what every pass over a schedule must leave true."""

from castiron.compiler.kernels.tensor import External, Tensor
from castiron.compiler.schedule.schedule import Schedule


def verify(schedule: Schedule) -> None:
    """A failure is the compiler's own fault, so it is an AssertionError."""

    def require(condition: bool, tensor: Tensor, what: str) -> None:
        if not condition:
            raise AssertionError(f"{tensor.name}: {tensor}, from {tensor.source}, {what}")

    earlier: set[Tensor] = set()
    for tensor in schedule.homes:
        require(all(read.tensor in earlier for read in tensor.reads), tensor, "comes before a tensor that it reads")
        require(all(len(read.index) == read.tensor.rank for read in tensor.reads), tensor, "reads at a wrong rank")
        earlier.add(tensor)
    for tensor in schedule.slots if schedule.stored else ():
        require(tensor in schedule.stored, tensor, "is needed by the host, but is not stored")
    ready = {tensor for tensor in schedule.stored if isinstance(tensor, External) or tensor.constant_size is not None}
    for unit in (unit for run in schedule.runs for stage in run.stages for unit in stage.units):
        require(ready.issuperset(unit.sources), unit.result, "is computed before one of its sources")
        require(ready.isdisjoint(unit.results), unit.result, "is computed twice")
        ready.update(unit.results)
