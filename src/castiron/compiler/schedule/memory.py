"""Plans one arena for a command list's temporaries, whose sizes may be known only at run time."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Final, TypeAlias

from castiron.compiler import symbolic
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.symbolic import Expr
from castiron.format.native import ALIGNMENT

_TYPICAL_SIZE: Final = symbolic.expr(100)
_MOST_NEIGHBOURS: Final = 64  # temporaries that live at once; packing compares each with all the others

Lives: TypeAlias = Mapping[Tensor, Sequence[int]]
"""The commands that touch each temporary, in the order of the first ones."""


@dataclass(eq=False)
class _Region:
    """Holds one temporary at a time, and is as large as the largest."""

    sizes: list[Expr]
    typical: int


@dataclass(frozen=True)
class Arena:
    offsets: Mapping[Tensor, Expr]
    size: Expr
    lives: Lives

    def __str__(self) -> str:
        lines = [f"  arena of {self.size} bytes"]
        for tensor, commands in self.lives.items():
            name = tensor.name or "partial results"
            lines.append(f"  {name}: {_bytes(tensor)} bytes at {self.offsets[tensor]}, for commands {commands}")
        return "\n".join(lines)


@lru_cache(1024)
def typical(size: Expr) -> int:
    """Only ranks choices, any of which is correct."""
    return int(size.substitute(dict.fromkeys(size.symbols, _TYPICAL_SIZE)))


def _bytes(tensor: Tensor) -> Expr:
    return tensor.size * tensor.memory_type.itemsize


def plan_memory(uses: Sequence[Sequence[Tensor]], *, may_straddle: bool) -> Arena:
    """Given the temporaries that each command touches.

    With `may_straddle`, one may start in the middle of an earlier one. That takes sizes which can be compared, so it
    is done for those that are multiples of the commonest expression, such as the batch size.
    """
    lives = defaultdict[Tensor, list[int]](list)
    for command, tensors in enumerate(uses):
        for tensor in dict.fromkeys(tensors):
            lives[tensor].append(command)
    plans = [_in_regions(lives)]
    if may_straddle and lives and _most_at_once(lives) <= _MOST_NEIGHBOURS:
        plans.append(_packed(lives))
    return min(plans, key=lambda plan: typical(plan.size))


def _most_at_once(lives: Lives) -> int:
    starts, ends = (sorted(commands[end] for commands in lives.values()) for end in (0, -1))
    return max(count - bisect.bisect_left(ends, start) for count, start in enumerate(starts, 1))


def _in_regions(lives: Lives) -> Arena:
    """Each takes the smallest free region that fits, or grows the largest."""
    homes: dict[Tensor, _Region] = {}
    free: list[_Region] = []  # by size; among equals the most recently used, which is likeliest to be in cache, first
    dying = sorted(lives, key=lambda tensor: lives[tensor][-1])[::-1]
    for tensor, commands in lives.items():
        while lives[dying[-1]][-1] < commands[0]:
            bisect.insort_left(free, homes[dying.pop()], key=lambda region: region.typical)
        wanted = typical(_bytes(tensor))
        place = bisect.bisect_left(free, min(wanted, free[-1].typical) if free else 0, key=lambda each: each.typical)
        region = homes[tensor] = free.pop(place) if free else _Region([], wanted)
        region.typical = max(region.typical, wanted)
        region.sizes.append(_bytes(tensor))
    starts, end = {}, symbolic.ZERO
    for region in dict.fromkeys(homes.values()):
        starts[region] = end
        end += symbolic.ceildiv(symbolic.maximum(*dict.fromkeys(region.sizes)), ALIGNMENT) * ALIGNMENT
    return Arena({tensor: starts[region] for tensor, region in homes.items()}, end, lives)


def _packed(lives: Lives) -> Arena:
    """From the largest down, each takes the lowest gap between those that live at the same time."""
    factors = {tensor: math.gcd(*(factor for _, factor in _bytes(tensor).terms)) or 1 for tensor in lives}
    units = {tensor: _bytes(tensor) // factor for tensor, factor in factors.items()}
    shares = Counter[Expr]()
    for tensor, unit in units.items():
        shares[unit] += typical(_bytes(tensor))
    ((unit, _),) = shares.most_common(1)
    rest = _in_regions({tensor: commands for tensor, commands in lives.items() if units[tensor] != unit})
    offsets, top = dict(rest.offsets), 0
    taken = defaultdict[int, list[tuple[int, int]]](list)  # during each command
    for tensor in sorted((each for each in lives if units[each] == unit), key=lambda each: -factors[each]):
        size, start = -(-factors[tensor] // ALIGNMENT) * ALIGNMENT, 0
        commands = range(lives[tensor][0], lives[tensor][-1] + 1)
        for low, high in sorted({span for command in commands for span in taken[command]}):
            if low - start >= size:
                break
            start = max(start, high)
        for command in commands:
            taken[command].append((start, start + size))
        offsets[tensor], top = rest.size + unit * start, max(top, start + size)
    return Arena(offsets, rest.size + unit * top, lives)
