"""Plans one arena for a command list's temporaries, whose sizes may be known only at run time."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Final, TypeVar

from castiron.compiler import symbolic
from castiron.compiler.symbolic import Expr
from castiron.format.native import ALIGNMENT

_TYPICAL_SIZE: Final = symbolic.expr(100)  # only ranks the choices: any of them is correct
_KeyT = TypeVar("_KeyT", bound=Hashable)


@dataclass(eq=False)
class _Region:
    """Holds one temporary at a time, and is as large as the largest."""

    sizes: list[Expr]
    typical: int


def plan_memory(sizes: Mapping[_KeyT, Expr], uses: Sequence[Sequence[_KeyT]]) -> tuple[dict[_KeyT, Expr], Expr]:
    """(offsets, the arena's size), given each temporary's bytes and the temporaries that each command touches."""

    @cache
    def typical(size: Expr) -> int:
        return int(size.substitute(dict.fromkeys(size.symbols, _TYPICAL_SIZE)))

    last_use = {key: command for command, keys in enumerate(uses) for key in keys}
    homes: dict[_KeyT, _Region] = {}
    free: list[_Region] = []  # the most recently used, and so the likeliest to be in cache, first
    for command, keys in enumerate(uses):
        for key in (key for key in keys if key not in homes):
            wanted = typical(sizes[key])
            fits = [region for region in free if region.typical >= wanted]
            region = min(fits, key=lambda r: r.typical) if fits else max(free, key=lambda r: r.typical, default=None)
            if region is None:
                region = _Region([], wanted)
            else:
                free.remove(region)
                region.typical = max(region.typical, wanted)
            region.sizes.append(sizes[key])
            homes[key] = region
        free[:0] = [homes[key] for key in dict.fromkeys(keys) if last_use[key] == command]
    starts, end = {}, symbolic.ZERO
    for region in dict.fromkeys(homes.values()):
        starts[region] = end
        end += symbolic.ceildiv(symbolic.maximum(*dict.fromkeys(region.sizes)), ALIGNMENT) * ALIGNMENT
    return {key: starts[region] for key, region in homes.items()}, end
