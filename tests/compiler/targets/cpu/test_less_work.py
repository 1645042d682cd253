"""Kernels that are shared between layers, rows that nobody reads, and weights that are stored once."""

import ml_dtypes
import numpy as np
import onnx.reference
import pytest

import castiron
from castiron.cli.profile import profile_calls
from tests.compiler.targets.cpu.small_models import Compiled, assert_close, model_of, normal


def check(compiled, model, **feeds):
    found, expected = compiled.run(**feeds), onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    for each, wanted in zip(found if len(expected) > 1 else [found], expected, strict=True):
        assert_close(each, wanted, 1e-5)


def operations(compiled, **feeds):
    with castiron.load(compiled.path) as model:
        return sum(each.operations for each in profile_calls(model, lambda: model.run(feeds), 0).commands)


@pytest.mark.parametrize(("factor", "kernels"), [(2, 1), (3, 2)])
def test_equal_layers_share_a_kernel_and_keep_their_own_weights(tmp_path, factor, kernels):
    rng = np.random.default_rng(0)
    weights = {name: normal(rng, 24, 24) for name in ("w1", "w2")} | {name: normal(rng, 24) for name in ("c1", "c2")}
    graph = """g (float[n, 24] x) => (float[n, 24] y) {
        p = MatMul(x, w1) q = Add(p, c1) r = Mul(q, f1) s = MatMul(r, w2) t = Add(s, c2) y = Mul(t, f2) }"""
    model = model_of(graph, **weights, f1=np.float32(2), f2=np.float32(factor))
    compiled = Compiled(tmp_path, model)
    assert len(compiled.kernels) == kernels
    check(compiled, model, x=normal(rng, 5, 24))


def test_a_shared_kernel_names_the_node_that_failed(tmp_path):
    graph = """g (int64[n] i, int64[n] j) => (float[n] y, float[n] z) {
        [first] y = Gather(a, i) [second] z = Gather(b, j) }"""
    compiled = Compiled(tmp_path, model_of(graph, a=np.zeros(200, np.float32), b=np.ones(200, np.float32)))
    assert len(compiled.kernels) == 1
    with pytest.raises(castiron.Error, match="second"):
        compiled.run(i=np.array([0]), j=np.array([200]))


ENCODER = """g (float[b, n, 16] x) => (float[b, 16] y {outputs}) {{
    q = MatMul(x, wq) k = MatMul(x, wk) kt = Transpose<perm = [0, 2, 1]>(k) d = MatMul(q, kt) p = Softmax(d)
    a = MatMul(p, x) r = Add(a, x) l = LayerNormalization(r, scale) h = MatMul(l, w) e = Relu(h)
    {between} y = Gather<axis = 1>(z, position) }}"""


def encoder(position, outputs="", between="z = Identity(e)"):
    rng = np.random.default_rng(1)
    weights = {name: normal(rng, 16, 16) / 4 for name in ("wq", "wk", "w")}
    graph = ENCODER.format(outputs=outputs, between=between)
    return model_of(graph, **weights, scale=normal(rng, 16), position=np.int64(position))


@pytest.mark.parametrize("position", [0, 2, -1])
def test_only_the_row_that_is_read_is_computed(tmp_path, position):
    model, x = encoder(position), normal(np.random.default_rng(2), 3, 40, 16)
    compiled = Compiled(tmp_path, model)
    check(compiled, model, x=x)
    keys, one_query = 2 * 40 * 16 * 16, 2 * 2 * 16 * 16 + 2 * 2 * 40 * 16
    assert operations(compiled, x=x) == 3 * (keys + one_query)
    with pytest.raises(castiron.Error):
        compiled.run(x=x[:, :0])


@pytest.mark.parametrize(
    "change", [{"outputs": ", float[b, n, 16] h"}, {"between": "z = Softmax<axis = 1>(e)"}], ids=["output", "mixed"]
)
def test_rows_that_something_else_reads_are_all_computed(tmp_path, change):
    model, x = encoder(0, **change), normal(np.random.default_rng(3), 1, 40, 16)
    compiled = Compiled(tmp_path, model)
    check(compiled, model, x=x)
    assert operations(compiled, x=x) == 40 * (3 * 2 * 16 * 16 + 2 * 2 * 40 * 16)


@pytest.mark.parametrize("exact_in", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_table_and_its_transpose_are_stored_once(tmp_path, target, exact_in):
    rng = np.random.default_rng(4)
    table = normal(rng, 1003, 202).astype(exact_in).astype(np.float32)
    almost = table.T.copy()
    almost[-1, -1] *= 2
    graph = "g (int64[n] i) => (float[n, 202] e, float[n, 1003] y) { e = Gather(table, i) y = MatMul(e, w) }"
    rows, sizes = np.r_[0, 1002, -1, rng.integers(0, 1003, 30)], []
    for weights in (table.T, almost):
        compiled = Compiled(tmp_path, model_of(graph, table=table, w=weights), target)
        embedded, scores = compiled.run(i=rows)
        np.testing.assert_array_equal(embedded, table[rows])
        assert_close(scores, table[rows].astype(np.float64) @ weights)
        sizes.append(compiled.path.stat().st_size)
    assert sizes[1] - sizes[0] > 0.9 * table.nbytes
