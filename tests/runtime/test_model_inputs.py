"""What Model.run accepts, how it words the rest, and the life of a Model."""

import array
import pickle

import ml_dtypes
import numpy as np
import pytest

import castiron
from castiron import InputError, LoadError, RunError
from castiron.runtime import inputs
from tests.sources import LOOKUP_FEEDS, LOOKUP_RESULT, compiled, floats, lookup

X, K = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([1, 0, 2])
EXPECTED = [[2, 3], [0, 1], [4, 5]]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    graph = "g (float[n, 2] x, int64[n] k) => (float[n, 2] y, int64[n] m) { [pick] y = Gather(x, k)  m = Neg(k) }"
    return compiled(tmp_path_factory.mktemp("inputs"), graph)


@pytest.fixture(params=["first call", "later call"])
def model(request, path):
    """Calls after the first take a shorter way."""
    with castiron.load(path) as model:
        if request.param == "later call":
            for _ in range(2):
                model.run({"x": X, "k": K})
        yield model


class Foreign:
    """Speaks DLPack and nothing else."""

    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


class OnAnotherDevice:
    def __dlpack__(self, **options):
        raise BufferError("it is on a GPU")


def unaligned(values):
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


@pytest.mark.parametrize(
    "feeds",
    [
        {"k": K, "x": X},
        {"x": np.asfortranarray(X), "k": K[::-1].copy()[::-1]},
        {"x": X.astype(">f4"), "k": K.astype(">i8")},
        {"x": X.astype(np.float16), "k": K.astype(np.uint8)},
        {"x": X.astype(ml_dtypes.bfloat16), "k": K.astype(np.longlong)},
        {"x": X.astype(np.int16), "k": K.astype(np.int32)},
        {"x": X.astype(int).tolist(), "k": (1.0, 0, 2)},
        {"x": unaligned(X), "k": unaligned(K)},
        {"x": Foreign(np.asfortranarray(X)), "k": memoryview(array.array("q", K))},
        {"x": np.ma.asarray(X), "k": np.frombuffer(K.tobytes(), K.dtype)},
    ],
)
def test_forms_that_are_accepted(feeds, model):
    outputs = model.run(feeds)
    assert list(outputs) == ["y", "m"]
    assert type(outputs["y"]) is np.ndarray and outputs["y"].tolist() == EXPECTED


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_a_fitting_input_is_not_copied(wrap, model):
    assert inputs.convert(model.inputs[0], wrap(X)).ctypes.data == X.ctypes.data


def test_arrays_from_a_pickle_take_the_short_way(path, monkeypatch):
    """Their dtypes equal numpy's own, and are other objects."""
    model, feeds = castiron.load(path), pickle.loads(pickle.dumps({"x": X, "k": K}))
    model.run(feeds)
    monkeypatch.delattr(inputs, "convert")
    assert model.run(feeds)["y"].tolist() == EXPECTED


