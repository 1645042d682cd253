"""A compile does no work twice, and leaves the process as it found it."""

import gc
import re
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest

import castiron
from castiron.compiler.bytecode import producing
from castiron.compiler.host.plan import Blob
from castiron.compiler.symbolic import Expr
from castiron.compiler.targets.cpu import target
from castiron.format.dtypes import DType
from tests.sources import parse

RELU = "g (float[n] x) => (float[n] y) { y = Relu(x) }"


@pytest.fixture
def modules(monkeypatch):
    """The name that each module defines last, and its level. LLVM gets them as usual."""
    seen, compile_object = [], target._object_of

    def record(text, level):
        seen.append((re.findall(r"define .*?@(\w+)", text)[-1], level.name))
        return compile_object(text, level)

    monkeypatch.setattr(target, "_object_of", record)
    return seen


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def test_a_refinement_compiles_only_its_own_routines(tmp_path, modules):
    model = parse("g (float[2, 64] x) => (float[2, 32] y) { p = MatMul(x, w)  y = Softmax(p) }", w=normal(64, 32))
    castiron.compile(model, tmp_path / "model.iron", target="x86-64-v3", precision="high")
    refined = [name for name, level in modules if level == "x86-64-v3+vnni"]
    assert refined and all(name.startswith("tile_") for name in refined)
    assert len(set(modules)) == len(modules)


def test_convolutions_of_other_sizes_share_their_rare_path(tmp_path, modules):
    text = """g (float[n, 32, 12, 12] x) => (float[n, 96, 12, 12] y) {
        h = Conv<pads = [1, 1, 1, 1]>(x, v)
        y = Conv<pads = [1, 1, 1, 1]>(h, w)
    }"""
    model = parse(text, v=normal(64, 32, 3, 3), w=normal(96, 64, 3, 3))
    castiron.compile(model, tmp_path / "model.iron", target="x86-64-v3")
    kinds = [name.partition("_")[0] for name, _ in modules]
    assert (kinds.count("winograd"), kinds.count("plain")) == (2, 1)


@pytest.mark.parametrize(("side", "routines"), [(2, 2), (3, 1)])
def test_only_images_that_may_fit_one_tile_get_the_routine_for_that(tmp_path, modules, side, routines):
    text = f"g (float[n, {side}, {side}, 16] x) => (float[n, {side}, {side}, 16] y) {{ y = MatMul(x, w) }}"
    castiron.compile(parse(text, w=normal(16, 16)), tmp_path / "model.iron", target="x86-64-v3")
    assert sum(name.startswith("tile_") for name, _ in modules) == routines


@pytest.mark.parametrize("was_collecting", [True, False])
@pytest.mark.parametrize("is_interrupted", [True, False])
def test_no_thread_stays_and_the_collector_is_as_it_was(tmp_path, was_collecting, is_interrupted):
    def progress(step):
        if is_interrupted and step.startswith("packing"):
            raise KeyboardInterrupt

    threads = set(threading.enumerate())
    (gc.enable if was_collecting else gc.disable)()
    try:
        castiron.compile(parse(RELU), tmp_path / "model.iron", target="host", progress=progress)
    except KeyboardInterrupt:
        pass
    finally:
        is_collecting = gc.isenabled()
        gc.enable()
    assert is_collecting == was_collecting
    assert set(threading.enumerate()) <= threads
    assert (tmp_path / "model.iron").exists() != is_interrupted


def test_a_compile_s_expressions_do_not_stay(tmp_path):
    def count():
        gc.collect()
        return sum(type(each) is Expr for each in gc.get_objects())

    castiron.compile(parse(RELU), tmp_path / "model.iron", target="host")
    before = count()
    castiron.compile(parse(RELU.replace("[n]", "[n, 37, 41]")), tmp_path / "model.iron", target="host")
    assert count() <= before + 10


def test_a_compile_does_without_sympy_and_others_still_have_it(tmp_path):
    onnx.save(parse(RELU), tmp_path / "model.onnx")
    program = """
import sys, castiron
castiron.compile("model.onnx", "model.iron", target="host")
assert not [name for name in sys.modules if name.startswith("sympy")]
import onnx_ir
assert (onnx_ir.SymbolicDim("max(n, 2)") * 2).evaluate({"n": 3}) == 6
import sympy
assert type(sympy) is type(sys) and onnx_ir.SymbolicDim(sympy.Symbol("m")).value == "m"
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_constants_come_in_order_and_few_are_made_ahead(monkeypatch):
    monkeypatch.setattr(producing, "_MOST_BYTES", 30)
    made, sizes = [], [10, 10, 10, 10, 100, 10]
    blobs = [Blob(DType.uint8, (size,), lambda n=n: made.append(n) or n, "") for n, size in enumerate(sizes)]
    for expected, latest, found in zip(range(6), [2, 3, 3, 3, 4, 5], producing.produced(blobs), strict=True):
        assert found == expected and max(made) <= latest
