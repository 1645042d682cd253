"""Every size and index goes through these rules, so they are held to Python's own integers."""

import itertools
import operator
import random

import pytest

from castiron.compiler import symbolic
from castiron.compiler.symbolic import expr, symbol

N, SIGNED = symbol("n"), symbol("signed", -40, 40)
INDEX = symbol("index", extent=expr(6))
POINTS = [
    dict(zip((N, SIGNED, INDEX), each, strict=True))
    for each in itertools.product((0, 1, 2, 3, 7, 16, 61), (-40, -7, -1, 0, 1, 12), (0, 2, 5))
]
DIVISIONS = [(operator.floordiv, operator.floordiv), (operator.mod, operator.mod)]
OPERATIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul)),
    *DIVISIONS,
    (symbolic.minimum, min),
    (symbolic.maximum, max),
    (symbolic.at_least, operator.ge),
    (symbolic.equal, operator.eq),
]


def number(value):
    return expr(value), [value] * len(POINTS)


def applied(operation, left, right):
    def value(a, b):
        return None if None in (a, b) or (b == 0 and operation in DIVISIONS) else operation[1](a, b)

    return operation[0](left[0], right[0]), list(map(value, left[1], right[1]))


def random_expression(rng, depth):
    """With its value at each point, or None where it divides by 0."""
    if not depth:
        leaf = rng.choice([N, N, SIGNED, INDEX, None])
        return number(rng.randint(-9, 9)) if leaf is None else (leaf.expr, [point[leaf] for point in POINTS])
    left = random_expression(rng, depth - 1)
    if rng.random() < 0.5:  # as a strided window's size
        shifted = applied(OPERATIONS[0], left, number(rng.randint(-7, 7)))
        return applied(rng.choice(DIVISIONS), shifted, number(rng.choice([2, 2, 3, 4, 8, -2])))
    return applied(rng.choice(OPERATIONS), left, random_expression(rng, rng.randrange(depth)))


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(250):
        built, values = random_expression(rng, rng.randint(1, 4))
        defined = [(point, value) for point, value in zip(POINTS, values, strict=True) if value is not None]
        assert all(built.low <= value <= built.high for _, value in defined), built
        for point, value in rng.sample(defined, min(len(defined), 12)):
            given = {name: expr(size) for name, size in point.items()}
            assert built.substitute(given) == symbolic.without_remainders(built).substitute(given) == value, built


def test_the_sizes_of_strided_windows_do_not_nest():
    size = N.expr
    for _ in range(5):
        size = (size - 1) // 2 + 1
    assert size == (N.expr + 31) // 32
    assert size.low == 0


def test_the_range_of_a_step_holds():
    rng, bounded = random.Random(0), 0
    for _ in range(400):
        built, _ = random_expression(rng, rng.randint(1, 3))
        low, high = symbolic.step_range(built, SIGNED)
        bounded += SIGNED in built.symbols and high < 100
        for point in rng.sample(POINTS, 6):
            given = {name: expr(size) for name, size in point.items()}
            assert low <= int(built.substitute(given | {SIGNED: given[SIGNED] + 1}) - built.substitute(given)) <= high
    assert bounded > 20
