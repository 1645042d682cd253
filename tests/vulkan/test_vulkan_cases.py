"""The CPU's operator cases and graphs. What passes there must pass here, unless the device lacks float64."""

import pytest

from tests.compiler.graph import test_field_cases
from tests.compiler.graph.random_graphs import random_case
from tests.compiler.graph.random_wiring import random_wiring
from tests.compiler.graph.running import check_case
from tests.compiler.ops import onnx_cases
from tests.compiler.ops.test_onnx_cases import all_cases
from tests.compiler.schedule.test_projections import check_projections

PARTS = 40


def few(items, every):
    """Each `every`-th runs by default, and the others are slow."""
    return [pytest.param(item, marks=[pytest.mark.slow] * bool(place % every)) for place, item in enumerate(items)]


def check_operators(cases, folder, symbolic):
    """In this process, where the validation layer is. It puts each module through spirv-val too."""
    listed, surprises = onnx_cases.not_passing(symbolic), []
    for case in cases:
        entry = listed.get(case.name, {})
        verdict, detail = onnx_cases._judge(
            case._replace(**entry.get("within", {})), folder / "case.iron", symbolic, "vulkan"
        )
        is_refused_rightly = verdict == "refused" and entry.get("error", "needs shaderFloat64") in detail
        if verdict != "pass" and not is_refused_rightly:
            surprises.append(f"{case.name}: {verdict} {detail}")
    assert not surprises, "\n".join(surprises)


@pytest.mark.parametrize("part", few(range(PARTS), PARTS))
def test_operators_with_fixed_dimensions(part, tmp_path):
    check_operators(all_cases()[part::PARTS], tmp_path, symbolic=False)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_operators_with_symbolic_dimensions(part, tmp_path):
    check_operators(all_cases()[part::PARTS], tmp_path, symbolic=True)


@pytest.mark.parametrize("case", few(test_field_cases.CASES, 5), ids=lambda case: case.name)
def test_field_case(case, tmp_path):
    check_case(case, tmp_path, "vulkan", "vulkan")


@pytest.mark.parametrize("seed", few(range(30), 30))
def test_random_wiring(seed, tmp_path):
    check_case(random_wiring(seed), tmp_path, "vulkan", "vulkan")


@pytest.mark.parametrize("seed", few(range(60), 12))
def test_random_graph(seed, tmp_path):
    check_case(random_case(seed), tmp_path, "vulkan", "vulkan")


def test_merged_projections(tmp_path):
    check_projections(tmp_path, "vulkan", "vulkan")
