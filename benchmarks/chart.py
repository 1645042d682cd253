"""The README's chart."""

import math
from collections.abc import Callable
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.engines import ENGINES, PEERS
from benchmarks.measure import Speed, Start

_COLOURS = dict(zip(ENGINES, ("#c8501e", "#f0a030", "#f5d58c", "#5b6b7c", "#b4bec8"), strict=True))
_SMALLEST_ERROR = 1e-8  # where the logarithmic bars begin
_STYLE = {
    "font.size": 9,
    "svg.hashsalt": "castiron",  # so that the same figures give the same file
    **{f"axes.spines.{side}": False for side in ("top", "right", "bottom")},
}


def draw(path: Path, caption: str, reference: str, speeds: dict[str, Speed], starts: dict[str, Start]) -> None:
    panels = []
    if speeds:
        panels.append(
            ("Speed over the faster peer\n(more is better)", "{:.2f}", map(_relative, speeds.values()), float)
        )
        errors = (speed.errors for speed in speeds.values())
        panels.append((f"Error from {reference}\n(logarithmic; less is better)", "{:.0e}", errors, _decades))
    if starts:
        times = (_scaled(start.seconds, 1e3) for start in starts.values())
        memory = (_scaled(start.private_bytes, 1e-6) for start in starts.values())
        panels.append(("Start-up, ms\n(less is better)", "{:.0f}", times, float))
        panels.append(("Private memory, MB\n(less is better)", "{:.0f}", memory, float))
    results = speeds or starts
    names, engines = list(results), list(next(iter(results.values())).seconds)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 1.3 + 0.16 * len(engines) * len(names)), layout="constrained")
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, form, values, length) in zip(row, panels, strict=True):
            _bars(axes, engines, form, list(values), length)
            axes.set_title(title, loc="left", fontsize=10)
        row[0].set_yticks(range(len(names)), names)
        row[0].set_ylim(len(names) - 0.5, -0.5)
        legend = row[0].get_legend_handles_labels()
        figure.legend(*legend, loc="outside upper center", ncols=len(engines), frameon=False)
        figure.supxlabel(caption, fontsize=8, color="#555555")
        figure.savefig(path, metadata={"Date": None})


def _relative(speed: Speed) -> dict[str, float]:
    fastest = min(speed.seconds[peer] for peer in PEERS)
    return {peer: fastest / speed.seconds[peer] for peer in PEERS} | {key: speed.ratio(key) for key in speed.ratios}


def _scaled(values: dict[str, float], scale: float) -> dict[str, float]:
    return {engine: value * scale for engine, value in values.items()}


def _decades(error: float) -> float:
    return math.log10(max(error / _SMALLEST_ERROR, 1))


def _bars(
    axes: Axes, engines: list[str], form: str, values: list[dict[str, float]], length: Callable[[float], float]
) -> None:
    height = 0.8 / len(engines)
    for position, engine in enumerate(engines):
        if engine not in values[0]:
            continue  # the reference has no error of its own
        places = np.arange(len(values)) - 0.4 + (position + 0.5) * height
        figures = [each[engine] for each in values]
        bars = axes.barh(places, [*map(length, figures)], height, color=_COLOURS[engine], label=ENGINES[engine].title)
        axes.bar_label(bars, [*map(form.format, figures)], padding=2, fontsize=8)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.margins(x=0.25)
