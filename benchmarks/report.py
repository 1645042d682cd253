"""The figures as Markdown tables."""

import importlib.metadata
import platform
import re
import statistics
from collections.abc import Iterable
from pathlib import Path

from benchmarks.catalogue import GROUPS
from benchmarks.engines import ENGINES, OURS, PEERS
from benchmarks.measure import Preparation, Speed, Start


def heading(threads: int) -> str:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    engines = ENGINES["default"], *PEERS.values()
    versions = ", ".join(f"{engine.title} {importlib.metadata.version(engine.package)}" for engine in engines)
    return f"{name[1] if name else platform.machine()}, {threads} thread{'s' * (threads != 1)}; {versions}."


def speed_table(results: dict[str, Speed], reference: str) -> str:
    rows = {name: _speed_cells(speed) for name, speed in results.items()}
    note = f"Speed is the faster peer's time over ours. Errors are measured from {reference}."
    return f"{_table('Workload', rows)}\n\n{note}"


def _speed_cells(speed: Speed) -> dict[str, str]:
    cells = {f"{ENGINES[engine].title}, ms": _figure(seconds * 1e3) for engine, seconds in speed.seconds.items()}
    for precision, ratios in speed.ratios.items():
        cells[f"Speed, {precision}"] = f"{speed.ratio(precision):.2f}"
        cells[f"Rounds, {precision}"] = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return cells | {f"Error, {ENGINES[engine].title}": f"{error:.1e}" for engine, error in speed.errors.items()}


def group_table(results: dict[str, Speed]) -> str:
    """It has a row for each group that was measured whole."""
    groups = {group: names for group, names in GROUPS.items() if set(names) <= set(results)}
    if set(results) not in map(set, groups.values()):
        groups["this run"] = list(results)
    rows = {group: {} for group in groups}
    for group, names in groups.items():
        for precision in results[names[0]].ratios:
            ratios = {name: results[name].ratio(precision) for name in names}
            slowest = min(ratios, key=ratios.get)
            rows[group][f"Geometric mean, {precision}"] = f"{statistics.geometric_mean(ratios.values()):.2f}"
            rows[group][f"Slowest, {precision}"] = f"{ratios[slowest]:.2f} ({slowest})"
    return _table("Speed of the group", rows)


def start_tables(results: dict[str, Start]) -> list[str]:
    return [
        _share_table("Start-up", "ms", 1e3, {name: start.seconds for name, start in results.items()}),
        _share_table("Private memory", "MB", 1e-6, {name: start.private_bytes for name, start in results.items()}),
    ]


def preparation_table(results: dict[str, Preparation]) -> str:
    rows = {
        name: {f"{ENGINES[engine].title}, s": f"{seconds:.1f}" for engine, seconds in each.seconds.items()}
        | {"ONNX model, MB": _figure(each.source_bytes / 1e6)}
        | {f"File over model, {key}": f"{size / each.source_bytes:.2f}" for key, size in each.file_bytes.items()}
        for name, each in results.items()
    }
    return _table("Compiling, once", rows)


def _share_table(subject: str, unit: str, scale: float, results: dict[str, dict[str, float]]) -> str:
    def cells(values: dict[str, float]) -> dict[str, str]:
        best = min(values[peer] for peer in PEERS)
        return {f"{ENGINES[engine].title}, {unit}": _figure(value * scale) for engine, value in values.items()} | {
            f"Share of the better peer's, {key}": f"{value / best:.2f}" for key, value in values.items() if key in OURS
        }

    return _table(subject, {name: cells(values) for name, values in results.items()})


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _table(subject: str, rows: dict[str, dict[str, str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    columns = list(next(iter(rows.values())))
    head = [line([subject, *columns]), line(["---", *["---:"] * len(columns)])]
    return "\n".join(head + [line([name, *cells.values()]) for name, cells in rows.items()])
