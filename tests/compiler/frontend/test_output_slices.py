"""The `slices` option gives what numpy's subscripts give, and computes no more than that needs."""

import numpy as np
import onnx
import pytest

import castiron
from castiron.cli.profile import _work_of_one_call
from tests.cli.commandline import invoke
from tests.compiler.graph.random_networks import random_network
from tests.compiler.graph.running import check_case
from tests.compiler.ops.input_forms import normal, pick, seeds
from tests.compiler.ops.one_node import one_node
from tests.models import llama
from tests.sources import compiled, parse

WEIGHTS = normal(np.random.default_rng(0), 8, 40)
LAYER = parse("g (float[b, n, 8] x) => (float[b, n, 40] y) { p = MatMul(x, w)  y = Relu(p) }", w=WEIGHTS)


def operations(model, feeds):
    works = _work_of_one_call(model._open_module(), lambda: model.run(feeds), model.threads)
    return sum(each[:, 0].sum() for each in works.values())


def random_subscript(rng):
    def bound():
        return None if rng.random() < 0.4 else int(rng.integers(-9, 10))

    def item():
        return (
            int(rng.integers(-3, 3)) if rng.random() < 0.25 else slice(bound(), bound(), rng.choice([1, 1, 2, -1, -3]))
        )

    items = [item() for _ in range(rng.integers(1, 4))]
    position = rng.integers(len(items) + 1)
    return (*items[:position], *[...] * rng.integers(2), *items[position:])


