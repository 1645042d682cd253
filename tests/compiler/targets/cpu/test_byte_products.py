"""Products of bytes at the limits of 16-bit sums, where vpmaddubsw would saturate or a sum of steps would wrap."""

import itertools

import numpy as np
import pytest

from tests.compiler.targets.cpu.small_models import Compiled, convolved, model_of


@pytest.fixture(autouse=True)
def without_vnni(target, monkeypatch):
    monkeypatch.setenv("CASTIRON_TARGET", target)


def fed_product(folder, target):
    graph = "g (uint8[m, k] x, int8[k, n] w) => (int32[m, n] y) { y = MatMulInteger(x, w) }"
    return Compiled(folder, model_of(graph), target)


def test_one_hot_spot_among_small_values(tmp_path, target):
    """Each position of a row, a column and a step gets its turn, with sums just inside and just outside 16 bits."""
    compiled, rng = fed_product(tmp_path, target), np.random.default_rng(0)
    spots = [[64, 64], [64, 65], [127, 127], [127, -128], [-64, -64], [-64, -65], [-128, -128]]
    for steps, sign, excess in itertools.product((2, 4, 8), (1, -1), (0, 1)):
        share = sign * 64 // steps
        spots.append([share, share, 0, 0] * (steps - 1) + [share, share + sign * excess])
    spots += [[127, 0, 0, 0, 127, -128], [-128] * 8]
    for _ in range(200):
        rows, depth, columns = rng.integers((1, 32, 1), (40, 260, 70))
        x, w = rng.integers(0, 2, (rows, depth), np.uint8), rng.integers(-1, 2, (depth, columns), np.int8)
        spot = spots[rng.integers(len(spots))]
        grain = rng.choice([2, 32])  # On the coarser one, a spot lies within one group of steps.
        start = rng.integers((depth - len(spot)) // grain + 1) * grain
        x[rng.integers(rows), start : start + len(spot)] = np.where(np.sign(spot) == np.sign(spot[0]), 255, 0)
        w[start : start + len(spot), rng.integers(columns)] = spot
        np.testing.assert_array_equal(compiled.run(x=x, w=w), x.astype(np.int32) @ w)


def test_every_share_of_unsafe_steps_on_any_number_of_threads(tmp_path, target):
    compiled, rng = fed_product(tmp_path, target), np.random.default_rng(1)
    for spread in (3, 7, 12, 20, 25, 30, 35, 50, 500):
        rows, depth, columns = rng.integers((6, 1400, 1), (300, 1800, 100))
        x = rng.choice(np.uint8([0, 255, 255, 255]), (rows, depth))
        w = rng.normal(0, spread, (depth, columns)).clip(-128, 127).astype(np.int8)
        for threads in (1, 3):
            np.testing.assert_array_equal(compiled.run(threads, x=x, w=w), x.astype(np.float64) @ w)


@pytest.mark.parametrize(("channels", "group"), [(3, 1), (20, 1), (10, 2)])
def test_windows_of_short_and_odd_runs(tmp_path, target, channels, group):
    rng = np.random.default_rng(channels)
    w = rng.normal(0, 30, (38, channels // group, 3, 3)).clip(-128, 127).astype(np.int8)
    graph = f"""g (uint8[1, {channels}, h, v] x) => (int32[1, 38, p, q] y) {{
        y = ConvInteger<pads = [1, 0, 1, 2], strides = [1, 2], group = {group}>(x, w) }}"""
    compiled = Compiled(tmp_path, model_of(graph, w=w), target)
    for largest in (40, 200, 255):
        x = rng.choice(np.uint8([0, largest, largest]), (1, channels, 19, 31))
        np.testing.assert_array_equal(compiled.run(x=x), convolved(x, w, (1, 2), (1, 0, 1, 2), group=group))
