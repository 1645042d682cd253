"""Pipelines as their converters export them give ONNX Runtime's results, and those of their own library."""

import importlib

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import ensemble, feature_extraction, linear_model, neighbors, neural_network, preprocessing, svm
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import castiron.onnxruntime
from tests.compiler.ops.ml.against import assert_same, session_of
from tests.compiler.ops.one_node import loaded

pytestmark = pytest.mark.filterwarnings("ignore")
slow = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((300, 5), np.float32)
SIGNAL = X[:, 0] - X[:, 1] * X[:, 2] + RANDOM.normal(0, 0.3, 300)
TARGETS = {"regression": SIGNAL, "two classes": (SIGNAL > 0).astype(int), "many": np.digitize(SIGNAL, [-1, 0, 1])}
NAMES = np.array(["low", "mäßig", "high", "peak"])
GAPS = np.where(RANDOM.random(X.shape) < 0.1, np.nan, X)
FITTED, FRESH = slice(200), slice(200, None)


def results(model, feeds):
    """Through both of our interfaces, which must agree with ONNX Runtime."""
    with loaded(model) as compiled:
        ours = list(compiled.run(feeds).values())
    stand_in, session = castiron.onnxruntime.InferenceSession(model.SerializeToString()), session_of(model)
    for direct, indirect, theirs in zip(ours, stand_in.run(None, feeds), session.run(None, feeds), strict=True):
        assert_same(direct, theirs)
        assert_same(indirect, theirs)
    assert [(each.name, each.type) for each in stand_in.get_outputs()] == [
        (each.name, each.type) for each in session.get_outputs()
    ]
    return ours


def assert_predicts(estimator, rows, outputs, tolerance=1e-4):
    predictions = np.ravel(estimator.predict(rows))
    if predictions.dtype.kind == "f":
        np.testing.assert_allclose(outputs[0].ravel(), predictions, atol=tolerance)
        return
    assert outputs[0].ravel().tolist() == predictions.tolist()
    if hasattr(estimator, "predict_proba"):
        maps = outputs[1]
        chances = [[row[each] for each in estimator.classes_] for row in maps] if isinstance(maps, list) else maps
        np.testing.assert_allclose(chances, estimator.predict_proba(rows), atol=tolerance)


ESTIMATORS = {  # a regressor, a classifier and their options
    "linear": (linear_model.Ridge, linear_model.LogisticRegression, {}),
    "svm": (svm.SVR, lambda: svm.SVC(probability=True, random_state=0), {}),
    "knn": (neighbors.KNeighborsRegressor, neighbors.KNeighborsClassifier, {}),
    "mlp": (neural_network.MLPRegressor, neural_network.MLPClassifier, {"max_iter": 20, "random_state": 0}),
    "forest": (ensemble.RandomForestRegressor, ensemble.RandomForestClassifier, {"n_estimators": 9, "random_state": 0}),
    "boosting": (ensemble.GradientBoostingRegressor, ensemble.GradientBoostingClassifier, {"n_estimators": 9}),
    "histogram": (ensemble.HistGradientBoostingRegressor, ensemble.HistGradientBoostingClassifier, {"max_iter": 9}),
}
QUICK = {("svm", "many"), ("forest", "two classes")}


@pytest.mark.parametrize(
    ("name", "task"),
    [pytest.param(name, task, marks=[] if (name, task) in QUICK else slow) for name in ESTIMATORS for task in TARGETS],
)
def test_scikit_learn(name, task):
    regressor, classifier, options = ESTIMATORS[name]
    x, y = GAPS if name == "histogram" else X, TARGETS[task]
    estimator = (regressor if task == "regression" else classifier)(**options)
    estimator.fit(x[FITTED], NAMES[y[FITTED]] if task == "many" else y[FITTED])
    outputs = results(to_onnx(estimator, x[:1]), {"X": x[FRESH]})
    assert_predicts(estimator, x[FRESH], outputs)


@slow
def test_isolation_forest():
    """Its converter refuses the newest opset of ai.onnx.ml, which is the default."""
    forest = ensemble.IsolationForest(n_estimators=10, random_state=0).fit(X[FITTED])
    outputs = results(to_onnx(forest, X[:1], target_opset={"": 18, "ai.onnx.ml": 3}), {"X": X[FRESH]})
    assert_predicts(forest, X[FRESH], outputs)
    np.testing.assert_allclose(outputs[1].ravel(), forest.decision_function(X[FRESH]), atol=1e-5)


