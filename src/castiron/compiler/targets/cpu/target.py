"""Compiles a module's stages for one CPU level."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial

from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.ir import Function
from castiron.compiler.kernels.attention import Attention
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.procedure import Output
from castiron.compiler.kernels.tensor import Reduction, Tensor
from castiron.compiler.schedule.commands import Blobs, Dispatch, command_list
from castiron.compiler.schedule.cost_estimates import work_of
from castiron.compiler.schedule.kernel_cache import KernelCache, Outline
from castiron.compiler.schedule.runs import Run
from castiron.compiler.schedule.stages import Stage
from castiron.compiler.symbolic import Expr
from castiron.compiler.targets import weights
from castiron.compiler.targets.cpu import loops, neighbours, winograd
from castiron.compiler.targets.cpu.amx import TileProductKernel
from castiron.compiler.targets.cpu.attention import AttentionKernel
from castiron.compiler.targets.cpu.gemm import ProductKernel
from castiron.compiler.targets.cpu.task import Context, dispatch
from castiron.compiler.targets.cpu.tied import TiedTables
from castiron.compiler.targets.llvm.emit import emit_modules
from castiron.compiler.targets.llvm.link import link
from castiron.compiler.targets.llvm.objects import compile_object
from castiron.format.dtypes import DType
from castiron.format.levels import Level
from castiron.format.native import EntryPoint, Variant

_object_of = lru_cache(128)(compile_object)  # the routines recur from model to model


def _producers(runs: Sequence[Run]) -> Iterator[Tensor]:
    return (unit.producer for run in runs for stage in run.stages for unit in stage.units)


def with_refinements(levels: Sequence[Level], runs: Sequence[Run]) -> list[Level]:
    """Where there are products of bytes, each level is preceded by its form with VNNI."""
    if not any(isinstance(each, Contraction) and each.dtype is DType.int32 for each in _producers(runs)):
        return list(levels)
    return [each for level in levels for each in (level.with_vnni(), level) if each]


def compile_variant(
    level: Level,
    precision: str,
    runs: Sequence[Run],
    blobs: Blobs,
    dump: Callable[[str, Callable[[], str | bytes]], None],
) -> tuple[Variant, list[dict[str, tuple[Expr, ...]]]]:
    """The variant, and for each of its command lists, the size functions that it needs by their names."""
    ordinals: dict[str, int] = {}
    kernels: dict[str, Function] = {}

    def entry(kernel: Function) -> int:
        if kernel.text not in ordinals:
            ordinals[kernel.text] = len(kernels)
            kernels[f"{kernel.name}_{len(kernels)}"] = kernel
        return ordinals[kernel.text]

    cache, tables = KernelCache(), TiedTables(_producers(runs))

    def dispatches_of(stage: Stage, run: Run) -> list[Dispatch]:
        outline, producer = Outline(stage, run.stored), stage.units[0].producer
        tied = {table: weights.packed(blobs, product) for table, product in tables.looked_up_by(outline).items()}
        context = Context(level, precision, run.stored, outline.tensors, tied)
        packed, is_winograd = None, False
        if isinstance(producer, Contraction) and producer.rhs.constant_size is not None:
            packed = weights.packed(blobs, producer)
            # Narrow weights would grow more than twofold, and a matrix unit would wait for the transforms.
            if packed.dtype is DType.float32 and not level.has_tiles and winograd.applies(producer, run.stored):
                packed, is_winograd = weights.packed_for_winograd(blobs, producer), True
        build = partial(_dispatches, context, stage, packed, is_winograd=is_winograd)
        return build() if tied else cache.dispatches(outline, packed, build)

    lists, sizes, scratch = [], [], 0
    for run in runs:
        staged = [(stage, dispatches_of(stage, run)) for stage in run.stages]
        dispatches = [replace(each, source=stage.source) for stage, group in staged for each in group]
        scratch = max(scratch, *(each.scratch for each in dispatches), 0)
        commands, needed = command_list(run, dispatches, entry, blobs, f"{run.name}.{level.name}.sizes")
        lists.append(commands)
        work = tuple(each for stage, group in staged for each in work_of(stage, group))
        sizes.append({commands.sizes: needed, f"{commands.sizes}.work": work})
    dump(f"{level.name}.kernels.txt", lambda: "\n\n".join(f"{name}{kernel.text}" for name, kernel in kernels.items()))
    modules = emit_modules(kernels)
    dump(f"{level.name}.ll", lambda: "\n".join(modules))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        image = link(list(pool.map(lambda text: _object_of(text, level), modules)), level)
    dump(f"{level.name}.elf", lambda: image.data)
    entry_points = tuple(EntryPoint(name, image.symbols[name]) for name in kernels)
    return Variant(level.name, level.features, image.data, entry_points, scratch, tuple(lists)), sizes


def _dispatches(context: Context, stage: Stage, packed: Blob | None, *, is_winograd: bool) -> list[Dispatch]:
    unit = stage.units[0]
    producer = unit.producer
    if stage.rows is not None:
        return [dispatch(context, "rows", partial(loops.row_by_row, stage=stage))]
    if isinstance(producer, Output):
        steps = (partial(loops.phase, step=each, outputs=unit.results) for each in producer.procedure.phases)
        return [dispatch(context, "procedure", step) for step in steps]
    if is_winograd and packed is not None:
        return [dispatch(context, "winograd", lambda b: winograd.WinogradKernel(b, unit, packed).build())]
    if isinstance(producer, Contraction):
        schedule = TileProductKernel if context.level.has_tiles else ProductKernel
        return [dispatch(context, "product", lambda b: schedule(b, unit, packed).build())]
    if isinstance(producer, Attention):
        return [dispatch(context, "attention", lambda b: AttentionKernel(b, unit).build())]
    if isinstance(producer, Reduction):
        if neighbours.applies(producer, context.stored):
            return [dispatch(context, "neighbours", partial(neighbours.across_neighbours, unit=unit))]
        return [dispatch(context, "reduction", partial(loops.across_results, unit=unit))]
    return [dispatch(context, "pointwise", partial(loops.pointwise, unit=unit))]
