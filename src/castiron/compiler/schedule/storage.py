"""Decides which tensors are kept in memory. All others are computed by the kernels that read them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace
from typing import Final

from castiron.compiler import symbolic
from castiron.compiler.kernels.attention import Attention
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.fusion import Read, ancestry
from castiron.compiler.kernels.tensor import Pointwise, Reduction, Tensor
from castiron.format.dtypes import DType

_DEEPEST: Final = 32  # index functions inside one another
_MOST_READS: Final = 128  # in one kernel, which bounds its operands
_CHEAP: Final = 2  # instructions that cost less to repeat than a store and a load do
_CHEAP_WITHOUT_MEMORY: Final = 8
_CHEAP_MASK: Final = 48
_HALVES: Final = (DType.float16, DType.bfloat16)


@dataclass(frozen=True)
class Use:
    """One place where a tensor's element would be computed if it were not stored."""

    root: Tensor  # the stored tensor whose kernel would do it
    path: int = 0  # equal for the uses that are at the same index
    repeats: bool = False
    is_score: bool = False  # at every query and key of an attention


@dataclass(frozen=True)
class Storage:
    stored: set[Tensor]
    tensors: list[Tensor]  # all that are needed, sources first
    sole_readers: dict[Tensor, Tensor]  # for what just one kernel reads, once


def choose_storage(demanded: Collection[Tensor], home: Callable[[Tensor], Hashable], *, fuse: bool) -> Storage:
    """`home` gives the branch or loop that a tensor belongs to."""
    tensors = ancestry(demanded, lambda t: t.constant_size is None or t.is_view or not t.reads)
    free, masks = _cheap_tensors(tensors)
    uses: dict[Tensor, set[Use]] = defaultdict(set)
    depth: Counter[Tensor] = Counter()
    reads: Counter[Tensor] = Counter()
    paths: dict[Hashable, int] = {}
    stored: set[Tensor] = set()
    shared: list[Pointwise] = []

    def is_inlined(tensor: Tensor) -> bool:
        if not isinstance(tensor, Pointwise) or tensor.is_pinned or tensor in demanded or depth[tensor] > _DEEPEST:
            return False
        if tensor.is_view or tensor.is_compressed or tensor in free:
            return True
        if tensor.constant_size is not None or not fuse:
            return False
        if any(reads[use.root] + len(tensor.reads) > _MOST_READS for use in uses[tensor]):
            return False
        if tensor in masks and all(use.is_score for use in uses[tensor]):
            return True  # storing it would take memory for every query and key
        if any(use.repeats or home(use.root) is not home(tensor) for use in uses[tensor]):
            return False
        if len(uses[tensor]) > 1:
            shared.append(tensor)
        return len(uses[tensor]) == 1

    for tensor in reversed(tensors):
        if not uses[tensor] and tensor not in demanded:
            continue
        if not is_inlined(tensor):
            stored.add(tensor)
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
        if len(uses[tensor]) == 1 and not use.repeats and tensor not in demanded and home(use.root) is home(tensor)
    }
    for tensor in reversed(shared):
        sources = [read.tensor for read in tensor.reads]
        is_cheap = tensor.cost <= _CHEAP and sum(x.size == tensor.size for x in sources) <= 1
        if is_cheap and all(x in stored and x not in sole_readers for x in sources):
            stored.remove(tensor)
    # A temporary keeps the precision that it was computed in, so that results do not depend on what is fused.
    for tensor in stored.difference(demanded):
        if isinstance(tensor, Pointwise) and tensor.constant_size is None and tensor.dtype in _HALVES:
            tensor.memory_type = DType.float32
    return Storage(stored, tensors, sole_readers if fuse else {})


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
