"""From a fitted scikit-learn pipeline to predictions. It needs `pip install scikit-learn skl2onnx`."""

import tempfile
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import castiron

iris = load_iris()
sizes, species = iris.data.astype(np.float32), iris.target_names[iris.target]
pipeline = make_pipeline(SimpleImputer(), RandomForestClassifier(20, random_state=0)).fit(sizes, species)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "iris.iron")
    castiron.compile(to_onnx(pipeline, sizes[:1]), path, target="host")

    # From here on, a service needs only castiron and numpy.
    with castiron.load(path) as model:
        outputs = model.run({"X": [[5.1, np.nan, 1.4, 0.2], [6.7, 3.0, 5.6, 2.3]]})

for label, chances in zip(outputs["output_label"], outputs["output_probability"], strict=True):
    print(f"{label}: {chances[label]:.0%}")
