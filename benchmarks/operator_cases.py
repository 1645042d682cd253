"""Models of one operator, at the sizes that real models have. Each is built only when it is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper

OPSET = 21
CASES: dict[str, Callable[[], tuple[onnx.ModelProto, dict[str, np.ndarray]]]] = {}


@dataclass(frozen=True)
class Drawn:
    """A random operand, which is fed unless it is a weight. Any other operand is a constant."""

    draw: Callable[[np.random.Generator], np.ndarray]
    is_weight: bool = False


def normal(*shape, dtype=np.float32):
    return Drawn(lambda rng: rng.standard_normal(shape).astype(dtype))


def uniform(low, high, *shape):
    return Drawn(lambda rng: rng.uniform(low, high, shape).astype(np.float32))


def integers(high, *shape, dtype=np.int64):
    return Drawn(lambda rng: rng.integers(0, high, shape).astype(dtype))


def flags(*shape):
    return integers(2, *shape, dtype=bool)


def distinct(high, *shape):
    return Drawn(lambda rng: rng.permutation(high)[: np.prod(shape)].reshape(shape))


def weight(*shape):
    return Drawn(lambda rng: (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32), True)


def boxes(size, largest, *shape):
    """Corners, in an image of this size."""

    def draw(rng):
        corners = rng.uniform(0, size, (*shape, 2))
        return np.concatenate([corners, corners + rng.uniform(1, largest, (*shape, 2))], -1).astype(np.float32)

    return Drawn(draw)


def floats(*values):
    return np.array(values, np.float32)


def _build(op, operands, outputs, attributes):
    rng, names, feeds, constants = np.random.default_rng(0), [], {}, {}
    for position, operand in enumerate(operands):
        names.append("" if operand is None else f"x{position}")
        if isinstance(operand, Drawn):
            (constants if operand.is_weight else feeds)[names[-1]] = np.asarray(operand.draw(rng))
        elif operand is not None:
            constants[names[-1]] = np.asarray(operand)
    node = helper.make_node(op, names, [f"y{position}" for position in range(outputs)], **attributes)
    graph = helper.make_graph(
        [node],
        op,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10), feeds


def case(name, *operands, outputs=1, **attributes):
    """The name starts with the operator's."""
    CASES[name] = partial(_build, name.split("-")[0], operands, outputs, attributes)


IMAGE, MAP, TOKENS = normal(1, 3, 224, 224), normal(1, 64, 56, 56), normal(1, 128, 768)
MATRIX, LOGITS = normal(512, 512), normal(1, 50000)
POSITIVE, FRACTIONS = uniform(0.1, 4, 1, 128, 768), uniform(-0.9, 0.9, 1, 128, 768)

# Element by element
for op in ("Relu", "Sigmoid", "Tanh", "Exp", "Erf", "Gelu", "Softplus", "Mish", "Elu", "HardSwish", "Sin", "Tan"):
    case(op, TOKENS)
for op in ("Round", "Sign", "Atan", "Sinh", "IsNaN"):
    case(op, TOKENS)
for op in ("Log", "Sqrt", "Reciprocal"):
    case(op, POSITIVE)
