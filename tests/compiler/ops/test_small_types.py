"""Casts to and from the types of fewer than 32 bits, against numpy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from tests.compiler.ops.one_node import model_of, one_node, run

FLOAT8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz]
WITHOUT_NAN = [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn, ml_dtypes.float4_e2m1fn]
FLOATS = [np.float16, ml_dtypes.bfloat16, *FLOAT8, *WITHOUT_NAN]
E8M0 = ml_dtypes.float8_e8m0fnu


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def cast(x, dtype, target="host", **attributes):
    (result,) = run(*one_node("Cast", [x], to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), **attributes), target)
    assert result.dtype == dtype
    return result


def every_value(dtype):
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)


def around_every_tie(dtype, wide):
    """Pairs of neighbouring values, and what lies just below, at and just above the middle of each."""
    values = every_value(dtype).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    ties = ((values[:-1] + values[1:]) / 2).astype(wide)
    return values[:-1], values[1:], [np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)]


def assert_identical(actual, expected):
    actual, expected = (np.asarray(each).astype(np.float64) for each in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


@pytest.mark.parametrize("dtype", [*FLOATS, E8M0])
def test_every_value_widens_exactly(dtype):
    assert_identical(cast(every_value(dtype), np.float32), every_value(dtype))


@pytest.mark.parametrize("fed", [1, 0], ids=["compiled", "folded"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_narrowing_rounds_to_even(dtype, fed):
    largest = float(ml_dtypes.finfo(dtype).max)
    edges = [0, -0.0, 1e-45, -1e-45, np.inf, -np.inf, *largest * np.linspace(-1.3, 1.3, 999)]
    x = np.concatenate(
        [*around_every_tie(dtype, np.float32)[2], edges, [np.nan] * (dtype not in WITHOUT_NAN)], dtype="f"
    )
    assert_identical(cast(x, dtype, fed=fed, saturate=0), x.astype(dtype))


def test_float16_on_every_target(target):
    x = np.concatenate([*around_every_tie(np.float16, np.float32)[2], [65519, 65520, np.inf, np.nan]], dtype="f")
    assert_identical(cast(x, np.float16, target), x.astype(np.float16))
    assert_identical(cast(every_value(np.float16), np.float32, target), every_value(np.float16))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_float64_is_rounded_only_once(dtype):
    lower, upper, (below, _, above) = around_every_tie(dtype, np.float64)
    np.testing.assert_array_equal(cast(np.stack([below, above]), dtype).astype(np.float64), [lower, upper])
    assert_identical(cast(np.array([1e-300, -1e-300, np.nan]), dtype), [0, -0.0, np.nan])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_an_integer_is_rounded_only_once(dtype):
    info = np.iinfo(dtype)
    power = 2 ** (info.bits - 2)
    step = power // 128  # between the bfloat16 values there
    pairs = [(power + step // 2 + 1, power + step), (power + 3 * step // 2 - 1, power + step), (0, 0), (3, 3)]
    pairs += [(-x, -y) for x, y in pairs if info.min] + [(info.min, info.min), (info.max, info.max + 1)]
    given, rounded = zip(*pairs, strict=True)
    assert_identical(cast(np.array(given, dtype), ml_dtypes.bfloat16), np.array(rounded, np.float64))


@pytest.mark.parametrize("opset", [23, 24])
@pytest.mark.parametrize("dtype", FLOAT8)
def test_saturation(dtype, opset):
    largest = float(ml_dtypes.finfo(dtype).max)
    infinite = np.nan if opset < 24 and "fnuz" in dtype.__name__ else largest
    x = np.array([1e300, -1e6, np.inf, -np.inf, np.nan])
    assert_identical(cast(x, dtype, opset=opset), [largest, -largest, infinite, -infinite, np.nan])


@pytest.mark.parametrize(("mode", "rounded"), [("up", [1, 2, 2]), ("down", [1, 1, 1]), ("nearest", [1, 1, 2])])
def test_powers_of_two(mode, rounded):
    scales = 2.0 ** np.array([[-127], [-126], [0], [126]])
    assert_identical(cast(np.float32(scales * [1, 1.49, 1.5]), E8M0, round_mode=mode), scales * rounded)
    outside = np.float32([0, 1e-40, 3e38, np.inf, np.nan])
    assert_identical(cast(outside, E8M0, round_mode=mode), 2.0 ** np.array([-127, -127, 127, 127, np.nan]))
    assert_identical(cast(outside, E8M0, round_mode=mode, saturate=0), [np.nan] * 5)


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.int2, ml_dtypes.uint2, ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint16]
)
def test_integers_keep_their_low_bits(dtype):
    x, info = np.arange(-300, 300) * 257, ml_dtypes.iinfo(dtype)
    wrapped = (x - info.min) % 2**info.bits + info.min
    assert_identical(cast(cast(x, dtype), np.int64), wrapped)


@pytest.mark.parametrize(
    ("narrow", "wide"), [(np.float16, np.float32), (ml_dtypes.bfloat16, np.float32), (ml_dtypes.int4, np.int8)]
)
def test_a_widened_constant_can_be_folded_further(narrow, wide):
    weights = (np.arange(400) % 15 - 7).astype(wide)
    nodes = [
        helper.make_node("Cast", ["narrow"], ["wide"], to=helper.np_dtype_to_tensor_dtype(weights.dtype)),
        helper.make_node("Neg", ["wide"], ["negated"]),
    ]
    assert_identical(run(model_of(nodes, {}, {"narrow": weights.astype(narrow)}), {}), [weights, -weights])
