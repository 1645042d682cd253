"""Measures castiron beside IREE on one Vulkan device, and prints a Markdown table.

Each call takes arrays of the host and gives arrays of the host. castiron compiles each model once, with its sizes
left open. IREE gets each workload's sizes as constants, which it is best at.
"""

import argparse
import contextlib
import importlib.metadata
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks import iree_tools
from benchmarks.catalogue import find_workload
from benchmarks.measure import ROUND_SECONDS, error
from benchmarks.workloads import Inputs, models_folder
from castiron.cli.timing import time_calls

Run = Callable[[Inputs], list[np.ndarray]]
DEFAULT_WORKLOADS = ["minilm-1x16", "minilm-1x128", "resnet50-1"]
SOFTWARE_WARNING = (
    "This device is a CPU that plays a GPU. Neither engine is tuned for it, and no GPU will behave alike."
)


@dataclass(frozen=True)
class Job:
    source: Path
    inputs: Inputs
    folder: Path
    device: int
    iree_target: str | None


def open_castiron(job: Job) -> Run:
    import castiron

    path = job.folder / f"{job.source.stem}.iron"
    if not path.exists():
        castiron.compile(job.source, path, target="vulkan")
    model = castiron.load(path, device=f"vulkan:{job.device}")
    return lambda inputs: list(model.run(inputs).values())


def open_iree(job: Job) -> Run:
    from iree import runtime

    fixed = job.folder / "fixed.onnx"
    names, import_flags = iree_tools.fix_sizes(job.source, job.inputs, fixed)
    target = [f"--iree-vulkan-target={job.iree_target}"] if job.iree_target else []
    compiled = iree_tools.compile_model(fixed, import_flags, ["--iree-hal-target-device=vulkan", *target])

    driver = runtime.get_driver("vulkan")
    device = driver.create_device(driver.query_available_devices()[job.device])
    config = runtime.Config(device=device)
    module = runtime.load_vm_module(runtime.VmModule.mmap(config.vm_instance, str(compiled)), config)
    function = module[next(name for name in module.vm_module.function_names if not name.endswith(("$async", "__init")))]

    def to_host(array: runtime.DeviceArray) -> np.ndarray:
        """Its own `to_host` imports an unaligned array, which a driver that can import memory refuses."""
        source, kinds, uses = array._buffer_view.get_buffer(), runtime.MemoryType, runtime.BufferUsage
        staging = device.allocator.allocate_buffer(
            kinds.HOST_LOCAL | kinds.DEVICE_VISIBLE, uses.TRANSFER_TARGET | uses.MAPPING_SCOPED, source.byte_length()
        )
        done = runtime.HalFence.create_at(device.create_semaphore(0), 1)
        device.queue_copy(source, staging, wait_semaphores=[], signal_semaphores=done)
        done.wait()
        return staging.map().asarray(array.shape, array.dtype).copy()

    def run(inputs: Inputs) -> list[np.ndarray]:
        results = function(*(inputs[name] for name in names))
        return [to_host(each) for each in (results if isinstance(results, tuple | list) else [results])]

    return run


ENGINES = {"castiron": open_castiron, "IREE": open_iree}
_opened: list[tuple[Run, Inputs]] = []  # in an engine's own process


def _start(engine: str, job: Job) -> list[np.ndarray]:
    run = ENGINES[engine](job)
    _opened.append((run, job.inputs))
    return [np.array(each) for each in run(job.inputs)]


def _take_turn() -> float:
    ((run, inputs),) = _opened
    return float(np.median(time_calls(lambda: run(inputs), ROUND_SECONDS)))


@dataclass
class Outcome:
    times: list[float] = field(default_factory=list)
    error: float = 0.0
    failure: str = ""


def measure(job: Job, rounds: int) -> dict[str, Outcome]:
    """The engines take turns, each in a process of its own, so that one's crash is a result like any other."""
    import onnxruntime

    expected = onnxruntime.InferenceSession(job.source, providers=["CPUExecutionProvider"]).run(None, job.inputs)
    outcomes = {engine: Outcome() for engine in ENGINES}
    with contextlib.ExitStack() as stack:
        workers = {}
        for engine, outcome in outcomes.items():
            worker = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            try:
                outcome.error = error(worker.submit(_start, engine, job).result(), expected)
                workers[engine] = worker
            except Exception as failure:
                outcome.failure = str(failure).partition("\n")[0][:200] or type(failure).__name__
        for turn in range(rounds):
            for engine in list(workers)[:: -1 if turn % 2 else 1]:
                outcomes[engine].times.append(workers[engine].submit(_take_turn).result())
    return outcomes


def table(results: dict[str, dict[str, Outcome]]) -> str:
    rows = [["Workload", *ENGINES, "IREE / castiron", *(f"Error, {engine}" for engine in ENGINES)]]
    rows.append(["---"] + ["---:"] * (len(rows[0]) - 1))
    notes = []
    for name, outcomes in results.items():
        ours, theirs = outcomes.values()
        ratios = [b / a for a, b in zip(ours.times, theirs.times, strict=False)]
        times = [
            "fails" if each.failure else f"{statistics.median(each.times) * 1e3:,.0f} ms" for each in (ours, theirs)
        ]
        errors = ["" if each.failure else f"{each.error:.1e}" for each in (ours, theirs)]
        rows.append([name, *times, f"{statistics.median(ratios):.2f}" if ratios else "", *errors])
        notes += [f"- {engine} on {name}: {each.failure}" for engine, each in outcomes.items() if each.failure]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *notes]).rstrip()


def main() -> None:
    from castiron.runtime.vulkan.physical import choose

    parser = argparse.ArgumentParser(prog="python -m benchmarks.vulkan", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=DEFAULT_WORKLOADS, help="as for `python -m benchmarks`; default: %(default)s")
    add("--device", type=int, help="its number in `castiron devices`; by default castiron's choice")
    add("--iree-target", help="for --iree-vulkan-target, such as ampere or rdna3; IREE needs it to do its best")
    add("--rounds", type=int, default=5, help="turns of each engine")
    add("--models", type=Path, default=models_folder(), help="default: %(default)s ($CASTIRON_MODELS)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        workloads = {name: find_workload(name) for name in arguments.workloads}
    except ValueError as mistake:
        parser.error(str(mistake))

    device, results = choose(arguments.device), {}
    with tempfile.TemporaryDirectory() as folder:
        for name, workload in workloads.items():
            print(f"measuring {name}", file=sys.stderr)
            source = arguments.models.absolute() / f"{workload.model}.onnx"
            job = Job(source, workload.inputs, Path(folder), device.number, arguments.iree_target)
            results[name] = measure(job, arguments.rounds)
    print(f"{device.name}, {device.driver}; IREE {importlib.metadata.version('iree-base-compiler')}.")
    print("Errors are from ONNX Runtime's outputs on the CPU.", *[SOFTWARE_WARNING] * (device.kind == "cpu"))
    print(f"\n{table(results)}")
    if any(outcomes["castiron"].failure for outcomes in results.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
