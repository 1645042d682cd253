"""Each of ONNX's operator cases passes, or else fails just as not_passing.toml says."""

import functools

import pytest

from tests.compiler.ops import onnx_cases

PARTS = 20
all_cases = functools.cache(onnx_cases.all_cases)


def check(cases, symbolic):
    listed, surprises = onnx_cases.not_passing(symbolic), []
    for result in onnx_cases.run_cases(cases, symbolic):
        entry = listed.get(result.name)
        expected = "pass" if entry is None else "refused" if "error" in entry else "wrong"
        if result.verdict != expected or (expected == "refused" and entry["error"] not in result.detail):
            surprises.append(f"{result.name} should be '{expected}', but is '{result.verdict}' {result.detail}")
    assert not surprises, "\n".join(surprises)


def parts(*, by_default):
    return [n if n in by_default else pytest.param(n, marks=pytest.mark.slow) for n in range(PARTS)]


@pytest.mark.parametrize("part", parts(by_default=(0, 7, 14)))
def test_fixed_dimensions(part):
    check(all_cases()[part::PARTS], symbolic=False)


@pytest.mark.parametrize("part", parts(by_default=(10,)))
def test_symbolic_dimensions(part):
    check(all_cases()[part::PARTS], symbolic=True)


def test_the_listed_cases_still_fail_as_they_say():
    listed = onnx_cases.not_passing(symbolic=False)
    check([case for case in all_cases() if case.name in listed], symbolic=False)


def test_only_rounding_parts_us_from_an_inexact_expectation():
    listed = onnx_cases.not_passing(symbolic=True)
    cases = [
        case._replace(**listed[case.name]["within"]) for case in all_cases() if "within" in listed.get(case.name, {})
    ]
    assert cases and [result for result in onnx_cases.run_cases(cases) if result.verdict != "pass"] == []


def test_the_list_names_real_cases_and_under_a_tenth_of_them():
    listed = onnx_cases.not_passing(symbolic=True)
    assert listed.keys() <= {case.name for case in all_cases()}
    assert len(listed) <= len(all_cases()) / 10
