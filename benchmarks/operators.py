"""Times each operator alone in a model, beside ONNX Runtime, and prints a Markdown table."""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import castiron
from benchmarks.operator_cases import CASES

TURNS = 3
PAUSE = 0.1  # seconds, in which the other engine's workers stop spinning
TOLERANCE = 1e-3  # of the largest magnitude, which leaves room for float16 and for ONNX Runtime's own approximations


def make_symbolic(model):
    """Leaves every size of the fed inputs open, but for the smallest, such as a pixel's colours."""
    for value in model.graph.input:
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_value > 4:
                dimension.dim_param = f"size_{dimension.dim_value}"


def peer_session(model, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def agree(ours, theirs):
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    if ours.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    return np.allclose(ours, theirs, rtol=0, atol=TOLERANCE * np.abs(theirs).max(initial=0))


def shortest_times(calls, seconds, pause):
    """The calls take turns, so that a machine that drifts treats them alike."""
    shortest = [float("inf")] * len(calls)
    for _ in range(TURNS):
        for position, call in enumerate(calls):
            time.sleep(pause)
            now = time.perf_counter()
            end = now + seconds / TURNS
            while now < end:
                call()
                before, now = now, time.perf_counter()
                shortest[position] = min(shortest[position], now - before)
    return shortest


def measure(path, model, feeds, threads, seconds):
    """Our time, ONNX Runtime's, and whether the results agree."""
    session = peer_session(model, threads)
    with castiron.load(path, threads=threads) as compiled:
        agrees = all(map(agree, compiled.run(feeds).values(), session.run(None, feeds)))
        calls = [lambda: compiled.run(feeds), lambda: session.run(None, feeds)]
        return *shortest_times(calls, seconds, PAUSE if threads > 1 else 0), agrees


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="a regular expression for the names, such as 'Pool|TopK'"
    )
    parser.add_argument("--symbolic", action="store_true", help="compile for inputs of any size")
    parser.add_argument("--threads", type=int, default=1, help="for each engine")
    parser.add_argument("--seconds", type=float, default=0.15, help="for each engine and case")
    arguments = parser.parse_args(argv)
    names = [name for name in CASES if re.search(arguments.pattern, name)]
    if not names:
        parser.error(f"no case matches {arguments.pattern!r}; the cases are {', '.join(CASES)}")
    speeds, differing = {}, []
    print("| Case | castiron, µs | ONNX Runtime, µs | Speed |\n| --- | ---: | ---: | ---: |")
    for name in names:
        model, feeds = CASES[name]()
        if arguments.symbolic:
            make_symbolic(model)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.iron")
            castiron.compile(model, path, target="host")
            ours, theirs, agrees = measure(path, model, feeds, arguments.threads, arguments.seconds)
        speeds[name] = theirs / ours
        differing += [] if agrees else [name]
        print(f"| {name} | {ours * 1e6:,.1f} | {theirs * 1e6:,.1f} | {speeds[name]:.2f} |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(speeds.values()):.2f}")
    for limit in (1, 0.5):
        print(f"Under {limit}: {', '.join(name for name in names if speeds[name] < limit) or 'none'}")
    if differing:
        sys.exit(f"The results differ from ONNX Runtime's: {', '.join(differing)}")


if __name__ == "__main__":
    main()
