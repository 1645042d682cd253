"""Whole models, to the bounds that the CPU meets. Each is compiled once, with its sizes left open."""

import numpy as np
import onnxruntime
import pytest

import castiron
from benchmarks.workloads import decoder_inputs, encoder_inputs, image_inputs, models_folder
from tests.compiler.frontend.test_decoder_state import CACHES, group_query, tokens
from tests.compiler.ops.input_forms import build, theirs
from tests.compiler.ops.test_decoder_operators import experts
from tests.models import bert, llama, resnet, vit
from tests.models.generated import worst_error
from tests.sources import compiled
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


@slow
def test_a_state_on_the_device_is_rewound_and_reordered(tmp_path):
    source, rng = group_query(", local_window_size = 4, sliding_window_cache = 1"), np.random.default_rng(0)
    calls = [tokens(rng, 2, 7, [7, 7]), tokens(rng, 3, 1, [6] * 3), tokens(rng, 3, 1, [7] * 3)]

    def results(model):
        model.run(calls[0], state=(state := model.new_state()))
        state.truncate(5)
        state.select([1, 0, 1])
        return [model.run(each, state=state)["y"] for each in calls[1:]]

    expected = results(castiron.load(compiled(tmp_path, source, state=CACHES)))
    with OnVulkan(tmp_path, source, state=CACHES) as gpu:
        np.testing.assert_allclose(results(gpu.model), expected, atol=1e-5)


@slow
@pytest.mark.parametrize(("count", "bits"), [(1, 4), (40, 4), (40, None)])
def test_experts(count, bits, tmp_path):
    call = experts(np.random.default_rng(0), count, bits, 32)
    source, feeds = build(call)
    with OnVulkan(tmp_path, source) as gpu:
        assert worst_error(gpu.model.run(feeds), {"out0": theirs(call)[0]}) <= SMALL_TOLERANCE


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
