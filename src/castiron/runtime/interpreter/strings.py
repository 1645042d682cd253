"""The builtins for strings and maps. Only a module that imports one of them brings this file in.

Inside a call, a string is its number in a table, so that kernels can move and compare strings. The table starts with
the model's own strings, and equal strings have equal numbers.
"""

import itertools
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Final

import numpy as np

from castiron.errors import RunError
from castiron.format.signatures import BUILTIN_PREFIX
from castiron.format.tables import Array
from castiron.runtime.interpreter.builtins import map_values

_SPACES: Final = " \t\n\v\f\r"
_MARKS: Final = ("\x02", "\x03")  # the start and the end of a text
_INTEGER: Final = re.compile(r"\s*[-+]?\d+", re.ASCII)
_REAL: Final = re.compile(
    r"\s*[-+]?(?:(0x(?:[\da-f]+\.?[\da-f]*|\.[\da-f]+)(?:p[-+]?\d+)?)|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)",
    re.ASCII | re.IGNORECASE,
)
_SPELLINGS: Final = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


class _Constants:
    """A model's own strings, decoded once."""

    def __init__(self, text: Array, ends: Array) -> None:
        data, self.ends = text.tobytes(), weakref.ref(ends)
        self.strings = [data[start:end].decode() for start, end in itertools.pairwise([0, *ends.tolist()])]
        self.array = np.array(self.strings, object)
        self.numbers = {string: number for number, string in enumerate(self.strings)}


_decoded: Final[dict[int, _Constants]] = {}  # by the identity of their text, for as long as that lives


class StringTable:
    __slots__ = ("_added", "_constants", "_numbers")

    def __init__(self, constants: _Constants) -> None:
        self._constants = constants
        self._added: list[str] = []
        self._numbers: dict[str, int] = {}

    def number(self, strings: list[str]) -> Array:
        known, numbers, first = self._constants.numbers, self._numbers, len(self._constants.strings)
        for string in dict.fromkeys(strings):
            if string not in numbers:
                numbers[string] = known.get(string, first + len(self._added))
                if string not in known:
                    self._added.append(string)
        return np.fromiter(map(numbers.__getitem__, strings), np.uint32, len(strings))

    def pick(self, numbers: Array) -> Array:
        """An array of objects, of the same shape."""
        numbers, known = np.asarray(numbers), self._constants.strings
        if not self._added:
            return self._constants.array.take(numbers.ravel()).reshape(numbers.shape)
        first, added = len(known), self._added
        strings = [known[each] if each < first else added[each - first] for each in numbers.ravel().tolist()]
        return np.array(strings, object).reshape(numbers.shape)

    def listed(self, numbers: Array) -> list[str]:
        return list(self.pick(numbers).flat)


def string_table(text: Array, ends: Array) -> StringTable:
    constants = _decoded.get(id(text))
    if constants is None or constants.ends() is not ends:
        constants = _decoded[id(text)] = _Constants(text, ends)
        weakref.finalize(text, _decoded.pop, id(text), None)
    return StringTable(constants)


def number_strings(table: StringTable, value: Any) -> Any:
    """As in ONNX Runtime, any other object stands for what it prints as. So a gap in a pandas column is "nan"."""

    def numbered(array: Any) -> Array | None:
        if array is None:
            return None
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "OUT":
            raise RunError(f"expected an array of strings, not {getattr(array, 'dtype', type(array).__name__)}")
        return table.number(list(map(str, array.ravel().tolist()))).reshape(array.shape)

    return map_values(numbered, value)


def pick_strings(table: StringTable, value: Any) -> Any:
    return map_values(lambda numbers: None if numbers is None else table.pick(numbers), value)


def _real(string: str) -> float | None:
    match = _REAL.match(string)
    return None if match is None else float.fromhex(match[0]) if match[1] else float(match[0])


def _integer(string: str) -> int | None:
    match = _INTEGER.match(string)
    return None if match is None else int(match[0])


def parse_strings(table: StringTable, numbers: Array, dtype: Any) -> Array:
    """Like C's strtod and strtoll, it reads as much of each string as makes a number."""
    strings = table.listed(numbers)
    values = list(map(_real if dtype.kind == "f" else _integer, strings))
    if None in values:
        raise RunError(f"the string {strings[values.index(None)][:80]!r} is not a number", fix="check the input")
    return np.array(values, dtype).reshape(numbers.shape)


def format_numbers(table: StringTable, values: Array, template: str) -> Array:
    texts = [template % each for each in np.asarray(values).ravel().tolist()]
    return table.number([_SPELLINGS.get(each, each) for each in texts]).reshape(values.shape)


def concatenate_strings(table: StringTable, first: Array, second: Array) -> Array:
    pairs = zip(table.listed(first), table.listed(second), strict=True)
    return table.number([a + b for a, b in pairs]).reshape(first.shape)


def _padded(table: StringTable, strings: list[str], counts: Array, padding: str) -> Array:
    """A row for each count, with so many of the strings."""
    rows = np.full((len(counts), counts.max(initial=0)), table.number([padding])[0], np.uint32)
    rows[np.arange(rows.shape[1]) < counts[:, None]] = table.number(strings)
    return rows


