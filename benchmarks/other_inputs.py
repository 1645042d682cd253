"""Inputs for the models beyond the reference ones. Each model's first inputs are its `sample` workload."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.export_models import EXPORTERS

Inputs = dict[str, np.ndarray]

# "The quick brown fox jumps over the lazy dog.", in the phonemes and the numbering of each voice.
_PIPER_SENTENCE = (
    *(41, 59, 3, 23, 35, 120, 74, 23, 3, 15, 88, 120, 14, 100, 26, 3, 19),
    *(120, 51, 122, 23, 31, 3, 17, 108, 120, 102, 25, 28, 31, 3, 121, 27, 100),
    *(34, 60, 3, 41, 59, 3, 24, 120, 18, 74, 38, 21, 3, 17, 120, 51),
)
_KOKORO_SENTENCE = (81, 83, 16, 53, 65, 156, 102, 53, 16, 44, 123, 156, 43, 135, 56, 16, 48, 156, 69, 53, 61, 4)


def _normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def _integers(low: int, high: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(low, high, shape)


def piper(*lengths: int) -> Inputs:
    """With the noise off."""
    ids = np.zeros((len(lengths), 2 * max(lengths) + 3), np.int64)
    for row, length in zip(ids, lengths, strict=True):
        row[0], row[2 : 2 * length + 3 : 2] = 1, (*_PIPER_SENTENCE[:length], 2)
    return {"input": ids, "input_lengths": 2 * np.array(lengths) + 3, "scales": np.array([0, 1, 0], np.float32)}


def kokoro(length: int, speed: float = 1.0) -> Inputs:
    """The voice is made up, so the result is not speech."""
    ids = np.array([[0, *_KOKORO_SENTENCE[:length], 0]])
    return {"input_ids": ids, "style": _normal(1, 256, scale=0.1), "speed": np.array([speed], np.float32)}


def magika(batch: int) -> Inputs:
    return {"bytes": _integers(0, 257, batch, 2048).astype(np.int32)}


def nakdimon(batch: int, letters: int) -> Inputs:
    ids = _integers(1, 43, batch, letters)
    ids[1:, letters // 2 :] = 0  # padding, which the model masks
    return {"input_1": ids.astype(np.float32)}


def tashkeel(*lengths: int) -> Inputs:
    lengths_array = np.array(lengths)
    shape, inside = (len(lengths), max(lengths)), np.arange(max(lengths)) < lengths_array[:, None]
    return {
        "char_inputs": _integers(3, 50, *shape) * inside,
        "diac_inputs": _integers(0, 15, *shape) * inside,
        "input_lengths": lengths_array,
    }


def page(batch: int, height: int, width: int) -> Inputs:
    """Lines of dark blots on a light ground, which pass for text."""
    blots = _integers(0, 2, batch, 1, height // 2, width // 2).repeat(2, axis=2).repeat(2, axis=3)
    is_line = np.arange(height)[:, None] % 48 // 16 == 1
    return {"x": (0.9 - 1.6 * blots * is_line).astype(np.float32) + _normal(batch, 3, height, width, scale=0.03)}


def silero(batch: int, rate: int = 16000) -> Inputs:
    samples = 576 * rate // 16000
    return {
        "input": _normal(batch, samples, scale=0.1),
        "state": _normal(2, batch, 128, scale=0.3),
        "sr": np.array(rate),
    }


def silero_sequence(frames: int) -> Inputs:
    state = _normal(2, 1, 1, 128, scale=0.3)
    return {"input": _normal(frames, 576, scale=0.1), "h": state[0], "c": state[1]}


def text(batch: int, tokens: int, written: int | None = None) -> Inputs:
    mask = np.ones((batch, tokens), np.int64)
    mask[1:, tokens // 2 :] = 0
    inputs = {"input_ids": _integers(0, 1000, batch, tokens), "attention_mask": mask}
    return inputs if written is None else inputs | {"decoder_input_ids": _integers(0, 1000, batch, written)}


def spectrogram(batch: int) -> Inputs:
    """Whisper always takes 30 s."""
    return {"input_features": _normal(batch, 80, 3000, scale=0.5)}


def waveform(batch: int, samples: int) -> Inputs:
    return {"input_values": _normal(batch, samples)}


def image(batch: int) -> Inputs:
    return {"pixel_values": _normal(batch, 3, 224, 224)}


def _calls(make: Callable[..., Inputs], *arguments: tuple) -> list[Callable[[], Inputs]]:
    return [partial(make, *each) for each in arguments]


_EXPORTED = {
    "gpt2": _calls(text, (1, 128), (1, 1), (3, 37)),
    "t5": _calls(text, (1, 128, 64), (1, 1, 1), (3, 37, 5)),
    "convnext": _calls(image, (1,), (3,)),
    "mobilenet": _calls(image, (1,), (3,)),
}
CALLS = {
    "piper": _calls(piper, (50,), (1,), (7, 19)),
    "kokoro": _calls(kokoro, (22,), (7, 1.3)),
    "magika": _calls(magika, (1,), (3,)),
    "piper_nakdimon": _calls(nakdimon, (1, 100), (1, 1), (3, 37)),
    "piper_tashkeel": _calls(tashkeel, (100,), (1,), (5, 37, 20)),
    "rapidocr_detector": _calls(page, (1, 640, 640), (1, 32, 32), (2, 96, 160)),
    "rapidocr_recognizer": _calls(page, (1, 48, 320), (3, 48, 202)),
    "rapidocr_classifier": _calls(page, (6, 48, 192), (1, 48, 192), (2, 50, 70)),
    "silero": _calls(silero, (1,), (3,), (1, 8000), (5, 8000)),
    "silero_16k": _calls(silero, (1,), (3,)),
    "silero_sequence": _calls(silero_sequence, (100,), (1,), (7,)),
} | {f"{name}_{exporter}": calls for name, calls in _EXPORTED.items() for exporter in EXPORTERS}
