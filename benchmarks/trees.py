"""Tree ensembles beside ONNX Runtime and tl2cgen, and the time to compile them."""

import argparse
import itertools
import math
import pickle
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import castiron
from benchmarks import tree_models
from benchmarks.workloads import models_folder
from castiron.cli.timing import time_calls

ROUNDS = 3
MOST_NODES_FOR_TL2CGEN = 100_000  # gcc takes minutes beyond that
CASES = ("10,000 rows, ms", "A new row each call, µs", "The same row, µs")


def prepared(name):
    """The stem of the model's files. Fitting takes a while, so they are kept."""
    stem = models_folder() / "trees" / name
    if not stem.with_suffix(".onnx").exists():
        stem.parent.mkdir(parents=True, exist_ok=True)
        estimator, rows = tree_models.fitted(name)
        stem.with_suffix(".pickle").write_bytes(pickle.dumps((estimator, rows)))
        onnx.save(tree_models.exported(estimator, rows), stem.with_suffix(".onnx"))
    return stem


def node_count(model):
    return sum(len(each.ints) for node in model.graph.node for each in node.attribute if each.name == "nodes_treeids")


def tl2cgen_engine(stem, estimator, threads):
    """It has no reader for CatBoost."""
    import tl2cgen
    import treelite

    read = {
        "lightgbm": lambda: treelite.frontend.from_lightgbm(estimator.booster_),
        "xgboost": lambda: treelite.frontend.from_xgboost(estimator.get_booster()),
        "sklearn": lambda: treelite.sklearn.import_model(estimator),
    }.get(type(estimator).__module__.partition(".")[0])
    if read is None:
        return None
    if not (library := stem.with_suffix(".so")).exists():
        tl2cgen.export_lib(read(), "gcc", library, {"parallel_comp": 8})
    predictor = tl2cgen.Predictor(library, nthread=threads)
    return lambda rows: predictor.predict(tl2cgen.DMatrix(rows))


def engines_for(name, threads, folder):
    """Each takes rows. Gives the rows too, once castiron has been seen to agree with ONNX Runtime on them."""
    stem = prepared(name)
    estimator, rows = pickle.loads(stem.with_suffix(".pickle").read_bytes())
    source = onnx.load(stem.with_suffix(".onnx"))
    castiron.compile(source, folder / f"{name}.iron", target="host")
    model, options = castiron.load(folder / f"{name}.iron", threads=threads), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session, key = onnxruntime.InferenceSession(stem.with_suffix(".onnx"), options), model.inputs[0].name
    ours, theirs = list(model.run({key: rows}).values())[-1], session.run(None, {key: rows})[-1]
    if isinstance(ours, list):
        ours, theirs = ([list(each.values()) for each in maps] for maps in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())
    engines = [lambda rows: model.run({key: rows}), lambda rows: session.run(None, {key: rows})]
    is_small = node_count(source) <= MOST_NODES_FOR_TL2CGEN
    return [*engines, tl2cgen_engine(stem, estimator, threads) if is_small else None], rows


def measure(engine, rows):
    """A repeated row lets the processor learn every branch of an engine that has them."""
    time.sleep(0.1)  # for the last engine's threads to stop spinning
    singles = itertools.cycle([rows[i : i + 1] for i in range(1000)])
    return (
        1e3 * min(time_calls(partial(engine, rows), 0.05, at_least=2)),
        1e6 * statistics.median(time_calls(lambda: engine(next(singles)), 0.05)),
        1e6 * statistics.median(time_calls(partial(engine, rows[:1]), 0.05)),
    )


def fastest(engines, rows):
    """For each case, each engine's best of several rounds, or NaN where there is no engine."""
    rounds = [[measure(each, rows) if each else [math.nan] * len(CASES) for each in engines] for _ in range(ROUNDS)]
    return np.min(rounds, 0).T


def print_speeds(names, threads, folder):
    print(f"castiron / ONNX Runtime {onnxruntime.__version__} / tl2cgen, with threads={threads}.\n")
    print(f"| Model | {' | '.join(CASES)} |\n| --- |{' ---: |' * len(CASES)}")
    leads = []
    for name in names:
        times = fastest(*engines_for(name, threads, folder))
        leads.append(times[:, 1] / times[:, 0])
        cells = (" / ".join(f"{each:.1f}" for each in case).replace("nan", "-") for case in times)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    means = (f"{statistics.geometric_mean(each):.1f} ({min(each):.1f})" for each in np.transpose(leads))
    print(f"| Lead over ONNX Runtime: geometric mean (least) | {' | '.join(means)} |")


def print_compile_times(folder):
    """Of the same 500 trees, again and again."""
    for copies in (2, 20):
        model = onnx.load(prepared("lightgbm_500").with_suffix(".onnx"))
        (node,) = (each for each in model.graph.node if each.op_type == "TreeEnsembleRegressor")
        for each in node.attribute:
            if each.name.startswith(("nodes_", "target_")):
                values = each.ints or each.floats or each.strings
                first, is_id = list(values), each.name.endswith("treeids")
                for copy in range(1, copies):
                    values.extend([tree + 500 * copy for tree in first] if is_id else first)
        (seconds,) = time_calls(partial(castiron.compile, model, folder / "model.iron"))
        print(f"{500 * copies:,} trees compile in {seconds:.1f} s, for the default targets.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(tree_models.MODELS)}; all by default")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print_speeds(arguments.models or tree_models.MODELS, arguments.threads, Path(folder))
        print()
        print_compile_times(Path(folder))


if __name__ == "__main__":
    main()