@pytest.mark.parametrize("seed", seeds(5))
def test_a_subscript_means_what_it_does_in_numpy(seed, tmp_path):
    rng = np.random.default_rng(seed)
    subscript = random_subscript(rng)
    model = castiron.load(compiled(tmp_path, LAYER, slices={"y": subscript}))
    for sizes in [(3, 20), (5, 4), (1, 1), (2, 0)]:
        x = normal(rng, *sizes, 8)
        try:
            expected = np.maximum(x @ WEIGHTS, 0)[subscript]
        except IndexError:
            with pytest.raises(castiron.InputError, match="out of range"):
                model.run({"x": x})
        else:
            np.testing.assert_allclose(model.run({"x": x})["y"], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("seed", seeds(1, 60))
def test_slices_of_a_random_network(seed, tmp_path):
    case, rng = random_network(seed), np.random.default_rng(seed)
    choices = [np.s_[:], np.s_[:], np.s_[-1:], np.s_[-3:], np.s_[1:3], np.s_[::2], np.s_[:-3:-1], np.s_[5::-3]]
    slices = {
        output.name: tuple(pick(rng, *choices) for _ in value.shape)
        for output, value in zip(case.model.graph.output, case.runs[0][1], strict=True)
    }
    runs = [
        (feeds, [y[each] for y, each in zip(outputs, slices.values(), strict=True)]) for feeds, outputs in case.runs
    ]
    check_case(case._replace(runs=runs), tmp_path, slices=slices)


@pytest.mark.parametrize("subscript", [np.s_[:, -1:], np.s_[:, -4:], np.s_[0, ::3], np.s_[..., 2:20]], ids=str)
def test_only_what_is_kept_is_computed(subscript, tmp_path):
    model, x = castiron.load(compiled(tmp_path, LAYER, slices={"y": subscript})), np.ones((2, 30, 8), np.float32)
    assert operations(model, {"x": x}) == 2 * 8 * (x @ WEIGHTS)[subscript].size
    assert model.metadata == {}


def test_the_last_token_is_picked_from_flattened_rows(tmp_path):
    graph = """g (float[b, n, 8] x) => (y) {
        rows = Flatten<axis = 2>(x)  p = Gemm(rows, w)
        tokens = Shape<end = 2>(x)  shape = Concat<axis = 0>(tokens, width)  y = Reshape<allowzero = 1>(p, shape)
    }"""
    model = castiron.load(
        compiled(tmp_path, parse(graph, w=WEIGHTS, width=np.array([40])), slices={"y": np.s_[:, -1:]})
    )
    for sizes in [(3, 7), (2, 1), (2, 0), (0, 4)]:
        x = normal(np.random.default_rng(0), *sizes, 8)
        np.testing.assert_allclose(model.run({"x": x})["y"], x[:, -1:] @ WEIGHTS, atol=1e-5, strict=True)
        assert operations(model, {"x": x}) == 2 * 40 * x[:, -1:].size


@pytest.mark.parametrize("subscript", [np.s_[:, -1:], np.s_[:, -5:]], ids=str)
def test_a_slice_passes_through_a_product_of_few_bits(subscript, tmp_path):
    rng = np.random.default_rng(0)
    inputs = [normal(rng, 2, 30, 64), rng.integers(0, 256, (40, 2, 16), np.uint8), normal(rng, 40, 2)]
    source, feeds = one_node("MatMulNBits", inputs, dynamic=True, domain="com.microsoft", K=64, N=40, block_size=32)
    whole, part = (castiron.load(compiled(tmp_path, source, slices=each)) for each in (None, {"y0": subscript}))
    np.testing.assert_allclose(part.run(feeds)["y0"], whole.run(feeds)["y0"][subscript], atol=1e-3, strict=True)
    assert operations(part, feeds) < operations(whole, feeds) / 5


@pytest.mark.slow
def test_a_decoder_gives_its_last_logits_and_its_whole_cache(tmp_path):
    graph, feeds = llama.build(), llama.inputs(2, 9, 4)
    outputs = castiron.load(compiled(tmp_path, graph.model(), slices={"logits": np.s_[:, -1:]})).run(feeds)
    expected = llama.reference(graph.weights, **feeds)
    for name, value in (expected | {"logits": expected["logits"][:, -1:]}).items():
        np.testing.assert_allclose(outputs[name], value, atol=1e-3)


def test_an_output_that_others_read_or_that_is_an_input(tmp_path):
    source = "g (float[n] x) => (float[n] x, float[n] y, float[n] z) { y = Neg(x)  z = Neg(y) }"
    model = castiron.load(compiled(tmp_path, source, slices={"x": 0, "y": np.s_[1:]}))
    outputs = model.run({"x": [1, 2, 3]})
    assert {name: each.tolist() for name, each in outputs.items()} == {"x": 1, "y": [-2, -3], "z": [1, 2, 3]}


def test_the_command_line_compiles_and_compares_a_slice(tmp_path):
    onnx.save(LAYER, source := tmp_path / "layer.onnx")
    invoke("compile", source, "--target", "host", "--slices", "y=:,-1:,::-2")
    assert castiron.load(tmp_path / "layer.iron").run({"x": np.ones((2, 5, 8), np.float32)})["y"].shape == (2, 1, 20)
    invoke("compare", tmp_path / "layer.iron", source, "--dims", "b=2,n=5")
    assert "is not a subscript" in invoke("compile", source, "--slices", "y=last", status=2)


@pytest.mark.parametrize(
    ("slices", "message"),
    [
        ({"z": 0}, "has no output 'z'"),
        ([("y", 0)], "must be a dict"),
        ({"y": ":,-1:"}, "not a whole number"),
        ({"y": np.s_[:, None]}, "not a whole number"),
        ({"y": np.s_[:1.5]}, "not a whole number"),
        ({"y": np.s_[::0]}, "a step is 0"),
        ({"y": np.s_[..., 0, ...]}, "more than one"),
        ({"y": np.s_[:, :, :, :]}, r"slices\[y\].*too many"),
        ({"y": np.s_[:, :, ..., :, :]}, r"slices\[y\].*ax[ie]s"),
        ({"y": np.s_[..., 40]}, r"slices\[y\].*out of range"),
    ],
)
def test_mistakes(slices, message, tmp_path):
    with pytest.raises(castiron.CompileError, match=message):
        compiled(tmp_path, LAYER, slices=slices)
