"""Plans one arena for a command list's temporaries, whose sizes may be known only at run time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.symbolic import Expr
from castiron.format.native import ALIGNMENT

_TYPICAL_SIZE: Final = symbolic.expr(100)  # only ranks the choices: any of them is correct


@dataclass(eq=False)
class _Region:
    """Holds one temporary at a time, and is as large as the largest."""

    sizes: list[Expr]
    typical: int


@dataclass(frozen=True)
class Arena:
    offsets: Mapping[Tensor, Expr]
    size: Expr
    uses: Sequence[Sequence[Tensor]]

    def __str__(self) -> str:
        lines = [f"  arena of {self.size} bytes"]
        for tensor, offset in self.offsets.items():
            commands = [number for number, tensors in enumerate(self.uses) if tensor in tensors]
            name = tensor.name or "partial results"
            lines.append(f"  {name}: {_bytes(tensor)} bytes at {offset}, for commands {commands}")
        return "\n".join(lines)


def _bytes(tensor: Tensor) -> Expr:
    return tensor.size * tensor.memory_type.itemsize


def plan_memory(uses: Sequence[Sequence[Tensor]]) -> Arena:
    """Given the temporaries that each command touches. Each takes the smallest free region that fits, or grows one."""

    @cache
    def typical(size: Expr) -> int:
        return int(size.substitute(dict.fromkeys(size.symbols, _TYPICAL_SIZE)))

    last_use = {key: command for command, keys in enumerate(uses) for key in keys}
    homes: dict[Tensor, _Region] = {}
    free: list[_Region] = []  # the most recently used, and so the likeliest to be in cache, first
    for command, keys in enumerate(uses):
        for key in (key for key in keys if key not in homes):
            wanted = typical(_bytes(key))
            fits = [region for region in free if region.typical >= wanted]
            region = min(fits, key=lambda r: r.typical) if fits else max(free, key=lambda r: r.typical, default=None)
            if region is None:
                region = _Region([], wanted)
            else:
                free.remove(region)
                region.typical = max(region.typical, wanted)
            region.sizes.append(_bytes(key))
            homes[key] = region
        free[:0] = [homes[key] for key in dict.fromkeys(keys) if last_use[key] == command]
    starts, end = {}, symbolic.ZERO
    for region in dict.fromkeys(homes.values()):
        starts[region] = end
        end += symbolic.ceildiv(symbolic.maximum(*dict.fromkeys(region.sizes)), ALIGNMENT) * ALIGNMENT
    return Arena({key: starts[region] for key, region in homes.items()}, end, uses)
