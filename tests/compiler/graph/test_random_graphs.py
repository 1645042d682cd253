import pytest

from tests.compiler.graph.random_graphs import folded_case, random_case
from tests.compiler.graph.random_networks import random_network
from tests.compiler.graph.random_wiring import random_wiring
from tests.compiler.graph.running import check_case


@pytest.mark.parametrize("seed", range(20))
def test_random_graph(seed, tmp_path):
    check_case(random_case(seed), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 200))
def test_larger_random_graph_for_each_target(seed, target, tmp_path):
    check_case(random_case(seed, operators=20), tmp_path, target, optimize=seed % 5 != 0)


@pytest.mark.parametrize("seed", range(20))
def test_random_graph_of_weights(seed, tmp_path):
    check_case(folded_case(seed), tmp_path)


@pytest.mark.parametrize("seed", range(6))
def test_random_network(seed, tmp_path):
    check_case(random_network(seed), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6, 100))
def test_random_network_for_each_target(seed, target, tmp_path):
    check_case(random_network(seed), tmp_path, target)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(each, marks=pytest.mark.slow) for each in range(4, 60))])
def test_random_wiring(seed, tmp_path):
    check_case(random_wiring(seed), tmp_path)
