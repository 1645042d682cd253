"""What the compiler links into a file for Vulkan, and the user's own kernels."""

import runpy
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

import castiron
from castiron.format import spirv
from castiron.format.spirv_module import reflect
from tests.compiler.targets.cpu.small_models import model_of, normal
from tests.sources import parse
from tests.vulkan.glsl_programs import GROUP, compiled
from tests.vulkan.shaders import OnVulkan

EXAMPLES = Path(__file__).parents[2] / "examples"

# y[row] = scale * the sum of a row of x; z = the indices of the rows. A negative element is a fault.
ROW_SUMS = """#version 460
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
layout(local_size_x = 1) in;
layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 8) buffer Operands {
    Floats x, y; Words z; int64_t rows, columns, y_rows, z_rows, scale;
};
layout(push_constant) uniform Launch { Operands o; Words status; int64_t first_task; };
void main() {
    uint row = uint(first_task) + gl_WorkGroupID.x, columns = uint(o.columns);
    float total = 0;
    for (uint i = 0; i < columns; i++) {
        total += o.x.at[row * columns + i];
        if (o.x.at[row * columns + i] < 0) atomicMax(status.at[0], 1);
    }
    o.y.at[row] = total * float(o.scale);
    o.z.at[row] = row;
}
"""


def executables(path):
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if "vulkan" in name)
        return spirv.decode(archive.read(name))


