"""What onnxruntime-genai's model builder writes for today's decoders, against ONNX Runtime."""

import numpy as np
import pytest

import castiron
from castiron.cli.profile import _work_of_one_call
from tests.compiler.ops.input_forms import Form, build, check, form_of, normal, ours, pick, seeds, theirs
from tests.compiler.ops.one_node import loaded
from tests.compiler.ops.test_contrib_lowerings import contrib, maybe


def group_query(rng, lengths, new, rows, added=None, **attributes):
    batch, angles = len(lengths), normal(rng, 400, 8)
    inputs = [
        normal(rng, batch, new, 64),
        *normal(rng, 2, batch, new if added is None else added, 32),
        *normal(rng, 2, batch, 2, rows, 16),
        np.array(lengths, np.int32) - 1,
        np.array(max(lengths), np.int32),
        np.cos(angles),
        np.sin(angles),
        *[None] * 7,
    ]
    return contrib("GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, do_rotary=1, **attributes)


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_sinks_and_smoothing(seed):
    rng = np.random.default_rng(seed)
    lengths, new = [([5, 5], 5), ([300], 1), ([9], 3), ([8, 3], 1)][seed % 4]
    attributes = {"local_window_size": pick(rng, -1, 4), "softcap": pick(rng, 0.0, 2.0), "smooth_softmax": seed % 2}
    call = group_query(rng, lengths, new, max(lengths) - new, **attributes)
    call.inputs[10] = maybe(rng, normal(rng, len(lengths), 1, new, max(lengths)))
    call.inputs[11] = None if seed % 4 == 1 else 3 * normal(rng, 4)
    check(call, form_of(seed))


@pytest.mark.parametrize("seed", seeds(4, 30))
def test_a_sliding_cache(seed):
    rng = np.random.default_rng(seed)
    lengths, new = [([3], 3), ([11, 11], 11), ([13, 4], 1), ([30], 9), ([int(rng.integers(2, 30))], 1)][seed % 5]
    rows = int(rng.integers(4, 8))
    call = group_query(rng, lengths, new, rows, local_window_size=4, sliding_window_cache=1)
    call.inputs[11] = maybe(rng, normal(rng, 4))
    (y, *caches), (expected, *expected_caches) = ours(call, form_of(seed)), theirs(call)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    for row, length in enumerate(lengths):
        held = length + (rows - 3) * min((rows - length) // (rows - 3), 0)  # the other rows are unspecified
        for cache, wanted in zip(caches, expected_caches, strict=True):
            assert cache.shape == wanted.shape
            np.testing.assert_allclose(cache[row, :, :held], wanted[row, :, :held], atol=1e-5)


def test_a_sliding_cache_must_hold_its_window():
    call = group_query(np.random.default_rng(0), [9], 1, 3, local_window_size=4, sliding_window_cache=1)
    with pytest.raises(castiron.CompileError, match="needs at least the window's 4"):
        ours(call)


@pytest.mark.parametrize(("lengths", "new", "window"), [([6], 6, -1), ([7, 7], 1, 3), ([9], 4, -1)])
def test_a_layer_that_shares_a_cache_has_no_keys(lengths, new, window):
    call = group_query(np.random.default_rng(0), lengths, new, lengths[0], added=0, local_window_size=window)
    check(call, form_of(new))


def test_attention_that_is_not_causal():
    check(group_query(np.random.default_rng(0), [6], 4, 2, causal=0))


def test_norms_of_queries_and_keys():
    """ONNX Runtime has them only on GPUs, so it gets queries and keys that are normalized already."""
    rng = np.random.default_rng(0)
    plain = group_query(rng, [7], 3, 4)
    call = contrib(plain.op, list(plain.inputs), 3, **plain.attributes, qk_norm_epsilon=0.1, k_norm_epsilon=0.5)
    call.inputs[14:16] = normal(rng, 2, 16)
    for position, epsilon in enumerate([0.1, 0.5]):
        heads = plain.inputs[position].reshape(1, 3, -1, 16)
        scaled = heads / np.sqrt(np.square(heads).mean(-1, keepdims=True) + epsilon) * call.inputs[14 + position]
        plain.inputs[position] = scaled.reshape(1, 3, -1)
    check(call, Form.dynamic, theirs(plain))


def experts(rng, tokens, bits=None, block=0, has_zeros=False, count=5, width=64, inner=32, **attributes):
    is_gated = attributes.setdefault("activation_type", "swiglu") == "swiglu"
    attributes = {"k": 2, "swiglu_fusion": int(is_gated), **attributes}
    inputs, zeros = [normal(rng, 1, tokens, width), normal(rng, tokens, count)], []
    for columns, depth in [(inner * (1 + is_gated), width), (width, inner)]:
        if bits is None:
            inputs.append(normal(rng, count, columns, depth) / 4)
        else:
            shape = (count, columns, depth // block) if block else (count, columns)
            inputs.append(rng.integers(0, 256, (count, columns, depth * bits // 8), np.uint8))
            inputs.append(rng.uniform(0.5, 1, shape).astype(np.float32) / 2**bits)
            zeros.append(rng.integers(0, 256, (*shape[:-1], -(-shape[-1] * bits // 8)), np.uint8))
        inputs.append(maybe(rng, normal(rng, count, columns)))
    if bits is None:
        return contrib("MoE", inputs, data=2, **attributes)
    inputs += [None] * 3 + (zeros if has_zeros else [None] * 2)
    return contrib(
        "QMoE", inputs, data=2, expert_weight_bits=bits, **attributes, **({"block_size": block} if block else {})
    )


@pytest.mark.parametrize("seed", seeds(3, 30))
def test_experts(seed):
    rng = np.random.default_rng(seed)
    activation = ["swiglu", "gelu", "swiglu", "silu", "relu", "identity"][seed % 6]
    attributes = {"activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 2.0} if seed % 4 == 2 else {}
    attributes |= {"normalize_routing_weights": pick(rng, 0, 1), "k": pick(rng, 1, 2, 5)}
    tokens = [1, 90, 37, 3][seed % 4]
    check(experts(rng, tokens, width=24, inner=19, activation_type=activation, **attributes), form_of(seed))


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_quantized_experts(seed):
    rng = np.random.default_rng(seed)
    bits, block, has_zeros = [(4, 32, False), (4, 16, True), (8, 0, False), (4, 0, True), (2, 32, True)][seed % 5]
    call = experts(rng, pick(rng, 1, 4, 50), bits, block, has_zeros, normalize_routing_weights=seed % 2)
    if seed % 4 > 1:
        call.inputs += [None, np.abs(normal(rng, *call.inputs[1].shape))]
    check(call, form_of(seed))


@pytest.mark.parametrize(("activation", "fusion"), [("geglu", 1), ("geglu", 2), ("relu2", 0)])
def test_activations_that_onnx_runtime_has_only_on_gpus(activation, fusion):
    rng = np.random.default_rng(0)
    x, scores, first, second = (
        normal(rng, 3, 8),
        normal(rng, 3, 4),
        normal(rng, 4, 12, 8),
        normal(rng, 4, 8, 6 if fusion else 12),
    )
    inner = np.einsum("tk,tnk->tn", x, first[scores.argmax(1)])
    gate, linear = (inner[:, ::2], inner[:, 1::2]) if fusion == 1 else np.split(inner, 2, 1)
    gated = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * linear
    expected = np.einsum("tk,tnk->tn", gated if fusion else np.maximum(inner, 0) ** 2, second[scores.argmax(1)])
    attributes = {"activation_type": activation, "swiglu_fusion": fusion, "normalize_routing_weights": 1}
    check(contrib("MoE", [x, scores, first, None, second], k=1, **attributes), expected=[expected])


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [2, 40])
def test_layers_of_16_bit_floats(tokens):
    rng = np.random.default_rng(0)
    attention = group_query(rng, [tokens + 3], tokens, 5, local_window_size=4, sliding_window_cache=1)
    attention.inputs[11] = normal(rng, 4)
    for call in (experts(rng, tokens), experts(rng, tokens, 4, 32), attention):
        floats = [i for i, each in enumerate(call.inputs) if each is not None and each.dtype == np.float32]
        for i in floats:
            call.inputs[i] = call.inputs[i].astype(np.float16).astype(np.float32)
        expected = theirs(call)[0]
        for i in floats:
            call.inputs[i] = call.inputs[i].astype(np.float16)
        found = ours(call)[0]
        assert found.dtype == np.float16
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def test_equal_scores_pick_the_experts_that_onnx_runtime_picks():
    for bits in (None, 4):
        call = experts(np.random.default_rng(0), 3, bits)
        call.inputs[1] = np.round(call.inputs[1] / 3)
        check(call)


def test_an_expert_that_no_token_picks_costs_nothing():
    rng, work = np.random.default_rng(0), []
    for count in (4, 12):
        call = experts(rng, 1, count=count)
        call.inputs[2][3:] = np.nan
        source, _ = build(call)
        for each in source.graph.input:
            each.type.tensor_type.shape.dim[-2].dim_param = "tokens"
        model = loaded(source)
        for tokens in (0, 1, 144):
            feeds = {
                "in0": normal(rng, 1, tokens, 64),
                "in1": np.tile(-np.arange(count, dtype=np.float32), (tokens, 1)),
            }
            assert np.isfinite(model.run(feeds)["out0"]).all()
            counted = _work_of_one_call(model._open_module(), lambda: model.run(feeds), 1)  # noqa: B023
            work.append(sum(each[:, 0].sum() for each in counted.values()))
    assert work == [2 * tokens * 2 * (64 * 64 + 32 * 64) for tokens in (0, 1, 144)] * 2


def test_scores_that_are_nan_spoil_only_their_token():
    call = experts(np.random.default_rng(0), 20)
    expected = theirs(call)[0]
    call.inputs[1][3] = expected[0, 3] = np.nan
    check(call, expected=[expected])


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_causal_convolution(seed):
    rng = np.random.default_rng(seed)
    dilation, is_last = pick(rng, 1, 2), seed % 2
    x, past = (normal(rng, *((2, n, 3, 4) if is_last else (2, 12, n))) for n in (pick(rng, 1, 9), 2 * dilation))
    inputs = [x, normal(rng, 12, 1, 3), maybe(rng, normal(rng, 12)), maybe(rng, past)]
    attributes = {"activation": pick(rng, "none", "silu"), "dilation": dilation, "channels_last": is_last}
    check(contrib("CausalConvWithState", inputs, 2, **attributes), form_of(seed))


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_linear_attention(seed):
    rng = np.random.default_rng(seed)
    queries, keys, heads = [(2, 2, 4), (4, 2, 2), (2, 2, 2), (2, 4, 4)][seed % 4]
    rule = pick(rng, "linear", "gated", "delta", "gated_delta")
    inputs = [
        *(normal(rng, 2, 5, width) / 3 for width in (queries * 8, keys * 8, heads * 6)),
        maybe(rng, normal(rng, 2, heads, 8, 6)),
        -np.abs(normal(rng, 2, 5, heads * pick(rng, 1, 8))) if "gated" in rule else None,
        np.abs(normal(rng, 2, 5, pick(rng, 1, heads))) / 3 if "delta" in rule else None,
    ]
    attributes = {"q_num_heads": queries, "kv_num_heads": heads, "update_rule": rule, "scale": pick(rng, 0.0, 0.5)}
    check(contrib("LinearAttention", inputs, 2, **attributes), form_of(seed))


@pytest.mark.parametrize("seed", seeds(3, 30))
def test_gated_delta_net(seed):
    rng = np.random.default_rng(seed)
    tokens, gate = pick(rng, (2, 5), (10,)), ["softplus", "none", "sigmoid"][seed % 3]
    parts = [normal(rng, *tokens, *shape) / 3 for shape in [(2, 8), (2, 8), (4, 6)]]
    parts[1][..., 0, 0, :] *= 1e-5  # where the epsilon of the norm shows
    packed = np.concatenate([each.reshape(*tokens, -1) for each in parts], -1)
    by_key = [8] * (seed % 2)
    inputs = [
        *([packed, None, None] if seed % 4 == 2 else parts),
        None,
        -np.abs(normal(rng, *tokens, 4, *by_key)),
        np.abs(normal(rng, *tokens, 4)) / 3,
        normal(rng, 2, 4, 6, 8),
        *[normal(rng, 4), normal(rng, 4, *by_key)] * (gate != "none"),
    ]
    attributes = {
        "gate_activation": gate,
        "beta_activation": pick(rng, "none", "sigmoid"),
        "qk_l2_norm": int(seed % 4 < 3),
    }
    check(contrib("GatedDeltaNet", inputs, 2, **attributes), form_of(seed))


def test_gates():
    rng = np.random.default_rng(0)
    x, y = normal(rng, 2, 2, 3, 12)
    check(contrib("LinearAttentionGate", [x * 20, *normal(rng, 2, 12), y], 2))
    check(contrib("GatedAdd", [x, y, normal(rng, 2, 3, 1)]))
    check(contrib("GatedRMSNorm", [x / 300, normal(rng, 4), y]), Form.dynamic)
    check(contrib("GatedRMSNorm", [x, normal(rng, 12), y], activation="sigmoid", epsilon=0.1))


@pytest.mark.parametrize("layout", [0, 1])
def test_rotation_by_three_positions(layout):
    rng = np.random.default_rng(0)
    inputs = [normal(rng, 2, 5, 64), rng.integers(0, 9, (3, 2, 5)), *normal(rng, 2, 9, 8)]
    attributes = {"num_heads": 2, "rotary_embedding_dim": 16, "mrope_section": [5, 2, 1], "interleaved": layout}
    check(contrib("MRotaryEmbedding", inputs, mrope_layout=layout, **attributes), form_of(layout))
