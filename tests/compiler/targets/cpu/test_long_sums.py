import numpy as np
import pytest

from tests.compiler.targets.cpu.small_models import Compiled, assert_close, model_of, normal


@pytest.mark.parametrize("channels", [3, 45])
def test_threads_share_the_terms_of_a_global_pool(tmp_path, target, channels):
    graph = f"g (float[n, h, w, {channels}] x) => (y) {{ s = ReduceSum<keepdims = 0>(x, axes)  y = Relu(s) }}"
    compiled = Compiled(tmp_path, model_of(graph, axes=np.array([1, 2])), target)
    assert compiled.kernels == ["reduction", "reduction"]
    for size in [(2, 40, 33), (1, 16, 16), (3, 1, 1), (2, 0, 5), (0, 4, 4)]:
        x = normal(np.random.default_rng(0), *size, channels)
        found = compiled.run(x=x, threads=1)
        assert_close(found, np.maximum(x.sum((1, 2), np.float64), 0))
        np.testing.assert_array_equal(compiled.run(x=x, threads=3), found)


def test_a_sum_that_reads_elements_again_gets_no_temporary(tmp_path):
    graph = """g (float[n, k, 1] x, float[k, 16] z) => (y) {
        d = Sub(x, z)  a = Abs(d)  y = ReduceSum<keepdims = 0>(a, axes) }"""
    assert Compiled(tmp_path, model_of(graph, axes=np.array([1]))).kernels == ["reduction"]
