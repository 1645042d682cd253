"""For each kind of fault in field_cases.py, what else could go wrong in the same way. numpy gives the results."""

import itertools

import numpy as np

from tests.compiler.graph.field_cases import INT64_MAX, INT64_MIN, data, f32, i64, parse, softmax
from tests.compiler.graph.running import collecting

CASES = []
case = collecting(CASES)


# Shapes and indexing


@case("Sizes in doubt also meet in Where, Expand, a variadic operator and the batch axes of a MatMul.")
def doubtful_sizes_beyond_binary_operators():
    model = parse("""g (float[A, 2, 3] a, float[B, 3, 2] b, bool[C, 1, 1] c)
        => (float[?, 2, 2] product, float[?, 2, 3] picked, float[?, 3, 2] spread, float[?, 2, 3] most, int64[3] shape) {
        product = MatMul(a, b)
        turned = Transpose<perm = [0, 2, 1]>(b)
        picked = Where(c, a, turned)
        like = Shape(c)
        spread = Expand(b, like)
        ones = Cast<to = 1>(c)
        most = Max(a, turned, ones)
        shape = Shape(most)
    }""")

    def run(p, q, r):
        a, b, c = data(p, 2, 3), data(q, 3, 2, seed=1), data(r, 1, 1) > 0
        most = np.maximum(np.maximum(a, b.mT), c)
        return {"a": a, "b": b, "c": c}, [a @ b, np.where(c, a, b.mT), b * np.ones_like(c), most, i64(most.shape)]

    return model, [run(*sizes) for n in (5, 0) for sizes in itertools.product((n, 1), repeat=3)]


@case("A reduction over nothing gives its identity, and what follows an empty tensor need not be empty.")
def empty_reductions_pads_and_products():
    model = parse("""g (float[2, N] x, float[3] bias) => (float[2] total, float[2] product, float[2] most,
        float[2] logged, float[2, N] soft, float[2, ?] padded, float[2, 3] affine, int64[2, ?] at, float[2, N] running)
        <int64[1] last = {1}, int64 one = {1}, int64[4] pads = {0, 1, 0, 1}, int64[2] thrice = {1, 3}> {
        total = ReduceSum<keepdims = 0>(x, last)
        product = ReduceProd<keepdims = 0>(x, last)
        most = ReduceMax<keepdims = 0>(x, last)
        logged = ReduceLogSumExp<keepdims = 0>(x, last)
        soft = Softmax(x)
        padded = Pad(x, pads)
        turned = Transpose(x)
        column = ReduceSum(turned, last)
        w = Tile(column, thrice)
        affine = Gemm(x, w, bias)
        at = NonZero(x)
        running = CumSum(x, one)
    }""")

    def run(n):
        x, bias = data(2, n), data(3)
        with np.errstate(divide="ignore"):
            sums = [x.sum(1), x.prod(1), x.max(1, initial=-np.inf), np.log(np.exp(x).sum(1))]
        soft, affine = f32(softmax(x)) if n else x, x @ x.sum(0)[:, None] + bias
        return {"x": x, "bias": bias}, [*sums, soft, np.pad(x, [(0, 0), (1, 1)]), affine, i64(x.nonzero()), x.cumsum(1)]

    return model, [run(3), run(0), run(1), run(0)]


@case("Negative indices of either width count from the end in scatters, GatherND and OneHot too.")
def negative_indices_elsewhere():
    model = parse("""g (float[N] x, int32[2] at, int64[2, 1] places) => (float[2] taken, float[N] put, float[2] found,
        float[N] placed, float[2, N] hot) <float[2] new = {7, 8}, float[2] off_on = {0, 1}> {
        taken = Gather(x, at)
        put = ScatterElements(x, at, new)
        found = GatherND(x, places)
        placed = ScatterND(x, places, new)
        depth = Size(x)
        hot = OneHot(at, depth, off_on)
    }""")

    def run(n, at):
        x, put = data(n), data(n)
        put[at] = 7, 8
        feeds = {"x": x, "at": np.int32(at), "places": i64(at)[:, None]}
        return feeds, [x[at], put, x[at], put, np.eye(n, dtype=np.float32)[at]]

    return model, [run(4, [-1, -4]), run(9, [-1, -4]), run(2, [1, -2])]


