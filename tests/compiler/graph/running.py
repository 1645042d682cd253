"""Runs a Case of field_cases.py, or one like it, for any target and on any device."""

import copy
from pathlib import Path

import numpy as np

import castiron
from tests.compiler.graph.field_cases import Case


def collecting(cases):
    """Like `field_cases.case`, for another list."""

    def case(why, **tolerances):
        return lambda build: cases.append(Case(build.__name__, why, *build(), **tolerances))

    return case


def assert_same(actual, expected, rtol=1e-5, atol=1e-6, name=""):
    """Of arrays, lists of them, or None for an optional that has no value."""
    if expected is None:
        assert actual is None, name
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), name
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, rtol, atol, f"{name}[{position}]")
    else:
        expected = np.asarray(expected)
        assert isinstance(actual, np.ndarray), name
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (name, actual, expected)
        if "float" in expected.dtype.name:
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=name)


def loaded(model, folder, device="cpu", **options):
    path = Path(folder, "model.iron")
    castiron.compile(model, path, **{"target": "host", **options})
    return castiron.load(path, device=device)


def check_case(case, folder, target="host", device="cpu", **options):
    """All of the case's runs are made on one loaded model, and none may change what an earlier one took or gave."""
    seen, copies = [], []
    with loaded(case.model, folder, device, target=target, **options) as model:
        for number, (feeds, expected) in enumerate(case.runs):
            seen.append(list(feeds.values()))
            copies.append(copy.deepcopy(seen[-1]))
            outputs = model.run(feeds)
            for (name, actual), wanted in zip(outputs.items(), expected, strict=True):
                assert_same(actual, wanted, case.rtol, case.atol, f"run {number}, output {name!r}")
            seen.append(list(outputs.values()))
            copies.append(copy.deepcopy(seen[-1]))
    assert_same(seen, copies, 0, 0, "earlier feeds and outputs")
