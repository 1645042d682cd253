"""Whole models, to the bounds that the CPU meets. Each is compiled once, with its sizes left open."""

import numpy as np
import onnxruntime
import pytest

from benchmarks.workloads import decoder_inputs, encoder_inputs, image_inputs, models_folder
from tests.models import bert, llama, resnet, vit
from tests.models.generated import worst_error
from tests.vulkan.shaders import OnVulkan

slow = pytest.mark.slow
SMALL_TOLERANCE, TOLERANCE, RANDOM_PAST_TOLERANCE = 1e-5, 1e-4, 1e-3


@pytest.mark.parametrize(
    "architecture",
    [llama, *(pytest.param(each, marks=slow) for each in (bert, resnet, vit))],
    ids=lambda module: module.__name__,
)
def test_small_model(tmp_path, architecture):
    graph = architecture.build()
    with OnVulkan(tmp_path, graph.model()) as gpu:
        for case in architecture.CASES:
            inputs = architecture.inputs(*case)
            expected = architecture.reference(graph.weights, **inputs)
            assert worst_error(gpu.model.run(inputs), expected) <= SMALL_TOLERANCE, case


@slow
def test_decoding_with_a_state_gives_what_one_prefill_gives(tmp_path):
    graph, whole = llama.build(), llama.inputs(2, 9, 0)
    with OnVulkan(tmp_path, graph.model(), state={"present.*": "past_key_values.*"}) as gpu:
        state, logits = gpu.model.new_state(), []
        for start, stop in [(0, 7), (7, 8), (8, 9)]:
            inputs = {name: whole[name][:, start:stop] for name in ("input_ids", "position_ids")}
            inputs["attention_mask"] = whole["attention_mask"][:, :stop]
            logits.append(gpu.model.run(inputs, state=state)["logits"])
    expected = {"logits": llama.reference(graph.weights, **whole)["logits"]}
    assert worst_error({"logits": np.concatenate(logits, 1)}, expected) <= SMALL_TOLERANCE


def real_cases(name):
    """Fewer and smaller than the CPU's, since a software driver may have to run them."""
    if name == "minilm":
        yield from ((encoder_inputs(*size), TOLERANCE) for size in [(1, 1), (1, 16), (1, 128)])
        yield encoder_inputs(3, 37, padded=True), TOLERANCE
    elif name == "smollm":
        yield from ((decoder_inputs(*size), TOLERANCE) for size in [(1, 1, 0), (1, 70, 0)])
        yield decoder_inputs(3, 21, 0, padded=True), TOLERANCE
        yield decoder_inputs(1, 1, 128), RANDOM_PAST_TOLERANCE
        yield from ((decoder_inputs(*size, padded=True), RANDOM_PAST_TOLERANCE) for size in [(2, 1, 45), (2, 5, 13)])
    else:
        yield from ((image_inputs(batch), TOLERANCE) for batch in (1, 2))


@slow
@pytest.mark.parametrize("name", ["minilm", "resnet50", "smollm", "vit"])
def test_real_model(tmp_path, name):
    source = models_folder() / f"{name}.onnx"
    assert source.exists(), f"{source} is missing: run `make models`, or set CASTIRON_MODELS"
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    with OnVulkan(tmp_path, source) as gpu:
        gpu.path.unlink()  # pytest keeps its folders, and this is large
        for inputs, tolerance in real_cases(name):
            error = worst_error(gpu.model.run(inputs), dict(zip(names, session.run(None, inputs), strict=True)))
            print(f"{[value.shape for value in inputs.values()][:2]}: {error:.1e}")
            assert error <= tolerance
