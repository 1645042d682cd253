"""Tensors that lie in others, where branches, loops and narrow types meet them. See also random_wiring.py."""

import numpy as np
import pytest

from tests.compiler.targets.cpu.small_models import Compiled, assert_close, model_of, normal

RNG = np.random.default_rng(0)
SQUARE, TALL = normal(RNG, 16, 16) / 4, normal(RNG, 32, 16) / 6
WEIGHTS = {"w": SQUARE, "tall": TALL, "rows": np.array([1, 0, 2, 0])}


def placed(folder):
    return (folder / "dump" / "stages.txt").read_text().count("\n      at [")


def test_a_loop_leaves_what_it_reads_from_outside_unchanged(tmp_path):
    graph = """g (float[n, 16] x, int64 count) => (float[n, 16] y) {
        outer = MatMul(x, w)
        y = Loop(count, , x) <body = b (int64 i, bool go, float[n, 16] h) => (bool more, float[n, 16] next) {
            more = Identity(go)  p = MatMul(h, w)  s = Add(p, outer)
            j = Concat<axis = 1>(outer, s)  q = MatMul(j, tall)  next = Tanh(q)
        }> }"""
    compiled = Compiled(tmp_path, model_of(graph, **WEIGHTS))
    assert placed(tmp_path) == 2
    for rows, count in [(7, 3), (0, 2), (33, 0), (1, 1)]:
        h = x = normal(RNG, rows, 16)
        for _ in range(count):
            h = np.tanh(np.hstack([x @ SQUARE, h @ SQUARE + x @ SQUARE]) @ TALL)
        assert_close(compiled.run(x=x, count=np.array(count)), h, 1e-5)


def test_branches_read_a_padding_that_was_made_before_them(tmp_path):
    graph = """g (float[n, 16] x, bool flag) => (float[?, 16] y, float[n, 16] z) {
        p = MatMul(x, w)  q = MatMul(p, w)  padded = Pad(p, rows)  r = Relu(q)  again = Pad(r, rows)
        y = If(flag) <then_branch = t () => (float[?, 16] a) { a = MatMul(padded, w) },
                      else_branch = e () => (float[?, 16] b) { b = MatMul(again, w) }>
        s = Add(p, q)  z = MatMul(s, w) }"""
    compiled = Compiled(tmp_path, model_of(graph, **WEIGHTS))
    assert placed(tmp_path) >= 2
    for rows, flag in [(9, True), (9, False), (0, True), (2, False)]:
        x = normal(RNG, rows, 16)
        p = x @ SQUARE
        y, z = compiled.run(x=x, flag=np.array(flag))
        assert_close(y, np.pad(p if flag else np.maximum(p @ SQUARE, 0), ((1, 2), (0, 0))) @ SQUARE)
        assert_close(z, (p + p @ SQUARE) @ SQUARE)


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("int64", np.int64), ("double", np.float64)])
def test_other_types_and_a_fill_that_is_fed(tmp_path, name, dtype):
    graph = f"""g ({name}[n, 16] x, {name}[16, 16] v, {name} fill) => ({name}[?, 16] y) {{
        p = MatMul(x, v)  padded = Pad(p, rows, fill)  y = MatMul(padded, v) }}"""
    compiled = Compiled(tmp_path, model_of(graph, rows=WEIGHTS["rows"]))
    assert placed(tmp_path) == 1
    for rows in (5, 0):
        x, v = (RNG.integers(-2, 3, shape).astype(dtype) for shape in ((rows, 16), (16, 16)))
        expected = np.pad(x @ v, ((1, 2), (0, 0)), constant_values=3) @ v
        np.testing.assert_array_equal(compiled.run(x=x, v=v, fill=np.array(3, dtype)), expected)


def test_a_long_chain_of_concatenations_starts_a_new_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr("castiron.compiler.schedule.copies._MOST_BOXES", 2)
    steps = " ".join(f"p{i} = MatMul(p{i - 1}, w)  j{i} = Concat<axis = 0>(j{i - 1}, p{i})" for i in (1, 2, 3))
    graph = f"g (float[n, 16] x) => (y) {{ p0 = MatMul(x, w)  j0 = Identity(p0)  {steps}  y = MatMul(j3, w) }}"
    compiled, x = Compiled(tmp_path, model_of(graph, w=SQUARE)), normal(RNG, 5, 16)
    assert "pointwise" in compiled.kernels
    assert_close(compiled.run(x=x), np.vstack([x @ np.linalg.matrix_power(SQUARE, i) for i in (2, 3, 4, 5)]))