case("Asin", FRACTIONS)
case("Tanh-float64", normal(1, 128, 768, dtype=np.float64))
case("Add", TOKENS, TOKENS)
case("Add-float16", *[normal(1, 128, 768, dtype=np.float16)] * 2)
case("Mul-channels", MAP, normal(64, 1, 1))
case("Sub-pixels", normal(1, 224, 224, 3), floats(1, 2, 3))
case("Div", TOKENS, POSITIVE)
case("Div-int64", integers(10**6, 100000), [7])
case("Mod-int64", integers(10**6, 100000), Drawn(lambda rng: rng.integers(1, 1000, 100000)))
case("Mod-float", TOKENS, POSITIVE, fmod=1)
case("Pow-square", TOKENS, floats(2))
case("Pow-fraction", POSITIVE, floats(0.3))
case("Pow-fed", POSITIVE, TOKENS)
case("PRelu", MAP, weight(64, 1, 1))
case("Clip", MAP, np.float32(0), np.float32(6))
case("Max", TOKENS, TOKENS, TOKENS)
case("Greater", TOKENS, TOKENS)
case("And", flags(512, 512), flags(512, 512))
case("BitwiseXor", *[integers(256, 512, 512, dtype=np.uint8)] * 2)
case("Where", flags(512, 512), MATRIX, MATRIX)
case("Cast-float16", TOKENS, to=TensorProto.FLOAT16)
case("Cast-int64", TOKENS, to=TensorProto.INT64)
case("Cast-from-int64", integers(1000, 100000), to=TensorProto.FLOAT)
case("Cast-from-uint8", integers(256, 1, 3, 224, 224, dtype=np.uint8), to=TensorProto.FLOAT)
case("QuantizeLinear", MAP, np.float32(0.05), np.uint8(128))
case("DequantizeLinear", integers(256, 1, 64, 56, 56, dtype=np.uint8), np.float32(0.05), np.uint8(128))
case("DynamicQuantizeLinear", TOKENS, outputs=3)

# Reductions and normalisations
for op in ("ReduceSum", "ReduceMax"):
    case(f"{op}-all", MATRIX)
    case(f"{op}-rows", MATRIX, [1])
    case(f"{op}-columns", MATRIX, [0])
    case(f"{op}-short-rows", normal(50000, 4), [1])
case("ReduceMean-channels", MAP, [1])
case("ReduceL2", TOKENS, [2])
case("ReduceLogSumExp", TOKENS, [2])
case("ReduceMin-int64", integers(1000, 512, 512), [1])
case("ArgMax-logits", LOGITS, axis=1)
case("ArgMax-classes", normal(8400, 80), axis=1)
case("ArgMax-channels", normal(1, 21, 128, 128), axis=1)
case("CumSum-rows", MATRIX, 1)
case("CumSum-columns", MATRIX, 0)
case("Softmax-rows", normal(12, 128, 128))
case("Softmax-pairs", normal(20000, 2))
case("Softmax-channels", normal(1, 21, 128, 128), axis=1)
case("LogSoftmax", LOGITS)
case("Hardmax", MATRIX)
case("LayerNormalization", TOKENS, weight(768), weight(768))
case("InstanceNormalization", MAP, weight(64), weight(64))
case("GroupNormalization", MAP, weight(64), weight(64), num_groups=8)
case("BatchNormalization", MAP, weight(64), weight(64), weight(64), np.ones(64, np.float32))
case("LpNormalization", TOKENS)
case("LRN", MAP, size=5)
case("SoftmaxCrossEntropyLoss", normal(128, 1000), integers(1000, 128))

