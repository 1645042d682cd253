"""Scatters, sorts, filters and linear algebra."""

import numpy as np
import pytest

import castiron
from tests.compiler.ops.input_forms import Call, Form, check, form_of, integers, normal, ours, pick, seeds

COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "none": lambda old, new: new}


def random_tensor(rng, least=1):
    """With many ties."""
    shape = integers(rng, least, 11, pick(rng, 1, 2, 3))
    return rng.integers(-3, 4, shape).astype(pick(rng, np.float32, np.int64, np.float64))


@pytest.mark.parametrize("seed", seeds(6))
def test_scatter_elements(seed):
    rng = np.random.default_rng(seed)
    data, reduction = random_tensor(rng), pick(rng, *COMBINERS)
    axis, shape = int(rng.integers(data.ndim)), [int(rng.integers(1, size + 1)) for size in data.shape]
    indices = rng.integers(-data.shape[axis], data.shape[axis], shape)
    updates, expected = rng.integers(-3, 4, shape).astype(data.dtype), data.copy()
    for at in np.ndindex(*shape):
        target = (*at[:axis], indices[at], *at[axis + 1 :])
        expected[target] = COMBINERS[reduction](expected[target], updates[at])
    attributes = {"axis": axis, "reduction": reduction}
    check(Call("ScatterElements", [data, indices, updates], attributes), form_of(seed), [expected], tolerance=0)


@pytest.mark.parametrize("seed", seeds(6))
def test_scatter_nd(seed):
    rng = np.random.default_rng(seed)
    data, reduction, tuples = random_tensor(rng), pick(rng, *COMBINERS), integers(rng, 0, 4, pick(rng, 1, 2))
    depth = int(rng.integers(1, data.ndim + 1))
    indices = np.stack([rng.integers(-size, size, tuples) for size in data.shape[:depth]], axis=-1)
    updates, expected = rng.integers(-3, 4, (*tuples, *data.shape[depth:])).astype(data.dtype), data.copy()
    for at in np.ndindex(*tuples):
        expected[*indices[at]] = COMBINERS[reduction](expected[*indices[at]], updates[at])
    check(Call("ScatterND", [data, indices, updates], {"reduction": reduction}), form_of(seed), [expected], tolerance=0)


@pytest.mark.parametrize("index", [3, -4, 2**40])
@pytest.mark.parametrize("op", ["ScatterElements", "ScatterND"])
def test_scatter_out_of_range_is_refused(op, index):
    inputs = [np.zeros(3, np.float32), [index] if op == "ScatterElements" else [[index]], np.ones(1, np.float32)]
    with pytest.raises(castiron.RunError, match="an index is out of range"):
        ours(Call(op, inputs, data=3))


@pytest.mark.parametrize("seed", seeds(6))
def test_top_k(seed):
    rng = np.random.default_rng(seed)
    x, largest = random_tensor(rng), pick(rng, 0, 1)
    axis = int(rng.integers(x.ndim))
    k = int(rng.integers(x.shape[axis] + 1))
    indices = np.argsort(-x if largest else x, axis, kind="stable").take(np.arange(k), axis)
    call = Call("TopK", [x, [k]], {"axis": axis, "largest": largest}, outputs=2)
    check(call, form_of(seed), [np.take_along_axis(x, indices, axis), indices], tolerance=0)


@pytest.mark.parametrize("seed", seeds(3, 45))
def test_unique(seed):
    rng = np.random.default_rng(seed)
    x = random_tensor(rng) // 3
    attributes = {"sorted": pick(rng, 0, 1)} | pick(rng, {}, {"axis": int(rng.integers(x.ndim))})
    check(Call("Unique", [x], attributes, outputs=4), form_of(seed), tolerance=0)


@pytest.mark.parametrize("seed", seeds(3, 30))
def test_non_zero(seed):
    x = random_tensor(np.random.default_rng(seed), least=0)
    check(Call("NonZero", [x]), form_of(seed), [np.array(np.nonzero(x))])


@pytest.mark.parametrize("seed", seeds(3, 30))
def test_compress(seed):
    rng = np.random.default_rng(seed)
    x = random_tensor(rng)
    axis = int(rng.integers(x.ndim))
    condition = rng.random(rng.integers(1, x.shape[axis] + 1)) < 0.5
    check(Call("Compress", [x, condition], {"axis": axis}), form_of(seed), [np.compress(condition, x, axis)], 0)


@pytest.mark.parametrize(
    "equation",
    ["bhqd,bhkd->bhqk", "i,j->ij", "ii->i", "iji", "ab,bc,cd->da", "...ij,...j", "ab,ab->", "abc,cb->b", "bA,Ac"],
)
def test_einsum(equation):
    rng = np.random.default_rng(len(equation))
    terms = equation.replace("...", "yz").partition("->")[0].split(",")
    sizes = {label: int(rng.integers(2, 19)) for label in sorted(set("".join(terms)))}
    inputs = [normal(rng, *map(sizes.get, term)) for term in terms]
    expected = np.asarray(np.einsum(equation, *(x.astype(np.float64) for x in inputs)))
    check(Call("Einsum", inputs, {"equation": equation}), form_of(len(equation)), [expected])


@pytest.mark.parametrize("size", [1, 11])
def test_determinant(size):
    x = normal(np.random.default_rng(size), 4, size, size)
    x[0, 0, 0], x[1, :, -1] = 0, 0  # one needs a pivot, and one is singular
    check(Call("Det", [x]), Form.dynamic, [np.linalg.det(x.astype(np.float64))])