@case("Slice bounds and steps at the limits of int64 may also arrive at run time.")
def slice_limits_fed_at_run_time():
    model = parse("""g (float[N] x, int64[1] start, int64[1] stop, int64[1] step)
        => (float[?] y) <int64[1] axis = {0}> {
        y = Slice(x, start, stop, axis, step)
    }""")

    def run(n, start, stop, step):
        feeds = {"x": data(n), "start": i64([start]), "stop": i64([stop]), "step": i64([step])}
        return feeds, [data(n)[max(start, -n) : stop : step]]

    bounds, steps = (INT64_MIN, -2, 0, 3, INT64_MAX), (INT64_MIN, -2, -1, 1, 3, INT64_MAX)
    return model, [run(*each) for each in itertools.product((0, 1, 6), bounds, bounds, steps)]


# Integers


@case("Arithmetic on sizes is folded, and must truncate, wrap and take signs as the same operators do on data.")
def integer_rules_on_sizes_and_constants():
    model = parse("""g (float[N] x) => (int64 half, int64 rest, int64 c_rest, int8 narrow, int64[2] folded,
        int64 turned)
        <int64 ten = {10}, int64 three = {3}, int64 minus = {-3}, int64[2] odd = {-7, 7}> {
        n = Size(x)
        d = Sub(n, ten)
        half = Div(d, three)
        rest = Mod(d, minus)
        c_rest = Mod<fmod = 1>(d, three)
        narrow = Cast<to = 3>(n)
        folded = Div(odd, minus)
        turned = Div(ten, d)
    }""")

    def run(n):
        d = n - 10
        results = [i64(int(d / 3)), i64(d % -3), i64(np.fmod(d, 3)), i64(n).astype(np.int8), i64([2, -2])]
        return {"x": data(n)}, [*results, i64(int(10 / d) if d else 0)]

    return model, [run(n) for n in (0, 2, 6, 10, 14, 200)]