# Pools
for size in (3, 9, 31):
    case(f"MaxPool-{size}x{size}-1-channel", normal(1, 1, 480, 640), kernel_shape=[size] * 2, pads=[size // 2] * 4)
case("MaxPool-5x5-3-channels", IMAGE, kernel_shape=[5, 5], pads=[2] * 4)
case("MaxPool-13x13", normal(1, 256, 20, 20), kernel_shape=[13, 13], pads=[6] * 4)
case("MaxPool-3x3-stride-2", normal(1, 64, 112, 112), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
case("MaxPool-2x2-stride-2", MAP, kernel_shape=[2, 2], strides=[2, 2])
case("MaxPool-8x8-stride-8", IMAGE, kernel_shape=[8, 8], strides=[8, 8])
case("MaxPool-1d", normal(1, 2, 48000), kernel_shape=[101], pads=[50, 50])
case("MaxPool-3d", normal(1, 4, 32, 32, 32), kernel_shape=[3] * 3, pads=[1] * 6)
case("MaxPool-indices", MAP, outputs=2, kernel_shape=[2, 2], strides=[2, 2])
case("MaxPool-uint8", integers(256, 1, 3, 224, 224, dtype=np.uint8), kernel_shape=[5, 5], pads=[2] * 4)
case("AveragePool-3x3", normal(1, 64, 35, 35), kernel_shape=[3, 3], pads=[1] * 4)
case("AveragePool-15x15-3-channels", IMAGE, kernel_shape=[15, 15], pads=[7] * 4)
case("AveragePool-2x2-stride-2", MAP, kernel_shape=[2, 2], strides=[2, 2])
case("AveragePool-7x7-stride-7", MAP, kernel_shape=[7, 7], strides=[7, 7])
case("AveragePool-1d", normal(1, 7, 4096), kernel_shape=[25], pads=[12, 12])
case("LpPool", MAP, kernel_shape=[3, 3], strides=[2, 2])
case("GlobalAveragePool", normal(1, 2048, 7, 7))
case("GlobalMaxPool", MAP)

# Products and convolutions
case("MatMul-vector-by-fed", normal(1, 1024), normal(1024, 1024))
case("MatMul-vector-by-fed-small", normal(256), normal(256, 256))
case("MatMul-vectors-by-fed", normal(12, 1, 512), normal(12, 512, 64))
case("MatMul-4-rows-by-fed", normal(4, 1024), normal(1024, 1024))
case("MatMul-fed-by-vector", normal(1024, 1024), normal(1024))
case("MatMul-fed", MATRIX, MATRIX)
case("MatMul-weights", TOKENS, weight(768, 768))
case("MatMul-tiny-batches", normal(4096, 4, 4), normal(4096, 4, 4))
case("MatMul-points", normal(50000, 3), normal(3, 3))
case("MatMul-float64", *[normal(256, 256, dtype=np.float64)] * 2)
case("Gemm-vector-by-fed-transposed", normal(1, 384), normal(4096, 384), transB=1)
case("Einsum-scores", normal(8, 128, 64), normal(8, 128, 64), equation="hqd,hkd->hqk")
case("Einsum-outer", normal(512), normal(512), equation="i,j->ij")
case("Det", normal(1000, 4, 4))
case("Conv-3x3", MAP, weight(64, 64, 3, 3), pads=[1] * 4)
case("Conv-1x1", MAP, weight(128, 64, 1, 1))
case("Conv-stem", IMAGE, weight(32, 3, 3, 3), pads=[1] * 4, strides=[2, 2])
case("Conv-depthwise", MAP, weight(64, 1, 3, 3), pads=[1] * 4, group=64)
case("Conv-blur", IMAGE, weight(3, 1, 7, 7), pads=[3] * 4, group=3)
case("Conv-1d", normal(1, 128, 1000), weight(128, 128, 5), pads=[4, 4], dilations=[2])
case("Conv-3d", normal(1, 16, 16, 16, 16), weight(16, 16, 3, 3, 3), pads=[1] * 6)
case("Conv-fed-weights", normal(1, 64, 28, 28), normal(64, 64, 3, 3))
case("ConvTranspose", normal(1, 64, 28, 28), weight(64, 32, 4, 4), strides=[2, 2], pads=[1] * 4)
for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    case(op, normal(100, 1, 128), *[weight(1, gates * 128, 128)] * 2, hidden_size=128)
case("LSTM-batch", normal(25, 32, 128), *[weight(1, 512, 128)] * 2, hidden_size=128)

# Moving elements
case("Transpose", MATRIX)
case("Transpose-to-channels-last", IMAGE, perm=[0, 2, 3, 1])
case("Transpose-to-channels-first", normal(1, 224, 224, 3), perm=[0, 3, 1, 2])
case("Transpose-heads", normal(1, 128, 12, 64), perm=[0, 2, 1, 3])
case("Transpose-uint8", integers(256, 1, 64, 56, 56, dtype=np.uint8), perm=[0, 2, 3, 1])
case("Transpose-int64", integers(256, 256, 256))
case("Concat-channels", MAP, MAP, axis=1)
case("Concat-columns", *[normal(20000, 1)] * 4, axis=1)
case("Concat-many", *[normal(128, 24)] * 16, axis=1)
case("Split", TOKENS, outputs=3, axis=2, num_outputs=3)
case("Slice-steps", MAP, [0, 0], [56, 56], [2, 3], [2, 2])
case("Slice-reversed", MATRIX, [-1], [-513], [1], [-1])
case("Pad", MAP, [0, 0, 1, 1] * 2)
case("Pad-reflect", MAP, [0, 0, 3, 3] * 2, mode="reflect")
case("Pad-edge", IMAGE, [0, 0, 3, 3] * 2, mode="edge")
case("Tile", normal(64, 100), [4, 8])
case("Expand", normal(128, 1), [128, 768])
case("DepthToSpace", MAP, blocksize=2, mode="CRD")
case("SpaceToDepth", IMAGE, blocksize=2)
case("Trilu", MATRIX)
case("OneHot", integers(1000, 128), 1000, floats(0, 1))
case("ReverseSequence", normal(100, 8, 128), integers(100, 8))
case("Gather-rows", normal(5000, 384), integers(5000, 128))
case("Gather-columns", MATRIX, integers(512, 256), axis=1)
case("GatherElements", MATRIX, integers(512, 512, 128), axis=1)
case("GatherND", normal(64, 64, 32), integers(64, 2000, 2))
case("ScatterElements", MATRIX, integers(512, 512, 64), normal(512, 64), axis=1, reduction="add")
case("ScatterElements-rows", normal(1000, 64), integers(1000, 4000, 64), normal(4000, 64), reduction="add")
case("ScatterND", normal(2000, 128), distinct(2000, 500, 1), normal(500, 128))
case("Col2Im", normal(1, 144, 1024), [32, 32], [3, 3], pads=[1] * 4)

# Sampling and signals
for mode in ("nearest", "linear", "cubic"):
    case(f"Resize-{mode}", normal(1, 32, 40, 40), None, floats(1, 1, 2, 2), mode=mode)
case("Resize-shrink", normal(1, 3, 480, 640), None, None, [1, 3, 224, 224], mode="linear")
case("Resize-antialias", normal(1, 3, 480, 640), None, None, [1, 3, 224, 224], mode="linear", antialias=1)
case("GridSample", normal(1, 32, 56, 56), uniform(-1, 1, 1, 56, 56, 2))
case("AffineGrid", normal(1, 2, 3), [1, 3, 224, 224])
case("RoiAlign", MAP, boxes(36, 20, 100), integers(1, 100), output_height=7, output_width=7, sampling_ratio=2)
case("DFT", normal(100, 512, 1), None, 1)
case("STFT", normal(1, 16000, 1), 160, np.hanning(400).astype(np.float32))

# Sorting and selecting
case("TopK-1", normal(64, 1000), [1], outputs=2)
case("TopK-5", normal(64, 1000), [5], outputs=2)
case("TopK-2-of-8", normal(4096, 8), [2], outputs=2)
case("TopK-50-logits", LOGITS, [50], outputs=2)
case("TopK-1000", LOGITS, [1000], outputs=2)
case("TopK-full", LOGITS, [50000], outputs=2)
case("TopK-full-rows", normal(256, 100), [100], outputs=2)
case("TopK-full-int64", integers(10**6, 20000), [20000], outputs=2)
case("TopK-columns", normal(1000, 64), [5], outputs=2, axis=0)
case("Unique-few", integers(100, 100000), outputs=4)
case("Unique-many", integers(10**9, 20000), outputs=4)
case("Unique-floats-unsorted", Drawn(lambda rng: rng.integers(0, 1000, 50000).astype(np.float32)), outputs=4, sorted=0)
case("Unique-rows", integers(8, 5000, 3), outputs=4, axis=0)
case("NonZero", flags(512, 512))
case("Compress", normal(10000, 16), flags(10000), axis=0)
case("NonMaxSuppression-all", boxes(600, 100, 1, 5000), uniform(0, 1, 1, 1, 5000), [5000], floats(0.5))
case("NonMaxSuppression-100", boxes(600, 100, 1, 8400), uniform(0, 1, 1, 1, 8400), [100], floats(0.5))
case(
    "NonMaxSuppression-classes", boxes(300, 150, 1, 3000), uniform(0, 1, 1, 20, 3000), [200], floats(0.5), floats(0.05)
)
case("NonMaxSuppression-few", boxes(600, 100, 1, 8400), uniform(0, 1, 1, 80, 8400), [100], floats(0.5), floats(0.998))


def _parsed(text, feeds):
    """Its weight `w` is square, and as wide as the state."""
    rng, model = (
        np.random.default_rng(0),
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {OPSET}]> {text}'),
    )
    arrays = {name: np.asarray(operand.draw(rng)) for name, operand in feeds.items()}
    if "w)" in text:
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(weight(*arrays["h"].shape[-1:] * 2).draw(rng) / 2, "w")
        )
    return model, arrays


def loop(name, body, *, batch=1, width=32, before="", carried=(), after="y = Identity(last)"):
    """1,000 rounds that make `t` from the state `s` and the input `xs`. `carried` names one more value."""
    state, (first, given, giving, final) = f"float[{batch}, {width}]", [f", {x}" for x in carried] or [""] * 4
    text = f"""g ({state} h, float[1000, {batch}, {width}] xs) => (y) <int64[1] front = {{0}}> {{
        sizes = Shape<end = 1>(xs)  n = Squeeze(sizes)  {before}
        last{final} = Loop<body = round (int64 i, bool go, {state} s{given}) => (bool on, {state} t{giving}) {{
            on = Identity(go)  {body} }}>(n, "", h{first})
        {after} }}"""
    CASES[name] = partial(_parsed, text, {"h": normal(batch, width), "xs": normal(1000, batch, width)})


def scan(name, body, *, batch=1, width=32):
    state = f"float[{batch}, {width}]"
    text = f"""g ({state} h, float[1000, {batch}, {width}] xs) => (last, ys) {{
        last, ys = Scan<num_scan_inputs = 1, body = round ({state} s, {state} x) => ({state} t, {state} y) {{
            {body}  y = Identity(t) }}>(h, xs) }}"""
    CASES[name] = partial(_parsed, text, {"h": normal(batch, width), "xs": normal(1000, batch, width)})


# Loops
_CELL = "p = MatMul(s, w)  q = Add(p, x)  t = Tanh(q)"
_UNTIL = """g (int64 i, bool go, float s) => (bool on, float t, float y) {
    one = Constant<value_float = 1.0>()  end = Constant<value_float = 1000.0>()
    t = Add(s, one)  on = Less(t, end)  y = Mul(t, t) }"""
scan("Scan-sum", "t = Add(s, x)", width=16)
scan("Scan-sum-wide", "t = Add(s, x)", batch=8, width=512)
scan("Scan-cell", _CELL)
scan("Scan-cell-wide", _CELL, width=256)
scan("Scan-cell-batch", _CELL, batch=16, width=64)
case("Loop-until", None, True, uniform(0, 1), outputs=2, body=onnx.parser.parse_graph(_UNTIL))
loop("Loop-counted", "k = Constant<value_float = 0.99>()  t = Mul(s, k)", width=16)
loop("Loop-gather", f"x = Gather(xs, i)  {_CELL}")
loop(
    "Loop-slice",
    f"""one = Constant<value_ints = [1]>()  a = Unsqueeze(i, front)  b = Add(a, one)
    r = Slice(xs, a, b)  x = Squeeze(r, front)  {_CELL}""",
)
loop(
    "Loop-append",
    f"x = Gather(xs, i)  {_CELL}  longer = SequenceInsert(list, t)",
    before="empty = SequenceEmpty()",
    carried=("empty", "seq(float) list", "seq(float) longer", "all"),
    after="y = ConcatFromSequence<axis = 0, new_axis = 1>(all)",
)
loop(
    "Loop-scatter",
    "x = Gather(xs, i)  t = Add(s, x)  at = Unsqueeze(i, front)  written = ScatterND(buffer, at, t)",
    width=2,
    carried=("xs", "float[1000, 1, 2] buffer", "float[1000, 1, 2] written", "y"),
    after="",
)
loop(
    "Loop-branch",
    """x = Gather(xs, i)  sum = ReduceSum<keepdims = 0>(x)  zero = Constant<value_float = 0.0>()  c = Less(sum, zero)
    t = If(c) <then_branch = a () => (float[1, 32] u) { u = Add(s, x) },
               else_branch = b () => (float[1, 32] v) { v = Neg(s) }>""",
)
