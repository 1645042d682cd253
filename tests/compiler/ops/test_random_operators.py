"""Random operators: their distributions, and what decides their numbers. Bounds are five standard deviations."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, parser

import castiron
from tests.compiler.ops.one_node import loaded, one_node

COUNT = 100_000
FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]


def draws(model, feeds, calls=1, target="host", **options):
    with loaded(model, target, **options) as compiled:
        return np.array([output for _ in range(calls) for output in compiled.run(feeds).values()])


def assert_share(hits, chance):
    assert abs(hits.mean() - chance) <= 5 * math.sqrt(chance * (1 - chance) / hits.size)


@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform(dtype):
    (x,) = draws(*one_node("RandomUniformLike", [np.zeros(COUNT, dtype)], dynamic=True), seed=1)
    assert x.dtype == dtype
    x = x.astype(np.float64)
    assert x.min() >= 0 and x.max() < 1
    for level in (1 / 128, 0.25, 0.5, 0.875):
        assert_share(x < level, level)
    assert_share((x[::2] < 0.5) & (x[1::2] < 0.5), 0.25)


def test_uniform_range():
    (x,) = draws(*one_node("RandomUniform", [], shape=[100, 1000], low=-3.0, high=5.0), seed=1)
    assert x.shape == (100, 1000) and x.min() >= -3 and x.max() <= 5
    assert_share(x < -1, 0.25)


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16])
def test_normal(dtype):
    (x,) = draws(*one_node("RandomNormal", [], shape=[COUNT], mean=1.0, scale=2.0, dtype=dtype), seed=2)
    assert x.dtype == helper.tensor_dtype_to_np_dtype(dtype)
    for sigmas in (-3, -1, 0, 0.5, 2):
        assert_share(x < 1 + 2 * sigmas, (1 + math.erf(sigmas / math.sqrt(2))) / 2)


def test_bernoulli():
    chances = np.float32([0, 0.2, 1])
    (x,) = draws(*one_node("Bernoulli", [np.tile(chances, (COUNT, 1))], dtype=TensorProto.BOOL), seed=3)
    for hits, chance in zip(x.T, chances, strict=True):
        assert_share(hits, chance)


def test_multinomial():
    chances = np.array([[0, 0.1, 0.6, 0, 0.3], [0.5, 0.25, 0.25, 0, 0]])
    with np.errstate(divide="ignore"):
        model, feeds = one_node("Multinomial", [np.float32(np.log(chances) + 200)], sample_size=COUNT, dynamic=True)
    (x,) = draws(model, feeds, seed=4)
    for (row, column), chance in np.ndenumerate(chances):
        assert_share(x[row] == column, chance)
    with pytest.raises(castiron.Error, match="NaN"):
        draws(model, {"x0": np.float32([[0, np.nan]])})


def test_dropout_in_training():
    model, feeds = one_node("Dropout", [np.full(COUNT, 3, np.float32), np.float32(0.25), True], outputs=2, fed=3)
    x, mask = draws(model, feeds, seed=5)
    assert_share(mask, 0.75)
    np.testing.assert_allclose(x, 4 * mask, rtol=1e-6)
    with pytest.raises(castiron.Error, match="ratio"):
        draws(model, {**feeds, "x1": np.array(1, np.float32)})


def test_the_seed_decides(target):
    model = one_node("RandomUniform", [], shape=[COUNT])
    first = draws(*model, calls=2, seed=7, threads=1)
    np.testing.assert_array_equal(draws(*model, calls=2, target=target, seed=7, threads=2), first)
    assert (first[0] != first[1]).mean() > 0.99
    assert (draws(*model, seed=8)[0] != first[0]).mean() > 0.99


def test_without_a_seed_each_load_differs():
    model = one_node("RandomNormal", [], shape=[16])
    assert (draws(*model) != draws(*model)).any()


def test_a_seed_attribute_stands_in_for_the_one_given_at_load():
    model, other = (one_node("RandomNormal", [], shape=[16], seed=seed) for seed in (1.0, 1.5))
    first = draws(*model, calls=2)
    np.testing.assert_array_equal(draws(*model, calls=2), first)
    for different in (first[1], draws(*other)[0], draws(*model, seed=9)[0]):
        assert (different != first[0]).all()


def test_equal_nodes_and_trips_differ_but_readers_agree():
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        g () => (float[3, 64] trips, float[64] a, float[64] b, float[64] minus_a) {
            a = RandomUniform <shape = [64]> ()
            b = RandomUniform <shape = [64]> ()
            minus_a = Neg(a)
            three = Constant <value_int = 3> ()
            trips = Loop(three, "") <body = body (int64 i, bool go) => (bool again, float[64] r) {
                again = Identity(go)
                r = RandomUniform <shape = [64]> ()
            }>
        }""")
    with loaded(model, seed=0) as compiled:
        trips, a, b, minus_a = compiled.run({}).values()
    assert np.unique([*trips, a, b]).size == 5 * 64
    np.testing.assert_array_equal(minus_a, -a)