@pytest.fixture(scope="module")
def row_sums(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glsl")
    (folder / "sums.comp").write_text(ROW_SUMS)
    command = ["glslangValidator", "--target-env", "vulkan1.2", "-e", "sums", "--source-entrypoint", "main"]
    subprocess.run([*command, "sums.comp", "-o", "sums.spv"], cwd=folder, check=True, capture_output=True)
    return folder / "sums.spv"


def sums_kernel(path, entry="sums", **changes):
    options = {
        "shapes": lambda x: [x[:1], x[:1]],
        "workgroups": lambda x: x[0],
        "attributes": ["scale"],
        "faults": ["an element is negative"],
    }
    return {"com.example.Sums": castiron.SpirvKernel(path, entry, **options | changes)}


SUMS = parse("""g (float[r, c] x) => (float[r] rows, float[c] columns, uint32[r] i, uint32[c] j) {
    rows, i = com.example.Sums<scale = 1>(x)
    t = Transpose(x)
    scaled, j = com.example.Sums<scale = -3>(t)
    columns = Neg(scaled)
}""")


@pytest.mark.parametrize("strip", [False, True])
def test_equal_layers_share_an_entry_point_and_dump_has_each_module(tmp_path, strip):
    rng = np.random.default_rng(0)
    graph = """g (float[1, 32] x) => (float[1, 32] y) {
        [first] a = MatMul(x, u) [second] b = MatMul(a, v) [third] c = MatMul(b, u) [last] y = Softmax(c) }"""
    gpu = OnVulkan(tmp_path, model_of(graph, u=normal(rng, 32, 32), v=normal(rng, 32, 32)), strip=strip)
    (linked,) = executables(gpu.path)
    assert [entry.name for entry in linked.entries] == ["thin_product_0", "rows_1"]
    assert [entry.source != "" for entry in linked.entries] == [not strip] * 2
    for entry in linked.entries:
        code = linked.modules[entry.module]
        assert code == (gpu.dump / f"vulkan.{entry.name}.spv").read_bytes()
        assert reflect(code).entry_points == {entry.name: entry.workgroup_size}
        assert "store" in (gpu.dump / f"vulkan.{entry.name}.txt").read_text()


@pytest.mark.parametrize(("dtype", "needs_float64"), [("float", False), ("float16", False), ("double", True)])
def test_a_module_asks_only_for_the_types_that_it_uses(tmp_path, dtype, needs_float64):
    gpu = OnVulkan(tmp_path, model_of(f"g ({dtype}[n] x) => ({dtype}[n] y) {{ y = Mul(x, x) }}"))
    (code,) = executables(gpu.path)[0].modules
    extra = reflect(code).features - set(spirv.BASELINE_FEATURES)
    of_float64 = {"shaderFloat64", "shaderRoundingModeRTEFloat64", "shaderSignedZeroInfNanPreserveFloat64"}
    assert extra == (of_float64 if needs_float64 else set())


def test_the_example_kernel(capsys):
    runpy.run_path(EXAMPLES / "spirv_kernel.py", run_name="__main__")
    x = np.array([[-1, 0, 1]], np.float32)
    assert capsys.readouterr().out == f"{(2 * x / (1 + np.exp(-3 * x)) - x).round(3)}\n"


def test_a_users_kernel_is_embedded_as_it_is_and_gets_row_major_operands(tmp_path, row_sums):
    with OnVulkan(tmp_path, SUMS, kernels=sums_kernel(row_sums)) as gpu:
        for shape in [(3, 5), (70, 1), (0, 4)]:
            x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
            for found, expected in zip(gpu.run(x=x), [x.sum(1), 3 * x.sum(0), *map(np.arange, shape)], strict=True):
                np.testing.assert_array_equal(found, expected)
        with pytest.raises(castiron.Error, match=r"(?s)Sums.*an element is negative"):
            gpu.run(x=np.full((2, 2), -1, np.float32))
    _, own = executables(gpu.path)
    assert own.modules == (row_sums.read_bytes(),)
    assert [(entry.name, entry.access) for entry in own.entries] == [("sums", "rwwnnnnn")]


def test_a_users_kernel_gets_float16_as_float16_and_the_subgroups_that_it_asks_for(tmp_path, pretend):
    # Each word holds two elements. Adding the subgroup's size to the first one's bits shows both.
    code = "void main() { int lanes = subgroupAdd(1); if (2 * I < NUMBER(2)) TENSOR(1)[I] = TENSOR(0)[I] + lanes; }"
    (tmp_path / "bits.spv").write_bytes(compiled(code))
    lanes = pretend.real.limits.subgroup_sizes[0]
    kernels = {"com.example.Bits": castiron.SpirvKernel(tmp_path / "bits.spv", subgroup_size=lanes)}
    model = parse("g (float16[n] x) => (float16[n] y) { t = Neg(x) y = com.example.Bits(t) }")
    x = np.arange(1, 65, dtype=np.float16)
    with OnVulkan(tmp_path, model, kernels=kernels) as gpu:
        np.testing.assert_array_equal(gpu.run(x=x).view(np.uint32), (-x).view(np.uint32) + min(lanes, GROUP))
    assert executables(gpu.path)[1].entries[0].subgroup_size == lanes


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"entry": "main"}, {}, "no entry point 'main'"),
        ({"path": "missing.spv"}, {}, "cannot read missing.spv"),
        ({"path": __file__}, {}, "is not SPIR-V"),
        ({"attributes": []}, {}, "does not take the attribute 'scale'"),
        ({"attributes": ["scale", "shift"]}, {}, "'shift' is missing"),
        ({"shapes": lambda x: x}, {}, "a shape for each output"),
        ({"workgroups": lambda x: 1.5}, {}, "gives 1.5 as the number of workgroups"),
        ({"shapes": lambda x: None}, {}, "a shape for each output"),
        ({"path": b"\x03\x02\x23\x07"}, {}, "its path is a bytes"),
        ({"faults": "too large"}, {}, "give a list of strings"),
        ({"attributes": "scale"}, {}, "give a list of strings"),
        ({"workgroups": 4}, {}, "give a function"),
        ({"subgroup_size": 24}, {}, "no device has subgroups of 24"),
        ({}, {"target": ["host", "vulkan"]}, "cannot run on the target"),
        ({}, {"custom_ops": ["com.example.Sums"]}, "in both"),
        ({}, {"kernels": {"com.example.Sums": "sums.spv"}}, "give a castiron.SpirvKernel"),
    ],
)
def test_a_kernel_that_does_not_fit_is_refused(tmp_path, row_sums, changes, options, message):
    options = {"target": "vulkan", "kernels": sums_kernel(**{"path": row_sums} | changes)} | options
    with pytest.raises(castiron.CompileError, match=message):
        castiron.compile(SUMS, tmp_path / "model.iron", **options)
