"""Models after ONNX Runtime's own quantizers, converter and optimisers.

    python -m benchmarks.derived FOLDER [NAME ...]

Each is also made on first use, and kept beside its source.
"""

import itertools
import logging
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.workloads import Inputs, encoder_inputs, image_inputs


def _dynamic(source: Path, path: Path, operator: str, weights: str) -> None:
    from onnxruntime import quantization

    model = onnx.load(source)
    del model.graph.value_info[:]  # the quantizer transposes Gemm's weights, and leaves their declared shapes
    quantization.quantize_dynamic(model, path, [operator], weight_type=quantization.QuantType[weights])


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


def _images(side: int = 224) -> list[Inputs]:
    return [{"pixel_values": image} for image in np.split(image_inputs(3, side)["pixel_values"], 3)]


def _detector_qdq(source: Path, path: Path) -> None:
    """The decoding of the boxes, from the Softmax on, stays in float32: a byte is too coarse for coordinates."""
    decoding = itertools.dropwhile(lambda node: node.op_type != "Softmax", onnx.load(source).graph.node)
    excluded = [node.name for node in decoding]
    _static_qdq(source, path, partial(_images, 640), per_channel=True, nodes_to_exclude=excluded)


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


def _int8_session_optimised(source: Path, path: Path) -> None:
    _session_optimised(model_path(f"{source.stem}_int8", source.parent), path)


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
    "t5_small_int8": Recipe("t5_small", partial(_dynamic, operator="MatMul", weights="QInt8")),
    "whisper_tiny_encoder_int8": Recipe("whisper_tiny_encoder", partial(_dynamic, operator="MatMul", weights="QInt8")),
    "resnet50_int8": Recipe("resnet50", partial(_dynamic, operator="Conv", weights="QUInt8")),
    "minilm_qdq": Recipe("minilm", partial(_static_qdq, samples=_sentences)),
    # Little of the model survives the quantizing of every operator, in any engine, so this one tells more.
    "minilm_qdq_products": Recipe("minilm", partial(_static_qdq, samples=_sentences, op_types_to_quantize=["MatMul"])),
    "resnet50_qdq": Recipe("resnet50", partial(_static_qdq, samples=_images, per_channel=True)),
    "mobilenet_v2_qdq": Recipe("mobilenet_v2", partial(_static_qdq, samples=_images, per_channel=True)),
    "yolov8n_qdq": Recipe("yolov8n", _detector_qdq),
    "minilm_float16": Recipe("minilm", _float16),
    "minilm_transformer": Recipe("minilm", _transformer_optimised),
    "minilm_saved": Recipe("minilm", _session_optimised),
    "minilm_int8_saved": Recipe("minilm", _int8_session_optimised),
    "smollm_4bit": Recipe("smollm", partial(_few_bits, bits=4)),
    "smollm_8bit": Recipe("smollm", partial(_few_bits, bits=8)),
}


def model_path(name: str, folder: Path) -> Path:
    path = folder.absolute() / f"{name}.onnx"
    if name in RECIPES and RECIPES[name].make and not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            RECIPES[name].make(model_path(RECIPES[name].source, folder), Path(scratch, path.name))
            Path(scratch, path.name).rename(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: run `make models`, or set CASTIRON_MODELS")
    return path


if __name__ == "__main__":
    for wanted in sys.argv[2:] or RECIPES:
        print(model_path(wanted, Path(sys.argv[1])))
