"""ONNX's attention operators, beyond its own cases: longer, with symbolic sizes, and in the fused kernel."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import castiron
from tests.compiler.ops.input_forms import Call, Form, build, check, form_of, integers, normal, ours, pick, seeds


def check_with_reference(call, form):
    model, feeds = build(call)
    check(call, form, ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.parametrize("seed", seeds(9))
def test_attention(seed):
    rng = np.random.default_rng(seed)
    batch, kv_heads, group = integers(rng, 1, 3, 3)
    queries, new, past = pick(rng, 1, 7, 33), pick(rng, 1, 20, 290), pick(rng, 0, 5)
    cache = pick(rng, "none", "past", "lengths")
    keys = new + past * (cache == "past")
    mask_shape = (*pick(rng, (), (batch, 1), (kv_heads * group,)), queries, pick(rng, keys, -(-keys // 2)))
    inputs = [
        normal(rng, batch, kv_heads * group, queries, 12),
        *normal(rng, 2, batch, kv_heads, new, 12),
        pick(rng, None, normal(rng, *mask_shape), rng.random(mask_shape) < 0.6),
        *(normal(rng, 2, batch, kv_heads, past, 12) if cache == "past" else [None, None]),
        rng.integers(0, keys + 1, batch) if cache == "lengths" else None,
    ]
    attributes = {"is_causal": pick(rng, 0, 1), "softcap": pick(rng, 0.0, 1.5), "left_window_size": pick(rng, -1, 3)}
    attributes |= {"right_window_size": pick(rng, -1, 2), "qk_matmul_output_mode": pick(rng, 1, 2, 3)}
    check_with_reference(Call("Attention", inputs, attributes, pick(rng, 1, 4), opset=25), form_of(seed))


def test_only_a_mask_makes_zeros_and_a_nan_in_the_data_shows():
    queries, keys, values = normal(np.random.default_rng(0), 3, 1, 1, 3, 8)
    queries[0, 0, :2, 0] = np.nan
    mask = np.array([[False] * 3, [True] * 3, [True] * 3])
    (result,) = ours(Call("Attention", [queries, keys, values, mask], opset=24, data=4))
    assert (result[0, 0, 0] == 0).all() and np.isnan(result[0, 0, 1]).all() and np.isfinite(result[0, 0, 2]).all()


def test_the_most_extreme_lengths_do_not_overflow():
    operands, limits = normal(np.random.default_rng(0), 3, 2, 1, 4, 8), np.iinfo(np.int64)
    lengths = np.array([limits.min, limits.max])
    (result,) = ours(Call("Attention", [*operands, None, None, None, lengths], {"is_causal": 1}, opset=24, data=7))
    assert not result[0].any()
    np.testing.assert_allclose(result[1], ours(Call("Attention", list(operands), opset=24, data=3))[0][1], rtol=1e-6)


def fused_calls():
    rng = np.random.default_rng(0)
    queries, keys, values = normal(rng, 1, 40, 64), *normal(rng, 2, 1, 40, 32)
    past, mask, contrib = normal(rng, 2, 1, 2, 9, 16), np.ones((1, 49), np.int32), {"domain": "com.microsoft"}
    heads = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1, "softcap": 5.0}
    yield Call("Attention", [queries, keys, values, mask > 0, *past], heads, opset=24, data=6)
    yield Call("Attention", [keys, normal(rng, 32, 96), None, mask, past], contrib | {"num_heads": 2}, 2)
    yield Call("MultiHeadAttention", [keys, keys, values], contrib | {"num_heads": 2}, data=3)
    inputs = [queries, keys, values, *past, np.array([48], np.int32), np.int32(49)]
    yield Call("GroupQueryAttention", inputs, contrib | {"num_heads": 4, "kv_num_heads": 2}, 3, data=7)


@pytest.mark.parametrize("call", list(fused_calls()), ids=lambda call: call.op)
def test_it_reaches_the_fused_kernel(call, tmp_path):
    castiron.compile(build(call)[0], tmp_path / "model.iron", target="host", dump=tmp_path)
    (kernels,) = tmp_path.glob("*.kernels.txt")
    assert any(line.startswith("attention") for line in kernels.read_text().splitlines())


@pytest.mark.parametrize("position", [-1, 5])
def test_a_position_outside_the_rotary_tables_is_an_error(position):
    rng = np.random.default_rng(0)
    call = Call("RotaryEmbedding", [normal(rng, 1, 2, 1, 8), *normal(rng, 2, 5, 4), np.array([[position]])], opset=23)
    with pytest.raises(castiron.RunError, match="a position is outside"):
        ours(call, Form.channels_last)


@pytest.mark.parametrize("seed", seeds(4))
def test_linear_attention(seed):
    rng = np.random.default_rng(seed)
    rule, (batch, length, key_heads) = ["gated_delta", "linear", "gated", "delta"][seed % 4], integers(rng, 1, 4, 3)
    query_heads, heads = pick(rng, (2 * key_heads, key_heads), (key_heads, 3 * key_heads))
    depth, width = pick(rng, 3, 16), pick(rng, 5, 37)
    inputs = [
        *(normal(rng, batch, length, count * depth) / 3 for count in (query_heads, key_heads)),
        normal(rng, batch, length, heads * width),
        pick(rng, None, normal(rng, batch, heads, depth, width)),
        -abs(normal(rng, batch, length, heads * pick(rng, 1, depth))) if "gated" in rule else None,
        abs(normal(rng, batch, length, pick(rng, 1, heads))) if "delta" in rule else None,
    ]
    attributes = {"q_num_heads": query_heads, "kv_num_heads": key_heads, "v_num_heads": heads * (heads != key_heads)}
    check_with_reference(Call("LinearAttention", inputs, attributes | {"update_rule": rule}, 3, 29), form_of(seed))
