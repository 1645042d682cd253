"""On whole models, precision="high" has no more error than TF32."""

import onnx
import pytest

import castiron
from benchmarks.catalogue import GROUPS, find_workload
from benchmarks.workloads import decoder_inputs, models_folder
from tests.models import bert, resnet, tf32


def assert_within_tf32(tmp_path, model, inputs):
    castiron.compile(model, tmp_path / "model.iron", target="host", precision="high")
    found = next(iter(castiron.load(tmp_path / "model.iron").run(inputs).values()))
    ours, theirs = tf32.errors(model, inputs, found)
    assert ours <= theirs


@pytest.mark.parametrize("architecture", [bert, resnet])
def test_generated_models(tmp_path, architecture):
    assert_within_tf32(tmp_path, architecture.build().model(), architecture.inputs(*architecture.CASES[-1]))


@pytest.mark.slow
@pytest.mark.parametrize("name", [each for each in GROUPS["six"] + GROUPS["architectures"] if each != "ssd-1"])
def test_real_models(tmp_path, name):
    """The boxes that SSD selects are no continuous function of its sums, so they have no error to compare."""
    workload = find_workload(name)
    assert_within_tf32(tmp_path, onnx.load(models_folder() / f"{workload.model}.onnx"), workload.inputs)


@pytest.mark.slow
def test_decoding(tmp_path):
    """After a random past, one token's error varies a hundredfold in either arithmetic, so this takes sixteen."""
    assert_within_tf32(tmp_path, onnx.load(models_folder() / "smollm.onnx"), decoder_inputs(16, 1, 128))
