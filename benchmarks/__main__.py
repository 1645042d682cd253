"""Measures castiron beside ONNX Runtime and OpenVINO, and prints Markdown tables."""

import argparse
import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from benchmarks import chart, measure, report
from benchmarks.catalogue import FORMS, GROUPS, TRIVIAL_MODEL, find_workload
from benchmarks.derived import RECIPES, model_path
from benchmarks.engines import OURS
from benchmarks.float64 import exact_outputs
from benchmarks.other_inputs import CALLS
from benchmarks.workloads import models_folder


@dataclass
class Results:
    preparations: dict[str, measure.Preparation] = field(default_factory=dict)
    speeds: dict[str, measure.Speed] = field(default_factory=dict)
    starts: dict[str, measure.Start] = field(default_factory=dict)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = f"groups ({', '.join(GROUPS)}), or any of {', '.join(FORMS)} with sizes for the capitals"
    choices += f"; {', '.join(RECIPES)} take their sources' sizes; {', '.join(CALLS)} take -sample"
    add = parser.add_argument
    add("workloads", nargs="*", default=["float"], help=f"{choices}; by default float")
    add("--rounds", type=int, default=7, help="turns of each engine for speed; 0 leaves speed out")
    add("--starts", type=int, default=3, help="new processes for start-up and memory; 0 leaves them out")
    add("--threads", type=int, default=2, help="for each engine, all on the same cores")
    add("--target", help="for castiron.compile; by default none is given, and `host` compiles sooner")
    add("--precision", action="append", choices=OURS, help="may be repeated; without it, both default and high")
    add("--keep", type=Path, metavar="FOLDER", help="keep what the peers prepare, for later runs on the same CPU")
    add("--float64", action="store_true", help="measure errors from a float64 run, which is slow; for float models")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the results too")
    add("--models", type=Path, default=models_folder(), help="default: %(default)s ($CASTIRON_MODELS)")
    arguments = parser.parse_args()
    try:
        names = [name for each in arguments.workloads for name in GROUPS.get(each, [each])]
        arguments.workloads = {name: find_workload(name) for name in names}
        for model in {workload.model for workload in arguments.workloads.values()} - {TRIVIAL_MODEL.graph.name}:
            model_path(model, arguments.models)
    except (ValueError, FileNotFoundError) as error:
        parser.error(str(error))
    arguments.precision = list(dict.fromkeys(arguments.precision or ["default", "high"]))
    return arguments


def measure_model(model: str, folder: Path, arguments: argparse.Namespace, results: Results) -> None:
    source, kept = arguments.models.absolute() / f"{model}.onnx", (arguments.keep or folder).absolute()
    if model == TRIVIAL_MODEL.graph.name:
        source, kept = folder / source.name, folder
        onnx.save(TRIVIAL_MODEL, source)
    setup = measure.Setup(source, folder, kept, arguments.threads, arguments.precision)
    print(f"compiling {model}", file=sys.stderr)
    options = {"target": arguments.target} if arguments.target else {}
    results.preparations[model] = measure.prepare(setup, options)
    for name, workload in arguments.workloads.items():
        if workload.model != model:
            continue
        print(f"measuring {name}", file=sys.stderr)
        if arguments.rounds:
            exact = exact_outputs(source, workload.inputs) if arguments.float64 else None
            results.speeds[name] = measure.measure_speed(setup, workload.inputs, arguments.rounds, exact)
        if arguments.starts:
            results.starts[name] = measure.measure_start(setup, workload.inputs, arguments.starts)


def main() -> None:
    arguments = parse_arguments()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    results, failures = Results(), []
    for model in dict.fromkeys(workload.model for workload in arguments.workloads.values()):
        with tempfile.TemporaryDirectory() as folder:
            try:
                measure_model(model, Path(folder), arguments, results)
            except measure.EngineFailed as failure:
                failures.append(str(failure))

    heading = report.heading(arguments.threads)
    reference = "a float64 run" if arguments.float64 else "ONNX Runtime"
    parts = [heading]
    parts += (
        [report.speed_table(results.speeds, reference), report.group_table(results.speeds)] if results.speeds else []
    )
    parts += report.start_tables(results.starts) if results.starts else []
    parts += [report.preparation_table(results.preparations)] if results.preparations else []
    print(*parts, sep="\n\n")
    if failures:
        sys.exit("\n".join(failures))
    if arguments.chart:
        chart.draw(arguments.chart, heading, reference, results.speeds, results.starts)


if __name__ == "__main__":
    main()
