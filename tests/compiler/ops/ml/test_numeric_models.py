"""Linear models, support vector machines and preprocessing give ONNX Runtime's results."""

import numpy as np
import pytest

import castiron
from tests.compiler.ops.ml.against import check, ml, run

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((37, 5), np.float32)


def normal(count):
    return RANDOM.normal(size=count).tolist()


def test_linear_models():
    def linear(op, count, outputs=1, **attributes):
        return ml(op, outputs=outputs, coefficients=normal(5 * count), intercepts=normal(count), **attributes)

    nodes = [
        linear("LinearRegressor", 1, post_transform="LOGISTIC"),
        linear("LinearRegressor", 3, targets=3, post_transform="LOGISTIC"),
        ml("LinearRegressor", coefficients=normal(5)),
        linear("LinearClassifier", 3, 2, classlabels_strings=["c", "a", "b"], post_transform="SOFTMAX"),
        linear("LinearClassifier", 1, 2, classlabels_ints=[5, 7]),
        linear("LinearClassifier", 1, 2, classlabels_ints=[5, 7], post_transform="LOGISTIC"),
    ]
    check(nodes, {"x": X}, {"x": X[:1]})
    check(nodes[3:4], {"x": (3 * X[0]).astype(np.int64)})


def machine(classes, kernel="RBF", degree=3, *, probabilities=False, **attributes):
    counts, pairs = RANDOM.integers(1, 5, classes), classes * (classes - 1) // 2
    attributes |= {"prob_a": normal(pairs), "prob_b": normal(pairs)} if probabilities else {}
    attributes |= {"support_vectors": normal(5 * counts.sum()), "coefficients": normal((classes - 1) * counts.sum())}
    attributes |= {"kernel_type": kernel, "kernel_params": [0.2, 0.5, float(degree)], "rho": normal(pairs)}
    return ml(
        "SVMClassifier", outputs=2, classlabels_ints=range(10, 10 + classes), vectors_per_class=counts, **attributes
    )


def test_support_vector_classifiers():
    nodes = [
        machine(2, "LINEAR"),
        machine(2, "SIGMOID", post_transform="LOGISTIC"),
        machine(2, "POLY", 4, probabilities=True),
        machine(4, "POLY"),
        machine(4, probabilities=True),
        *(
            ml(
                "SVMClassifier",
                outputs=2,
                classlabels_ints=range(n),
                coefficients=normal(5 * n),
                rho=[-0.5],
                kernel_params=[0.0] * 3,
            )
            for n in (2, 3)
        ),
    ]
    check(nodes, {"x": X})


def test_support_vector_regressors_and_distances():
    shared = {"rho": [0.1], "kernel_params": [0.2, 0.5, 2.0]}
    vectors = {"n_supports": 4, "support_vectors": normal(20), "coefficients": normal(4), **shared}
    nodes = [
        ml("SVMRegressor", kernel_type="POLY", **vectors),
        ml("SVMRegressor", kernel_type="RBF", one_class=1, **vectors),
        ml("SVMRegressor", n_supports=0, coefficients=normal(5), **shared),
        *(ml("CDist", ["x", "y"], domain="com.microsoft", metric=each) for each in ("euclidean", "sqeuclidean")),
    ]
    check(nodes, {"x": X}, y=X[:19] + 1)


def test_preprocessing():
    gaps = np.float32([[np.nan, 1, 2, 0, -1], [0, 0, 0, 0, 0], [-1, -2, -3, -4, -5], *X[:9]])
    nodes = [
        ml("Scaler", offset=normal(5), scale=normal(5)),
        ml("Scaler", offset=[1.0], scale=[2.0]),
        ml("Imputer", imputed_value_floats=normal(5), replaced_value_float=np.nan),
        ml("Imputer", imputed_value_floats=[7.0], replaced_value_float=0.0),
        *(ml("Normalizer", norm=each) for each in ("MAX", "L1", "L2")),
        ml("ArrayFeatureExtractor", ["x", "columns"]),
        ml("FeatureVectorizer", ["x", "x"], inputdimensions=[3, 7]),
    ]
    check(nodes, {"x": gaps}, columns=[[4, 0], [0, 2]])
    integers = [ml("Imputer", imputed_value_int64s=[9], replaced_value_int64=1), nodes[0], nodes[6]]
    check(integers, {"x": (2 * X).astype(np.int64)})
    check(
        [ml("Binarizer", threshold=1.0), ml("ArrayFeatureExtractor", ["x", "i"])],
        {"x": gaps[0, 1:], "i": np.array([3, 1])},
    )


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (ml("LinearRegressor", coefficients=normal(4)), "features of the input and of coefficients"),
        (
            ml("LinearClassifier", outputs=2, coefficients=normal(15), intercepts=normal(3), classlabels_ints=[0, 1]),
            "3 scores",
        ),
        (
            ml("SVMRegressor", n_supports=3, support_vectors=normal(10), coefficients=normal(3), rho=[0.0]),
            "make 3 rows",
        ),
        (ml("Scaler", offset=normal(2), scale=normal(2)), "features of the input and of offset"),
        (ml("ArrayFeatureExtractor", ["x", "five"]), "the index 5 is out of range"),
        (ml("ZipMap", classlabels_int64s=[1, 2]), "scores and of labels"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(node, message):
    with pytest.raises(castiron.CompileError, match=message):
        run([node], {"x": X}, five=[5])


def test_nan_cannot_be_binarized():
    with pytest.raises(castiron.RunError, match="NaN"):
        run([ml("Binarizer")], {"x": np.float32([np.nan])})
