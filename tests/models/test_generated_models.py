"""Small models of four architectures, on each variant, against float64 references that share no code with us."""

import functools

import numpy as np
import onnxruntime
import pytest

import castiron
from tests.models import bert, llama, resnet, vit
from tests.models.generated import worst_error

TOLERANCE = 1e-5
ARCHITECTURES = {"bert": bert, "resnet": resnet, "vit": vit, "llama": llama}

every_case = pytest.mark.parametrize(
    ("name", "case"),
    [(name, case) for name, architecture in ARCHITECTURES.items() for case in architecture.CASES],
    ids=lambda value: value if isinstance(value, str) else "x".join(map(str, value)),
)


@functools.cache
def graph(name):
    return ARCHITECTURES[name].build()


@functools.cache
def expected(name, case):
    return ARCHITECTURES[name].reference(graph(name).weights, **ARCHITECTURES[name].inputs(*case))


@every_case
def test_the_reference_agrees_with_onnx_runtime(name, case):
    session = onnxruntime.InferenceSession(graph(name).model().SerializeToString())
    values = session.run(None, ARCHITECTURES[name].inputs(*case))
    outputs = {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}
    assert worst_error(outputs, expected(name, case)) <= TOLERANCE


@every_case
def test_each_variant_agrees_with_the_reference(name, case, target, compiled, monkeypatch):
    monkeypatch.setenv("CASTIRON_TARGET", target)
    with castiron.load(compiled(ARCHITECTURES[name])) as model:
        assert worst_error(model.run(ARCHITECTURES[name].inputs(*case)), expected(name, case)) <= TOLERANCE


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_optional_passes_can_be_turned_off(name, tmp_path):
    case = ARCHITECTURES[name].CASES[-1]
    castiron.compile(graph(name).model(), tmp_path / "plain.iron", target="host", optimize=False)
    with castiron.load(tmp_path / "plain.iron") as model:
        assert worst_error(model.run(ARCHITECTURES[name].inputs(*case)), expected(name, case)) <= TOLERANCE


def test_decoding_step_by_step_gives_what_one_prefill_gives(compiled):
    whole = llama.inputs(2, 9, 0)
    with castiron.load(compiled(llama)) as model:
        inputs, logits = dict(whole), []
        for step in range(9):
            inputs |= {name: whole[name][:, step : step + 1] for name in ("input_ids", "position_ids")}
            outputs = model.run(inputs | {"attention_mask": whole["attention_mask"][:, : step + 1]})
            inputs |= {f"past_key_values.{name}": outputs[f"present.{name}"] for name in llama.CACHES}
            logits.append(outputs["logits"])
    assert worst_error(outputs | {"logits": np.concatenate(logits, 1)}, expected("llama", (2, 9, 0))) <= TOLERANCE


@pytest.mark.parametrize("architecture", [bert, llama], ids=["bert", "llama"])
@pytest.mark.parametrize("beyond", [0, 1 << 40, -(1 << 62)])
def test_a_token_outside_the_vocabulary_is_an_error(architecture, beyond, compiled):
    inputs = architecture.inputs(*architecture.CASES[-1])
    inputs["input_ids"][-1, -1] = architecture.VOCABULARY + beyond
    with castiron.load(compiled(architecture)) as model, pytest.raises(castiron.Error, match="Gather"):
        model.run(inputs)


def test_a_sequence_longer_than_the_position_table_is_an_error(compiled):
    with castiron.load(compiled(bert)) as model, pytest.raises(castiron.Error):
        model.run(bert.inputs(1, bert.POSITIONS + 1))


def test_a_mask_shorter_than_the_keys_is_an_error(compiled):
    inputs = llama.inputs(2, 3, 5)
    with castiron.load(compiled(llama)) as model, pytest.raises(castiron.Error, match="GatherND"):
        model.run(inputs | {"attention_mask": inputs["attention_mask"][:, 1:]})
