"""Packages that depend on ONNX Runtime give its results under `castiron exec`. The extra `apps` installs them."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cli.commandline import COMMAND
from tests.onnxruntime_api.stand_in import cache_folder  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "tolerance"), [("magika", 1e-4), ("rapidocr", 1e-4), ("piper", 1e-3), ("fastembed", 1e-4)]
)
def test_package(name, tolerance, tmp_path):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{name} is not installed")

    def results(*launcher):
        script, path = Path(__file__).with_name("applications.py"), tmp_path / "results.npz"
        subprocess.run([*launcher, sys.executable, script, name, path], check=True)
        return dict(np.load(path))

    expected, found = results(), results(*COMMAND, "exec", "--")
    assert (expected.pop("engine"), found.pop("engine")) == ("onnxruntime", "castiron.onnxruntime")
    for key, wanted in expected.items():
        if wanted.dtype.kind == "f":
            assert found[key].shape == wanted.shape
            error = np.abs(found[key] - wanted).max() / np.abs(wanted).max()
            print(f"{name}: {key} differ by {error:.1e}")
            assert error <= tolerance
        else:
            np.testing.assert_array_equal(found[key], wanted)
