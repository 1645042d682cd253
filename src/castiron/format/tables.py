"""The metadata as flat tables. schema.fbs says what each field means."""

import struct
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Final, TypeAlias, TypeVar

import numpy as np

from castiron.errors import LoadError

Array: TypeAlias = np.ndarray[Any, Any]
_T = TypeVar("_T")

IDENTIFIER: Final = b"IRON"

_FIELDS: Final = {
    "versions": "major minor",
    "text": "",
    "text_ends": "",
    "numbers": "",
    "list_ends": "",
    "types": "name",
    "functions": "name kind parameters result rest convention parameter_names code_start code_size scalars references "
    "locations",
    "exports": "name function inputs outputs attributes",
    "ports": "name dtype shape containers initializer state",
    "globals": "name initial",
    "constants": "kind value",
    "tensors": "dtype shape segment offset size checksum source",
    "segments": "kind offset size checksum",
    "variants": "target features segment scratch first_entry entry_count command_lists",
    "entry_points": "name offset",
    "command_lists": "function sizes arena_size arena_offset first_command command_count first_operand operand_count",
    "commands": "entry first_operand operand_count source faults",
    "operands": "space ordinal size offset",
}
TABLES: Final = {
    name: np.dtype([(each, "<i8") for each in fields.split()] or ("u1" if name == "text" else "<i8"))
    for name, fields in _FIELDS.items()
}
"""The root table's vectors in the schema's order, with the type of a record. One without fields is a plain number."""

# Kinds of segment.
BYTECODE: Final = 0
EXECUTABLE: Final = 1
HOST_CONSTANTS: Final = 2
DEVICE_CONSTANTS: Final = 3
SCOPES: Final = {"host": HOST_CONSTANTS, "device": DEVICE_CONSTANTS}

FUNCTION_KINDS: Final = ("import", "bytecode", "native")
CONSTANT_KINDS: Final = ("none", "bool", "int", "float", "str", "dtype", "tensor", "tuple", "wide", "bytes")


DAMAGED: Final = "the file is damaged: "


def damaged(cause: str) -> LoadError:
    return LoadError(DAMAGED + cause, fix="copy or download it again, or compile the model again")


def pick(items: Sequence[_T], index: int, noun: str) -> _T:
    if not 0 <= index < len(items):
        raise damaged(f"there is no {noun} {index}")
    return items[index]


def table_of(name: str, rows: Sequence[Sequence[int]]) -> Array:
    return np.array(rows, "<i8").reshape(-1).view(TABLES[name])


def records(table: Array) -> list[SimpleNamespace]:
    """With Python's integers, which are quicker than numpy's and cannot overflow."""
    names = table.dtype.names
    return [SimpleNamespace(**dict(zip(names, row, strict=False))) for row in table.tolist()]


def read_tables(metadata: bytes) -> dict[str, Array]:
    """Importing flatbuffers would add a sixth to start-up, and its accessors take microseconds for each number."""

    def number(kind: str, position: int) -> int:
        if position < 0:
            raise ValueError("it points before its start")
        value: int = struct.unpack_from(kind, metadata, position)[0]
        return value

    tables = {}
    try:
        root = number("<I", 0)
        vtable = root - number("<i", root)
        fields = range(vtable + 4, vtable + number("<H", vtable), 2)
        for slot, (name, record) in enumerate(TABLES.items()):
            start = rows = 0
            if field := slot < len(fields) and number("<H", fields[slot]):
                vector = root + field + number("<I", root + field)
                start, rows = vector + 4, number("<I", vector)
            tables[name] = np.frombuffer(metadata, record, rows, start)
    except (struct.error, ValueError) as error:
        raise damaged("its metadata is not a well-formed FlatBuffer") from error
    return tables


class Pools:
    """The strings and the lists of integers that the tables refer to."""

    def __init__(self, tables: Mapping[str, Array]) -> None:
        self._text = tables["text"].tobytes()
        self._text_ends: list[int] = [0, *tables["text_ends"].tolist()]
        self._numbers = tables["numbers"]
        self._list_ends: list[int] = [0, *tables["list_ends"].tolist()]

    def text(self, index: int) -> str:
        if not 0 <= index < len(self._text_ends) - 1:
            raise damaged(f"there is no string {index}")
        return self._text[self._text_ends[index] : self._text_ends[index + 1]].decode(errors="replace")

    def numbers(self, index: int) -> list[int]:
        if not 0 <= index < len(self._list_ends) - 1:
            raise damaged(f"there is no list {index}")
        numbers: list[int] = self._numbers[self._list_ends[index] : self._list_ends[index + 1]].tolist()
        return numbers

    def texts(self, index: int) -> tuple[str, ...]:
        return tuple(map(self.text, self.numbers(index)))

    def pairs(self, index: int) -> list[tuple[str, str]]:
        texts = self.texts(index)
        return list(zip(texts[::2], texts[1::2], strict=False))