@case("No int64 may pass through a float, and neither a division by zero nor the least integer over -1 may trap.")
def integers_beyond_53_bits_and_traps():
    model = parse("""g (int64[N] a, int64[N] b) => (int64[N] quotient, int64[N] rest, int64[N] most, bool[N] same,
        int64 total, int64 best, int64[N] cubed, int64 dot) <int64 three = {3}> {
        quotient = Div(a, b)
        rest = Mod(a, b)
        most = Max(a, b)
        same = Equal(a, b)
        total = ReduceSum<keepdims = 0>(a)
        best = ArgMax<keepdims = 0>(a)
        cubed = Pow(b, three)
        dot = MatMul(a, b)
    }""")
    a, b = i64([2**62, 2**62 + 1, INT64_MIN, 5, 2**53 + 1]), i64([2**62 + 1, 1_000_003, -1, 0, 1])
    quotient, rest = (
        i64([0, (2**62 + 1) // 1_000_003, INT64_MIN, 0, 2**53 + 1]),
        i64([2**62, (2**62 + 1) % 1_000_003, 0, 0, 0]),
    )
    return model, [({"a": a, "b": b}, [quotient, rest, np.maximum(a, b), a == b, a.sum(), i64(1), b**3, a @ b])]


@case("Products of extreme 8-bit values are exact for every pair of signs, with weights that are fed, and in a Conv.")
def integer_products_at_the_extremes():
    model = parse(
        """g (uint8[1, 40, N] x, int8[3, 40] s, uint8[3, 40] u) => (int32[1, 3, N] su, int32[1, 3, N] uu,
        int32[3, 3] ss, int32[1, 2, N] conv) {
        su = MatMulInteger(s, x)
        uu = MatMulInteger(u, x)
        turned = Transpose(s)
        ss = MatMulInteger(s, turned)
        conv = ConvInteger(x, w)
    }""",
        w=np.int8([[[127]] * 40, [[-128]] * 40]),
    )
    x, s = np.full((1, 40, 19), 255, np.uint8), np.int8([[127] * 40, [-128] * 40, [127, -128] * 20])
    wide, u = np.int32(x), s.view(np.uint8) | 127
    return model, [({"x": x, "s": s, "u": u}, [s @ wide, u @ wide, np.int32(s) @ s.T, s[:2] @ wide])]


# Floating-point extremes


@case("Every normalisation takes a variance, and each must survive a mean that dwarfs the spread.", atol=2e-2)
def other_normalisations_with_a_large_mean():
    model = parse(
        """g (float[1, 2, L] x) => (float[1, 2, L] instance, float[1, 2, L] group, float[1, 2, L] standard) {
        instance = InstanceNormalization(x, one, zero)
        group = GroupNormalization<num_groups = 2>(x, one, zero)
        standard = MeanVarianceNormalization<axes = [2]>(x)
    }""",
        one=f32([1, 1]),
        zero=f32([0, 0]),
    )
    x = data(1, 2, 48) + f32([[5000], [-12000]])
    centred = x - x.mean(-1, keepdims=True, dtype=float)
    return model, [({"x": x}, [f32(centred / centred.std(-1, keepdims=True))] * 3)]


@case("A formula with an exponential in it overflows long before its result does.", atol=1e-30)
def exponentials_of_large_values():
    model = parse("""g (float[N] x) => (float[N] s, float[N] t, float[N] plus, float[N] soft,
        float[N] logged, float all) {
        s = Sigmoid(x)
        t = Tanh(x)
        plus = Softplus(x)
        soft = Softmax(x)
        logged = LogSoftmax(x)
        all = ReduceLogSumExp<keepdims = 0>(x)
    }""")
    x = np.array([-1000, -200, -30, 0, 30, 200, 1000.0])
    expected = [np.exp(-np.logaddexp(0, -x)), np.tanh(x), np.logaddexp(0, x), softmax(x), x - 1000, 1000]
    return model, [({"x": f32(x)}, list(map(f32, expected)))]


@case("A long sum must not lose its small terms to a float16 total, nor to one float32 total.", rtol=1e-3)
def long_sums():
    model = parse("""g (float16[N] h, float[M] x) => (float16 mean, float16 dot, float total) {
        mean = ReduceMean<keepdims = 0>(h)
        dot = MatMul(h, h)
        total = ReduceSum<keepdims = 0>(x)
    }""")
    feeds = {"h": np.ones(5000, np.float16), "x": np.full(3_000_000, 0.1, np.float32)}
    return model, [(feeds, [np.float16(1), np.float16(5000), f32(300_000)])]


@case("x - x, x * 0 and x == x may not be simplified, NaN passes through extremes, and Where hides the other side.")
def nan_and_infinity_keep_their_meaning():
    model = parse("""g (float[N] x) => (float[N] less, float[N] times, bool[N] same, float[N] relu, float[N] clipped,
        float most, float[N] hidden, float[N] inverse) <float zero = {0}, float one = {1}> {
        less = Sub(x, x)
        times = Mul(x, zero)
        same = Equal(x, x)
        relu = Relu(x)
        clipped = Clip(x, zero, one)
        most = ReduceMax<keepdims = 0>(x)
        hidden = Where(same, one, zero)
        plus = Add(x, zero)
        inverse = Div(one, plus)
    }""")
    x = np.tile(f32([1, np.inf, -0.0, np.nan, -np.inf]), 7)
    with np.errstate(all="ignore"):
        expected = [x - x, x * 0, x == x, np.maximum(x, 0), x.clip(0, 1), x.max(), f32(x == x), 1 / (x + 0)]
    return model, [({"x": x}, expected)]


@case("A row masked with the least float, not with -inf, attends evenly; with -inf and no guard it is NaN.", atol=1e-5)
def attention_masked_without_a_guard():
    model = parse("""g (float[2, S, 8] q, float[2, T, 8] k, float[S, T] mask) => (float[2, S, 8] y) {
        kt = Transpose<perm = [0, 2, 1]>(k)
        dots = MatMul(q, kt)
        masked = Add(dots, mask)
        p = Softmax(masked)
        y = MatMul(p, k)
    }""")

    def run(t):
        q, k, mask = data(2, 4, 8) / 4, data(2, t, 8, seed=1), np.zeros((4, t), np.float32)
        mask[0], mask[1], mask[2, :-1] = np.finfo(np.float32).min, -np.inf, -np.inf
        with np.errstate(invalid="ignore"):
            y = softmax(q @ k.mT + mask) @ k if t else np.zeros_like(q)
        return {"q": q, "k": k, "mask": mask}, [f32(y)]

    return model, [run(300), run(1), run(0)]


@case(
    "Attention is not attention if its softmax is over another axis, and its weights may be an output too.", atol=1e-5
)
def almost_attention():
    model = parse("""g (float[2, S, 8] q) => (float[2, S, 8] down, float[2, S, 8] y, float[2, S, S] p) {
        kt = Transpose<perm = [0, 2, 1]>(q)
        dots = MatMul(q, kt)
        columns = Softmax<axis = 1>(dots)
        down = MatMul(columns, q)
        p = Softmax(dots)
        y = MatMul(p, q)
    }""")
    q = data(2, 8, 8) / 4
    return model, [({"q": q}, [f32(softmax(q @ q.mT, 1) @ q), f32(softmax(q @ q.mT) @ q), f32(softmax(q @ q.mT))])]


@case("Where one reader takes a single row of the scores, the attention that they are fused into needs them all.")
def one_row_of_an_attention_map():
    model = parse("""g (float[2, S, 8] q) => (float[2, S, 8] y, float[2, S] first)
        <int64 zero = {0}, float s = {0.25}> {
        kt = Transpose<perm = [0, 2, 1]>(q)
        dots = MatMul(q, kt)
        scores = Mul(dots, s)
        p = Softmax(scores)
        y = MatMul(p, q)
        first = Gather<axis = 1>(p, zero)
    }""")
    q = data(2, 5, 8) / 4
    p = softmax(q @ q.mT / 4)
    return model, [({"q": q}, [f32(p @ q), f32(p[:, 0])])]


@case("Scores may depend on the product at another place too, by a way that is too long for a pattern to follow.")
def attention_with_mirrored_scores():
    flips = " ".join(f"t{i + 1} = Transpose<perm = [0, 2, 1]>(t{i})" for i in range(25))
    model = parse(f"""g (float[2, S, 8] q, float[2, 8, S] k) => (float[2, S, 8] y) {{
        t0 = MatMul(q, k)
        {flips}
        scores = Add(t0, t25)
        p = Softmax(scores)
        y = MatMul(p, q)
    }}""")
    q, k = data(2, 5, 8) / 4, data(2, 8, 5, seed=1) / 4
    return model, [({"q": q, "k": k}, [f32(softmax(q @ k + (q @ k).mT) @ q)])]


@case("Other operators changed their defaults, or moved attributes to inputs, from one opset to the next.")
def opset_10_attributes():
    model = parse(
        """g (float[N, 2, 3] x) => (float[N, 2, 3] hard, float[N, 2, 3] clipped, float[N, 2, 4] padded,
        float[N, 1, 3] sum) {
        hard = Hardmax(x)
        clipped = Clip<min = -1.0>(x)
        padded = Pad<pads = [0, 0, 1, 0, 0, 0], value = 9.0>(x)
        sum = ReduceSum<axes = [1]>(x)
    }""",
        opset=10,
    )
    x = data(2, 2, 3)
    hard = f32(np.eye(6)[x.reshape(2, 6).argmax(1)]).reshape(x.shape)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0)], constant_values=9)
    return model, [({"x": x}, [hard, np.maximum(x, -1), padded, x.sum(1, keepdims=True)])]


