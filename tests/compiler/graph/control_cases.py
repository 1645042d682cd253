"""Branches, loops, sequences, optionals and local functions, in the form of field_cases.py."""

import numpy as np
import onnx.parser

from tests.compiler.graph.field_cases import data, f32, i64, parse
from tests.compiler.graph.running import collecting

CASES = []
case = collecting(CASES)


@case("What only one branch does may fail when the other is taken, and a branch may just return an outer value.")
def branch_guards_an_index():
    model = parse("""g (float[N] x, int64 at) => (float y, float[N] same) {
        n = Size(x)
        inside = Less(at, n)
        y, same = If(inside) <
            then_branch = yes () => (float found, float[N] x) { found = Gather(x, at) },
            else_branch = no () => (float other, float[N] minus) <float other = {-1}> { minus = Neg(x) }>
    }""")
    x = data(3)
    return model, [({"x": x, "at": i64(at)}, [x[at], x] if at < 3 else [f32(-1), -x]) for at in (1, 10**12, 2)]


@case("Exporters squeeze an axis only if its size is 1, so the branches' ranks differ.")
def branches_of_different_ranks():
    model = parse("""g (float[2, N] x) => (float[] y) <int64[1] one = {1}> {
        n = Shape<start = 1>(x)
        is_one = Equal(n, one)
        z = If(is_one) <then_branch = yes () => (float[2] a) { a = Squeeze(x, one) },
                        else_branch = no () => (float[2, N] b) { b = Identity(x) }>
        y = Neg(z)
    }""")
    return model, [({"x": data(2, 1)}, [-data(2)]), ({"x": data(2, 3)}, [-data(2, 3)])]


@case("A check that a branch has made, or a value that it has computed, does not hold after it.")
def value_shared_with_a_branch():
    model = parse(
        """g (float[N, 4] x, bool go) => (float[N, 4] y) {
        shared = MatMul(x, w)
        z = If(go) <then_branch = yes () => (float[N, 4] a) { a = MatMul(shared, w) },
                    else_branch = no () => (float[N, 4] b) { b = Identity(x) }>
        y = Add(z, shared)
    }""",
        w=data(4, 4),
    )
    x, w = data(3, 4, seed=1), data(4, 4)
    return model, [({"x": x, "go": np.array(go)}, [(x @ w @ w if go else x) + x @ w]) for go in (False, True, False)]


@case("Carried values are replaced all at once, may grow, and may never change; the condition may come from data.")
def loop_swaps_grows_and_stops():
    model = parse("""g (int64[1] a, int64[1] b, int64 limit)
        => (int64[1] p, int64[1] q, int64[?] all, int64 same, int64[?] steps)
        <bool go = {1}> {
        p, q, all, same, steps = Loop("", go, a, b, a, limit) <body = body (int64 i, bool c, int64[1] u, int64[1] v,
            int64[?] seen, int64 most) => (bool more, int64[1] v, int64[1] sum, int64[?] longer, int64 most, int64 i) {
            sum = Add(u, v)
            longer = Concat<axis = 0>(seen, v)
            last = Squeeze(sum)
            more = Less(last, most)
        }>
    }""")

    def run(limit):
        numbers = [1, 1, 2]
        while numbers[-1] < limit:
            numbers.append(sum(numbers[-2:]))
        expected = [numbers[-2:-1], numbers[-1:], numbers[:-1], limit, range(len(numbers) - 2)]
        return {"a": i64([1]), "b": i64([1]), "limit": i64(limit)}, list(map(i64, expected))

    return model, [run(100), run(0), run(6)]


@case("ONNX Script writes `for ... break` with a trip count and no condition input, and ONNX Runtime stops there.")
def counted_loop_breaks():
    model = parse("""g (int64 trips, int64 limit) => (int64 sum, int64[?] sums, int64 last)
        <int64 zero = {0}, int64 nine = {9}, bool never = {0}> {
        sum, sums = Loop(trips, "", zero) <body = b (int64 i, bool c, int64 s) => (bool more, int64 t, int64 t) {
            t = Add(s, i)
            more = Less(t, limit)
        }>
        last = Loop(nine, "", nine) <body = once (int64 i, bool c, int64 s) => (bool never, int64 i) {}>
    }""")
    runs = [(10, 5, [0, 1, 3, 6]), (3, 100, [0, 1, 3]), (10, -1, [0]), (0, 5, [])]
    return model, [
        ({"trips": i64(trips), "limit": i64(limit)}, [i64(max(sums, default=0)), i64(sums), i64(0)])
        for trips, limit, sums in runs
    ]


