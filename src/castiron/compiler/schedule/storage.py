"""Decides which tensors are kept in memory. All others are computed by the kernels that read them."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernels.attention import Attention
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.fusion import Read
from castiron.compiler.kernels.tensor import Pointwise, Reduction, Tensor
from castiron.compiler.schedule.schedule import Schedule
from castiron.format.dtypes import DType

_DEEPEST: Final = 32  # index functions inside one another, since calling them recurses
_MOST_READS: Final = 128  # in one kernel, which bounds its operands
_CHEAP: Final = 2  # instructions that cost less to repeat than a store and a load do
_CHEAP_WITHOUT_MEMORY: Final = 8  # instructions, for what reads no tensor: a load might miss the cache
_CHEAP_MASK: Final = 48  # instructions, which is little beside the dot product that each score needs
_HALVES: Final = (DType.float16, DType.bfloat16)


@dataclass(frozen=True)
class Use:
    """One place where a tensor's element would be computed if it were not stored."""

    root: Tensor  # the stored tensor whose kernel would do it
    path: int = 0  # equal for the uses that are at the same index
    repeats: bool = False
    is_score: bool = False  # at every query and key of an attention


def choose_storage(schedule: Schedule) -> None:
    """Goes from readers to sources, so that it knows every place where a tensor would be computed if it were fused."""
    demanded, homes = schedule.slots, schedule.homes
    tensors = schedule.needed(lambda t: t.constant_size is None or t.is_view or not t.reads)
    free, masks = _cheap_tensors(tensors)
    uses: dict[Tensor, set[Use]] = defaultdict(set)
    depth: Counter[Tensor] = Counter()
    reads: Counter[Tensor] = Counter()
    paths: dict[Hashable, int] = {}
    stored: dict[Tensor, str] = {}
    shared: list[Pointwise] = []

    def reason_to_store(tensor: Tensor) -> str | None:
        if tensor in demanded:
            return "the host needs it"
        if not isinstance(tensor, Pointwise):
            return "only an index function can be fused into its readers"
        if tensor.is_pinned:
            return "its reader needs this layout"
        if depth[tensor] > _DEEPEST:
            return "its readers nest too deeply"
        if tensor.is_view or tensor.is_compressed or tensor in free:
            return None  # reading it costs no more than reading a copy would
        if tensor.constant_size is not None:
            return "it is computed at compile time"
        if not schedule.fuses:
            return "fusion is off"
        if any(reads[use.root] + len(tensor.reads) > _MOST_READS for use in uses[tensor]):
            return "its reader has too many operands"
        if tensor in masks and all(use.is_score for use in uses[tensor]):
            return None  # storing it would take memory for every query and key
        if any(use.repeats for use in uses[tensor]):
            return "a reader takes each element more than once"
        if any(homes[use.root] is not homes[tensor] for use in uses[tensor]):
            return "a branch or a loop reads it"
        if len(uses[tensor]) == 1:
            return None
        shared.append(tensor)
        return f"it is read in {len(uses[tensor])} places"

    for tensor in reversed(tensors):
        if not uses[tensor] and tensor not in demanded:
            continue
        if reason := reason_to_store(tensor):
            stored[tensor] = reason
            if tensor.constant_size is not None:
                continue
        own = {Use(tensor)} if tensor in stored else uses[tensor]
        for use in own:
            reads[use.root] += len(tensor.reads)
        for position, read in enumerate(tensor.reads):
            depth[read.tensor] = max(depth[read.tensor], 1 if tensor in stored else depth[tensor] + 1)
            is_score = isinstance(tensor, Attention) and read in tensor.score_reads
            repeats = _repeats(tensor, read)
            in_place = isinstance(tensor, Pointwise) and (read.index, read.tensor.shape) == (tensor.index, tensor.shape)
            for use in own:
                if not in_place or read.masked or read.nested:
                    path = paths.setdefault((use.path, tensor, position), len(paths) + 1)
                    use = replace(use, path=path, repeats=use.repeats or repeats, is_score=use.is_score or is_score)
                uses[read.tensor].add(use)

    sole_readers = {
        tensor: use.root
        for tensor in stored
        for use in uses[tensor]
        if len(uses[tensor]) == 1 and not use.repeats and tensor not in demanded and homes[use.root] is homes[tensor]
    }
    # A cheap function of one stored tensor is computed again by each reader, unless it could be that one's epilogue.
    for tensor in reversed(shared):
        sources = [read.tensor for read in tensor.reads]
        is_cheap = tensor.cost <= _CHEAP and sum(x.size == tensor.size for x in sources) <= 1
        if is_cheap and all(x in stored and x not in sole_readers for x in sources):
            del stored[tensor]
    for tensor in stored.keys() - demanded.keys():
        if isinstance(tensor, Pointwise) and tensor.constant_size is None:
            tensor.memory_type = temporary_type(tensor.dtype)
    schedule.stored, schedule.sole_readers = dict(reversed(stored.items())), sole_readers if schedule.fuses else {}


def temporary_type(dtype: DType) -> DType:
    """A temporary keeps the precision that it was computed in, so that results do not depend on what is fused."""
    return DType.float32 if dtype in _HALVES else dtype


def _cheap_tensors(tensors: list[Tensor]) -> tuple[set[Tensor], set[Tensor]]:
    """Those that are made from their indices alone, and those that could be an attention's mask."""
    alone: dict[Tensor, int] = {}
    masks: dict[Tensor, int] = {}
    for tensor in tensors:
        if not isinstance(tensor, Pointwise) or tensor.is_pinned:
            continue
        sources = [read.tensor for read in tensor.reads]
        cost = tensor.cost + sum(
            alone.get(x, _CHEAP_WITHOUT_MEMORY) + (x not in alone or not x.is_view) for x in sources
        )
        if cost <= _CHEAP_WITHOUT_MEMORY:
            alone[tensor] = cost
        if sum(size != 1 for size in tensor.shape[-3:]) >= 2:
            masks[tensor] = tensor.cost + sum(masks.get(x, 0) + 1 for x in sources)
    return set(alone), {tensor for tensor, cost in masks.items() if cost <= _CHEAP_MASK}


def _repeats(reader: Tensor, read: Read) -> bool:
    """Whether an element may be read more than once."""
    if read.nested or isinstance(reader, Contraction):
        return True
    if isinstance(reader, Attention):
        return read in reader.score_reads
    if not isinstance(reader, Pointwise | Reduction):
        return True
    index, work = reader.index, reader.size
    if isinstance(reader, Reduction):
        index, work = index + reader.position, work * symbolic.product(reader.extents)
    elif read.masked:  # a part of a concatenation, or what is padded
        used = {each for i in read.index for each in i.symbols}
        return any(i.atom not in used for i in index if i != 0)
    return not symbolic.is_nonnegative(read.tensor.size - work)
