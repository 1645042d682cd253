"""The reference models after ONNX Runtime's own tools: their error, and their speed beside that engine.

python -m benchmarks.derived [NAME ...] [--threads N]

Each is made on first use, and kept beside its source.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import castiron
from benchmarks.measure import REST_SECONDS, ROUND_SECONDS, error
from benchmarks.workloads import Inputs, decoder_inputs, encoder_inputs, image_inputs, models_folder
from castiron.cli.timing import time_calls


def _static_qdq(source: Path, path: Path, samples: Callable[[], list[Inputs]], **options) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(samples())

        def get_next(self):
            return next(self.remaining, None)

    # The quantizer writes beside its source, unless it is given the model itself.
    quantization.quantize_static(onnx.load(source), path, Reader(), quantization.QuantFormat.QDQ, **options)


def _sentences() -> list[Inputs]:
    return [encoder_inputs(2, 64), encoder_inputs(1, 128)]


def _images() -> list[Inputs]:
    return [{"pixel_values": image} for image in np.split(image_inputs(3)["pixel_values"], 3)]


def _float16(source: Path, path: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def _transformer_optimised(source: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(path))


def _session_optimised(source: Path, path: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.log_severity_level = 3  # it warns that the saved model suits only this CPU
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _few_bits(source: Path, path: Path, bits: int) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.getLogger(MatMulNBitsQuantizer.__module__).setLevel(logging.WARNING)  # it reports on every node
    quantizer = MatMulNBitsQuantizer(onnx.load(source), bits=bits, block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


@dataclass(frozen=True)
class Recipe:
    source: str
    make: Callable[[Path, Path], None] | None  # None for one that is downloaded


RECIPES = {
    "minilm_int8": Recipe("minilm", None),
    "minilm_qdq": Recipe("minilm", partial(_static_qdq, samples=_sentences)),
    # Little of the model survives the quantizing of every operator, in any engine, so this one tells more.
    "minilm_qdq_products": Recipe("minilm", partial(_static_qdq, samples=_sentences, op_types_to_quantize=["MatMul"])),
    "resnet50_qdq": Recipe("resnet50", partial(_static_qdq, samples=_images, per_channel=True)),
    "minilm_float16": Recipe("minilm", _float16),
    "minilm_transformer": Recipe("minilm", _transformer_optimised),
    "minilm_saved": Recipe("minilm", _session_optimised),
    "minilm_int8_saved": Recipe("minilm", lambda _, path: _session_optimised(model_path("minilm_int8"), path)),
    "smollm_4bit": Recipe("smollm", partial(_few_bits, bits=4)),
    "smollm_8bit": Recipe("smollm", partial(_few_bits, bits=8)),
}


def model_path(name: str) -> Path:
    path = models_folder().absolute() / f"{name}.onnx"
    if name in RECIPES and RECIPES[name].make and not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            RECIPES[name].make(model_path(RECIPES[name].source), Path(folder, path.name))
            Path(folder, path.name).rename(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: run `make models`, or set CASTIRON_MODELS")
    return path


CALLS = {
    "minilm": {"1x128": lambda: encoder_inputs(1, 128)},
    "resnet50": {"1": lambda: image_inputs(1)},
    "smollm": {"prefill128": lambda: decoder_inputs(1, 128, 0), "decode128": lambda: decoder_inputs(1, 1, 128)},
}


def session(name: str, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model_path(name), options, providers=["CPUExecutionProvider"])


def distance(output: np.ndarray, exact: np.ndarray) -> float:
    """Euclidean, over the length of `exact`. The largest difference would be one draw of quantization noise."""
    return float(np.linalg.norm((output - exact).ravel()) / np.linalg.norm(exact.ravel()))


def _seconds_per_call(call: Callable[[], object], clock: Callable[[], float]) -> float:
    time.sleep(REST_SECONDS)
    return statistics.fmean(time_calls(call, ROUND_SECONDS, clock=clock))


def _report(name: str, path: Path, threads: int, rounds: int) -> None:
    source = RECIPES[name].source
    castiron.compile(model_path(name), path, target="host")
    peer, original = session(name, threads), session(source, threads)
    clock = time.thread_time if threads == 1 else time.perf_counter  # the first is blind to other processes
    with castiron.load(path, threads=threads) as model:
        for size, make_inputs in CALLS[source].items():
            inputs = make_inputs()
            calls = (lambda inputs=inputs: list(model.run(inputs).values()), partial(peer.run, None, inputs))
            exact, outputs = original.run(None, inputs)[0], [call()[0] for call in calls]
            times = [[_seconds_per_call(call, clock) for call in calls] for _ in range(rounds)]
            cells = [
                f"{name}-{size}",
                " / ".join(f"{distance(output, exact):.2e}" for output in outputs),
                " / ".join(f"{error([output], [exact]):.2e}" for output in outputs),
                " / ".join(f"{1000 * seconds:.1f}" for seconds in np.median(times, axis=0)),
                f"{statistics.median(theirs / ours for ours, theirs in times):.2f}",
                " / ".join(f"{each.stat().st_size / 1e6:.0f}" for each in (path, model_path(name))),
            ]
            print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(RECIPES)}; all by default")
    parser.add_argument("--threads", type=int, default=2, help="with 1, the time is that thread's CPU time")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.names) - set(RECIPES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print("Each pair is castiron / ONNX Runtime. Distances and errors are from the float32 model's first output.\n")
    print("| Workload | Distance | Largest error | ms | Speed ratio | File, MB |")
    print("| --- |" + " ---: |" * 5)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names or RECIPES:
            _report(name, Path(folder, "model.iron"), options.threads, options.rounds)


if __name__ == "__main__":
    main()
