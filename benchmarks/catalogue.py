"""The calls that can be measured. A workload's name holds its sizes, so any size can be asked for.

A model of `benchmarks.derived`, such as resnet50_qdq, takes its source's sizes. One of `other_inputs.CALLS` takes the
word `sample`, as in magika-sample.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx

from benchmarks import other_inputs
from benchmarks.derived import RECIPES
from benchmarks.workloads import Inputs, decoder_inputs, encoder_inputs, image_inputs

TRIVIAL_MODEL = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["": 20]> trivial (float[n] x) => (float[n] y) { y = Relu(x) }'
)

# Each capital letter stands for a size.
FORMS: dict[str, Callable[..., Inputs]] = {
    "minilm-BxT": encoder_inputs,
    "resnet50-B": image_inputs,
    "vit-B": image_inputs,
    "smollm-prefillT": lambda tokens: decoder_inputs(1, tokens, 0),
    "smollm-decodeT": lambda past: decoder_inputs(1, 1, past),
    "rapidocr_detector-HxW": lambda height, width: other_inputs.page(1, height, width),
    "piper-sentence": lambda: other_inputs.piper(50),
    "whisper_tiny_encoder-B": other_inputs.spectrogram,
    "wav2vec2-BxS": other_inputs.waveform,
    "t5_small-BxTxW": other_inputs.text,
    "distilgpt2-BxT": other_inputs.text,
    # These six have seeded random weights. All those above have their published ones.
    "yolov8n-B": partial(image_inputs, side=640),
    "ssd-B": partial(image_inputs, side=320),
    "mobilenet_v2-B": image_inputs,
    "efficientnet_b0-B": image_inputs,
    "convnext_tiny-B": image_inputs,
    "unet-BxS": image_inputs,
    "trivial-call": lambda: {"x": np.arange(4, dtype=np.float32)},
}

_SIX = ["minilm-1x16", "minilm-1x128", "minilm-16x128", "resnet50-1", "vit-1", "smollm-prefill128"]
GROUPS = {
    "float": [*_SIX, "smollm-decode128"],
    "six": _SIX,
    "architectures": [
        *("yolov8n-1", "ssd-1", "rapidocr_detector-640x640", "mobilenet_v2-1", "efficientnet_b0-1", "convnext_tiny-1"),
        *("unet-1x256", "whisper_tiny_encoder-1", "wav2vec2-1x32000", "piper-sentence"),
        *("t5_small-1x128x32", "distilgpt2-1x128"),
    ],
    "quantized": [
        *("minilm_int8-1x128", "t5_small_int8-1x128x32", "whisper_tiny_encoder_int8-1", "resnet50_int8-1"),
        *("minilm_qdq_products-1x128", "resnet50_qdq-1", "mobilenet_v2_qdq-1", "yolov8n_qdq-1"),
    ],
    "other": ["minilm_int8-1x128", "rapidocr_detector-640x640", "piper-sentence", "trivial-call"],
    "odd": ["minilm-1x7", "minilm-3x37", "resnet50-3", "smollm-prefill37", "smollm-decode77"],
    "long": ["minilm-1x512", "smollm-prefill1024", "smollm-decode2048"],
}
GROUPS["all"] = list(dict.fromkeys(name for names in GROUPS.values() for name in names))


@dataclass(frozen=True)
class Workload:
    model: str
    inputs: Inputs


def find_workload(name: str) -> Workload:
    model, _, sizes = name.partition("-")
    if sizes == "sample" and model in other_inputs.CALLS:
        return Workload(model, other_inputs.CALLS[model][0]())
    source = RECIPES[model].source if model in RECIPES else model
    for form, make_inputs in FORMS.items():
        if match := re.fullmatch(re.sub("[A-Z]", r"(\\d+)", form), f"{source}-{sizes}"):
            return Workload(model, make_inputs(*map(int, match.groups())))
    raise ValueError(f"there is no workload {name}; choose from {', '.join([*GROUPS, *FORMS])}")
