"""TopK, Unique and NonMaxSuppression at sizes on both sides of where their methods change."""

import numpy as np
import onnxruntime
import pytest

from tests.compiler.ops.one_node import loaded, one_node

LENGTHS = (0, 1, 15, 17, 64, 65, 128, 129, 257, 1500)


def samples(rng, dtype, length):
    """Spread over the whole type, with many ties and extremes, rising, falling and all equal."""
    if np.dtype(dtype).kind == "f":
        info, spread = np.finfo(dtype), rng.standard_normal(length).astype(dtype)
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, info.max, info.min, info.smallest_subnormal, 1]
    else:
        info = np.iinfo(dtype)
        spread = rng.integers(info.min, info.max, length, dtype)
        special = [info.min, info.min + 1, 0, 1, info.max - 1, info.max]
    rising, special = np.sort(spread), np.array(special, dtype)
    return np.stack(
        [spread, rng.choice(special, length), rising, rising[::-1], *np.repeat(special[:, None], length, 1)]
    )


def ranks(x):
    return np.unique(x, return_inverse=True)[1].reshape(x.shape)


def check_top_k(dtype, largest, target, lengths=LENGTHS, **options):
    rng = np.random.default_rng(0)
    model, _ = one_node("TopK", [np.zeros((1, 1), dtype), [1]], outputs=2, fed=2, dynamic=True, largest=largest)
    with loaded(model, target, **options) as compiled:
        for length in lengths:
            x = samples(rng, dtype, length)
            order = np.argsort(-ranks(x) if largest else ranks(x), kind="stable")
            for k in {min(k, length) for k in (0, 1, 5, 70, length // 2, length)}:
                values, indices = compiled.run({"x0": x, "x1": np.array([k])}).values()
                np.testing.assert_array_equal(indices, order[:, :k])
                assert values.tobytes() == np.take_along_axis(x, indices, 1).tobytes()


@pytest.mark.parametrize(
    ("dtype", "largest"), [("float32", 1), ("float64", 0), ("int64", 1), ("int32", 0), ("uint32", 1), ("int8", 1)]
)
def test_top_k_is_a_stable_sort(dtype, largest):
    check_top_k(dtype, largest, "host", threads=2)


def test_top_k_on_every_level(target):
    check_top_k("float32", 0, target, threads=1)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_unique_finds_the_first_of_each_value(dtype):
    rng = np.random.default_rng(1)
    with loaded(one_node("Unique", [np.zeros(1, dtype)], outputs=4, dynamic=True)[0]) as compiled:
        for x in (row for length in LENGTHS for row in samples(rng, dtype, length)):
            for found, expected in zip(compiled.run({"x0": x}).values(), np.unique(x, True, True, True), strict=True):
                np.testing.assert_array_equal(found, expected)


def test_unique_slices_in_the_order_of_their_appearance():
    x = np.random.default_rng(2).integers(-1, 2, (2, 900, 3))
    model, feeds = one_node("Unique", [x], outputs=4, axis=1, sorted=0)
    with loaded(model) as compiled:
        slices, firsts, inverse, counts = compiled.run(feeds).values()
    np.testing.assert_array_equal(firsts, np.sort(np.unique(x, return_index=True, axis=1)[1]))
    np.testing.assert_array_equal(slices[:, inverse], x)
    np.testing.assert_array_equal(counts, np.bincount(inverse))


def check_suppression(target, lengths, **options):
    rng, limits = np.random.default_rng(3), [[1], np.float32([0]), np.float32([0])]
    arrays = [np.zeros((1, 1, 1), np.float32)] * 2
    model, _ = one_node("NonMaxSuppression", [*arrays, *limits], fed=5, opset=21, dynamic=True)
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    with loaded(model, target, **options) as compiled:
        for length in lengths:
            # Whole numbers give equal boxes, empty ones, overlaps exactly at the limit, and equal scores.
            corners = rng.integers(0, 20, (2, length, 2))
            boxes = np.concatenate([corners, corners + rng.integers(-6, 7, corners.shape)], 2).astype(np.float32)
            scores = rng.integers(-20, 20, (2, 3, length)).astype(np.float32)
            for most, overlap, score in ((0, 0.5, 0), (1, 0.5, 0), (30, 0, -99), (70, 0.25, 5), (2**62, 0.5, -99)):
                values = boxes, scores, np.array([most]), np.float32([overlap]), np.float32([score])
                feeds = {f"x{position}": value for position, value in enumerate(values)}
                np.testing.assert_array_equal(compiled.run(feeds)["y0"], peer.run(None, feeds)[0])


def test_suppression_ranks_more_candidates_until_the_room_is_full(target):
    check_suppression(target, (1, 9, 200, 1500))


def test_a_nan_score_fails_any_limit_and_a_nan_box_covers_nothing():
    boxes = np.float32([[[0, 0, 1, 1], [0, np.nan, 1, 1], [0, 0, 1, 1], [0, 0, 1, 1]]])
    limits = [[9], np.float32([0.5]), np.float32([-np.inf])]
    model, feeds = one_node("NonMaxSuppression", [boxes, np.float32([[[np.nan, 3, 2, 1]]]), *limits], fed=2)
    with loaded(model) as compiled:
        assert compiled.run(feeds)["y0"][:, 2].tolist() == [1, 2]
