"""Carves tensors out of a few large buffers, since a device's allocations are slow and limited in number."""

import bisect
import threading
import weakref
from collections import deque
from typing import Final

from castiron.format.abi import ALIGNMENT
from castiron.runtime.vulkan.api import OutOfMemoryError
from castiron.runtime.vulkan.buffers import Buffer, DeviceBuffer
from castiron.runtime.vulkan.logical import LogicalDevice

BLOCK_BYTES: Final = 32 << 20  # a device may allow only 4,096 allocations, and this many blocks fill any GPU
_GRANULE: Final = 256  # a multiple of ALIGNMENT, and of any GPU's cache line
_IDLE_CALLS: Final = 2  # then an unused block is freed; fewer would free it between calls that alternate two sizes


class Span:
    """Bytes of a buffer. The heap takes its own back once nothing refers to them."""

    __slots__ = ("__weakref__", "address", "buffer", "offset")

    def __init__(self, buffer: Buffer, offset: int) -> None:
        self.buffer = buffer
        self.offset = offset
        self.address = buffer.address + offset


class _Block:
    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.idle_calls = 0
        self._whole = (-buffer.address % ALIGNMENT, buffer.size)
        self._free = [self._whole]  # (start, stop), in order and never adjacent

    @property
    def is_empty(self) -> bool:
        return self._free == [self._whole]

    def take(self, size: int) -> int | None:
        for index, (start, stop) in enumerate(self._free):
            if start + size <= stop:
                self._free[index : index + 1] = [(start + size, stop)] if start + size < stop else []
                self.idle_calls = 0
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        free = self._free
        first = last = bisect.bisect(free, (start, stop))
        if first and free[first - 1][1] == start:
            first -= 1
            start = free[first][0]
        if last < len(free) and free[last][0] == stop:
            stop = free[last][1]
            last += 1
        free[first:last] = [(start, stop)]


class _Loan(weakref.ref[Span]):
    __slots__ = ("block", "start", "stop")
    block: _Block
    start: int
    stop: int


class Heap:
    def __init__(self, logical: LogicalDevice) -> None:
        self._logical = logical
        self.largest = (logical.physical.limits.allocation_bytes - ALIGNMENT) // _GRANULE * _GRANULE
        self._turn = threading.Lock()
        self._blocks: list[_Block] = []  # the smallest first, so that no small tensor pins a huge block
        self._loans: dict[int, _Loan] = {}
        self._returned = deque[_Loan]()  # a span may die in any thread, and while this one holds the lock

    def allocate(self, size: int) -> Span:
        self._logical.require_usable()
        size = max(size + -size % _GRANULE, _GRANULE)
        with self._turn:
            self._collect()
            block, start = self._find(size)
            span = Span(block.buffer, start)
            loan = _Loan(span, self._returned.append)
            loan.block, loan.start, loan.stop = block, start, start + size
            self._loans[id(loan)] = loan
            return span

    def end_call(self) -> None:
        """Keeps only the blocks that call after call needs, so that one huge call leaves nothing behind."""
        with self._turn:
            self._collect()
            for block in self._blocks:
                block.idle_calls += block.is_empty
            self._blocks = [block for block in self._blocks if block.idle_calls <= _IDLE_CALLS]

    def _collect(self) -> None:
        while self._returned:
            loan = self._loans.pop(id(self._returned.popleft()))
            loan.block.give_back(loan.start, loan.stop)

    def _find(self, size: int) -> tuple[_Block, int]:
        # A block is for one size class, give or take: else a small tensor that lives on would pin a huge one.
        for block in self._blocks:
            if block.buffer.size <= max(2 * BLOCK_BYTES, 16 * size) and (start := block.take(size)) is not None:
                return block, start
        roomy = min(max(BLOCK_BYTES, size + size // 4), self.largest)  # a growing sequence keeps it for a while
        try:
            block = self._new_block(max(roomy, size))
        except OutOfMemoryError:
            self._blocks = [each for each in self._blocks if not each.is_empty]
            block = self._new_block(size)
        start = block.take(size)
        assert start is not None
        return block, start

    def _new_block(self, size: int) -> _Block:
        block = _Block(DeviceBuffer(self._logical, size + ALIGNMENT))
        bisect.insort(self._blocks, block, key=lambda each: each.buffer.size)
        return block
