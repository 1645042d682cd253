"""Resizing, sampling at coordinates, and the operators on boxes."""

import numpy as np
import pytest

import castiron
from tests.compiler.ops.input_forms import Call, Form, check, form_of, integers, normal, ours, pick, seeds

TRANSFORMS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")


@pytest.mark.parametrize("seed", seeds(6))
def test_nearest_resize(seed):
    rng = np.random.default_rng(seed)
    attributes = {
        "coordinate_transformation_mode": pick(rng, *TRANSFORMS),
        "nearest_mode": pick(rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    }
    # Other scales leave the reference's ties to its rounding.
    scales = np.array([1, 1, pick(rng, 0.5, 2, 4), pick(rng, 0.25, 1, 2)], np.float32)
    x = normal(rng, 2, 3, *(4 * size for size in integers(rng, 2, 4, 2)))
    check(Call("Resize", [x, None, scales], attributes), form_of(seed))


@pytest.mark.parametrize("seed", seeds(6))
def test_interpolating_resize(seed):
    rng = np.random.default_rng(seed)
    attributes = {"coordinate_transformation_mode": pick(rng, *TRANSFORMS), "mode": pick(rng, "linear", "cubic")}
    attributes |= {
        "antialias": pick(rng, 0, 0, 1),
        "exclude_outside": pick(rng, 0, 1) * (attributes["mode"] == "cubic"),
    }
    if attributes["antialias"]:
        attributes["exclude_outside"] = 1  # the reference does so whatever it is told
    x = normal(rng, 1, 3, *integers(rng, 4, 14, 2))
    check(Call("Resize", [x, None, None, [1, 3, *integers(rng, 2, 30, 2)]], attributes), form_of(seed), tolerance=2e-5)


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_legacy_resize(opset):
    x, scales = normal(np.random.default_rng(opset), 1, 2, 4, 6), [1.0, 1.0, 2.0, 1.5]
    inputs, attributes = ([x], {"scales": scales}) if opset == 7 else ([x, np.array(scales, np.float32)], {})
    mode = "nearest" if opset == 9 else "linear"
    check(Call("Resize" if opset == 10 else "Upsample", inputs, attributes | {"mode": mode}, opset=opset), Form.dynamic)


@pytest.mark.parametrize("seed", seeds(6))
def test_grid_sample(seed):
    rng = np.random.default_rng(seed)
    mode, padding = pick(rng, "linear", "nearest", "cubic"), pick(rng, "zeros", "border", "reflection")
    rank, attributes = 2 if mode == "cubic" else pick(rng, 2, 3), {"mode": mode, "padding_mode": padding}
    x, grid = normal(rng, 2, 9, *integers(rng, 2, 7, rank)), normal(rng, 2, *integers(rng, 1, 9, rank), rank)
    check(Call("GridSample", [x, grid], attributes | {"align_corners": pick(rng, 0, 1)}, data=2), form_of(seed))


def test_grid_sample_reads_nothing_at_wild_coordinates():
    grid = np.array([[[[1e30, 0], [0, -1e30], [3e9, 3e9], [0, 0]]]], np.float32)
    call = Call("GridSample", [np.ones((1, 1, 3, 3), np.float32), grid], data=2)
    check(call, expected=[np.array([[[[0.0, 0, 0, 1]]]])])


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_affine_grid(seed):
    rng = np.random.default_rng(seed)
    rank = 2 + seed % 2
    inputs = [normal(rng, 2, rank, rank + 1), [2, 3, *integers(rng, 2, 9, rank)]]
    check(Call("AffineGrid", inputs, {"align_corners": pick(rng, 0, 1)}), form_of(seed))


def random_boxes(rng, *shape):
    corners = rng.uniform(0, 12, (*shape, 2))
    return np.concatenate([corners, corners + rng.uniform(1, 9, (*shape, 2))], axis=-1).astype(np.float32)


@pytest.mark.parametrize("seed", seeds(3, 30))
def test_roi_align(seed):
    rng = np.random.default_rng(seed)
    attributes = {"output_height": 3, "output_width": 2, "sampling_ratio": pick(rng, 0, 2), "spatial_scale": 0.75}
    attributes["coordinate_transformation_mode"] = pick(rng, "half_pixel", "output_half_pixel")
    inputs = [normal(rng, 2, 11, 13, 10), random_boxes(rng, 5), integers(rng, 0, 1, 5)]
    check(Call("RoiAlign", inputs, attributes | {"mode": pick(rng, "avg", "max")}, opset=16, data=3), form_of(seed))


@pytest.mark.parametrize("seed", seeds(1, 12))
def test_max_roi_pool(seed):
    rng = np.random.default_rng(seed)
    regions = np.column_stack([integers(rng, 0, 1, 5), random_boxes(rng, 5)]).astype(np.float32)
    call = Call("MaxRoiPool", [normal(rng, 2, 11, 13, 10), regions], {"pooled_shape": [2, 4]}, opset=21, data=2)
    check(call, form_of(seed))


def test_region_of_a_missing_image_is_refused():
    inputs = [np.ones((1, 1, 4, 4), np.float32), np.array([[0, 0, 2, 2]], np.float32), [1]]
    with pytest.raises(castiron.RunError, match="batch index is out of range"):
        ours(Call("RoiAlign", inputs, data=3))


@pytest.mark.parametrize("seed", seeds(3, 30))
def test_non_max_suppression(seed):
    rng = np.random.default_rng(seed)
    limits = [[pick(rng, 1, 5, 2**62)], np.float32([pick(rng, 0.1, 0.5)]), np.float32([pick(rng, -9, 0.5, 9)])]
    inputs = [random_boxes(rng, 2, 40), normal(rng, 2, 3, 40), *limits]
    check(Call("NonMaxSuppression", inputs, {"center_point_box": pick(rng, 0, 1)}, data=2), form_of(seed))
