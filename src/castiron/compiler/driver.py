"""The way from ONNX models to a module."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import onnx_ir as ir

from castiron.compiler.bytecode.assemble import assemble
from castiron.compiler.bytecode.module import Module
from castiron.compiler.frontend.growing_state import GrowingWalker
from castiron.compiler.graph.scope import Scope
from castiron.compiler.graph.signature import Dimension, Dimensions, input_port
from castiron.compiler.host.plan import Export, SizeFunction, Slot
from castiron.compiler.ops.registry import Lowering
from castiron.compiler.schedule.commands import THREADS, Blobs
from castiron.compiler.schedule.runs import Schedule
from castiron.compiler.symbolic import INT64_MAX
from castiron.compiler.targets.cpu import target as cpu
from castiron.compiler.targets.vulkan import target as vulkan
from castiron.format import spirv
from castiron.format.levels import Level

_VULKAN_BUFFER_SIZE: Final = 2**30  # what every device can allocate at once


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `castiron.compile`, once they have been checked."""

    levels: Sequence[Level]
    has_vulkan: bool
    precision: str
    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[Dimension]]
    state: Mapping[str, str]
    custom_ops: Collection[str]  # those of the host, and those in `lowerings`
    lowerings: dict[str, Lowering]  # for the user's SPIR-V kernels
    optimize: bool
    strip: bool


def compile_models(
    models: Mapping[str, ir.Model],
    settings: Settings,
    dump: Callable[[str, Callable[[], str | bytes]], None],
    report: Callable[[str], None],
) -> Module:
    """`dump` gets each intermediate form's file name and a function that gives it, and `report` each step's name."""
    # Only the CPU grows a state in place.
    growing = settings.state if settings.optimize and not settings.has_vulkan else {}
    exports, schedules = [], []
    for name, model in models.items():
        walker = GrowingWalker(Scope(), settings.custom_ops, growing)
        walker.lowerings = settings.lowerings
        exports.append(_lower(name, model, walker, settings.dims, settings.shapes))
        schedules.append(Schedule(name, walker.scope, fuse=settings.optimize))
    runs = [run for schedule in schedules for run in schedule.runs]

    blobs, compiled = Blobs(), []
    for level in cpu.with_refinements(settings.levels, runs):
        report(f"generating code for {level.name}")
        compiled.append(cpu.compile_variant(level, settings.precision, runs, blobs, dump))
    if settings.has_vulkan:
        report(f"generating code for {spirv.TARGET}")
        compiled.append(vulkan.compile_variant(runs, blobs, dump, strip=settings.strip))
    # One bytecode call serves every variant, so it passes the sizes that any of them needs.
    integers, size_functions = {}, []
    for position, run in enumerate(runs):
        functions = {name: results for _, sizes in compiled for name, results in sizes[position].items()}
        symbols = {each for results in functions.values() for size in results for each in size.symbols}
        integers[run] = sorted(symbols - {THREADS}, key=lambda each: each.key)
        size_functions += [SizeFunction(name, (THREADS, *integers[run]), sizes) for name, sizes in functions.items()]
    for schedule in schedules:
        schedule.insert_launches(integers.__getitem__, blobs.plain)

    report("packing the weights")
    variants = [variant for variant, _ in compiled]
    module = assemble(
        exports,
        variants,
        size_functions,
        list(blobs.ordinals),
        state=settings.state,
        optimize=settings.optimize,
        strip=settings.strip,
        buffer_size=_VULKAN_BUFFER_SIZE if settings.has_vulkan else INT64_MAX,
    )
    dump("bytecode.txt", module.as_text)
    return module


def _lower(
    name: str,
    model: ir.Model,
    walker: GrowingWalker,
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[Dimension]],
) -> Export:
    graph, scope, dimensions = model.graph, walker.scope, Dimensions(walker.scope)
    # Before IR version 4, every initializer had to be listed as an input.
    inputs = [value for value in graph.inputs if value.const_value is None or model.ir_version >= 4]
    ports = tuple(input_port(value, dims, shapes) for value in inputs)
    slots = tuple(Slot(port.name) for port in ports)
    given = dict(zip(inputs, map(dimensions.bind, ports, slots), strict=True))
    results = walker.lower_graph(graph, [], outer=ChainMap(given), opsets=model.opset_imports)
    scope.root.results = tuple(map(walker.result_slot, graph.outputs, results))
    output_ports = tuple(map(dimensions.output_port, graph.outputs, results))
    return Export(name, ports, slots, output_ports, scope.root, dict(model.metadata_props))