def split_strings(table: StringTable, numbers: Array, delimiter: str, most_splits: int) -> tuple[Array, Array]:
    def split(string: str) -> list[str]:
        if delimiter:
            return string.split(delimiter, most_splits) if string else []
        string = string.strip(_SPACES)
        return [part.decode() for part in string.encode().split(None, most_splits)]  # bytes know only ASCII's spaces

    parts = list(map(split, table.listed(numbers)))
    counts = np.array(list(map(len, parts)), np.int64)
    return _padded(table, list(itertools.chain.from_iterable(parts)), counts, ""), counts


def encode_strings(table: StringTable, numbers: Array, dtype: Any) -> tuple[Array, Array]:
    """All their code points as int32, or their UTF-8 as uint8, and where each string starts and the last ends."""
    strings = table.listed(numbers)
    try:
        encoded = [each.encode("utf-8" if dtype.itemsize == 1 else "utf-32-le") for each in strings]
    except UnicodeEncodeError as error:
        raise RunError(f"a string is not valid Unicode: {error.reason}", fix="check how it was decoded") from None
    bounds = np.array([0, *itertools.accumulate(map(len, encoded))], np.int64) // dtype.itemsize
    return np.frombuffer(bytearray().join(encoded), dtype), bounds


def cut_strings(table: StringTable, numbers: Array, lengths: Array, padding: str, has_marks: int) -> Array:
    """`lengths` has, for each of their characters, that of the token which starts there, or 0."""
    strings, lengths = table.listed(numbers), np.asarray(lengths)
    whole, starts = "".join(strings), np.flatnonzero(lengths)
    spans = zip(starts.tolist(), (starts + lengths[starts]).tolist(), strict=True)
    tokens = [whole[start:end] for start, end in spans]
    bounds = np.searchsorted(starts, [0, *itertools.accumulate(map(len, strings))])
    if not (has_marks and tokens):
        return _padded(table, tokens, np.diff(bounds), padding)
    marked = ([_MARKS[0], *tokens[start:end], _MARKS[1]] for start, end in itertools.pairwise(bounds.tolist()))
    return _padded(table, list(itertools.chain.from_iterable(marked)), np.diff(bounds) + 2, padding)


class _CaseTable(dict[int, str]):
    """One character for another, as in C's towlower. Python's own methods make "SS" of "ß", and look at neighbours."""

    def __init__(self, is_upper: bool, alphabet: str) -> None:
        turkic = {ord("i"): "İ"} if is_upper else {ord("I"): "\N{LATIN SMALL LETTER DOTLESS I}"}
        super().__init__(turkic if alphabet == "turkic" else {})
        self._is_upper, self._last = is_upper, 0x7F if alphabet == "ascii" else 0x10FFFF

    def __missing__(self, code: int) -> str:
        letter = chr(code)
        forms = (letter.upper(), letter.title()) if self._is_upper else (letter.lower()[0],)
        self[code] = next((form for form in forms if len(form) == 1 and code <= self._last), letter)
        return self[code]


@cache
def _case_changer(action: str, alphabet: str) -> Callable[[str], str]:
    table, plain = _CaseTable(action == "UPPER", alphabet), str.upper if action == "UPPER" else str.lower
    return lambda string: plain(string) if string.isascii() and alphabet != "turkic" else string.translate(table)


def change_case(table: StringTable, numbers: Array, action: str, alphabet: str) -> Array:
    return table.number(list(map(_case_changer(action, alphabet), table.listed(numbers)))).reshape(numbers.shape)


def drop_strings(table: StringTable, numbers: Array, keys: Array, unwanted: Array) -> Array:
    """Those of a vector whose keys are not unwanted, or else one empty string."""
    kept = np.asarray(numbers)[~np.isin(np.asarray(keys), np.asarray(unwanted))]
    return kept if kept.size else table.number([""])


def _column(mapping: Mapping[Any, Any], which: int) -> list[Any]:
    """Its keys or its values, in the order of the keys."""
    return [item[which] for item in sorted(mapping.items())]


def map_numbers(mapping: Mapping[Any, Any], which: int, dtype: Any) -> Array:
    return np.array(_column(mapping, which), dtype)


def map_strings(table: StringTable, mapping: Mapping[Any, Any], which: int) -> Array:
    return table.number(_column(mapping, which))


def zip_maps(keys: Sequence[object], rows: Array) -> list[dict[object, float]]:
    rows = np.asarray(rows)
    if len(rows) < len(keys):
        return [dict(zip(keys, row, strict=True)) for row in rows.tolist()]
    # Filling in one key after another is three times as fast, where there are many rows.
    first, *others = zip(keys, rows.T.tolist(), strict=True)
    key, column = first
    maps = [{key: value} for value in column]
    for key, column in others:
        for mapping, value in zip(maps, column, strict=True):
            mapping[key] = value
    return maps


_FUNCTIONS: Final[tuple[Callable[..., Any], ...]] = (
    change_case,
    concatenate_strings,
    cut_strings,
    drop_strings,
    encode_strings,
    format_numbers,
    map_numbers,
    map_strings,
    number_strings,
    parse_strings,
    pick_strings,
    split_strings,
    string_table,
    zip_maps,
)
IMPLEMENTATIONS: Final = {BUILTIN_PREFIX + function.__name__: function for function in _FUNCTIONS}
