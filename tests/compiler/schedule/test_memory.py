import itertools
import random

import pytest

from castiron.compiler import symbolic
from castiron.compiler.kernels.procedure import Output
from castiron.compiler.schedule.memory import plan_memory
from castiron.format.dtypes import DType
from castiron.format.native import ALIGNMENT

M, N = (symbolic.symbol(name) for name in ("m", "n"))


def temporary(*shape):
    return Output(DType.float32, shape)


@pytest.mark.parametrize("may_straddle", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_temporaries_that_live_together_do_not_overlap(seed, may_straddle):
    rng, uses = random.Random(seed), [[] for _ in range(20)]
    units = rng.choice([[1], [M.expr], [M.expr, M.expr, M.expr, 1, M.expr * N.expr + N.expr]])
    for _ in range(30):
        tensor, first = temporary(rng.choice(units), rng.choice([0, 1, 3, 160, 1000, 4096])), rng.randrange(20)
        for command in (first, min(first + rng.choice([0, 1, 1, 6]), 19)):
            uses[command].append(tensor)
    arena = plan_memory(uses, may_straddle=may_straddle)
    for m, n in [(0, 1), (1, 1), (7, 300)]:
        sizes = {M: symbolic.expr(m), N: symbolic.expr(n)}
        starts = {tensor: int(offset.substitute(sizes)) for tensor, offset in arena.offsets.items()}
        ends = {tensor: start + 4 * int(tensor.size.substitute(sizes)) for tensor, start in starts.items()}
        assert all(start % ALIGNMENT == 0 for start in starts.values())
        assert max(ends.values()) <= int(arena.size.substitute(sizes))
        for (a, own), (b, other) in itertools.combinations(arena.lives.items(), 2):
            if own[0] <= other[-1] and other[0] <= own[-1]:
                assert min(ends[a], ends[b]) <= max(starts[a], starts[b])


def test_two_small_temporaries_share_the_place_of_a_large_one():
    large, first, second = (temporary(M.expr, size) for size in (64, 32, 32))
    uses = [[large], [first, second]]
    assert plan_memory(uses, may_straddle=True).size == 256 * M.expr
    assert plan_memory(uses, may_straddle=False).size == 384 * M.expr
