"""Recurrent layers, Fourier transforms and scans."""

import numpy as np
import pytest

import castiron
from tests.compiler.ops.input_forms import Call, Form, check, form_of, integers, normal, ours, pick, seeds, theirs


def random_layer(rng, op):
    steps, batch, depth, hidden = pick(rng, 1, 6), pick(rng, 1, 3, 5), pick(rng, 3, 20), pick(rng, 5, 16, 37)
    direction = pick(rng, "forward", "reverse", "bidirectional")
    directions, width = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * hidden
    attributes = {"hidden_size": hidden, "direction": direction}
    if op == "GRU":
        attributes["linear_before_reset"] = pick(rng, 0, 1)

    def optional(*shape):
        return pick(rng, None, normal(rng, directions, *shape) / 3)

    lengths = pick(rng, None, np.array(integers(rng, 1, steps, batch), np.int32))
    weights = [normal(rng, directions, width, size) / size**0.5 for size in (depth, hidden)]
    inputs = [normal(rng, steps, batch, depth), *weights, optional(2 * width), lengths, optional(batch, hidden)]
    if op == "LSTM":
        inputs += [optional(batch, hidden), optional(3 * hidden)]
    return Call(op, inputs, attributes, outputs=2 + (op == "LSTM"))


@pytest.mark.parametrize("seed", seeds(3, 45))
@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_recurrent_layer(op, seed):
    check(random_layer(np.random.default_rng([seed, len(op), ord(op[0])]), op), form_of(seed))


def test_batch_first_layout():
    call = random_layer(np.random.default_rng(4), "GRU")
    sequence, state = theirs(call)
    call.attributes["layout"] = 1
    for position in (0, 5):
        if call.inputs[position] is not None:
            call.inputs[position] = call.inputs[position].swapaxes(0, 1).copy()
    check(call, expected=[sequence.transpose(2, 0, 1, 3), state.swapaxes(0, 1)])


def test_sequence_length_beyond_the_input_is_refused():
    ones = np.ones((1, 1, 1), np.float32)
    with pytest.raises(castiron.RunError, match="longer than the input"):
        ours(Call("RNN", [ones, ones, ones, None, np.array([2], np.int32)], {"hidden_size": 1}), Form.channels_last)


def as_pairs(numbers):
    return np.stack([numbers.real, numbers.imag], axis=-1)


@pytest.mark.parametrize(
    ("size", "length", "parts", "inverse", "form"),
    [
        (20, 20, 1, 0, Form.fixed),
        (9, 12, 2, 1, Form.fixed),
        (512, 512, 2, 0, Form.fixed),
        (700, 601, 1, 0, Form.fixed),
        (16, None, 2, 1, Form.dynamic),
        pytest.param(1, None, 1, 0, Form.dynamic, marks=pytest.mark.slow),
        pytest.param(37, 50, 2, 0, Form.channels_last, marks=pytest.mark.slow),
    ],
)
def test_fourier_transform(size, length, parts, inverse, form):
    x = normal(np.random.default_rng(size), 2, size, 3, parts)
    numbers = x.astype(np.float64) @ [1, 1j][:parts]
    expected = (np.fft.ifft if inverse else np.fft.fft)(numbers, length, axis=1)
    check(Call("DFT", [x, length, 1], {"inverse": inverse}), form, [as_pairs(expected)], tolerance=1e-6)


@pytest.mark.parametrize(("frame", "hop", "has_last_axis"), [(20, 5, False), (400, 160, True), (1024, 256, True)])
def test_short_time_transform(frame, hop, has_last_axis):
    x, window = normal(np.random.default_rng(frame), 2, 3 * frame + 7), np.hanning(frame).astype(np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), frame, axis=1)[:, ::hop]
    call = Call("STFT", [x[..., None] if has_last_axis else x, hop, window, frame])
    check(call, Form.fixed if has_last_axis else Form.dynamic, [as_pairs(np.fft.rfft(frames * window))], tolerance=1e-6)


def test_exported_phases_of_a_smooth_signal_are_numbers():
    """An exported atan2 divides the parts, and takes a negative real number's phase from the imaginary part's sign."""
    x = np.tanh(0.02 * np.sin(0.002 * np.arange(50_000)) - 0.03).astype(np.float32)[None]
    (spectrum,) = ours(Call("STFT", [x, 5, np.hanning(21)[:20].astype(np.float32), 20]), Form.dynamic)
    assert spectrum.any(axis=-1).all()
    assert (spectrum[..., 0, 0] < 0).all() and (spectrum[..., 0, 1] > 0).all()


@pytest.mark.parametrize("seed", seeds(6))
def test_cumulative_sum(seed):
    rng = np.random.default_rng(seed)
    shape = integers(rng, 1, 12, pick(rng, 1, 2, 3))
    x = (normal(rng, *shape) * 9).astype(pick(rng, np.float32, np.float64, np.int32, np.int64))
    attributes = {"exclusive": pick(rng, 0, 1), "reverse": pick(rng, 0, 1)}
    check(Call("CumSum", [x, int(rng.integers(-x.ndim, x.ndim))], attributes), form_of(seed))