# Windows and resampling


@case("A MaxPool drops the same windows as an AveragePool, and SAME padding puts its odd element at the stated end.")
def pools_at_their_edges():
    model = parse(
        """g (float[1, 1, L] x) => (float[1, 1, ?] ceiled, float[1, 1, ?] upper, float[1, 1, ?] lower) {
        ceiled = MaxPool<kernel_shape = [3], strides = [3], pads = [1, 1], ceil_mode = 1>(x)
        upper = AveragePool<kernel_shape = [2], strides = [2], auto_pad = "SAME_UPPER">(x)
        lower = AveragePool<kernel_shape = [2], strides = [2], auto_pad = "SAME_LOWER">(x)
    }""",
        opset=22,
    )
    table = [
        ([-1, -2, -3, -4, -5], [-1, -3], [-1.5, -3.5, -5], [-1, -2.5, -4.5]),
        ([-1, -2, -3, -4, -5, -6], [-1, -3, -6], [-1.5, -3.5, -5.5], [-1.5, -3.5, -5.5]),
    ]
    return model, [({"x": f32([[x]])}, [f32([[each]]) for each in results]) for x, *results in table]


@case("Resizing to or from one element divides by zero in the formula for align_corners.")
def resize_to_and_from_one_element():
    model = parse("""g (float[L] x, int64[1] size) => (float[?] corners, float[?] centres) {
        corners = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, "", "", size)
        centres = Resize<mode = "linear">(x, "", "", size)
    }""")

    def run(n, size):
        x, centres = data(n), (np.arange(size) + 0.5) * n / size - 0.5
        results = [f32(np.interp(at, np.arange(n), x)) for at in (np.linspace(0, n - 1, size), centres)]
        return {"x": x, "size": i64([size])}, results

    return model, [run(4, 1), run(1, 3), run(3, 8)]


# Fusions and rewrites


