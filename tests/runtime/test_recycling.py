import weakref

import numpy as np
import pytest

import castiron
from castiron.runtime.host_memory import RecyclingMemory
from tests.sources import compiled

SIZE = 50_000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    graph = "g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x)  z = Add(x, x) }"
    return compiled(tmp_path_factory.mktemp("recycling"), graph)


def call(memory, count=1, size=SIZE):
    return memory.read_back(tuple(memory.allocate((size,), np.float32) for _ in range(count)))


def block_of(tensor):
    return weakref.ref(tensor.base.base.obj.base)


@pytest.mark.parametrize(
    "hold", [lambda y: y, lambda y: y[::2][5:].T, lambda y: y.base, memoryview, np.from_dlpack, np.ma.asarray]
)
def test_no_call_changes_an_output_that_is_still_held(hold, path):
    model, held = castiron.load(path), []
    for value in range(1, 12):
        y = model.run({"x": np.full(SIZE + value, value, np.float32)})["y"]
        if value % 3 == 0:
            held.append((-value, y if y.base is None else hold(y)))
        del y
    assert all((np.asarray(kept) == value).all() for value, kept in held)


def test_steady_calls_take_turns_with_two_blocks():
    memory = RecyclingMemory()
    call(memory)
    blocks = []
    for step in range(10):
        (tensor,) = call(memory, size=SIZE + step)
        assert tensor.flags.writeable and tensor.ctypes.data % 64 == 0
        blocks.append(block_of(tensor)())
    assert len(set(map(id, blocks))) == 2


def test_a_single_large_call_leaves_nothing_behind():
    memory = RecyclingMemory()
    (tensor,) = call(memory)
    assert tensor.flags.owndata


def test_blocks_go_when_their_size_is_no_longer_asked_for():
    memory = RecyclingMemory()
    call(memory)
    block = block_of(*call(memory))
    assert block() is not None
    call(memory, size=1)
    assert block() is None


def test_outputs_that_were_collected_are_freed_with_the_collection():
    memory = RecyclingMemory()
    call(memory)
    collection = [call(memory)[0] for _ in range(20)]
    blocks = list(map(block_of, collection))
    del collection
    assert sum(block() is not None for block in blocks) == 2


@pytest.mark.parametrize("shape", [(-300, -300), (2**40, 2**40), (2**58,)])
def test_an_impossible_shape_is_an_error_every_time(shape):
    memory = RecyclingMemory()
    for _ in range(3):
        with pytest.raises(castiron.RunError, match="cannot allocate"):
            memory.allocate(shape, np.float32)
        memory.read_back(())
