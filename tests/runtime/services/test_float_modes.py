"""Another library has set flush-to-zero, or another rounding."""

import contextlib
import ctypes
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import castiron
from tests.probes import in_child
from tests.sources import compiled, parse

# The word of glibc's fenv_t that holds MXCSR or FPCR, and its bits for each mode.
WORD, MODES = {
    "x86_64": (7, {"flush": 0x8040, "upward": 0x4000, "toward zero": 0x6000}),
    "aarch64": (0, {"flush": 1 << 24, "upward": 1 << 22, "toward zero": 3 << 22}),
}[platform.machine()]
LIBC = ctypes.CDLL(None)
TINY = np.float32(1e-40)


def environment():
    words = (ctypes.c_uint32 * 8)()
    LIBC.fegetenv(words)
    return words


@contextlib.contextmanager
def in_mode(mode):
    """Also checks that the mode is still set at the end."""
    before, changed = environment(), environment()
    changed[WORD] |= MODES[mode]
    LIBC.fesetenv(changed)
    try:
        yield
        assert environment()[WORD] & MODES[mode] == MODES[mode]
    finally:
        LIBC.fesetenv(before)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("workers_start", ["before", "after"])
def test_every_thread_computes_in_the_default_mode(mode, threads, workers_start, tmp_path):
    path = compiled(tmp_path, "g (float[n] a, float[n] b) => (float[n] y) { y = Mul(a, b) }")
    a, b = np.random.default_rng(0).standard_normal((2, 1 << 20), np.float32)
    a[::2] *= TINY
    expected = a * b

    def differences():
        model = castiron.load(path, threads=threads)
        if workers_start == "before":
            model.run({"a": a, "b": b})
        with in_mode(mode):
            assert (a * b).tobytes() != expected.tobytes()
            results = [model.run({"a": a, "b": b})["y"] for _ in range(3)]
        results.append(model.run({"a": a, "b": b})["y"])
        return [int((each != expected).sum()) for each in results]

    assert in_child(differences) == [0] * 4  # a child starts its own workers


def test_the_mode_comes_back_after_a_fault(mode, tmp_path):
    model = castiron.load(compiled(tmp_path, "g (float[n] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"))
    with in_mode(mode), pytest.raises(castiron.RunError):
        model.run({"x": [1], "i": [5]})


def test_inputs_are_converted_in_the_default_mode(mode, tmp_path):
    graph = "g (float[n] a, double[m] b) => (float[n] c, double[m] d) { c = Neg(a)  d = Neg(b) }"
    model, feeds = castiron.load(compiled(tmp_path, graph)), {"a": [1e-40, 0.1, 0.7], "b": np.array([TINY])}
    with in_mode(mode):
        outputs = model.run(feeds)
    assert outputs["c"].tobytes() == (-np.float32(feeds["a"])).tobytes()
    assert outputs["d"].tolist() == [-float(TINY)]


def test_a_compile_gives_the_same_bytes(mode, tmp_path):
    """In another process, so that the compiler is also imported in that mode."""
    source = parse(
        """g (float[n, 32] x) => (float[n, 32] y) {
            scaled = Mul(w, third)
            product = MatMul(x, scaled)
            leaky = LeakyRelu<alpha = 0.1>(product)
            smooth = Gelu(leaky)
            y = Softmax(smooth)
        }""",
        w=np.random.default_rng(0).standard_normal((32, 32), np.float32) * np.tile([TINY, np.float32(1)], 16),
        third=np.array(1 / 3, np.float32),
    )
    expected = compiled(tmp_path, source).read_bytes()
    (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
    script = f"""import castiron, sys
sys.path.append({str(Path(__file__).parents[3])!r})
from tests.runtime.services.test_float_modes import in_mode
with in_mode({mode!r}):
    castiron.compile(sys.argv[1], sys.argv[2], target="host")"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx", tmp_path / "m.iron"], check=True)
    assert (tmp_path / "m.iron").read_bytes() == expected
