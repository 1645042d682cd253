"""Tree ensembles give ONNX Runtime's results, and malformed ones are refused."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.numpy_helper import to_array

import castiron
from castiron.compiler.ops.ml import forests
from castiron.format.container import open_container
from tests.compiler.ops.ml.against import check, ml, model_of, run, session_of, tensor
from tests.compiler.ops.ml.ensembles import FEATURES, MODES, THRESHOLDS, indexed, listed, regressor, rows
from tests.compiler.ops.one_node import loaded

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def batches(dtype=np.float32, features=FEATURES):
    return [{"x": rows(count, dtype, features)} for count in (1, 7, 301)]


def test_every_mode_goes_the_same_way_at_its_threshold_and_adds_up_to_the_same_bits(target):
    check([regressor(0), regressor(1, 3)], *batches(), tolerance=0, target=target)


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64])
def test_other_types_of_input(dtype):
    rng = np.random.default_rng(2)
    lists = listed(rng, lambda tree: enumerate(rng.normal(size=3)), prefix="class", wide=dtype is np.float64)
    check([ml("TreeEnsembleClassifier", outputs=2, classlabels_int64s=[4, 2, 9], **lists)], *batches(dtype))


def stump(**changes):
    lists = {
        **{"nodes_treeids": [3] * 3, "nodes_nodeids": [0, 1, 2], "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"]},
        **{"nodes_featureids": [0] * 3, "nodes_values": [0.5] * 3},
        **{"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0]},
        **{"target_treeids": [3, 3], "target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [1.0, 2.0]},
    }
    return ml("TreeEnsembleRegressor", **{"n_targets": 1, **lists, **changes})


def test_a_float64_threshold_is_not_rounded_for_a_float32_input():
    node = stump(nodes_values=None, nodes_values_as_tensor=tensor([0.1] * 3, np.float64))
    x = np.array([[np.nextafter(np.float32(0.1), 0)], [0.1]], np.float32)
    assert run([node], {"x": x}) == [[[1], [2]]]


def test_weights_that_onnx_runtime_ignores():
    """skl2onnx repeats a leaf's number for each class, when it is asked for decision paths."""
    lists = {"target_treeids": [3] * 4, "target_nodeids": [0, 1, 1, 2], "target_ids": [0] * 4}
    nodes = [stump(**lists, target_weights=[1.0, 2.0, 4.0, 8.0], n_targets=count) for count in (1, 2)]
    check(nodes, {"x": rows(20)})


def test_a_regressor_that_is_declared_to_give_float64_does():
    node = stump(target_weights=None, target_weights_as_tensor=tensor([0.1, 0.2], np.float64))
    model = model_of([node], {"x": rows(1, np.float64)})
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.DOUBLE
    with loaded(model) as compiled:
        assert compiled.run({"x": np.zeros((1, FEATURES))})["out0"].tolist() == [[0.1]]


def test_nothing_is_true_of_a_threshold_that_is_nan():
    modes = [[f"BRANCH_{each}", "LEAF", "LEAF"] for each in ("LT", "GTE", "EQ", "NEQ")]
    check([stump(nodes_values=[np.nan] * 3, nodes_modes=each) for each in modes], {"x": rows(40)})


@pytest.mark.parametrize("form", ["by tree", "sparse"])
def test_aggregates(form):
    shape = {"trees": 3, "depth": 3}
    aggregates = ("SUM", "AVERAGE", "MIN", "MAX")
    check([regressor(3, 4, form, shape, aggregate_function=each) for each in aggregates], *batches())


def test_base_values():
    check(
        [regressor(3, 2, aggregate_function=each, base_values=[0.5, -1.0]) for each in ("AVERAGE", "MIN")],
        {"x": rows(9)},
    )
    # ONNX Runtime drops the base value of a target that no leaf has a weight for, and the specification does not.
    assert run([stump(n_targets=2, base_values=[10.0, 20.0])], {"x": np.float32([[0]])}) == [[[11, 20]]]


