"""The state of decoders as their exporters write them."""

import numpy as np
import onnx
import onnxruntime
import pytest

import castiron
from tests.cli.commandline import invoke
from tests.compiler.ops.input_forms import normal
from tests.runtime.test_growing_state import grows
from tests.sources import compiled, parse

CACHES = {"present.*": "past.*"}
MERGED = """g (float[b, new, 4] x, float[b, n, 4] encoded, bool[1] %(flag)s,
    float[b, old, 4] "past.self", float[b, n_out, 4] "past.cross")
    => (float[b, 1, 4] y, float[b, all, 4] "present.self", float[b, n_out, 4] "present.cross") {
    axes = Constant<value = int64[1] {1}>()
    y, "present.self", "present.cross" = If(%(flag)s) <
        then_branch = cached () => (y1, own1, cross1) {
            own1 = Concat<axis = 1>("past.self", x)
            cross1 = Constant<value = float[%(stand_in)s] {}>()
            s1 = ReduceSum(own1, axes)
            c1 = ReduceSum("past.cross", axes)
            y1 = Add(s1, c1)
        },
        else_branch = first () => (y2, own2, cross2) {
            own2 = Identity(x)
            cross2 = Neg(encoded)
            s2 = ReduceSum(own2, axes)
            c2 = ReduceSum(cross2, axes)
            y2 = Add(s2, c2)
        }>
}"""


@pytest.mark.parametrize(
    ("flag", "stand_in", "optimize"),
    [("use_cache_branch", "1, 0, 4", True), ("cached", "0, 1, 4", True), ("cached", "0", False)],
)
def test_a_merged_decoder_keeps_the_cache_of_its_encoder(flag, stand_in, optimize, tmp_path):
    source = MERGED % {"flag": flag, "stand_in": stand_in}
    model = castiron.load(compiled(tmp_path, source, state=CACHES, optimize=optimize))
    rng, state = np.random.default_rng(0), model.new_state()
    encoded, tokens = normal(rng, 2, 7, 4), normal(rng, 2, 6, 4)

    def step(start, stop):
        y = model.run({"x": tokens[:, start:stop], "encoded": encoded, flag: [start > 0]}, state=state)["y"]
        np.testing.assert_allclose(y[:, 0], tokens[:, :stop].sum(1) - encoded.sum(1), atol=1e-5)

    step(0, 3)
    state.truncate(2)
    step(2, 4)
    own, cross = state._variables
    step(4, 5)
    assert state._variables[1] is cross
    assert not optimize or state._variables[0].buffer is own.buffer
    state.truncate(1)
    state.select([1, 1, 0])
    encoded, tokens = encoded[[1, 1, 0]], tokens[[1, 1, 0]]
    step(1, 6)
    np.testing.assert_array_equal(state["past.cross"], -encoded)


def test_a_branch_may_empty_a_cache_on_purpose(tmp_path):
    model = castiron.load(
        compiled(tmp_path, MERGED % {"flag": "flush", "stand_in": "1, 0, 4"}, state=CACHES, dims={"b": 1})
    )
    state, ones = model.new_state(), np.ones((1, 2, 4), np.float32)
    for flush in (False, True):
        model.run({"x": ones, "encoded": ones, "flush": [flush]}, state=state)
    assert state["past.cross"].shape == (1, 0, 4)


def test_truncate_leaves_what_the_decoding_function_only_reads(tmp_path):
    encode = parse('g (float[n] x) => (float[n] "present.cross") { "present.cross" = Neg(x) }')
    decode = parse("""g (float[1] x, float[old] "past.self", float[m] "past.cross") => (float[1] y, "present.self") {
        "present.self" = Concat<axis = 0>("past.self", x)
        y = ReduceSum("past.cross")
    }""")
    model = castiron.load(compiled(tmp_path, {"encode": encode, "decode": decode}, state=CACHES))
    state = model.new_state()
    for function, x in [("encode", [1, 2, 3]), ("decode", [4]), ("decode", [5])]:
        model.run({"x": x}, function=function, state=state)
    state.truncate(1)
    assert (state["past.self"].tolist(), state["past.cross"].tolist()) == ([4], [-1, -2, -3])


def test_an_output_that_is_handed_on_shares_no_memory_with_the_state(tmp_path):
    source = "g (float[2] past) => (float[2] y, float[2] present) { y = Identity(past)  present = Identity(past) }"
    model = castiron.load(compiled(tmp_path, source, state={"present": "past"}))
    state = model.new_state({"past": [1, 2]})
    model.run({}, state=state)["y"][:] = 0
    assert state["past"].tolist() == [1, 2]


@pytest.mark.parametrize("past", ["b, old, width", "rows, old, width", "b, old, ?"])
def test_a_size_that_the_model_fixes_does_not_start_at_0(past, tmp_path):
    source = f"g (float[b, new, 5] x, float[{past}] past) => (present) {{ present = Concat<axis = 1>(past, x) }}"
    model = castiron.load(compiled(tmp_path, source, state={"present": "past"}))
    state = model.new_state()
    model.run({"x": np.ones((2, 3, 5), np.float32)}, state=state)
    state.truncate(2)
    state.select([0])
    assert state["past"].shape == (1, 2, 5)


