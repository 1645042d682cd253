"""Reports, for people and as JSON."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import click
import numpy as np
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from castiron.format.text import printable


def print_json(report: object) -> None:
    click.echo(json.dumps(_standard(report), indent=2, allow_nan=False))


def _standard(value: Any) -> Any:
    """JSON has no numbers for NaN and the infinities, so they become strings."""
    if isinstance(value, dict):
        return {key: _standard(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_standard(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A header that starts with > aligns its column to the right."""
    columns = (Column(h.lstrip(">"), justify="right" if h[:1] == ">" else "left", overflow="fold") for h in headers)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # a row stays on one line, for grep
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def element_of(array: np.ndarray[Any, Any]) -> str:
    return "string" if array.dtype.kind in "OU" else array.dtype.name


def type_of(array: np.ndarray[Any, Any]) -> str:
    return f"{element_of(array)}{list(array.shape)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{1 if seconds * scale >= 10 else 2}f} {unit}"


def amount_of_memory(size: int) -> str:
    for scale, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"
