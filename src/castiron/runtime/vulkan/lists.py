"""Runs a command list as one submission.

A recording holds no tensor's address and no size but the numbers of tasks. Kernels read those from a table that is
copied to the device as the recording starts, so it serves every call with the same numbers of tasks. The table is

    the word `failed`, a status word for each command, padding to 8 bytes, and then the list's operands
"""

import functools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from castiron.errors import RunError
from castiron.format import spirv
from castiron.format.abi import Space
from castiron.format.tables import Array
from castiron.runtime.device import REMEMBERED_SHAPES, SMALLER_INPUTS, BoundList
from castiron.runtime.vulkan.buffers import DeviceBuffer, StagingBuffer
from castiron.runtime.vulkan.hazards import Footprint, barriers_before
from castiron.runtime.vulkan.logical import LogicalDevice
from castiron.runtime.vulkan.memory import VulkanMemory, VulkanTensor
from castiron.runtime.vulkan.pipelines import Pipelines
from castiron.runtime.vulkan.recording import BEFORE_HOST, BETWEEN_ANY, BETWEEN_KERNELS, CommandPool, Recording


class _Plan(NamedTuple):
    """All that follows from a call's integers."""

    words: Array  # the operands, without the addresses of their bases
    bases: Array  # for each operand, an index into: zero, the call's tensors, and the pieces of the arena
    pieces: tuple[int, ...]  # bytes; an arena is cut between temporaries where it exceeds one allocation
    tasks: tuple[int, ...]


class _Lane:
    """What one call needs for itself. Calls that overlap each have their own."""

    def __init__(self, logical: LogicalDevice, table_bytes: int) -> None:
        self.staging = StagingBuffer(logical, table_bytes)
        self.table = DeviceBuffer(logical, table_bytes)
        self.pool = CommandPool(logical)
        self.recordings = OrderedDict[Hashable, Recording]()  # the least recently used first


