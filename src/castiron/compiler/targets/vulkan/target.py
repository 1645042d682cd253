"""Compiles a module's stages for Vulkan, and links their kernels."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.ir import Function
from castiron.compiler.kernels.attention import Attention
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.procedure import Output
from castiron.compiler.kernels.tensor import Reduction
from castiron.compiler.schedule.commands import Blobs, Dispatch, command_list
from castiron.compiler.schedule.kernel_cache import KernelCache, Outline
from castiron.compiler.schedule.runs import Run
from castiron.compiler.schedule.stages import Stage
from castiron.compiler.symbolic import Expr
from castiron.compiler.targets import weights
from castiron.compiler.targets.gpu import attention, loops
from castiron.compiler.targets.gpu.gemm import Product
from castiron.compiler.targets.gpu.workgroup import Context
from castiron.compiler.targets.vulkan import emit
from castiron.compiler.targets.vulkan.custom import KernelCall
from castiron.format import spirv
from castiron.format.native import Variant

Dump = Callable[[str, Callable[[], str | bytes]], None]


@dataclass(eq=False, kw_only=True)
class _UserFunction(Function):
    """Stands in a dispatch for code that has no IR."""

    call: KernelCall


def compile_variant(
    runs: Sequence[Run], blobs: Blobs, dump: Dump, *, strip: bool
) -> tuple[Variant, list[dict[str, tuple[Expr, ...]]]]:
    """The variant, and for each of its command lists, the size functions that it needs by their names."""
    cache = KernelCache()
    dispatches = {
        run: [
            replace(each, source=stage.source)
            for stage in run.stages
            for each in _dispatches(stage, run, blobs, cache)
            if each.tasks != 0
        ]
        for run in runs
    }
    executables, ordinals = _link([each for group in dispatches.values() for each in group], dump, strip)
    lists, sizes = [], []
    for run, group in dispatches.items():
        name = f"{run.name}.{spirv.TARGET}.sizes"
        commands, needed = command_list(run, group, lambda kernel: ordinals[_identity(kernel)], blobs, name)
        lists.append(commands)
        sizes.append({name: needed})
    return spirv.variant(executables, lists), sizes


def _dispatches(stage: Stage, run: Run, blobs: Blobs, cache: KernelCache) -> list[Dispatch]:
    producer = stage.units[0].producer
    if isinstance(producer, Output) and isinstance(call := producer.procedure, KernelCall):
        return [Dispatch(_UserFunction("custom", call=call), call.tasks, call.operands, call.faults, 0)]
    packed = None
    if isinstance(producer, Contraction) and producer.rhs.constant_size is not None:
        packed = weights.packed(blobs, producer)
    outline = Outline(stage, run.stored)
    return cache.dispatches(outline, packed, lambda: _schedule(Context(run.stored, outline.tensors), stage, packed))


def _schedule(context: Context, stage: Stage, packed: Blob | None) -> list[Dispatch]:
    unit = stage.units[0]
    producer = unit.producer
    if stage.rows is not None:
        return loops.row_by_row(context, stage)
    if isinstance(producer, Output):
        return [loops.phase(context, step, unit.results) for step in producer.procedure.phases]
    if isinstance(producer, Contraction):
        return Product(context, unit, packed).dispatches()
    if isinstance(producer, Attention):
        return attention.dispatches(context, unit)
    if isinstance(producer, Reduction):
        return loops.across_results(context, unit)
    return [loops.pointwise(context, unit)]


def _identity(kernel: Function) -> Hashable:
    return (kernel.call.bound, kernel.call.access) if isinstance(kernel, _UserFunction) else kernel.text


def _link(
    dispatches: Sequence[Dispatch], dump: Dump, strip: bool
) -> tuple[list[spirv.Executable], dict[Hashable, int]]:
    """The linked executable and then the user's, and the ordinal of each kernel's entry point."""
    ours: dict[Hashable, spirv.Executable] = {}
    theirs: dict[bytes, dict[Hashable, spirv.Executable]] = {}
    for each in dispatches:
        kernel, key, source = each.kernel, _identity(each.kernel), "" if strip else each.source
        if isinstance(kernel, _UserFunction):
            bound = kernel.call.bound
            entry = bound.entry(kernel.call.access, source)
            theirs.setdefault(bound.code, {}).setdefault(key, spirv.Executable((bound.code,), (entry,)))
        elif key not in ours:
            ours[key] = _compile(kernel, f"{kernel.name}_{len(ours)}", source, dump)
    groups = [ours, *theirs.values()]
    ordinals = {key: ordinal for ordinal, key in enumerate(key for group in groups for key in group)}
    return [spirv.link(group.values()) for group in groups], ordinals


def _compile(kernel: Function, name: str, source: str, dump: Dump) -> spirv.Executable:
    dump(f"{spirv.TARGET}.{name}.txt", lambda: name + kernel.text)
    code = emit.emit_module(kernel, name)
    dump(f"{spirv.TARGET}.{name}.spv", lambda: code)
    entry = spirv.ShaderEntry(name, 0, (emit.invocations(kernel), 1, 1), emit.access(kernel), source=source)
    return spirv.Executable((code,), (entry,))
