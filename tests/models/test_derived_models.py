"""The reference models after ONNX Runtime's quantizers, converter and optimisers. `make models` fetches the sources."""

import numpy as np
import onnxruntime
import pytest

import castiron
from benchmarks.catalogue import find_workload
from benchmarks.derived import RECIPES, model_path
from benchmarks.measure import error
from benchmarks.workloads import decoder_inputs, encoder_inputs, image_inputs, models_folder
from tests.models.test_real_models import RANDOM_PAST_TOLERANCE, TOLERANCE

pytestmark = pytest.mark.slow

FURTHEST = 1.25  # times ONNX Runtime's own distance from the float32 model
SENTENCES = [encoder_inputs(1, 128), encoder_inputs(1, 16), encoder_inputs(5, 83, padded=True)]


def session(name):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 3
    return onnxruntime.InferenceSession(model_path(name, models_folder()), options, providers=["CPUExecutionProvider"])


def distance(output, exact):
    """Euclidean, over the length of `exact`. The largest difference would be one draw of quantization noise."""
    return np.linalg.norm((output - exact).ravel()) / np.linalg.norm(exact.ravel())


@pytest.fixture
def results(tmp_path):
    def run(name, cases):
        """For each case, the first output of ours, of ONNX Runtime, and of the float32 model."""
        castiron.compile(model_path(name, models_folder()), path := tmp_path / "model.iron", target="host")
        peers = [session(each) for each in (name, RECIPES[name].source)]
        with castiron.load(path) as model:
            found = [
                (next(iter(model.run(inputs).values())), *(peer.run(None, inputs)[0] for peer in peers))
                for inputs in cases
            ]
        path.unlink()  # pytest keeps its folders, and this is large
        return found

    return run


def assert_as_close_as_onnx_runtime(found):
    for ours, theirs, exact in found:
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert distance(ours, exact) <= FURTHEST * distance(theirs, exact)


@pytest.mark.parametrize("name", ["int8", "int8_saved", "qdq", "qdq_products", "float16"])
def test_narrowed_minilm(name, results):
    assert_as_close_as_onnx_runtime(results(f"minilm_{name}", SENTENCES))


def test_quantized_resnet50(results):
    assert_as_close_as_onnx_runtime(results("resnet50_qdq", [image_inputs(1), image_inputs(5)]))


@pytest.mark.parametrize(
    "name",
    ["t5_small_int8-1x128x32", "whisper_tiny_encoder_int8-1", "resnet50_int8-1", "mobilenet_v2_qdq-1", "yolov8n_qdq-1"],
)
def test_quantized_architectures(name, results):
    workload = find_workload(name)
    assert_as_close_as_onnx_runtime(results(workload.model, [workload.inputs]))


@pytest.mark.parametrize("bits", [4, 8])
def test_smollm_of_few_bits(bits, results):
    found = results(f"smollm_{bits}bit", [decoder_inputs(1, 128, 0), decoder_inputs(2, 1, 0), decoder_inputs(1, 1, 77)])
    assert_as_close_as_onnx_runtime(found)
    for (ours, theirs, _), tolerance in zip(found, [TOLERANCE, TOLERANCE, RANDOM_PAST_TOLERANCE], strict=True):
        assert error([ours], [theirs]) <= tolerance


@pytest.mark.parametrize("name", ["transformer", "saved"])
def test_optimised_minilm(name, results):
    for ours, theirs, _ in results(f"minilm_{name}", [*SENTENCES, encoder_inputs(3, 1), encoder_inputs(1, 512)]):
        assert error([ours], [theirs]) <= TOLERANCE