class PreparedList:
    def __init__(self, memory: VulkanMemory, pipelines: Pipelines, bound: BoundList) -> None:
        self._memory, self._logical, self._pipelines = memory, memory.logical, pipelines
        stored, self._tensor_count, self._on_fault = bound.stored, bound.tensor_count, bound.on_fault
        self._kernels = [pipelines.kernels[entry] for entry in stored.commands["entry"].tolist()]
        self._firsts: list[int] = stored.commands["first_operand"].tolist()
        entries = [kernel.entry for kernel in self._kernels]
        operands = stored.operands[["space", "ordinal", "size", "offset"]].tolist()
        self._footprints = [
            _footprint(entry, operands[first + 1 : first + 1 + len(entry.access)])
            for entry, first in zip(entries, self._firsts, strict=True)
        ]
        self._written = {key for each in self._footprints for key in each.writes if isinstance(key, int)}
        self._status_bytes = 8 * (len(entries) // 2 + 1)
        self._table_bytes = self._status_bytes + 8 * len(operands)
        planner = _Planner(bound, memory.heap.largest)
        self._plan = functools.lru_cache(REMEMBERED_SHAPES)(planner.plan)
        self._idle_lanes: list[_Lane] = []

    def __call__(self, *arguments: Any) -> None:
        """Returns when the list has run. A tensor of the host is copied to the device, and back if it is written."""
        self._logical.require_usable()
        memory, given = self._memory, arguments[: self._tensor_count]
        plan = self._plan(*arguments[self._tensor_count :])
        if not any(plan.tasks):
            return
        arena = [memory.heap.allocate(size) for size in plan.pieces]
        arrays = {ordinal: each for ordinal, each in enumerate(given) if not isinstance(each, VulkanTensor)}
        copies = {ordinal: memory.allocate(each.shape, each.dtype) for ordinal, each in arrays.items()}
        memory.transfers.upload([copies[ordinal].transfer(each) for ordinal, each in arrays.items()])
        tensors = (copies.get(ordinal, each) for ordinal, each in enumerate(given))
        addresses = np.array([0, *(each.address for each in tensors), *(each.address for each in arena)], np.uint64)
        self._run(plan, plan.words + addresses.view(np.int64)[plan.bases])
        if written := self._written.intersection(arrays):
            memory.transfers.download([copies[ordinal].transfer(arrays[ordinal]) for ordinal in written])

    def _run(self, plan: _Plan, operands: Array) -> None:
        try:
            lane = self._idle_lanes.pop()
        except IndexError:
            lane = _Lane(self._logical, self._table_bytes)
        statuses = lane.staging.bytes[: self._status_bytes].view(np.uint32)
        statuses[:] = 0
        lane.staging.bytes[self._status_bytes :] = operands.view(np.uint8)
        self._logical.wait(self._recording(lane, plan.tasks).submit())
        faults = [(command, int(statuses[1 + command])) for command in np.flatnonzero(statuses[1:])[:1].tolist()]
        self._idle_lanes.append(lane)  # not after an interrupt, when the device may still be using it
        if faults:
            raise self._on_fault(*faults[0])

    def _recording(self, lane: _Lane, tasks: tuple[int, ...]) -> Recording:
        recording = lane.recordings.pop(tasks, None)
        if recording is None:
            is_full = len(lane.recordings) >= REMEMBERED_SHAPES
            recording = lane.recordings.popitem(last=False)[1] if is_full else lane.pool.new_recording()
            recording.begin()
            recording.copy(lane.staging, lane.table, [(0, 0, self._table_bytes)])
            recording.barrier(BETWEEN_ANY)
            self._record_commands(recording, lane.table.address, tasks)
            recording.barrier(BETWEEN_ANY)
            recording.copy(lane.table, lane.staging, [(0, 0, self._status_bytes)])
            recording.barrier(BEFORE_HOST)
            recording.end()
        lane.recordings[tasks] = recording
        return recording

    def _record_commands(self, recording: Recording, table: int, tasks: Sequence[int]) -> None:
        commands = [command for command, count in enumerate(tasks) if count]
        barriers = barriers_before(self._footprints[command] for command in commands)
        most = self._logical.physical.limits.workgroups
        for command, must_wait in zip(commands, barriers, strict=True):
            pipeline = self._kernels[command].pipeline
            operands, status = table + self._status_bytes + 8 * (self._firsts[command] + 1), table + 4 * (1 + command)
            if must_wait:
                recording.barrier(BETWEEN_KERNELS)
            for first in range(0, tasks[command], most):
                launch = spirv.LAUNCH.pack(operands, status, first, table)
                recording.dispatch(pipeline, self._pipelines.layout, launch, min(most, tasks[command] - first))


class _Planner:
    def __init__(self, bound: BoundList, largest_piece: int) -> None:
        stored = bound.stored
        space, ordinal, size, offset = (stored.operands[field] for field in ("space", "ordinal", "size", "offset"))
        self._sizes = bound.sizes
        self._arena = stored.arena
        self._firsts = stored.commands["first_operand"]
        self._size_indices = size + 1  # the computed sizes follow a zero
        self._offsets = offset.copy()
        is_constant = space == Space.CONSTANT.value
        self._offsets[is_constant] += bound.constants[ordinal[is_constant]]
        self._bases = np.where(space == Space.ARGUMENT.value, 1 + ordinal, 0)
        self._in_arena = space == Space.ARENA.value
        self._first_piece = 1 + bound.tensor_count
        self._largest_piece = largest_piece

    def plan(self, *integers: int) -> _Plan:
        values = (0, *self._sizes(1, *integers))
        try:
            words = np.array(values, np.int64)[self._size_indices] + self._offsets
        except OverflowError:
            raise RunError("a size does not fit in 64 bits", fix=SMALLER_INPUTS) from None
        starts = words[self._in_arena]
        cuts = cut_arena(starts, values[1 + self._arena[0]] + self._arena[1], self._largest_piece)
        pieces = np.searchsorted(cuts[:-1], starts, "right") - 1
        words[self._in_arena] -= cuts[pieces]
        bases = self._bases.copy()
        bases[self._in_arena] = self._first_piece + pieces
        tasks = tuple(words[self._firsts].clip(0).tolist())
        return _Plan(words, bases, tuple(np.diff(cuts).tolist()), tasks)


def cut_arena(starts: Array, size: int, largest: int) -> Array:
    """Where each piece begins, and then `size`. A piece is larger than `largest` only if one temporary is."""
    cuts, previous = [0], 0
    for start in [*np.unique(starts).tolist(), size] if size > largest else ():
        if start - cuts[-1] > largest and previous > cuts[-1]:
            cuts.append(previous)
        previous = start
    return np.array([*cuts, size] if len(starts) else cuts, np.int64)


def _footprint(entry: spirv.ShaderEntry, operands: Sequence[tuple[int, ...]]) -> Footprint:
    """An argument's key is its ordinal. Constants are never written, and have none."""
    keys: dict[str, set[Hashable]] = {spirv.NUMBER: set(), spirv.READ: set(), spirv.WRITE: set()}
    for access, (space, ordinal, size, offset) in zip(entry.access, operands, strict=True):
        if space == Space.ARGUMENT:
            keys[access].add(ordinal)
        elif space == Space.ARENA:
            keys[access].add((size, offset))
    return Footprint(frozenset(keys[spirv.READ]), frozenset(keys[spirv.WRITE]))
