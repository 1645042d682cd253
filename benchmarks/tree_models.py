"""Fits tree ensembles to generated data, and exports them as their libraries' manuals say."""

import tempfile
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import onnx
import onnxmltools
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import datasets, ensemble

FEATURES = 30
ROWS = 10_000

MODELS = {  # each with its number of classes, or 0 for a regression
    "lightgbm_500": (lambda: lightgbm.LGBMRegressor(n_estimators=500, verbose=-1), 0),
    "lightgbm_300_255_leaves": (lambda: lightgbm.LGBMClassifier(n_estimators=300, num_leaves=255, verbose=-1), 2),
    "xgboost_300": (lambda: xgboost.XGBClassifier(n_estimators=300, learning_rate=0.05), 2),
    "xgboost_100_by_5_classes": (lambda: xgboost.XGBClassifier(n_estimators=100), 5),
    "catboost_500": (lambda: catboost.CatBoostRegressor(500, verbose=0, allow_writing_files=False), 0),
    "histogram_boosting_200": (lambda: ensemble.HistGradientBoostingRegressor(max_iter=200, early_stopping=False), 0),
    "deep_forest_100": (lambda: ensemble.RandomForestRegressor(max_features="sqrt", random_state=0), 0),
    "deep_forest_100_by_5_classes": (lambda: ensemble.RandomForestClassifier(random_state=0), 5),
}


def data(classes):
    """Rows to fit, their targets, and as many other rows."""
    if classes:
        x, y = datasets.make_classification(
            2 * ROWS, FEATURES, n_informative=20, n_classes=classes, flip_y=0.05, random_state=0
        )
    else:
        x, y = datasets.make_regression(2 * ROWS, FEATURES, n_informative=20, noise=10, random_state=0)
    x = x.astype(np.float32)
    return x[:ROWS], y[:ROWS], x[ROWS:]


def exported(estimator, rows):
    """With the converter's default options."""
    library, types = type(estimator).__module__.partition(".")[0], [("X", FloatTensorType([None, rows.shape[1]]))]
    if library == "lightgbm":
        return onnxmltools.convert_lightgbm(estimator, initial_types=types)
    if library == "xgboost":
        return onnxmltools.convert_xgboost(estimator, initial_types=types)
    if library == "catboost":
        with tempfile.TemporaryDirectory() as folder:
            estimator.save_model(f"{folder}/model.onnx", format="onnx")
            return onnx.load(Path(folder, "model.onnx"))
    return skl2onnx.to_onnx(estimator, rows[:1])


def fitted(name):
    make, classes = MODELS[name]
    x, y, others = data(classes)
    return make().fit(x, y), others
