import numpy as np
import pytest

from tests.compiler.targets.cpu.small_models import Compiled, assert_close, convolved, model_of, normal


def convolution(weights, attributes="pads = [1, 1, 1, 1]", image="h, w", groups=1):
    graph = f"""g (float[n, {weights.shape[1] * groups}, {image}] x) => (float[n, ?, ?, ?] y) {{
        y = Conv<{attributes}, group = {groups}>(x, weights) }}"""
    return model_of(graph, weights=weights)


@pytest.mark.parametrize(("channels", "filters", "groups", "pads"), [(32, 64, 1, [1] * 4), (19, 70, 2, [0, 2, 0, 1])])
def test_random_shapes(tmp_path, target, channels, filters, groups, pads):
    rng = np.random.default_rng(channels)
    weights = normal(rng, filters * groups, channels, 3, 3)
    compiled = Compiled(tmp_path, convolution(weights, f"pads = {pads}", groups=groups), target)
    assert "winograd" in compiled.kernels
    for size in [(0, 5, 5), (1, 3, 3), *rng.integers((1, 3, 3), (4, 24, 24), (5, 3))]:
        x = normal(rng, size[0], channels * groups, *size[1:])
        assert_close(compiled.run(x=x), convolved(x, weights, pads=pads, group=groups), 1e-6)


@pytest.mark.parametrize("number", [np.inf, -np.inf, np.nan, 1e30, 1e12])
def test_an_extreme_value_reaches_only_its_own_windows(tmp_path, number):
    rng = np.random.default_rng(0)
    weights, x = normal(rng, 32, 32, 3, 3), normal(rng, 1, 32, 9, 9)
    x[0, 7, 4, 5] = number
    found = Compiled(tmp_path, convolution(weights)).run(x=x)
    np.testing.assert_allclose(found, convolved(x, weights, pads=[1] * 4), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("attributes", "image", "spoil"),
    [
        ("strides = [1, 2]", "h, w", None),
        ("dilations = [2, 1]", "h, w", None),
        ("strides = [1, 1]", "5, 5", None),
        ("strides = [1, 1]", "h, w", lambda weights: np.where(weights > 3, np.inf, weights)),
        ("strides = [1, 1]", "h, w", np.round),  # exact in bfloat16, which halves the file
    ],
)
def test_where_it_does_not_apply(tmp_path, attributes, image, spoil):
    weights = (spoil or np.asarray)(normal(np.random.default_rng(1), 64, 32, 3, 3))
    kernels = Compiled(tmp_path, convolution(weights, attributes, image)).kernels
    assert "product" in kernels
    assert "winograd" not in kernels


def masked(weights, taps, factor, filters=slice(None)):
    weights = weights.copy()
    weights.reshape(*weights.shape[:2], 9)[filters, :, taps] *= np.float32(factor)
    return weights


@pytest.mark.parametrize(
    ("taps", "factor", "filters"),
    [(slice(4, 9), 0, slice(None)), (slice(5, 9), 1e-4, slice(None)), (4, 0, 3), (5, 1e-7, 3)],
)
def test_a_large_value_stays_out_where_its_weight_is_zero_or_tiny(tmp_path, taps, factor, filters):
    rng = np.random.default_rng(2)
    weights, x = masked(normal(rng, 32, 32, 3, 3), taps, factor, filters), normal(rng, 1, 32, 12, 12)
    x[0, :, 5, 5] = 1e8
    found = Compiled(tmp_path, convolution(weights)).run(x=x)
    error = np.abs(found - convolved(x, weights, pads=[1] * 4))
    assert (error <= 1e-6 * convolved(np.abs(x), np.abs(weights), pads=[1] * 4)).all()


def test_a_pruned_channel_does_not_rule_it_out(tmp_path):
    weights = normal(np.random.default_rng(3), 32, 32, 3, 3)
    weights[:, 4] = weights[7] = 0
    assert "winograd" in Compiled(tmp_path, convolution(weights)).kernels


def test_bits_do_not_depend_on_threads_beside_a_huge_value(tmp_path):
    rng = np.random.default_rng(4)
    compiled, x = Compiled(tmp_path, convolution(normal(rng, 32, 32, 3, 3))), normal(rng, 1, 32, 20, 20)
    x[0, 0, 0, 0] = 1e30
    np.testing.assert_array_equal(compiled.run(7, x=x), compiled.run(1, x=x))
