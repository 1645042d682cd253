"""The method. A machine's speed drifts within minutes, so the engines take short turns and are compared by round."""

import contextlib
import fcntl
import importlib.metadata
import math
import os
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.engines import ENGINES, PEERS
from benchmarks.workloads import Inputs

REFERENCE = "onnxruntime"
ROUND_SECONDS = 0.15
REST_SECONDS = 0.08  # ONNX Runtime's threads go on spinning after a call


class EngineFailed(Exception):
    pass


@dataclass(frozen=True)
class Setup:
    source: Path
    folder: Path  # for castiron's files, which each run compiles anew
    peers_folder: Path  # for what the peers prepare, which later runs may use
    threads: int
    precisions: list[str]

    @property
    def engines(self) -> list[str]:
        return [*self.precisions, *PEERS]

    def prepared(self, engine: str) -> Path:
        if engine not in PEERS:
            return self.folder / engine
        model = f"{self.source.stem}-{self.source.stat().st_mtime_ns}"
        return self.peers_folder / f"{model}-{engine}-{importlib.metadata.version(engine)}-{self.threads}"

    @contextlib.contextmanager
    def worker(self, engine: str) -> Iterator[Callable]:
        folder = self.prepared(engine)
        folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "benchmarks.worker", engine, self.source, folder, str(self.threads)]
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
        # pip caches the peers' bytecode. Without the same for a checkout, each start would compile our source.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment, **pipes) as process:

            def ask(*request):
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                if not process.stdout.peek(1):
                    raise EngineFailed(f"{ENGINES[engine].title} failed on {self.source.name}: status {process.wait()}")
                return pickle.load(process.stdout)

            yield ask


@dataclass(frozen=True)
class Speed:
    seconds: dict[str, float]
    ratios: dict[str, list[float]]  # for each precision, the faster peer's time over ours in each round
    errors: dict[str, float]

    def ratio(self, precision: str) -> float:
        return statistics.median(self.ratios[precision])


@dataclass(frozen=True)
class Preparation:
    seconds: dict[str, float]
    source_bytes: int
    file_bytes: dict[str, int]  # for each precision


@dataclass(frozen=True)
class Start:
    seconds: dict[str, float]
    private_bytes: dict[str, float]


def prepare(setup: Setup, options: dict[str, str]) -> Preparation:
    """The options are castiron.compile's."""
    seconds = {}
    for precision in setup.precisions:
        with setup.worker(precision) as ask:
            seconds[precision] = ask("prepare", options)
    seconds |= {peer: _prepare_once(setup, peer) for peer in PEERS}
    os.sync()  # or writing the files out would take the cores during the rounds
    sources = setup.source.parent.glob(f"{setup.source.name}*")  # with its external data
    sizes = {precision: _total_size(setup.prepared(precision).iterdir()) for precision in setup.precisions}
    return Preparation(seconds, _total_size(sources), sizes)


def _prepare_once(setup: Setup, peer: str) -> float:
    """The time is written last, so a folder that has it is complete."""
    setup.prepared(peer).mkdir(parents=True, exist_ok=True)
    path = setup.prepared(peer) / "seconds"
    with path.open("a") as record:
        fcntl.flock(record, fcntl.LOCK_EX)  # another run may share the folder
        if not path.read_text():
            with setup.worker(peer) as ask:
                record.write(str(ask("prepare")))
    return float(path.read_text())


def measure_speed(setup: Setup, inputs: Inputs, rounds: int, exact: list[np.ndarray] | None) -> Speed:
    """Errors are measured from `exact`, or without that from ONNX Runtime's outputs."""
    with contextlib.ExitStack() as stack:
        workers = {engine: stack.enter_context(setup.worker(engine)) for engine in setup.engines}
        outputs = {}
        for engine, ask in workers.items():
            ask("start", inputs)
            outputs[engine] = ask("outputs")
        times = {engine: [] for engine in setup.engines}
        for turn in range(rounds):
            for engine in _rotated(setup.engines, turn):
                time.sleep(REST_SECONDS)
                times[engine].append(workers[engine]("time", ROUND_SECONDS))
    seconds = {engine: statistics.median(values) for engine, values in times.items()}
    theirs = np.array(times[min(PEERS, key=seconds.get)])
    ratios = {precision: (theirs / times[precision]).tolist() for precision in setup.precisions}
    checked = [engine for engine in setup.engines if exact or engine != REFERENCE]
    return Speed(seconds, ratios, {engine: error(outputs[engine], exact or outputs[REFERENCE]) for engine in checked})


def measure_start(setup: Setup, inputs: Inputs, starts: int) -> Start:
    """Each engine's first start is not counted: it brings the files into the page cache."""
    samples = {engine: [] for engine in setup.engines}
    for turn in range(1 + starts):
        for engine in _rotated(setup.engines, turn):
            with setup.worker(engine) as ask:
                samples[engine].append(ask("start", inputs))
    medians = {engine: np.median(values[1:], axis=0) for engine, values in samples.items()}
    return Start(*({engine: float(pair[column]) for engine, pair in medians.items()} for column in (0, 1)))


def error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest difference in any output, over that output's largest magnitude."""
    if len(outputs) != len(expected):
        return math.inf
    return float(np.max([_difference(*pair) for pair in zip(outputs, expected, strict=True)]))


def _difference(output: np.ndarray, expected: np.ndarray) -> float:
    if output.dtype.kind == "i" and output.ndim == expected.ndim == 2:
        # These rows name selected boxes, and a near tie may swap two. So this is the share that only one side has.
        ours, theirs = ({*map(tuple, rows.tolist())} for rows in (output, expected))
        return len(ours ^ theirs) / len(ours | theirs)
    return np.abs(output - expected).max() / np.abs(expected).max() if output.shape == expected.shape else math.inf


def _total_size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _rotated(names: list[str], turn: int) -> list[str]:
    return names[turn % len(names) :] + names[: turn % len(names)]
