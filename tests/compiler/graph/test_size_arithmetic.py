"""Arithmetic on sizes and on a Range's elements is simplified as algebra, but must wrap as numpy's does."""

import random

import numpy as np
import pytest
from onnx import helper

import castiron
from tests.compiler.graph.field_cases import INT64_MAX, data, i64, parse
from tests.compiler.graph.running import assert_same, loaded
from tests.compiler.ops.input_forms import seeds
from tests.compiler.targets.cpu.small_models import Compiled


def empty(*sizes):
    """It has these sizes after a 0, and takes no memory."""
    return np.zeros((0, *sizes), np.uint8)


def test_int32_arithmetic_on_a_range_wraps(tmp_path):
    i = np.int32
    graph = """g (float[n] x) => (int32[n] y) {
        s = Size(x)  n = Cast<to=6>(s)  r = Range(zero, n, one)  h = Mul(r, k)  y = Mod(h, p) }"""
    model = loaded(parse(graph, zero=i(0), one=i(1), k=i(40503), p=i(1000)), tmp_path)
    assert_same(model.run({"x": np.zeros(60000, "f4")})["y"], np.arange(60000, dtype=i) * i(40503) % i(1000))


def test_a_size_over_the_largest_integer(tmp_path):
    graph = """g (float[n] x) => (int64 q, int64 r, int64[?] steps) {
        s = Size(x)  d = Sub(s, ten)  q = Div(d, big)  r = Mod(d, big)  steps = Range(ten, s, big) }"""
    model = loaded(parse(graph, ten=i64(10), big=i64(INT64_MAX)), tmp_path)
    for n, expected in ((5, [0, INT64_MAX - 5, []]), (20, [0, 10, [10]])):
        assert_same(list(model.run({"x": data(n)}).values()), list(map(i64, expected)))


def test_a_size_over_itself_is_0_where_it_is_0(tmp_path):
    graph = "g (float[n] x) => (int64 y) { s = Size(x)  y = Div(s, s) }"
    model = loaded(parse(graph), tmp_path)
    assert [model.run({"x": data(n)})["y"] for n in (0, 3)] == [0, 1]


