"""Speech, OCR and other models from several exporters, against ONNX Runtime. `make models` fetches them."""

import itertools
import statistics

import numpy as np
import onnx
import onnxruntime
import pytest

import castiron
from benchmarks.catalogue import GROUPS, find_workload
from benchmarks.measure import error
from benchmarks.other_inputs import CALLS, kokoro
from benchmarks.workloads import models_folder

pytestmark = pytest.mark.slow

SINE_TOLERANCE = 5e-2  # for sines of many thousands of radians, which float32 holds to about two decimals
FRAME, HOP = 1024, 256


def spectrogram_distance(waveform, expected):
    """The norm of the difference between the magnitudes, over the norm of the expected ones."""

    def magnitudes(samples):
        frames = np.lib.stride_tricks.sliding_window_view(samples.ravel(), FRAME)[::HOP]
        return np.abs(np.fft.rfft(frames * np.hanning(FRAME)))

    assert waveform.shape == expected.shape
    return float(np.linalg.norm(magnitudes(waveform) - magnitudes(expected)) / np.linalg.norm(magnitudes(expected)))


def reference(name, *, optimized=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(models_folder() / f"{name}.onnx", options, providers=["CPUExecutionProvider"])


@pytest.fixture
def model(name, tmp_path):
    source, path = models_folder() / f"{name}.onnx", tmp_path / "model.iron"
    assert source.exists(), f"{source} is missing: run `make models`, or set CASTIRON_MODELS"
    castiron.compile(source, path, target="host")
    with castiron.load(path) as loaded:
        yield loaded
    path.unlink()  # pytest keeps its folders


@pytest.mark.parametrize("name", [name for name in CALLS if name != "kokoro"])
def test_outputs_agree(name, model):
    session = reference(name)
    for call in CALLS[name]:
        outputs, expected = list(model.run(call()).values()), session.run(None, call())
        assert [value.dtype for value in outputs] == [value.dtype for value in expected]
        wide = [value.astype(np.float64) for value in outputs]
        assert error(wide, expected) <= (1e-3 if name == "piper" else 1e-4), call.args


ARCHITECTURES = {name.partition("-")[0]: name for name in GROUPS["architectures"]}


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in CALLS])
def test_architectures_agree(name, model):
    inputs = find_workload(ARCHITECTURES[name]).inputs
    assert error(list(model.run(inputs).values()), reference(name).run(None, inputs)) <= 1e-4


@pytest.mark.xfail(reason="it takes the phases of empty bins, which are each Fourier transform's own rounding errors")
@pytest.mark.parametrize("name", ["kokoro"])
def test_spectrogram_is_as_close_as_the_reference_is_to_itself(name, model):
    sessions = reference(name), reference(name, optimized=False)
    for call in CALLS[name]:
        (waveform,) = model.run(call()).values()
        expected, unoptimized = (session.run(None, call())[0] for session in sessions)
        assert spectrogram_distance(waveform, expected) <= 2 * spectrogram_distance(unoptimized, expected), call.args


@pytest.mark.parametrize("name", ["kokoro"])
def test_spectrograms_are_as_close_on_average(name, model):
    """One call's two distances are each a draw of chaos."""
    sessions, ratios = (reference(name), reference(name, optimized=False)), []
    rng = np.random.default_rng(0)
    for scale, (length, speed) in itertools.product((0, 0.01, 0.03), ((22, 1), (7, 1.3), (14, 1), (22, 0.8))):
        inputs = kokoro(length, speed) | {"style": (rng.standard_normal((1, 256)) * scale).astype(np.float32)}
        (waveform,) = model.run(inputs).values()
        assert np.isfinite(waveform).all()
        expected, unoptimized = (session.run(None, inputs)[0] for session in sessions)
        ratios.append(spectrogram_distance(waveform, expected) / spectrogram_distance(unoptimized, expected))
    print(np.round(sorted(ratios), 2))
    assert statistics.geometric_mean(ratios) <= 2


def test_kokoro_agrees_closely_on_both_sides_of_its_phases(tmp_path):
    """The least rounding moves the phases of its source signal, so ONNX Runtime goes on from ours."""
    source = onnx.load(models_folder() / "kokoro.onnx")
    nodes = list(source.graph.node)
    (transform,) = (node for node in nodes if node.op_type == "STFT")
    features = next(node for node in nodes[nodes.index(transform) :] if node.op_type == "Concat")
    signal, spectrum = transform.input[0], features.output[0]
    source.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, (signal, spectrum)))
    castiron.compile(source, path := tmp_path / "model.iron", target="host")
    features.output[0] = "their_spectrum"
    source.graph.output[-1].name = "their_spectrum"
    source.graph.input.append(onnx.helper.make_tensor_value_info(spectrum, onnx.TensorProto.FLOAT, None))
    session = onnxruntime.InferenceSession(source.SerializeToString(), providers=["CPUExecutionProvider"])
    with castiron.load(path) as model:
        for call in CALLS["kokoro"]:
            waveform, our_signal, our_spectrum = model.run(call()).values()
            expected, their_signal, their_spectrum = session.run(None, call() | {spectrum: our_spectrum})
            magnitudes = slice(our_spectrum.shape[1] // 2)
            assert error([waveform], [expected]) <= 1e-4
            assert error([our_signal], [their_signal]) <= SINE_TOLERANCE
            assert error([our_spectrum[:, magnitudes]], [their_spectrum[:, magnitudes]]) <= SINE_TOLERANCE
    path.unlink()


@pytest.mark.parametrize("name", ["piper"])
def test_noise_follows_the_seed(name, model, tmp_path):
    inputs = CALLS[name][0]() | {"scales": np.array([0.667, 1, 0.8], np.float32)}

    def speech(seed):
        with castiron.load(tmp_path / "model.iron", seed=seed) as seeded:
            return seeded.run(inputs)["output"]

    assert np.array_equal(speech(1), speech(1))
    assert not np.array_equal(speech(1), speech(2))
    assert 0.01 < np.abs(speech(1)).max() <= 1
