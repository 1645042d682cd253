"""The timings behind docs/deployment.md: too many threads, a forked child, and an idle process.

python -m benchmarks.services [WORKLOAD]
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import castiron
from benchmarks.catalogue import find_workload
from benchmarks.measure import REST_SECONDS
from benchmarks.workloads import models_folder
from castiron.cli.timing import time_calls

ROUNDS, CALLS = 7, 15


def median_call(model, inputs) -> float:
    time.sleep(REST_SECONDS)
    return statistics.median(time_calls(lambda: model.run(inputs), at_least=CALLS))


def median_call_in_child(model, inputs) -> float:
    context = multiprocessing.get_context("fork")
    seconds = context.Value("d")
    child = context.Process(target=lambda: setattr(seconds, "value", median_call(model, inputs)))
    child.start()
    child.join()
    assert child.exitcode == 0
    return seconds.value


def main(name: str = "minilm-1x128") -> None:
    workload = find_workload(name)
    inputs = workload.inputs
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.iron")
        castiron.compile(models_folder() / f"{workload.model}.onnx", path, target="host")
        usual = castiron.load(path)
        crowded = [castiron.load(path, threads=factor * usual.threads) for factor in (2, 8)]

    situations = {f"{model.threads} threads": (median_call, model) for model in crowded}
    situations["in a forked child"] = (median_call_in_child, usual)
    print(f"| {name} | Time over that on {usual.threads} threads |\n| --- | ---: |")
    for title, (measure, model) in situations.items():
        ratios = [measure(model, inputs) / median_call(usual, inputs) for _ in range(ROUNDS)]
        print(f"| {title} | {statistics.median(ratios):.2f} |")

    before = time.process_time()
    time.sleep(2)
    print(f"\nCPU time in the two idle seconds after a call: {(time.process_time() - before) * 1e3:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
