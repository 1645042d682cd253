"""The user's own SPIR-V kernels, bound to ONNX operators."""

import math
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node, dtype_of
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import Read
from castiron.compiler.kernels.indexing import any_index
from castiron.compiler.kernels.procedure import Output, Phase, Procedure
from castiron.compiler.kernels.tensor import Pointwise, Tensor
from castiron.compiler.symbolic import Expr, Size, ceildiv, expr
from castiron.errors import CompileError
from castiron.format import spirv
from castiron.format.native import Fault
from castiron.format.spirv_module import reflect


@dataclass(frozen=True)
class SpirvKernel:
    """A compute shader that implements an operator.

    Its operands are the addresses of the node's inputs and then of its outputs, all row-major; the dimensions of each
    of those in the same order; and the node's `attributes`, an integer as an int64 and a float as a float32.

    `shapes` and `workgroups` are called at compile time with the inputs' shapes, whose sizes may be symbols that
    allow +, -, *, // and %. By default each output has the first input's shape, and there is an invocation for each
    element of the first output. An output has its declared type, or else the first input's.
    A kernel that raises its status to n fails the call with the n-th of `faults`. One that gives a `subgroup_size`
    gets subgroups of that size, and a device that has none such refuses the file.
    """

    path: str | os.PathLike[str]
    entry: str = "main"
    _: KW_ONLY
    shapes: Callable[..., Sequence[Sequence[Any]]] | None = None
    workgroups: Callable[..., Any] | None = None
    attributes: Sequence[str] = ()
    faults: Sequence[str] = ()
    subgroup_size: int | None = None


class BoundKernel:
    """A SpirvKernel whose module has been read and checked."""

    def __init__(self, operator: str, kernel: SpirvKernel) -> None:
        where = f"the kernel for {operator}"
        if not isinstance(kernel, SpirvKernel):
            raise CompileError(f"it is a {type(kernel).__name__}", where=where, fix="give a castiron.SpirvKernel")
        _check_types(kernel, where)
        if kernel.subgroup_size not in (None, *spirv.SUBGROUP_SIZES):
            fix = f"give None, or a power of two up to {spirv.SUBGROUP_SIZES[-1]}"
            raise CompileError(f"no device has subgroups of {kernel.subgroup_size!r}", where=where, fix=fix)
        self.kernel = kernel
        try:
            self.code = Path(kernel.path).read_bytes()
            entry_points = reflect(self.code).entry_points
        except OSError as error:
            raise CompileError(f"cannot read {kernel.path}: {error.strerror}", where=where) from None
        except ValueError as error:
            fix = "compile a compute shader for Vulkan 1.2 that follows the kernel ABI"
            raise CompileError(f"the module {kernel.path} {error}", where=where, fix=fix) from None
        if kernel.entry not in entry_points:
            fix = f"its compute entry points are {sorted(entry_points)}"
            raise CompileError(f"{kernel.path} has no entry point {kernel.entry!r}", where=where, fix=fix)
        self.workgroup_size = entry_points[kernel.entry]

    def entry(self, access: str, source: str) -> spirv.ShaderEntry:
        kernel = self.kernel
        return spirv.ShaderEntry(kernel.entry, 0, self.workgroup_size, access, int(kernel.subgroup_size or 0), source)

    def lower(self, node: Node, *inputs: Tensor) -> list[Tensor]:
        kernel, given = self.kernel, [x.shape for x in inputs]
        if not inputs:
            node.fail("a SpirvKernel needs at least one input")
        shapes = [given[0]] * len(node.onnx.outputs) if kernel.shapes is None else kernel.shapes(*given)
        is_list = isinstance(shapes, Sequence) and all(isinstance(shape, Sequence) for shape in shapes)
        if not is_list or len(shapes) != len(node.onnx.outputs):
            node.fail(f"its kernel gives the shapes {shapes}", "return a list with a shape for each output")
        outputs = [
            Output(
                inputs[0].dtype if value.dtype is None else dtype_of(value.dtype, node.where),
                [_size(node, size, "a size of an output") for size in shape],
            )
            for value, shape in zip(node.onnx.outputs, shapes, strict=True)
        ]
        tasks = ceildiv(outputs[0].size, math.prod(self.workgroup_size))
        if kernel.workgroups is not None:
            tasks = _size(node, kernel.workgroups(*given), "the number of workgroups")
        faults = tuple(map(node.fault, kernel.faults))
        KernelCall(self, [_in_memory(x) for x in inputs], outputs, self._attributes(node), tasks, faults)
        return [*outputs]

    def _attributes(self, node: Node) -> list[Expr]:
        if ignored := sorted(set(node.onnx.attributes) - set(self.kernel.attributes)):
            node.fail(f"its kernel does not take the attribute {ignored[0]!r}", "list it in the kernel's attributes")
        words = []
        for name in self.kernel.attributes:
            value = node.attribute(name)
            if not isinstance(value, int | float):
                node.fail(f"the attribute {name!r} is neither an integer nor a float", "pass it as an input")
            words.append(expr(value if isinstance(value, int) else struct.unpack("<I", struct.pack("<f", value))[0]))
        return words


class KernelCall(Procedure):
    """A procedure whose code is the user's."""

    def __init__(
        self,
        bound: BoundKernel,
        inputs: Sequence[Tensor],
        outputs: Sequence[Output],
        attributes: Sequence[Expr],
        tasks: Expr,
        faults: tuple[Fault, ...],
    ) -> None:
        super().__init__(outputs)
        for output in outputs:
            output.reads = tuple(Read(x, any_index(x.shape), masked=False, nested=True) for x in inputs)
        numbers = [*(size for x in (*inputs, *outputs) for size in x.shape), *attributes]
        self.bound, self.tasks, self.faults = bound, tasks, faults
        self.operands: tuple[Tensor | Expr, ...] = (*inputs, *outputs, *numbers)
        self.access = spirv.READ * len(inputs) + spirv.WRITE * len(outputs) + spirv.NUMBER * len(numbers)


def _check_types(kernel: SpirvKernel, where: str) -> None:
    if not isinstance(kernel.path, str | os.PathLike):
        raise CompileError(f"its path is a {type(kernel.path).__name__}", where=where, fix="give a .spv file's path")
    for option, texts in (("attributes", kernel.attributes), ("faults", kernel.faults)):
        if not isinstance(texts, list | tuple) or not all(isinstance(each, str) for each in texts):
            raise CompileError(f"its {option} are {texts!r}", where=where, fix="give a list of strings")
    for option, function in (("shapes", kernel.shapes), ("workgroups", kernel.workgroups)):
        if not (function is None or callable(function)):
            raise CompileError(f"its {option} are {function!r}", where=where, fix="give a function of the shapes")


def _size(node: Node, value: Size, what: str) -> Expr:
    if not isinstance(value, int | symbolic.Expr):
        node.fail(f"its kernel gives {value!r} as {what}", "compute it from the shapes with +, -, *, // and %")
    return node.size(value, what)


def _in_memory(x: Tensor) -> Tensor:
    """Row-major, and in its own type: the compiler's temporaries of 16-bit floats are stored wider."""
    if x.is_row_major and not isinstance(x, Pointwise):
        return x
    if x.constant_size is not None:
        return views.copy(x)
    copy = Output(x.dtype, x.shape)
    Procedure([copy], Phase(x.shape, lambda b, index: copy.store(b, index, x.load(b, index)), is_light=True))
    return copy