@case("An inner loop and a branch read values from every level around them, and a negative count runs nothing.")
def nested_loops():
    model = parse("""g (int64 n, float[2] x) => (float[2] y, float[?, 2] rows) <int64 two = {2}, int64 zero = {0}> {
        y, rows = Loop(n, "", x) <body = outer (int64 i, bool c, float[2] s) => (bool c, float[2] t, float[2] t) {
            t = Loop(i, "", s) <body = inner (int64 j, bool d, float[2] u) => (bool d, float[2] v) {
                k = Add(i, j)
                rest = Mod(k, two)
                even = Equal(rest, zero)
                v = If(even) <then_branch = yes () => (float[2] a) { a = Add(u, x) },
                              else_branch = no () => (float[2] b) { b = Sub(s, u) }>
            }>
        }>
    }""")

    def run(n):
        x = y = data(2)
        rows = []
        for i in range(n):
            start = y
            for j in range(i):
                y = start - y if (i + j) % 2 else y + x
            rows.append(y)
        return {"n": i64(n), "x": x}, [y, f32(rows).reshape(-1, 2)]

    return model, [run(5), run(0), run(-3), run(1)]


@case("A Scan walks and stacks along any axis in either direction, and may have nothing to walk.")
def scan_axes_and_directions():
    model = parse("""g (float[2] start, float[2, N] x) => (float[2] end, float[2, N] sums) {
        end, sums = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = body (float[2] s, float[2] column) => (float[2] t, float[2] t) { t = Add(s, column) }>
    }""")

    def run(n):
        start, x = data(2, seed=1), data(2, n)
        return {"start": start, "x": x}, [start + x.sum(1), start[:, None] + x[:, ::-1].cumsum(1)[:, ::-1]]

    return model, [run(4), run(0), run(1)]


@case("Inserting into a sequence leaves the old one as it was, inside a loop too.")
def sequences_are_values():
    model = parse("""g (seq(float[?]) given, float[?] x, int64 n)
        => (seq(float[?]) given, seq(float[?]) a, seq(float[?]) b,
        seq(float[?]) grown, float[?] joined, int64 length) <int64 first = {0}> {
        minus = Neg(x)
        a = SequenceInsert(given, x)
        b = SequenceInsert(given, minus)
        grown = Loop(n, "", a) <body = body (int64 i, bool c, seq(float[?]) s) => (bool c, seq(float[?]) t) {
            head = SequenceAt(s, first)
            twice = Add(head, head)
            t = SequenceInsert(s, twice, first)
        }>
        joined = ConcatFromSequence<axis = 0>(grown)
        shorter = SequenceErase(grown)
        length = SequenceLength(shorter)
    }""")

    def run(sizes, n):
        given, x = [data(size) for size in sizes], data(2, seed=1)
        grown = [*given, x]
        for _ in range(n):
            grown.insert(0, 2 * grown[0])
        expected = [given, [*given, x], [*given, -x], grown, np.concatenate(grown), i64(len(grown) - 1)]
        return {"given": given, "x": x, "n": i64(n)}, expected

    return model, [run([3, 0, 1], 2), run([], 0), run([], 3)]


@case("A split's last part may be short, and there may be no part at all.")
def split_and_map():
    model = parse("""g (float[N, 2] x) => (seq(float[?, 2]) parts) <int64 three = {3}> {
        pieces = SplitToSequence(x, three)
        parts = SequenceMap(pieces) <body = body (float[?, 2] piece) => (float[?, 2] y) { y = Neg(piece) }>
    }""")
    return model, [({"x": data(n, 2)}, [[-data(n, 2)[i : i + 3] for i in range(0, n, 3)]]) for n in (7, 0, 3)]


@case("An optional may be left out, tested in a branch and returned empty.")
def optionals():
    model = parse("""g (optional(float[N]) x) => (float[?] y, optional(float[?]) same) {
        has = OptionalHasElement(x)
        y = If(has) <then_branch = yes () => (float[?] a) { value = OptionalGetElement(x) a = Neg(value) },
                     else_branch = no () => (float[1] b) <float[1] b = {7}> {}>
        same = Identity(x)
    }""")
    return model, [({"x": data(3)}, [-data(3), data(3)]), ({}, [f32([7]), None]), ({"x": None}, [f32([7]), None])]


@case("Local functions call each other, take attributes with defaults, omit inputs and keep their own opset.")
def local_functions():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21, "my" : 1]>
    g (float[N, 2, 2] x) => (float[N, 2, 2] a, float[N, 2, 2] b, float[N, 2, 2] c, float[N, 2, 2] d) <float top = {1}> {
        a = my.Leaky(x)
        b = my.Twice<slope = 0.25>(x)
        c = my.Leaky<alpha = 2.0>(x, top)
        d = my.Old(x)
    }
    <domain: "my", opset_import: ["" : 21]>
    Leaky <alpha: float = 0.5> (x, most) => (y) { a = LeakyRelu<alpha: float = @alpha>(x) y = Clip(a, "", most) }
    <domain: "my", opset_import: ["my" : 1]>
    Twice <slope> (x) => (y) { a = my.Leaky<alpha: float = @slope>(x) y = my.Leaky<alpha: float = @slope>(a) }
    <domain: "my", opset_import: ["" : 11]>
    Old (x) => (y) { y = Hardmax(x) }
    """)
    x = data(3, 2, 2)
    hard = f32(np.eye(4)[x.reshape(3, 4).argmax(1)]).reshape(x.shape)
    return model, [({"x": x}, [np.maximum(x, x / 2), np.maximum(x, x / 16), np.minimum(x, 2 * x).clip(max=1), hard])]
