import pytest

from castiron.compiler.host.plan import Block, Slot
from castiron.compiler.kernels import reductions
from castiron.compiler.kernels.tensor import External, Pointwise
from castiron.compiler.schedule.kernel_cache import StageKey
from castiron.compiler.schedule.schedule import Run, Schedule, Stage, Unit
from castiron.compiler.schedule.verifier import verify
from castiron.format.dtypes import DType


def source():
    return External(DType.float32, [4, 8], Slot())


def negated(x):
    return Pointwise(x.dtype, x.shape, lambda b, index: -x.load(b, index))


def schedule_of(*tensors):
    root = Block()
    return Schedule("main", root, dict.fromkeys(tensors, root), {}, {}, fuses=True)


def test_a_reader_before_its_source_is_found():
    x = source()
    verify(schedule_of(x, negated(x)))
    with pytest.raises(AssertionError, match="comes before a tensor that it reads"):
        verify(schedule_of(negated(x), x))


@pytest.mark.parametrize(("order", "complaint"), [([1, 0], "before one of its sources"), ([0, 0, 1], "twice")])
def test_stages_in_a_wrong_order_are_found(order, complaint):
    x = source()
    z = negated(y := negated(x))
    schedule, stages = schedule_of(x, y, z), [Stage([Unit(y, y, sources=[x])]), Stage([Unit(z, z, sources=[y])])]
    schedule.stored = dict.fromkeys((x, y, z), "")
    schedule.runs = [Run("run", [stages[each] for each in order], schedule.stored)]
    with pytest.raises(AssertionError, match=complaint):
        verify(schedule)


def key_of(combiner="sum", **fields):
    x = source()
    total = reductions.reduce(x, [1], combiner)
    vars(total).update(fields)
    return StageKey(Stage([Unit(total, total)]), {x, total}).value


def test_stages_share_a_key_only_if_every_field_agrees():
    assert key_of() == key_of(source="another node")
    assert key_of() != key_of("max")
    assert key_of(a_new_field=1) != key_of(a_new_field=2)