@pytest.mark.parametrize("size", ["3", "n"])
def test_a_size_that_is_broadcast_starts_as_the_other_one(size, tmp_path):
    source = f"g (float[{size}] x, float[width] past) => (present) {{ present = Add(past, x) }}"
    model = castiron.load(compiled(tmp_path, source, state={"present": "past"}))
    for state, expected in [(model.new_state(), [1, 2, 3]), (model.new_state({"past": [10]}), [11, 12, 13])]:
        model.run({"x": [1, 2, 3]}, state=state)
        assert state["past"].tolist() == expected
        with pytest.raises(castiron.InputError, match="no cache"):
            state.truncate(1)


def decoder(node, more=""):
    """Its caches are declared as onnxruntime-genai's model builder declares them."""
    cache = "float[b, 2, old, kv_cache_dim]"
    model = parse(f"""g (float[b, new, 64] q, float[b, new, 32] k, float[b, new, 32] v, {more}
        {cache} "past.k", {cache} "past.v") => (y, "present.k", "present.v") {{
        y, "present.k", "present.v" = {node}
    }}""")
    model.opset_import[0].version = 23
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def group_query(attributes=""):
    inputs = '(q, k, v, "past.k", "past.v", lasts, total)'
    node = f"com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2 {attributes}>{inputs}"
    return decoder(node, "int32[b] lasts, int32 total,")


def tokens(rng, batch, new, lengths=None):
    feeds = {"q": normal(rng, batch, new, 64), "k": normal(rng, batch, new, 32), "v": normal(rng, batch, new, 32)}
    return feeds | (
        {"lasts": np.array(lengths, np.int32) - 1, "total": np.array(max(lengths), np.int32)} if lengths else {}
    )


class Pair:
    """A state, and the same caches as ONNX Runtime's inputs and outputs."""

    def __init__(self, source, folder, batch, rows=0):
        self.path = compiled(folder, source, state=CACHES)
        self.model, self.peer = castiron.load(self.path), onnxruntime.InferenceSession(source.SerializeToString())
        self.state, self.past = self.model.new_state(), [np.zeros((batch, 2, rows, 16), np.float32)] * 2

    def step(self, feeds):
        y, *self.past = self.peer.run(None, feeds | dict(zip(("past.k", "past.v"), self.past, strict=True)))
        np.testing.assert_allclose(self.model.run(feeds, state=self.state)["y"], y, atol=1e-5)

    @property
    def buffer(self):
        return self.state._variables[0].buffer


def test_the_cache_of_onnx_attention_grows_in_place(tmp_path):
    source = decoder('Attention<q_num_heads = 4, kv_num_heads = 2>(q, k, v, "", "past.k", "past.v")')
    pair, rng = Pair(source, tmp_path, 2), np.random.default_rng(0)
    for new in (3, 1, 2):
        pair.step(tokens(rng, 2, new))
    assert grows(pair.path)


def test_sequences_of_different_lengths_grow_in_place(tmp_path):
    pair, rng = Pair(group_query(), tmp_path, 2), np.random.default_rng(0)
    pair.step(tokens(rng, 2, 6, [3, 6]))
    buffer = pair.buffer
    for length in (7, 8):
        pair.step(tokens(rng, 2, 1, [length - 3, length]))
    assert pair.buffer is buffer
    copy, before = pair.state.copy(), pair.state["past.k"]
    for length in (9, 10):
        pair.step(tokens(rng, 2, 1, [length - 3, length]))
    np.testing.assert_array_equal(copy["past.k"], before)
    np.testing.assert_array_equal(pair.state["past.k"][1], pair.past[0][1])
    np.testing.assert_array_equal(pair.state["past.k"][0, :, :7], pair.past[0][0, :, :7])


def test_a_call_that_starts_again_and_fails_leaves_the_cache(tmp_path):
    source = group_query()
    source.graph.input.append(onnx.helper.make_tensor_value_info("i", onnx.TensorProto.INT64, []))
    source.graph.node.append(onnx.helper.make_node("Gather", ["y", "i"], ["z"]))
    source.graph.output.add().name = "z"
    model, rng = castiron.load(compiled(tmp_path, source, state=CACHES)), np.random.default_rng(0)
    model.run(tokens(rng, 1, 5, [5]) | {"i": 0}, state=(state := model.new_state()))
    before = state["past.k"]
    with pytest.raises(castiron.RunError, match="out of range"):
        model.run(tokens(rng, 1, 3, [3]) | {"i": 9}, state=state)
    np.testing.assert_array_equal(state["past.k"], before)


def test_a_sliding_cache_starts_empty_and_can_be_rewound(tmp_path):
    pair = Pair(group_query(", local_window_size = 4, sliding_window_cache = 1"), tmp_path, 1, rows=5)
    rng = np.random.default_rng(0)
    pair.step(tokens(rng, 1, 7, [7]))
    earlier = pair.past
    for new, length in [(1, 8), (9, 17), (1, 18)]:
        pair.step(tokens(rng, 1, new, [length]))
    pair.state.truncate(7)
    pair.past = earlier
    pair.step(tokens(rng, 1, 2, [9]))


def test_compare_gives_onnx_runtime_room_for_the_window(tmp_path):
    onnx.save(source := group_query(", local_window_size = 4, sliding_window_cache = 1"), tmp_path / "model.onnx")
    given = ["--dims", "new=6", "-i", "lasts=[5]", "-i", "total=6"]
    invoke("compare", compiled(tmp_path, source, state=CACHES), tmp_path / "model.onnx", *given)
