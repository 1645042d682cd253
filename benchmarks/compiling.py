"""The time to compile for this CPU, beside IREE's. Each starts new processes, and goes from ONNX to its own file.

With --against, it is the time of a compile without options instead, beside that of another checkout of castiron.
"""

import argparse
import importlib.metadata
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

from benchmarks import iree_tools
from benchmarks.catalogue import find_workload
from benchmarks.workloads import models_folder

ROUNDS = 3
PAIRS = {"minilm": "minilm-1x128", "resnet50": "resnet50-1", "smollm": "minilm-1x128"}  # our model, and IREE's workload
DEFAULT_MODELS = ("minilm", "resnet50", "yolov8n", "efficientnet_b0")
IREE_TARGET = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]


def compile_ours(source: Path, path: Path) -> None:
    program = "import sys, castiron; castiron.compile(*sys.argv[1:], target='host')"
    subprocess.run([sys.executable, "-c", program, source, path], check=True)


def report(model: str, name: str, folder: Path) -> str:
    workload, fixed = find_workload(name), folder / "fixed.onnx"
    _, import_flags = iree_tools.fix_sizes(models_folder() / f"{workload.model}.onnx", workload.inputs, fixed)
    compilers = (
        partial(compile_ours, models_folder() / f"{model}.onnx", folder / "model.iron"),
        partial(iree_tools.compile_model, fixed, import_flags, IREE_TARGET),
    )
    rounds = [[timeit.timeit(each, number=1) for each in compilers] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return f"| {model} | {ours:.1f} | {theirs:.1f} ({name}) | {statistics.median(a / b for a, b in rounds):.2f} |"


def report_default(model: str, other: Path, folder: Path) -> str:
    program = "import sys, castiron; castiron.compile(*sys.argv[1:])"
    command = [sys.executable, "-c", program, str(models_folder() / f"{model}.onnx"), str(folder / "model.iron")]
    checkouts = (Path(__file__).parents[1], other)
    compilers = [
        partial(subprocess.run, command, env={**os.environ, "PYTHONPATH": str(each / "src")}, check=True)
        for each in checkouts
    ]
    rounds = [[timeit.timeit(each, number=1) for each in compilers] for _ in range(ROUNDS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return f"| {model} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |"


def compare_with_checkout(other: Path) -> None:
    print("| Model | This checkout, s | The other, s | Share |\n| --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        for model in DEFAULT_MODELS:
            print(report_default(model, other, Path(folder)), flush=True)


def compare_with_iree() -> None:
    print(f"IREE {importlib.metadata.version('iree-base-compiler')}.\n")
    print("| Model | castiron, s | IREE, s | Share of IREE's |\n| --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        for model, name in PAIRS.items():
            print(report(model, name, Path(folder)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="such as a git worktree of a release")
    other = parser.parse_args().against
    if other is None:
        compare_with_iree()
    elif (other / "src" / "castiron").is_dir():
        compare_with_checkout(other.absolute())
    else:
        parser.error(f"{other} has no src/castiron")


if __name__ == "__main__":
    main()
