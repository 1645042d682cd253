"""A variant's native code as the file stores it: ranges of flat tables, checked only when it is chosen."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from castiron.format.bytecode import Function
from castiron.format.signatures import ANY, INT, TENSOR, Signature
from castiron.format.tables import EXECUTABLE, Array, Pools, damaged, pick, records


class StoredCommandList(SimpleNamespace):
    sizes: int  # the bytecode function
    size_count: int  # how many sizes the operands need from it
    arena: tuple[int, int]  # a computed size or -1, and bytes to add
    commands: Array  # a part of the table of that name
    operands: Array


class StoredVariant:
    def __init__(self, tables: Mapping[str, Array], pools: Pools, row: SimpleNamespace) -> None:
        self.segment, self.scratch, self._lists = row.segment, row.scratch, row.command_lists
        self._tables = tables
        self._pools = pools
        self.target = pools.text(row.target)
        self.features = pools.texts(row.features)
        self.entry_points = self._rows("entry_points", row.first_entry, row.entry_count)

    def command_lists(self, functions: Sequence[Function]) -> dict[int, StoredCommandList]:
        """By the native function that each implements."""
        segment = pick(records(self._tables["segments"]), self.segment, "segment")
        if segment.kind != EXECUTABLE or self.scratch < 0 or not _within(self.entry_points["offset"], 0, segment.size):
            raise damaged(f"variant {self.target!r} does not fit its executable")
        rows = records(self._tables["command_lists"])
        lists = {}
        for index in self._pools.numbers(self._lists):
            row = pick(rows, index, "command list")
            lists[row.function] = self._command_list(row, functions)
        if lists.keys() != {index for index, function in enumerate(functions) if function.kind == "native"}:
            raise damaged(f"variant {self.target!r} does not have one command list for each native function")
        return lists

    def _command_list(self, row: SimpleNamespace, functions: Sequence[Function]) -> StoredCommandList:
        native, sizer = pick(functions, row.function, "function"), pick(functions, row.sizes, "function")
        commands = self._rows("commands", row.first_command, row.command_count)
        operands = self._rows("operands", row.first_operand, row.operand_count)
        entry, first, count = commands["entry"], commands["first_operand"], commands["operand_count"]
        space, ordinal, size = operands["space"], operands["ordinal"], operands["size"]
        parameters = native.signature.parameters
        ordinal_limits = np.array([1, parameters.count(TENSOR), len(self._tables["tensors"]), 1])  # by space
        if not (
            sizer.kind == "bytecode"
            and sizer.signature == Signature((INT,) * (1 + parameters.count(INT)), ANY)
            and _within(entry, 0, len(self.entry_points))
            and _within(first, 0, len(operands))
            and _within(count, 1, len(operands) + 1 - first)
            and _within(space, 0, len(ordinal_limits))
            and _within(ordinal, 0, ordinal_limits[space])
            and not space[first].any()
            and size.min(initial=row.arena_size) >= -1
        ):
            raise damaged(f"the command list of {native.name!r} for {self.target!r} is not well formed")
        size_count, arena = int(size.max(initial=row.arena_size)) + 1, (row.arena_size, row.arena_offset)
        return StoredCommandList(
            sizes=row.sizes, size_count=size_count, arena=arena, commands=commands, operands=operands
        )

    def _rows(self, table: str, first: int, count: int) -> Array:
        rows = self._tables[table]
        if min(first, count) < 0 or first + count > len(rows):
            raise damaged(f"variant {self.target!r} has {table.replace('_', ' ')} that do not exist")
        return rows[first : first + count]


def _within(values: Array, low: int, stop: "int | Array") -> bool:
    return bool(((values >= low) & (values < stop)).all())
