"""Lanes that read at small, fixed distances from one another get loads and shuffles, and no gather."""

import numpy as np
import pytest

from tests.compiler.targets.cpu.small_models import Compiled, assert_close, convolved, model_of, normal

TYPES = {"float": np.float32, "uint8": np.uint8, "int64": np.int64}


@pytest.mark.parametrize(
    ("name", "step"),
    [("float", 2), ("uint8", 2), ("int64", 2), ("float", 3), ("uint8", 4), ("float", -1), ("float", 6)],
)
def test_strided_and_padded(tmp_path, target, name, step):
    graph = f"g ({name}[n] x) => ({name}[?] y) {{ s = Slice(x, first, last, axes, step) y = Pad(s, pads) }}"
    first, last = (1, 2**62) if step > 0 else (-1, -(2**62))
    numbers = {"first": [first], "last": [last], "axes": [0], "step": [step], "pads": [3, 2]}
    compiled = Compiled(tmp_path, model_of(graph, **{key: np.array(each) for key, each in numbers.items()}), target)
    assert ("gather" in compiled.text) == (step > 4)
    for length in range(150):
        x = np.arange(length, dtype=TYPES[name])
        np.testing.assert_array_equal(compiled.run(x=x), np.pad(x[first::step], (3, 2)))


@pytest.mark.parametrize("times", [2, 3, 4])
def test_repeated_and_padded(tmp_path, target, times):
    """The padding masks off some, but not all, of the lanes that read the first element."""
    graph = "g (float[n] x) => (float[?] y) { r = Resize(x, , scales) y = Pad(r, pads) }"
    compiled = Compiled(tmp_path, model_of(graph, scales=np.float32([times]), pads=np.array([3, 2])), target)
    assert ("shuffle" in compiled.text) == (times != 3)
    for length in range(1, 50):
        x = np.arange(1, length + 1, dtype=np.float32)
        np.testing.assert_array_equal(compiled.run(x=x), np.pad(x.repeat(times), (3, 2)))


@pytest.mark.parametrize(
    ("channels", "filters", "kernel"), [(2, 2, "neighbours"), (4, 4, "neighbours"), (4, 6, "product")]
)
def test_convolution_of_tiny_groups(tmp_path, target, channels, filters, kernel):
    rng, groups = np.random.default_rng(channels), 11
    weights = normal(rng, groups * filters, channels, 2, 3)
    graph = f"""g (float[n, {groups * channels}, h, w] x) => (float[n, ?, ?, ?] y) {{
        y = Conv<group = {groups}, pads = [1, 1, 0, 1], strides = [2, 1]>(x, weights) }}"""
    compiled = Compiled(tmp_path, model_of(graph, weights=weights), target)
    assert kernel in compiled.kernels
    for width in (1, 8, 19):
        x = normal(rng, 2, groups * channels, 5, width)
        assert_close(compiled.run(x=x), convolved(x, weights, (2, 1), (1, 1, 0, 1), group=groups))


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_an_index_that_turns_at_an_edge_is_loaded_whole_elsewhere(tmp_path, target, mode):
    graph = f'g (float[n] x) => (float[?] y) {{ y = Pad<mode = "{mode}">(x, pads) }}'
    compiled = Compiled(tmp_path, model_of(graph, pads=np.array([9, 2])), target)
    assert " load " in compiled.text
    for length in range(10, 60):
        x = np.arange(length, dtype=np.float32)
        np.testing.assert_array_equal(compiled.run(x=x), np.pad(x, (9, 2), mode))


@pytest.mark.parametrize(("width", "is_split"), [("n", True), (20, True), (11, False)])
def test_a_tile_is_copied_row_by_row(tmp_path, width, is_split):
    graph = f"g (float[2, {width}] x) => (y) {{ y = Tile(x, repeats) }}"
    compiled = Compiled(tmp_path, model_of(graph, repeats=np.array([2, 5])))
    assert ("gather" not in compiled.text) == is_split
    for length in (0, 1, 37) if width == "n" else [width]:
        x = normal(np.random.default_rng(0), 2, length)
        np.testing.assert_array_equal(compiled.run(x=x), np.tile(x, (2, 5)))
