"""Convolutions and pools with random attributes."""

import numpy as np
import pytest

import castiron
from tests.compiler.ops.input_forms import Call, Form, check, form_of, integers, normal, ours, pick, seeds, theirs


def random_window(rng, *, dilates=True, pads_itself=True):
    """Attributes, and spatial sizes that fit them."""
    rank = pick(rng, 1, 2, 2, 3)
    kernel = integers(rng, 1, 7 if rank == 1 else 3, rank)
    attributes = {"kernel_shape": kernel, "strides": integers(rng, 1, 3, rank)}
    dilations = [1] * rank
    if pads_itself and rng.random() < 0.25:
        attributes["auto_pad"] = pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")
        attributes["strides"] = list(map(min, attributes["strides"], kernel))  # or the reference pads negatively
    else:
        attributes["pads"] = [int(rng.integers(size)) for size in kernel * 2]
        if dilates:
            attributes["dilations"] = dilations = integers(rng, 1, 2, rank)
    room = integers(rng, 0, {1: 40, 2: 14, 3: 4}[rank], rank)
    return attributes, [(k - 1) * d + 1 + extra for k, d, extra in zip(kernel, dilations, room, strict=True)]


def random_filters(rng):
    """The number of groups, and the channels and filters of each."""
    return pick(rng, (1, 3, 17), (1, 20, 1), (1, 1, 9), (1, 16, 32), (2, 5, 3), (3, 8, 16), (6, 1, 2), (9, 4, 4))


@pytest.mark.parametrize("seed", seeds(6))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    (attributes, sizes), (groups, channels, filters) = random_window(rng), random_filters(rng)
    x, bias = normal(rng, pick(rng, 1, 2), groups * channels, *sizes), pick(rng, None, normal(rng, groups * filters))
    weights = normal(rng, groups * filters, channels, *attributes["kernel_shape"])
    check(Call("Conv", [x, weights, bias], attributes | {"group": groups}), form_of(seed))


@pytest.mark.parametrize("seed", seeds(6))
def test_depthwise_convolution(seed):
    rng = np.random.default_rng(seed)
    (attributes, sizes), channels = random_window(rng), pick(rng, 2, 8, 19, 48)
    x, weights = normal(rng, pick(rng, 1, 2), channels, *sizes), normal(rng, channels, 1, *attributes["kernel_shape"])
    check(Call("Conv", [x, weights, normal(rng, channels)], attributes | {"group": channels}), form_of(seed))


@pytest.mark.parametrize("seed", seeds(9))
def test_transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    (attributes, sizes), (groups, channels, filters) = random_window(rng), random_filters(rng)
    if seed % 2:  # as decoders have it
        attributes["kernel_shape"] = [stride * pick(rng, 1, 2) for stride in attributes["strides"]]
        attributes.pop("dilations", None)
    attributes["output_padding"] = [int(rng.integers(stride)) for stride in attributes["strides"]]
    x = normal(rng, pick(rng, 1, 2), groups * channels, *(size + 4 for size in sizes))
    weights = normal(rng, groups * channels, filters, *attributes["kernel_shape"])
    inputs = [x, weights, pick(rng, None, normal(rng, groups * filters))]
    check(Call("ConvTranspose", inputs, attributes | {"group": groups}), form_of(seed))


@pytest.mark.parametrize("seed", seeds(3))
def test_deformable_convolution_without_offsets_is_plain(seed):
    rng = np.random.default_rng(seed)
    (attributes, sizes), (groups, channels, filters) = random_window(rng, pads_itself=False), random_filters(rng)
    kernel, attributes["group"] = attributes["kernel_shape"], groups
    x, weights = normal(rng, 2, groups * channels, *sizes), normal(rng, groups * filters, channels, *kernel)
    (plain,) = theirs(Call("Conv", [x, weights], attributes))
    offsets = np.zeros((2, np.prod(kernel) * len(kernel), *plain.shape[2:]), np.float32)
    check(Call("DeformConv", [x, weights, offsets], attributes), form_of(seed), [plain])


@pytest.mark.parametrize("seed", seeds(3))
def test_max_pool_with_indices(seed):
    rng = np.random.default_rng(seed)
    attributes, sizes = random_window(rng)
    attributes |= {"ceil_mode": pick(rng, 0, 1) if "pads" in attributes else 0, "storage_order": pick(rng, 0, 1)}
    x = np.round(normal(rng, 2, pick(rng, 1, 9), *(size + 1 for size in sizes)) * 2)  # with ties
    check(Call("MaxPool", [x], attributes, outputs=2), form_of(seed))


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.parametrize("op", ["AveragePool", "LpPool"])
def test_summing_pool(op, seed):
    rng = np.random.default_rng(seed)
    rounds_up = pick(rng, 0, 1)
    attributes, sizes = random_window(rng, dilates=not rounds_up, pads_itself=not rounds_up)
    attributes |= {"count_include_pad": pick(rng, 0, 1)} if op == "AveragePool" else {"p": pick(rng, 1, 2, 3)}
    x = normal(rng, 2, pick(rng, 1, 9), *(size + 1 for size in sizes))
    check(Call(op, [x], attributes | {"ceil_mode": rounds_up}), form_of(seed))


@pytest.mark.parametrize("seed", seeds(3))
def test_columns_to_image(seed):
    rng = np.random.default_rng(seed)
    attributes, sizes = random_window(rng, pads_itself=False)
    (pooled,) = theirs(Call("MaxPool", [normal(rng, 1, 1, *sizes)], attributes))
    kernel = attributes.pop("kernel_shape")
    columns = normal(rng, 2, 3, *kernel, *pooled.shape[2:])
    # ONNX Runtime misplaces uneven padding. This is the convolution that puts each column's elements in their places.
    area = int(np.prod(kernel))
    x, picks = columns.reshape(6, area, *pooled.shape[2:]), np.eye(area, dtype=np.float32).reshape(area, 1, *kernel)
    whole = {"strides": attributes["strides"], "dilations": attributes["dilations"]}
    (padded,) = theirs(Call("ConvTranspose", [x, picks], whole))
    padded = np.pad(padded, [(0, 0), (0, 0), *((0, stride) for stride in attributes["strides"])])
    image = padded[:, 0, *(slice(low, low + size) for low, size in zip(attributes["pads"], sizes, strict=False))]
    call = Call("Col2Im", [columns.reshape(2, 3 * area, -1), sizes, kernel], attributes)
    check(call, form_of(seed), [image.reshape(2, 3, *sizes)])


def test_max_pool_keeps_nan():
    x = np.array([[[1, np.nan, 2, 3, -np.inf, -np.inf]]], np.float32)
    call = Call("MaxPool", [x], {"kernel_shape": [2], "strides": [2]}, outputs=2)
    check(call, expected=[np.array([[[np.nan, 3, -np.inf]]]), np.array([[[1, 3, 4]]])])


@pytest.mark.parametrize(("op", "length"), [("Conv", 3), ("ConvTranspose", 7)])
def test_empty_batch(op, length):
    call = Call(op, [np.zeros((0, 4, 5), np.float32), np.ones((4, 4, 3), np.float32)])
    check(call, Form.dynamic, [np.zeros((0, 4, length))])


@pytest.mark.parametrize("form", [Form.fixed, Form.dynamic])
def test_window_that_does_not_fit_is_refused(form):
    with pytest.raises(castiron.Error, match="a window of 5 does not fit a padded axis of 2"):
        ours(Call("Conv", [np.ones((1, 1, 2), np.float32), np.ones((1, 1, 5), np.float32)]), form)
