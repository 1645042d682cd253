"""Seeded random models, each with its results as numpy computes them.

A graph grows one operator at a time, and keeps those that are valid for all of its runs. Its numbers are small
multiples of 1/8, so most results are exact in any order; one that is not may feed only continuous operators.
"""

import contextlib
import copy
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.compiler.graph import random_operators
from tests.compiler.graph.field_cases import Case

LARGEST_SIZE = 20_000
LARGEST_NUMBER = 2_000
LARGEST_INEXACT_NUMBER = 50


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    arrays: list  # one for each run
    is_exact: bool = True

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    def info(self, shape=None):
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, element, [None] * self.rank if shape is None else shape)


def require(condition):
    """Like numpy, rejects an operator with a ValueError."""
    if not condition:
        raise ValueError


class Graph:
    def __init__(self, rng, runs):
        self.rng, self.runs = rng, runs
        self.values, self.nodes, self.initializers = [], [], []
        self.steps = []  # (function, operands, result), so that a loop's body can be evaluated again
        self.inputs = {}  # with their declared shapes
        self.depth = 0

    def checked(self, array, is_exact):
        array = np.asarray(array)
        require(array.size <= LARGEST_SIZE and array.ndim <= 5 and max(array.shape, default=0) <= LARGEST_SIZE)
        require((np.abs(array.astype(float)) <= (LARGEST_NUMBER if is_exact else LARGEST_INEXACT_NUMBER)).all())
        require(not is_exact or (array.astype(float) * 64 % 1 == 0).all())
        return array

    def name(self):
        return f"v{self.rng.getrandbits(32):08x}"

    def numbers(self, shape, dtype):
        source = np.random.default_rng(self.rng.getrandbits(32))
        whole = source.integers(-12, 13, shape)
        return np.asarray(whole > 0 if dtype == np.bool_ else whole / 8 if dtype == np.float32 else whole // 3, dtype)

    def constant(self, values, dtype=np.int64):
        value = Value(self.name(), [np.asarray(values, dtype)] * self.runs)
        self.initializers.append(numpy_helper.from_array(value.arrays[0], value.name))
        return value

    def pick(self, kinds="fib", least_rank=0, exact=False, like=None):
        """Recent values are likelier, which makes chains; old ones come up too, which makes diamonds."""
        fitting = [
            value
            for value in self.values
            if value.dtype.kind in kinds and value.rank >= least_rank and (value.is_exact or not exact)
            if like is None or value.dtype == like.dtype
        ]
        require(fitting)
        return self.rng.choice(fitting[-3:] if self.rng.random() < 0.6 else fitting)

    def add(self, op, operands, function, rounds=False, offered=True, **attributes):
        """Later operators may pick the result if it is `offered`."""
        is_exact = not rounds and all(each.is_exact for each in operands)
        with np.errstate(all="ignore"):
            arrays = [function(*(each.arrays[run] for each in operands)) for run in range(self.runs)]
        result = Value(self.name(), [self.checked(array, is_exact) for array in arrays], is_exact)
        self.nodes.append(helper.make_node(op, [each.name for each in operands], [result.name], **attributes))
        self.steps.append((function, operands, result))
        self.values += [result] * offered
        return result

    @contextlib.contextmanager
    def attempt(self):
        """Takes back what was added, if a part of it does not fit."""
        before = [(each, len(each)) for each in (self.values, self.nodes, self.initializers, self.steps)]
        try:
            yield
        except (ValueError, IndexError):
            for each, length in before:
                del each[length:]

    def grow(self, count):
        operators = random_operators.OPERATORS | (CONTROL_FLOW if self.depth < 2 else {})
        while count:
            with self.attempt():
                self.rng.choices(list(operators), list(operators.values()))[0](self)
                count -= 1

    def inner(self, *inputs):
        graph = copy.copy(self)
        graph.values, graph.nodes, graph.initializers, graph.steps = [*self.values, *inputs], [], [], []
        graph.depth += 1
        graph.grow(self.rng.randint(1, 3))
        return graph

    def outer_values(self, *results):
        own = {result for _, _, result in self.steps}
        return list(dict.fromkeys(x for _, operands, _ in self.steps for x in (*operands, *results) if x not in own))

    def evaluate(self, known):
        for function, operands, result in self.steps:
            known[result] = self.checked(function(*(known[each] for each in operands)), result.is_exact)
        return known

    def proto(self, inputs, outputs):
        return helper.make_graph(self.nodes, self.name(), inputs, [each.info() for each in outputs], self.initializers)

    def case(self, seed, outputs):
        graph = self.proto([x.info(shape) for x, shape in self.inputs.items()], outputs)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
        calls = [
            ({x.name: x.arrays[run] for x in self.inputs}, [x.arrays[run] for x in outputs]) for run in range(self.runs)
        ]
        return Case(f"seed_{seed}", "A random graph.", model, calls, rtol=1e-4, atol=2e-4)

    def add_with_graphs(self, op, inputs, outer, function, results, **attributes):
        """`function` takes the arrays of `inputs` and `outer`, by value, and gives one for each of `results`."""
        operands, names = list(dict.fromkeys([*inputs, *outer])), []
        for position, like in enumerate(results):

            def one(*arrays, position=position):
                return function(dict(zip(operands, arrays, strict=True)))[position]

            names.append(self.add(op, operands, one, rounds=not like.is_exact).name)
            self.nodes.pop()
        self.nodes.append(helper.make_node(op, [each.name for each in inputs], names, **attributes))


def _small_number(g):
    """From a size, which the compiler can reason about, or from data, which it cannot."""
    if g.rng.random() < 0.5:
        number = random_operators.size_of(g, g.pick(least_rank=1), scalar=True)
    else:
        total = g.add("ReduceSum", [g.pick("fi", exact=True)], lambda a: a.sum(dtype=a.dtype), keepdims=0)
        number = g.add("Cast", [total], lambda a: a.astype(np.int64), to=onnx.TensorProto.INT64)
    return g.add("Mod", [number, g.constant(4)], np.mod)


def branch(g):
    condition = g.add("Less", [_small_number(g), g.constant(2)], np.less)
    sides = [g.inner(), g.inner()]
    first = sides[0].values[-1]
    fitting = [x for x in sides[1].values if (x.dtype, x.rank) == (first.dtype, first.rank)]
    ends = [side.add("Identity", [x], np.array) for side, x in zip(sides, (first, fitting[-1]), strict=True)]

    def function(known):
        taken = 0 if known[condition] else 1
        return [sides[taken].evaluate(known)[ends[taken]]]

    outer, vaguest = sides[0].outer_values() + sides[1].outer_values(), min(ends, key=lambda x: x.is_exact)
    graphs = {"then_branch": sides[0].proto([], ends[:1]), "else_branch": sides[1].proto([], ends[1:])}
    g.add_with_graphs("If", [condition], outer, function, [vaguest], **graphs)


def loop(g):
    trips, start, go = _small_number(g), g.pick("fi", exact=True), g.constant(True, bool)
    counter, going = Value(g.name(), [np.array(0)] * g.runs), Value(g.name(), go.arrays)
    state = Value(g.name(), start.arrays)
    body = g.inner(counter, state)
    last = [x for x in body.values if (x.dtype, x.rank, x.is_exact) == (state.dtype, state.rank, True)][-1]
    following, goes_on = body.add("Identity", [last], np.array), body.add("Identity", [going], np.array)
    row = body.add("ReduceSum", [body.pick("fi", exact=True)], lambda a: a.sum(dtype=a.dtype), keepdims=0)

    def function(known):
        value, rows = known[start], []
        for step in range(known[trips]):
            found = body.evaluate({**known, counter: np.array(step), going: np.array(True), state: value})
            value, rows = found[following], [*rows, found[row]]
        return value, np.array(rows, row.dtype)

    outer = [x for x in body.outer_values() if x not in (counter, going, state)]
    proto = body.proto([x.info() for x in (counter, going, state)], [goes_on, following, row])
    g.add_with_graphs("Loop", [trips, go, start], outer, function, [following, row], body=proto)


CONTROL_FLOW = {branch: 1, loop: 1}


def _sizes(rng):
    """Each dimension's size in each run. A capital stands for its small letter's size, or else for 1."""
    pools = [(3, 5, 8, 17, 35), (1, 2, 4, 16, 19), (1, 1, 2, 7), (0, 1, 3) if rng.random() < 0.5 else (1, 33)]
    sizes = {name: [rng.choice(pool) for pool in pools] for name in "nmk"}
    sizes |= {name.upper(): [rng.choice([size, size, 1]) for size in sizes[name]] for name in "nmk"}
    return sizes, len(pools)


def random_case(seed, operators=12):
    rng = random.Random(seed)
    sizes, runs = _sizes(rng)
    g = Graph(rng, runs)
    inputs = g.inputs
    axes = rng.choices([*"nmk", *"nmk", 1, 2, 4, 6, 16, 24], k=4)
    while len(inputs) < 3:
        kept = axes[rng.randint(0, 3) :] if rng.random() < 0.8 else rng.sample(axes, 2)
        shape = [rng.choice([each] * 6 + [1, each.upper() if each in sizes else each]) for each in kept]
        dtype = rng.choice([np.float32] * 5 + [np.int64, np.int32, np.bool_]) if inputs else np.float32
        shapes = [[sizes[each][run] if each in sizes else each for each in shape] for run in range(runs)]
        if max(map(np.prod, shapes)) <= LARGEST_SIZE // 4:
            inputs[Value(g.name(), [g.numbers(each, dtype) for each in shapes])] = shape
    g.values += inputs
    g.grow(operators)
    read = {name for node in g.nodes for name in node.input}
    outputs = [x for x in g.values[len(inputs) :] if x.name not in read or rng.random() < 0.1]
    return g.case(seed, outputs)


def folded_case(seed, operators=12):
    """One run of a random graph, with its sizes fixed and most of its inputs made weights, some of a narrow type."""
    case, rng = random_case(seed, operators), random.Random(seed)
    feeds, expected = rng.choice(case.runs[:1] + case.runs)
    graph, kept = case.model.graph, {}
    graph.ClearField("input")
    for name, array in feeds.items():
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        if rng.random() < 0.25:
            graph.input.append(helper.make_tensor_value_info(name, element, array.shape))
            kept[name] = array
        else:
            narrow = [np.float16, ml_dtypes.bfloat16] if array.dtype == np.float32 else [np.int8, ml_dtypes.int4]
            stored = array.astype(rng.choice([array.dtype, *narrow]))
            graph.initializer.append(numpy_helper.from_array(stored, f"{name}_stored"))
            graph.node.insert(0, helper.make_node("Cast", [f"{name}_stored"], [name], to=element))
    return case._replace(runs=[(kept, expected)])
