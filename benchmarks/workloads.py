"""Inputs of any size for the reference models."""

import os
from pathlib import Path

import numpy as np

Inputs = dict[str, np.ndarray]


def models_folder() -> Path:
    return Path(os.environ.get("CASTIRON_MODELS") or "~/.cache/castiron-models").expanduser()


def encoder_inputs(batch: int, tokens: int, *, padded: bool = False) -> Inputs:
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, tokens, batch) if padded else np.full(batch, tokens)
    return {
        "input_ids": rng.integers(1000, 30000, (batch, tokens)),
        "attention_mask": (np.arange(tokens) < lengths[:, None]).astype(np.int64),
        "token_type_ids": np.zeros((batch, tokens), np.int64),
    }


def image_inputs(batch: int, side: int = 224) -> Inputs:
    return {"pixel_values": np.random.default_rng(0).standard_normal((batch, 3, side, side), np.float32)}


def decoder_inputs(batch: int, new: int, past: int, *, padded: bool = False) -> Inputs:
    """The past is random. Padding is on the left, as it is for generation."""
    rng = np.random.default_rng(0)
    padding = rng.integers(1, past + new, batch) if padded else np.zeros(batch)
    mask = (np.arange(past + new) >= padding[:, None]).astype(np.int64)
    caches = [f"past_key_values.{layer}.{kind}" for layer in range(30) for kind in ("key", "value")]
    return {
        "input_ids": rng.integers(100, 49000, (batch, new)),
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, past:].copy(),
    } | {name: rng.standard_normal((batch, 3, past, 64), np.float32) for name in caches}