@pytest.mark.parametrize("targets", [1, 3])
def test_post_transforms(targets):
    shape = {"trees": 2, "depth": 3}
    check(
        [regressor(4, targets, "by tree", shape, post_transform=each) for each in TRANSFORMS],
        *batches(),
        tolerance=1e-4,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_newer_form_with_sets(dtype):
    nodes = [indexed(5, dtype), indexed(6, dtype, 2, aggregate_function=2), indexed(7, dtype, post_transform=3)]
    integers = np.where(np.isnan(rows(301)), np.nan, rows(301, np.int64)).astype(dtype)
    check(nodes, {"x": integers}, {"x": integers[:3]}, opset=5)


def test_the_newer_form_numbers_its_transforms_as_the_specification_does():
    """ONNX Runtime swaps these two."""
    nodes = [indexed(7, np.float32, post_transform=number) for number in range(3)]
    raw, softmax, logistic = map(np.array, run(nodes, {"x": rows(9)}, 5))
    np.testing.assert_allclose(softmax, np.exp(raw) / np.exp(raw).sum(1, keepdims=True), 1e-5)
    np.testing.assert_allclose(logistic, 1 / (1 + np.exp(-raw)), 1e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@np.errstate(over="ignore")
def test_sets_of_any_numbers(dtype):
    """ONNX Runtime has only sets of integers, and truncates what it looks for. So this test walks the trees."""
    node, x = indexed(16, dtype, members=THRESHOLDS), rows(100, dtype)
    lists = {each.name.removeprefix("nodes_"): helper.get_attribute_value(each) for each in node.attribute}
    modes, splits, weights, members = (
        to_array(lists[name]) for name in ("modes", "splits", "leaf_weights", "membership_values")
    )
    sets = dict(zip(np.flatnonzero(modes == 6), np.split(members, np.flatnonzero(np.isnan(members)) + 1), strict=False))
    tests, expected = [np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal], np.zeros((100, 3))
    for row, at in itertools.product(range(len(x)), lists["tree_roots"]):
        is_leaf = False
        while not is_leaf:
            value = x[row, lists["featureids"][at]]
            holds = value in sets[at] if at in sets else tests[modes[at]](value, splits[at])
            side = "true" if holds or (np.isnan(value) and lists["missing_value_tracks_true"][at]) else "false"
            at, is_leaf = lists[f"{side}nodeids"][at], lists[f"{side}leafs"][at]
        expected[row, lists["leaf_targetids"][at]] += weights[at]
    np.testing.assert_allclose(run([node], {"x": x}, 5)[0], expected, 8 * np.finfo(dtype).eps, 1e-6)


def test_a_few_features_among_many():
    check([regressor(8, shape={"features": [3, 500, 999]}), regressor(9, shape={"depth": 0})], *batches(features=1000))


@pytest.mark.parametrize("place_bits", [10, 9])
def test_ensembles_that_fill_or_overflow_the_bits_of_a_node(place_bits, monkeypatch):
    monkeypatch.setattr(forests, "_LEAST_COLUMN_BITS", 32 - place_bits)
    node = regressor(10, shape={"trees": 25, "modes": MODES[:4]})
    assert 2**9 < next(len(each.ints) for each in node.attribute if each.name == "nodes_nodeids") < 2**10
    check([node], *batches(), tolerance=0)


def test_shared_children_and_a_deep_chain():
    """There are 2²⁰⁰ paths through these 202 nodes."""
    count = 200
    lists = {
        **{
            "nodes_treeids": [3] * (count + 2),
            "nodes_nodeids": range(count + 2),
            "nodes_featureids": [0] * (count + 2),
        },
        "nodes_modes": ["BRANCH_LEQ"] * count + ["LEAF"] * 2,
        "nodes_values": [0.5] * (count + 2),
        "nodes_truenodeids": [*range(1, count + 1), 0, 0],
        "nodes_falsenodeids": [*range(1, count), count + 1, 0, 0],
    }
    assert run([stump(**lists, target_nodeids=[count, count + 1])], {"x": np.float32([[0], [1]] * 5)}) == [
        [[1], [2]] * 5
    ]


def classifier(seed, weigh, labels, trees=2, **attributes):
    rng = np.random.default_rng(seed)
    lists = listed(rng, lambda tree: weigh(rng), trees, 2, prefix="class")
    kind = "strings" if isinstance(labels[0], str) else "int64s"
    return ml("TreeEnsembleClassifier", outputs=2, **{f"classlabels_{kind}": labels}, **lists, **attributes)


BINARY_WEIGHTS = {
    "probabilities of class 0": lambda rng: [(0, rng.random() / 2)],
    "margins of class 0": lambda rng: [(0, rng.normal())],
    "probabilities of class 1": lambda rng: [(1, rng.random() / 2)],
    "both": lambda rng: [(0, rng.normal()), (1, rng.normal())],
    "either": lambda rng: [(rng.integers(2), rng.normal())],
}


@pytest.mark.parametrize("weights", BINARY_WEIGHTS)
def test_two_classes(weights):
    options = zip([None, [0.1], [0.1, -0.2], None], ["NONE", "LOGISTIC", "NONE", "LOGISTIC"], strict=True)
    nodes = [
        classifier(11, BINARY_WEIGHTS[weights], ["no", "yes"], base_values=b, post_transform=t) for b, t in options
    ]
    check(nodes, {"x": rows(99)})


@pytest.mark.slow
@pytest.mark.parametrize("weights", BINARY_WEIGHTS)
def test_two_classes_in_every_combination(weights):
    """With PROBIT, ONNX Runtime leaves the second column unwritten."""
    transforms = [each for each in TRANSFORMS[:-1] if each != "SOFTMAX" or weights not in ("both", "either")]
    options = itertools.product([None, [0.1], [0.1, -0.2]], transforms)
    nodes = [classifier(12, BINARY_WEIGHTS[weights], [0, 1], base_values=b, post_transform=t) for b, t in options]
    check(nodes, {"x": rows(99)}, tolerance=1e-4)


def test_a_label_is_always_one_of_the_classes():
    """With weights for both classes, ONNX Runtime gives 0 and 1 in place of integer labels."""
    feeds = {"x": rows(50)}
    positions, _ = session_of(model_of([classifier(13, BINARY_WEIGHTS["both"], [0, 1])], feeds)).run(None, feeds)
    assert run([classifier(13, BINARY_WEIGHTS["both"], [5, 7])], feeds)[0] == np.array([5, 7])[positions].tolist()


def test_a_class_without_a_score_cannot_win():
    def weigh(rng):
        return [(rng.integers(4), -rng.random())]

    labels = ["b", "ä", "", "c", "never"]
    check([classifier(14, weigh, labels), classifier(14, weigh, labels, base_values=[0.0] * 5)], {"x": rows(99)})


def test_a_row_gets_the_same_bits_in_any_batch_and_on_any_threads():
    x = rows(1000)
    model = model_of([regressor(15, 2, "by tree", {"trees": 21})], {"x": x})
    with loaded(model, threads=1) as one, loaded(model, threads=3) as three:
        whole = one.run({"x": x})["out0"]
        for count in (0, 1, 9, 1000):
            np.testing.assert_array_equal(three.run({"x": x[:count]})["out0"], whole[:count], strict=True)


def test_trees_alone_need_no_newer_runtime(tmp_path):
    castiron.compile(model_of([stump()], {"x": rows(1)}), tmp_path / "model.iron", target="host")
    assert set(open_container(tmp_path / "model.iron").program.versions.values()) == {(1, 0)}


BRANCHES = ["BRANCH_LEQ", "BRANCH_LEQ", "LEAF"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "node 0 of tree 3 is on a cycle"),
        ({"nodes_modes": BRANCHES, "nodes_falsenodeids": [2, 2, 0]}, "node [01] of tree 3 is on a cycle"),
        ({"nodes_modes": BRANCHES, "nodes_truenodeids": [2, 1, 0], "nodes_falsenodeids": [2] * 3}, "node 1 .* cycle"),
        ({"nodes_falsenodeids": [9, 0, 0]}, "the child 9 of node 0 of tree 3 is missing"),
        ({"nodes_truenodeids": [-1, 0, 0]}, "the child -1 of node 0 of tree 3 is missing"),
        ({"nodes_treeids": [3, 3, 4]}, "the child 2 of node 0 of tree 3 is missing"),
        ({"nodes_featureids": [7, 0, 0]}, "node 0 of tree 3 reads feature 7, which is out of range for 7 features"),
        ({"nodes_featureids": [-1, 0, 0]}, "reads feature -1"),
        ({"nodes_nodeids": [0, 1, 1]}, "node 1 of tree 3 is listed twice"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "unknown mode 'BRANCH'"),
        ({"nodes_values": [0.5]}, "nodes_values has 1 entries, but nodes_treeids has 3"),
        ({"nodes_missing_value_tracks_true": [1]}, "1 entries for 3 nodes"),
        ({"target_nodeids": [1, 5]}, "node 5 of tree 3 has a weight, but is missing"),
        ({"target_ids": [0, 1]}, "target or class 1, which is out of range"),
        ({"n_targets": 2**40}, "targets or classes"),
        ({"base_values": [1.0, 2.0]}, "2 base values for 1 targets"),
    ],
)
def test_a_malformed_ensemble_is_refused_by_name(changes, message):
    with pytest.raises(castiron.CompileError, match=f"(?s)TreeEnsembleRegressor node 'forest'.*{message}"):
        run([stump(name="forest", **changes)], {"x": rows(1)})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nodes_truenodeids", 0, "node 0 is on a cycle"),
        ("nodes_falsenodeids", 99, "the child 99 of node 0 is missing"),
        ("nodes_featureids", 7, "node 0 reads feature 7"),
        ("tree_roots", 63, "the root 63 of tree 0 is missing"),
        ("leaf_targetids", 3, "target or class 3"),
    ],
)
def test_a_malformed_ensemble_of_the_newer_form_is_refused(name, value, message):
    node = indexed(5, np.float32)
    next(each for each in node.attribute if each.name == name).ints[0] = value
    with pytest.raises(castiron.CompileError, match=message):
        run([node], {"x": rows(1)}, 5)


def test_an_open_number_of_features_is_checked_by_each_call():
    model = model_of([stump(nodes_featureids=[2, 0, 0])], {"x": rows(1)})
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "features"
    with loaded(model) as compiled:
        assert compiled.run({"x": [[0, 0, 1]]})["out0"].tolist() == [[2]]
        with pytest.raises(castiron.InputError, match="reads feature 2, which is out of range for 2 features"):
            compiled.run({"x": [[0, 0]]})
