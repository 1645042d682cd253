"""The reference models against ONNX Runtime. `make models` fetches them."""

import onnxruntime
import pytest

import castiron
from benchmarks.workloads import decoder_inputs, encoder_inputs, image_inputs, models_folder
from tests.machine import RUNNABLE
from tests.models.generated import worst_error

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
RANDOM_PAST_TOLERANCE = 1e-3  # keys that the model would never make amplify rounding, in any engine


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check_model(name, cases):
        """Compiles with no options, and runs each variant of that file that this CPU can execute."""
        source, path = models_folder() / f"{name}.onnx", tmp_path / "model.iron"
        assert source.exists(), f"{source} is missing: run `make models`, or set CASTIRON_MODELS"
        castiron.compile(source, path)
        session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        variants = [target for target in RUNNABLE if target != "x86-64-v2"]
        assert variants
        for inputs, tolerance in cases:
            expected = dict(zip(names, session.run(None, inputs), strict=True))
            for target in variants:
                monkeypatch.setenv("CASTIRON_TARGET", target)
                with castiron.load(path) as model:
                    error = worst_error(model.run(inputs), expected)
                assert error <= tolerance, (target, [value.shape for value in inputs.values()][:2])
        path.unlink()  # pytest keeps its folders, and this is large

    return check_model


def test_minilm(check):
    whole = [encoder_inputs(*size) for size in [(1, 1), (1, 16), (1, 128), (16, 128), (7, 1), (3, 37), (1, 512)]]
    padded = [encoder_inputs(*size, padded=True) for size in [(2, 5), (5, 83), (2, 301)]]
    check("minilm", [(inputs, TOLERANCE) for inputs in whole + padded])


@pytest.mark.parametrize("name", ["resnet50", "vit"])
def test_classifier(name, check):
    check(name, [(image_inputs(batch), TOLERANCE) for batch in (1, 3)])


def test_smollm(check):
    prefills = [decoder_inputs(batch, new, 0) for batch, new in [(1, 1), (1, 128), (2, 37)]]
    prefills.append(decoder_inputs(3, 21, 0, padded=True))
    steps = [decoder_inputs(*size) for size in [(1, 1, 128), (1, 1, 1), (3, 1, 77), (1, 5, 301)]]
    steps += [decoder_inputs(*size, padded=True) for size in [(2, 1, 45), (2, 19, 13)]]
    cases = [(inputs, TOLERANCE) for inputs in prefills] + [(inputs, RANDOM_PAST_TOLERANCE) for inputs in steps]
    check("smollm", cases)
