"""What a target supplies, and the way from runs to a variant, which all targets share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.ir import Function
from castiron.compiler.kernels.attention import Attention
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.procedure import Output
from castiron.compiler.kernels.tensor import Reduction, Tensor
from castiron.compiler.schedule.commands import Blobs, Dispatch, command_list
from castiron.compiler.schedule.cost_estimates import work_of
from castiron.compiler.schedule.kernel_cache import KernelCache, StageKey
from castiron.compiler.schedule.schedule import Run, Stage
from castiron.compiler.symbolic import INT64_MAX, Expr
from castiron.compiler.targets.stage_builder import Job
from castiron.format.native import Variant

Dump: TypeAlias = Callable[[str, Callable[[], str | bytes]], None]
"""Takes a file's name, and a function that gives its content if it is wanted."""

SizeFunctions: TypeAlias = dict[str, tuple[Expr, ...]]


class Target(ABC):
    name: str
    grows_state_in_place = False
    has_profile = False  # whether its runtime times each command, and so wants to know each one's work
    largest_buffer = INT64_MAX  # bytes of constants

    def variants(self, runs: Sequence[Run]) -> Sequence["Target"]:
        """Itself as it serves these runs, after any refinement that would run them faster."""
        return [self]

    @abstractmethod
    def layouts(self, stage: Stage, key: StageKey, run: Run, blobs: Blobs) -> Mapping[Tensor, Blob]:
        """The constants that a stage reads in a layout of the target's own, such as a product's weights."""

    @abstractmethod
    def rows(self, job: Job) -> list[Dispatch]: ...

    @abstractmethod
    def procedure(self, job: Job, output: Output) -> list[Dispatch]: ...

    @abstractmethod
    def gemm(self, job: Job, product: Contraction) -> list[Dispatch]: ...

    @abstractmethod
    def attention(self, job: Job) -> list[Dispatch]: ...

    @abstractmethod
    def reduction(self, job: Job, reduction: Reduction) -> list[Dispatch]: ...

    @abstractmethod
    def pointwise(self, job: Job) -> list[Dispatch]: ...

    @abstractmethod
    def link(self, dispatches: Sequence[Dispatch], dump: Dump) -> tuple[Variant, Callable[[Function], int]]:
        """The variant without its command lists, and what gives the ordinal of a kernel's entry point."""


def compile_variant(
    target: Target, runs: Sequence[Run], blobs: Blobs, dump: Dump, check: Callable[[Function], None]
) -> tuple[Variant, list[SizeFunctions]]:
    """The variant, and for each run, the size functions that its command list needs. `check` sees every kernel."""
    cache = KernelCache()

    def dispatches_of(stage: Stage, run: Run) -> list[Dispatch]:
        key = StageKey(stage, run.stored)
        job = Job(stage, run.stored, key.tensors, target.layouts(stage, key, run, blobs))
        built = cache.dispatches(key, job.layouts, partial(_build, target, job, check))
        return [replace(each, source=stage.source) for each in built]

    staged = {run: [dispatches_of(stage, run) for stage in run.stages] for run in runs}
    dispatches = {run: [each for group in groups for each in group] for run, groups in staged.items()}
    variant, entry = target.link([each for run in runs for each in dispatches[run]], dump)
    lists, sizes, memory = [], [], []
    for run in runs:
        commands, needed, arena = command_list(run, dispatches[run], entry, blobs, f"{run.name}.{target.name}.sizes")
        lists.append(commands)
        memory.append((run.name, arena))
        sizes.append({commands.sizes: needed})
        if target.has_profile:
            work = map(work_of, run.stages, staged[run])
            sizes[-1][f"{commands.sizes}.work"] = tuple(each for stage in work for each in stage)
    dump(f"{target.name}.memory.txt", lambda: "".join(f"run {name}\n{arena}\n" for name, arena in memory))
    return replace(variant, command_lists=tuple(lists)), sizes


def _build(target: Target, job: Job, check: Callable[[Function], None]) -> list[Dispatch]:
    match job.unit.producer:
        case _ if job.stage.rows is not None:
            built = target.rows(job)
        case Output() as output:
            built = target.procedure(job, output)
        case Contraction() as product:
            built = target.gemm(job, product)
        case Attention():
            built = target.attention(job)
        case Reduction() as reduction:
            built = target.reduction(job, reduction)
        case _:
            built = target.pointwise(job)
    for each in built:
        check(each.kernel)
    return [each for each in built if each.tasks != 0]