def test_the_elements_of_a_fed_range_wrap(tmp_path):
    graph = """g (int64 a, int64 b) => (bool[?] negative, int64[?] same) {
        r = Range(a, b, one)  m = Mul(r, four)  negative = Less(m, one)  same = Div(m, four) }"""
    outputs = loaded(parse(graph, one=i64(1), four=i64(4)), tmp_path).run({"a": 2**61 - 2, "b": 2**61 + 2})
    wrapped = np.arange(2**61 - 2, 2**61 + 2) * 4
    assert_same(list(outputs.values()), [wrapped < 1, wrapped // 4])


@pytest.mark.parametrize(
    ("nodes", "good", "bad", "words"),
    [
        ("a = Cast<to=6>(n)  b = Cast<to=7>(a)  c = Min(b, m)", (7, 9), (2**32 + 5, 9), "too large for int32"),
        ("a = Mul(n, m)  c = Div(a, m)", (7, 9), (7, 0), "divided by 0"),
        ("a = Mul(n, m)  b = Mul(a, k)  d = Div(b, k)  c = Div(d, m)", (7, 9), (2**31, 2**31), "64"),
        ("c = Min(n, m)", (7, 9), (2**50, 1), "above 2..48"),
    ],
)
def test_a_shape_is_never_made_from_a_number_that_wrapped(nodes, good, bad, words, tmp_path):
    graph = f"""g (uint8[0, N, M] x) => (float[?] y) <int64[1] k = {{4}}> {{
        n = Shape<start = 1, end = 2>(x)  m = Shape<start = 2>(x)  {nodes}  y = ConstantOfShape(c) }}"""
    model = loaded(parse(graph), tmp_path)
    assert model.run({"x": empty(*good)})["y"].shape == (7,)
    with pytest.raises(castiron.Error, match=words):
        model.run({"x": empty(*bad)})


@pytest.mark.parametrize("factor", ["k", "m"])
def test_a_hash_of_sizes_may_be_a_shape(factor, tmp_path):
    graph = f"""g (uint8[0, N, M] x) => (float[?] y) <int32[1] k = {{40503}}, int32[1] p = {{1000}}> {{
        s = Shape<start = 1>(x)  t = Cast<to=6>(s)  n, m = Split<num_outputs = 2>(t)
        h = Mul(n, {factor})  r = Mod(h, p)  shape = Cast<to=7>(r)  y = ConstantOfShape(shape) }}"""
    y = loaded(parse(graph), tmp_path).run({"x": empty(60001, 40503)})["y"]
    assert y.shape == ((60001 * 40503 - 2**32) % 1000,)


def test_shapes_in_int32_need_no_kernel(tmp_path):
    """TensorFlow's exports compute every shape so."""
    chain = " ".join(f"v{i + 1} = Mul(v{i}, one)" for i in range(60))
    graph = f"""g (float[N, M, 4] x) => (float[?, 4] y) <int32[1] one = {{1}}, int32[1] four = {{4}}> {{
        s = Shape<end = 2>(x)  t = Cast<to=6>(s)  v0 = ReduceProd(t)  {chain}
        u = Concat<axis = 0>(v60, four)  shape = Cast<to=7>(u)  e = Exp(x)  y = Reshape(e, shape) }}"""
    compiled = Compiled(tmp_path, parse(graph))
    assert_same(compiled.run(x=data(2, 3, 4)), np.exp(data(6, 4)))
    assert len(compiled.kernels) == 1


def truncated(a, b):
    return (a - np.fmod(a, b)) // b


TYPES = [np.int32, np.int32, np.int64, np.int64, np.int8, np.int16, np.uint8, np.uint16, np.uint32, np.uint64]
BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": truncated, "Mod": np.mod}
BINARY |= {"Min": np.minimum, "Max": np.maximum, "Less": np.less, "Equal": np.equal}
SIZES = [(0, 0), (1, 7), (5, 0), (20, 3), (300, 300), (70000, 60000), (2**31 + 5, 2), (2**31, 2**31), (2**45 + 1, 9)]


class Program:
    """Random integer arithmetic, in which each value is a name and an array for each of SIZES."""

    def __init__(self, seed):
        self.rng, self.nodes, self.constants = random.Random(seed), [], {}
        self.troubled = set()  # the sizes at which something wraps, comes near the end of int64 or is divided by 0

    def node(self, op, inputs, arrays):
        name = f"v{len(self.nodes)}"
        self.nodes.append(f"{name} = {op}({', '.join(inputs)})")
        return name, arrays

    def cast(self, value, dtype):
        for sizes, each in zip(SIZES, value[1], strict=True):
            if each.tolist() != each.astype(dtype).tolist() or np.abs(each.astype(float)).max(initial=0) >= 2**62:
                self.troubled.add(sizes)
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.node(f"Cast<to = {code}>", [value[0]], [each.astype(dtype) for each in value[1]])

    def constant(self, dtype):
        limits, name = np.iinfo(dtype), f"c{len(self.constants)}"
        numbers = [0, 1, 2, 4, 10, -1, -7, 1000, 40503, 2**30, 2**31 - 1, limits.max, limits.max - 3, limits.min]
        self.constants[name] = np.array([self.rng.choice([n for n in numbers if limits.min <= n <= limits.max])], dtype)
        return name, [self.constants[name]] * len(SIZES)

    def value(self, dtype, depth, leaves):
        rng = self.rng
        if not depth:
            return self.cast(rng.choice(leaves), dtype)
        if rng.random() < 0.15:
            return self.cast(self.value(rng.choice(TYPES), depth - 1, leaves), dtype)
        op, left = rng.choice(["Mul", "Div", *BINARY]), self.value(dtype, depth - 1, leaves)
        right = self.constant(dtype) if rng.random() < 0.5 else self.value(dtype, rng.randrange(depth), leaves)
        left, right = (right, left) if rng.random() < 0.2 else (left, right)
        with np.errstate(all="ignore"):
            result = self.node(op, [left[0], right[0]], list(map(BINARY[op], left[1], right[1])))
            for sizes, a, b, found in zip(SIZES, left[1], right[1], result[1], strict=True):
                is_wrapped = op in ("Add", "Sub", "Mul") and (BINARY[op](a.astype(object), b) != found).any()
                if is_wrapped or (op == "Div" and not b.all()):
                    self.troubled.add(sizes)
        return self.cast(result, dtype)

    def model(self, outputs):
        sizes = "n = Shape<start = 1, end = 2>(x)  m = Shape<start = 2>(x)"
        ranges = "s = Squeeze(n)  t = Min(s, most)  r = Range(zero, t, step)"
        constants = "<int64 zero = {0}, int64 most = {70000}, int64 step = {3500}, int64[1] nine = {9}>"
        body = " ".join([sizes, ranges, *self.nodes])
        model = parse(f"g (uint8[0, N, M] x) => () {constants} {{ {body} }}", **self.constants)
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        return model


N, M = (("nm"[axis], [i64([sizes[axis]]) for sizes in SIZES]) for axis in range(2))
RANGE = "r", [np.arange(0, min(n, 70000), 3500) for n, _ in SIZES]


@pytest.mark.parametrize("seed", seeds(4, 60))
def test_random_arithmetic_gives_numpys_values(seed, tmp_path):
    program = Program(seed)
    values = [program.value(dtype, 3, leaves) for dtype in TYPES for leaves in ([N, M], [N, M, RANGE, RANGE])]
    model = loaded(program.model([name for name, _ in values]), tmp_path)
    for number, sizes in enumerate(SIZES):
        outputs = model.run({"x": empty(*sizes)})
        for name, arrays in values:
            assert_same(outputs[name], arrays[number], name=f"{name} at {sizes}")


@pytest.mark.parametrize("seed", seeds(12, 300))
def test_random_arithmetic_gives_numpys_shapes_or_an_error(seed, tmp_path):
    program = Program(seed)
    name, arrays = program.cast(program.value(TYPES[seed % 5], 3, [N, M]), np.int64)
    program.nodes.append(f"length = Mod({name}, nine)  y = ConstantOfShape(length)")
    model = loaded(program.model(["y"]), tmp_path)
    for sizes, number in zip(SIZES, arrays, strict=True):
        try:
            assert model.run({"x": empty(*sizes)})["y"].shape == tuple(number % 9), sizes
        except (castiron.InputError, castiron.RunError) as error:
            assert sizes in program.troubled, error
