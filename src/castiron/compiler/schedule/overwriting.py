"""Lets a kernel store its result over a temporary that it is the last to read, as a residual connection's sum can."""

from collections.abc import Collection

from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.fusion import Location
from castiron.compiler.kernels.indexing import any_index
from castiron.compiler.kernels.layout import full_index, long_axes, long_shape
from castiron.compiler.kernels.tensor import Pointwise, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.schedule.copies import movable
from castiron.compiler.schedule.schedule import Schedule, Unit


def overwrite_sources(schedule: Schedule) -> None:
    """This relies on every target to compute and store each element of a unit just once."""
    for run in schedule.runs if schedule.fuses else ():
        free = {tensor for tensor in movable(run, joined=()) if tensor.location is None}
        last_readers = {tensor: stage for stage in run.stages for tensor in stage.sources}
        for stage in run.stages:
            unit = stage.units[0]
            if stage.rows is not None or unit.result not in free:
                continue
            for source in unit.sources:
                if source in free and last_readers[source] is stage and _may_overwrite(unit, source, run.stored):
                    unit.result.location = _over(source, unit.result)
                    break


def _over(source: Tensor, result: Tensor) -> Location:
    """The two have the same long axes, in the same order, and so has any tensor that the source has overwritten."""
    memory = source.location.tensor if source.location else source
    return Location(memory, lambda at: full_index(memory, [at[axis] for axis in long_axes(result)]))


def _may_overwrite(unit: Unit, source: Tensor, stored: Collection[Tensor]) -> bool:
    """Whether each element of the source is read only for the result that takes its place."""
    result, producer = unit.result, unit.producer

    def layout(tensor: Tensor) -> object:
        return tensor.dtype, tensor.memory_type, long_shape(tensor)

    if not isinstance(result, Pointwise) or layout(result) != layout(source):
        return False
    location = _over(source, result)
    memory, index = location.tensor, location.index(result.index)
    trace = Trace(lambda tensor: tensor not in stored)
    if producer is not result:
        producer.traced(trace, any_index(producer.shape))
        if any(read.tensor is memory for read in trace.reads):
            return False
    with trace.given({} if producer is result else {producer: Value(trace, producer.dtype)}):
        result.element(trace, result.index)
    return all(read.index == index and not read.nested for read in trace.reads if read.tensor is memory)