@pytest.mark.parametrize("other", [ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz, np.uint8, "V1"])
def test_the_short_way_tells_narrow_types_apart(other, tmp_path):
    model = castiron.load(compiled(tmp_path, "g (float8e4m3fn[n] x) => (float[n] y) { y = Cast<to = 1>(x) }"))
    x = np.array([1, 2], ml_dtypes.float8_e4m3fn)
    assert [model.run({"x": x})["y"].tolist() for _ in range(2)] == [[1, 2]] * 2
    with pytest.raises(InputError, match="it has type"):
        model.run({"x": np.array([0x7B, 1], np.uint8).view(other)})


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": X}, r"missing input 'k' \(int64\[n\]\)"),
        ({}, r"missing inputs 'x' \(float32\[n, 2\]\), 'k'"),
        ({"x": X, "kk": K}, "no input 'kk'\n  fix: the inputs are 'x', 'k'"),
        ({"x": X, "k": K, 0: K}, "no input 0"),
        ([X, K], "must be a dict of arrays by name, not list"),
        (X[:2], "not ndarray"),
        (None, "not NoneType"),
        ({"x": X.astype(float), "k": K}, r"input 'x': it has type float64, and float32 is expected(.|\n)*astype"),
        ({"x": X, "k": K.astype(np.uint64)}, "input 'k': it has type uint64"),
        ({"x": X.astype(str), "k": K}, "input 'x': it has type <U"),
        ({"x": X[0], "k": K}, r"input 'x': it has rank 1, with shape \[2\](.|\n)*pass float32\[n, 2\]"),
        ({"x": X.reshape(2, 3), "k": K}, "size 2 is expected on axis 1"),
        ({"x": X, "k": K[:2]}, "input 'k': dimension 'n' is 2 here, on axis 0, but 3 in input 'x'"),
        ({"x": X, "k": None}, "input 'k': it is None"),
        ({"x": X, "k": "012"}, "input 'k': it is str"),
        ({"x": X, "k": [0, 1, 2.5]}, "it holds 2.5, which int64 cannot"),
        ({"x": X, "k": [0, 1, 2**63]}, "cannot be made an array of int64"),
        ({"x": [[1e60, 0]], "k": [0]}, r"it holds 1e\+60"),
        ({"x": [[1, 2], [3]], "k": K}, "cannot be made an array of float32"),
        ({"x": [["1", "2"]], "k": [0]}, "not every item is a real number"),
        ({"x": OnAnotherDevice(), "k": K}, "input 'x': its memory cannot be read: it is on a GPU"),
    ],
)
def test_mistakes_are_named(feeds, message, model):
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            model.run(feeds)
    assert model.run({"x": X, "k": K})["y"].tolist() == EXPECTED


@pytest.mark.parametrize("index", [3, -4, 2**40, -(2**63)])
def test_an_index_out_of_range_names_its_node(index, model):
    with pytest.raises(RunError, match=r"Gather node 'pick'.*index"):
        model.run({"x": X, "k": [0, index, 1]})


def test_a_cast_that_would_round_is_refused(tmp_path):
    model = castiron.load(compiled(tmp_path, "g (double[1] x) => (double[1] y) { y = Neg(x) }"))
    assert model.run({"x": np.array([2**53])})["y"].tolist() == [-(2**53)]
    with pytest.raises(InputError, match="it has type int64"):
        model.run({"x": np.array([2**53 + 1])})


def test_outputs_can_be_chosen(model):
    assert list(model.run({"x": X, "k": K}, outputs=["m", "y"])) == ["m", "y"]
    assert list(model.run({"x": X, "k": K}, outputs="m")) == ["m"]
    for outputs in (["z"], 1):
        with pytest.raises(InputError, match=r"no output(.|\n)*\['y', 'm'\]"):
            model.run({"x": X, "k": K}, outputs=outputs)


def test_a_closed_model_says_so_and_its_outputs_live_on(model):
    y = model.run({"x": X, "k": K})["y"]
    model.close()
    for use in (lambda: model.run({"x": X, "k": K}), model.new_state, lambda: pickle.dumps(model)):
        with pytest.raises(RunError, match="closed"):
            use()
    assert y.tolist() == EXPECTED


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"threads": 1.5}, {"seed": "a"}, {"device": "tpu"}, {"device": 0}, {"constants": "no"}]
)
def test_bad_options_of_load(options, path):
    with pytest.raises(LoadError, match=next(iter(options))):
        castiron.load(path, **options)


def test_a_pickle_keeps_the_options_and_finds_the_file_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = pickle.dumps(castiron.load(compiled(tmp_path, lookup()).name, threads=3, constants="copy"))
    monkeypatch.chdir("/")
    model = pickle.loads(data)
    assert (model.threads, model.constant_buffers[0].mode) == (3, "copy")
    assert model.run(LOOKUP_FEEDS)["y"].tolist() == LOOKUP_RESULT


def test_a_pickle_never_becomes_another_model(tmp_path):
    source = lookup()
    path = compiled(tmp_path, source)
    data = pickle.dumps(castiron.load(path))
    source.graph.initializer[1].raw_data = floats(0, 0, 0, 1).tobytes()
    castiron.compile(source, path, target="host")
    with pytest.raises(LoadError, match="has been replaced"):
        pickle.loads(data)


def test_errors_survive_a_pickle():
    error = pickle.loads(pickle.dumps(InputError("cause", where="place", fix="remedy")))
    assert (type(error), str(error)) == (InputError, "place: cause\n  fix: remedy")