@case("A Pad is not a window's own padding: an average counts it, and it may not be zero, or may be changed first.")
def pads_before_other_windows():
    model = parse(
        """g (float[1, 1, L] x) => (float[1, 1, ?] mean, float[1, 1, ?] fives, float[1, 1, ?] shifted,
        float[1, 1, ?] own)
        <int64[6] pads = {0, 0, 1, 0, 0, 1}, float five = {5}, float[1, 1, 2] w = {1, 2}> {
        zeros = Pad(x, pads)
        mean = AveragePool<kernel_shape = [2]>(zeros)
        padded = Pad(x, pads, five)
        fives = Conv(padded, w)
        raised = Add(zeros, five)
        shifted = Conv(raised, w)
        before = Add(x, five)
        own = Conv<pads = [1, 1]>(before, w)
    }"""
    )
    results = [[0.5, 1.5, 1], [7, 5, 12], [17, 20, 17], [12, 20, 7]]
    return model, [({"x": f32([[[1, 2]]])}, [f32([[each]]) for each in results])]


@case("One weight may be packed for two products, read as a table and returned, and a product may have two readers.")
def weights_and_products_with_several_readers():
    w = data(20, 20, seed=3)
    model = parse(
        """g (float[N, 20] x, int64[2] at)
        => (float[N, 20] raw, float[N, 20] relu, float[N, 20] tied, float[2, 20] rows,
        float[20, 20] w, float[N, 20] both) {
        raw = MatMul(x, w)
        relu = Relu(raw)
        tied = Gemm<transB = 1, alpha = 2.0>(x, w)
        rows = Gather(w, at)
        hidden = MatMul(relu, w)
        turned = Neg(hidden)
        both = Max(hidden, turned)
    }""",
        w=w,
    )
    x = data(3, 20)
    relu = np.maximum(x @ w, 0)
    return model, [({"x": x, "at": i64([19, 0])}, [x @ w, relu, 2 * x @ w.T, w[[19, 0]], w, abs(relu @ w)])]


@case("Lossy Casts are lossy on weights and sizes too, and through bool, bfloat16 and unsigned types.")
def lossy_casts_that_are_folded():
    model = parse("""g (float[N] x) => (float[3] weights, float size, float[N] truth, float[N] brain, int64 unsigned)
        <float[3] w = {2049, -0.75, 257}> {
        a = Cast<to = 10>(w)
        weights = Cast<to = 1>(a)
        n = Size(x)
        b = Cast<to = 16>(n)
        size = Cast<to = 1>(b)
        c = Cast<to = 9>(x)
        truth = Cast<to = 1>(c)
        d = Cast<to = 16>(x)
        brain = Cast<to = 1>(d)
        e = Neg(n)
        f = Cast<to = 12>(e)
        unsigned = Cast<to = 7>(f)
    }""")
    x, brain = np.resize(f32([257, 0, -0.25]), 257), np.resize(f32([256, 0, -0.25]), 257)
    return model, [({"x": x}, [f32([2048, -0.75, 257]), f32(256), f32(x != 0), brain, i64(2**32 - 257)])]


@case("A float16 value between two operators keeps its precision, whether it is stored or fused.", rtol=0, atol=0)
def half_precision_temporaries():
    model = parse("""g (float16[N, 1] x, float16[1, 9] big) => (float16[N, 9] y) <float two_thousand = {2048}> {
        offset = Cast<to = 10>(two_thousand)
        square = Mul(x, x)
        stored = Add(square, offset)
        y = Sub(stored, big)
    }""")
    x = np.float16([[0.5], [1], [1.5]])
    return model, [({"x": x, "big": np.full((1, 9), 2048, np.float16)}, [np.tile(x * x, 9)])]


# Graph boundaries


@case("An initializer that is also an input is only a default, so it cannot be folded, even into a shape.")
def initializers_that_can_be_overridden():
    model = parse("""g (float[6] x, float gain, int64[2] shape)
        => (float[?, ?] y) <float gain = {2}, int64[2] shape = {2, 3}> {
        scaled = Mul(x, gain)
        y = Reshape(scaled, shape)
    }""")
    x = data(6)
    default = ({"x": x}, [2 * x.reshape(2, 3)])
    return model, [default, ({"x": x, "gain": f32(3), "shape": i64([6, -1])}, [3 * x[:, None]]), default]


@case("What a model declares about its outputs and intermediates may be stale, and must not be believed.")
def stale_declarations():
    model = parse("""g (float[N] x) => (float[N] y, int64[1] size) <float[1] twice> {
        twice = Concat<axis = 0>(x, x)
        y = Neg(twice)
        size = Shape(twice)
    }""")
    return model, [({"x": data(n)}, [-np.tile(data(n), 2), i64([2 * n])]) for n in (1, 3)]