@pytest.mark.parametrize("task", ["many", *(pytest.param(each, marks=slow) for each in ("regression", "two classes"))])
def test_columns_with_gaps_and_unseen_categories(task):
    towns = RANDOM.choice(["Köln", "Oslo", "東京", ""], (300, 2)).astype(object)
    towns[FRESH][::7] = "Lima"
    table = np.hstack([GAPS[:, :3].astype(object), towns])
    columns = [
        ("numbers", make_pipeline(SimpleImputer(strategy="median"), preprocessing.StandardScaler()), [0, 1, 2]),
        ("one hot", preprocessing.OneHotEncoder(handle_unknown="ignore"), [3]),
        ("ordinal", preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), [4]),
    ]
    last = ESTIMATORS["linear"][task != "regression"]()
    pipeline = make_pipeline(ColumnTransformer(columns), last).fit(table[FITTED], TARGETS[task][FITTED])
    types = [
        ("numbers", FloatTensorType([None, 3])),
        *((name, StringTensorType([None, 1])) for name in ("home", "work")),
    ]
    feeds = {"numbers": GAPS[FRESH, :3], "home": towns[FRESH, :1], "work": towns[FRESH, 1:]}
    assert_predicts(pipeline, table[FRESH], results(to_onnx(pipeline, initial_types=types), feeds))


def test_text_classification():
    words = ["Good", "fine", "BAD", "awful", "film", "plot", "not", "the", "it's"]
    texts = np.array([" ".join(RANDOM.choice(words, RANDOM.integers(9))) + "." for _ in range(300)], object)
    texts[FRESH][::5] += " Unseen, words!"
    moods = np.where(["Good" in each for each in texts], "glad", "sad")
    vectorizer = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"[a-z]+")
    pipeline = make_pipeline(vectorizer, linear_model.LogisticRegression()).fit(texts[FITTED], moods[FITTED])
    # ONNX Runtime needs the locale to be installed, and the default one often is not.
    options = {id(vectorizer): {"locale": "C.UTF-8"}}
    model = to_onnx(pipeline, initial_types=[("text", StringTensorType([None, 1]))], options=options)
    assert_predicts(pipeline, texts[FRESH], results(model, {"text": texts[FRESH, None]}))


@slow
def test_dicts_and_hashed_strings():
    records = [{"a": float(a), "b": float(b)} for a, b in X[:, :2]]
    pipeline = make_pipeline(feature_extraction.DictVectorizer(), linear_model.Ridge()).fit(records, SIGNAL)
    model = to_onnx(pipeline, initial_types=[("X", DictionaryType(StringTensorType([1]), FloatTensorType([1])))])
    record = {"b": 2.0, "unseen": 1.0}
    assert_predicts(pipeline, [record], results(model, {"X": record}))
    hasher, names = feature_extraction.FeatureHasher(8, input_type="string"), NAMES.astype(object).reshape(2, 2)
    model = to_onnx(hasher.fit(names), initial_types=[("X", StringTensorType([None, 2]))])
    np.testing.assert_array_equal(results(model, {"X": names})[0], hasher.transform(names).toarray())


BOOSTERS = {
    "lightgbm": ("LGBM", {"verbose": -1}),
    "xgboost": ("XGB", {}),
    "catboost": ("CatBoost", {"verbose": 0, "allow_writing_files": False}),
}


def booster(library, task, **options):
    prefix, own = BOOSTERS[library]
    kind = getattr(importlib.import_module(library), prefix + ("Regressor" if task == "regression" else "Classifier"))
    return kind(n_estimators=20, **own, **options)


def exported(estimator):
    return importlib.import_module("benchmarks.tree_models").exported(estimator, X)  # which imports all three


@slow
@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("library", BOOSTERS)
def test_boosting_libraries(library, task):
    """The fitted rows are there too, since XGBoost's thresholds are their very values."""
    estimator = booster(library, task).fit(GAPS[FITTED], TARGETS[task][FITTED])
    model = exported(estimator)
    assert_predicts(estimator, GAPS, results(model, {model.graph.input[0].name: GAPS}))


@slow
def test_categories_in_lightgbm():
    x = np.column_stack([RANDOM.integers(0, 12, 300), X[:, 1:]]).astype(np.float32)
    estimator = booster("lightgbm", "regression", min_data_per_group=5, min_child_samples=5, cat_smooth=1)
    estimator.fit(x, np.sin(7 * x[:, 0]), categorical_feature=[0])
    x[::9, 0] = 40
    assert_predicts(estimator, x, results(exported(estimator), {"X": x}))


@slow
@pytest.mark.parametrize(
    ("library", "labels", "options"),
    [
        ("catboost", [5, 7], {}),
        ("catboost", ["no", "yes"], {"loss_function": "MultiClass"}),
        ("lightgbm", [0, 1], {"objective": "multiclass", "num_class": 2}),
    ],
)
def test_two_classes_with_weights_for_both(library, labels, options):
    """The library decides here, since ONNX Runtime can give other labels."""
    estimator = booster(library, "two classes", **options).fit(X, np.array(labels)[TARGETS["two classes"]])
    with loaded(exported(estimator)) as model:
        assert_predicts(estimator, X, list(model.run({model.inputs[0].name: X}).values()))
