"""The lowerings that have several methods, at sizes that reach each of them."""

import numpy as np

from tests.compiler.graph import test_small_loops as loops
from tests.compiler.ops.one_node import loaded, one_node
from tests.compiler.ops.test_ranking import check_suppression, check_top_k
from tests.compiler.ops.test_separable_pools import WINDOWS, check_pools


def test_top_k():
    check_top_k("float32", 1, "vulkan", (0, 17, 33, 300), device="vulkan")


def test_suppression():
    check_suppression("vulkan", (9, 100), device="vulkan")


def test_pools():
    check_pools(WINDOWS["grouped"], [0, 1, 2, 3], "vulkan", device="vulkan")


def test_small_loops(tmp_path):
    loops.check(loops.CELL, loops.cell_calls(), tmp_path, "vulkan", target="vulkan")
    loops.check(loops.SWAPPING, loops.swapping_calls(), tmp_path, "vulkan", target="vulkan")
    loops.check(loops.BRANCHING, loops.branching_calls(), tmp_path, "vulkan", target="vulkan")


def test_top_k_of_a_vocabulary_stays_within_lavapipes_rounds():
    x = np.random.default_rng(0).standard_normal(50_000, np.float32)
    model, feeds = one_node("TopK", [x, [50]], outputs=2)
    with loaded(model, "vulkan", device="vulkan") as compiled:
        np.testing.assert_array_equal(compiled.run(feeds)["y1"], np.argsort(-x, kind="stable")[:50])
