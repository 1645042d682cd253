"""Turns the plans of a model's exports into a module, through the public builder."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Final

import numpy as np

from castiron.compiler.bytecode.builder import ExecBuilder
from castiron.compiler.bytecode.module import Module
from castiron.compiler.bytecode.packing import BufferLimits
from castiron.compiler.bytecode.producing import produced
from castiron.compiler.bytecode.scalars import ScalarEmitter
from castiron.compiler.bytecode.selection import TYPED_BUILTINS
from castiron.compiler.host import plan
from castiron.compiler.host.state_pairs import carried_values, with_known_state
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.symbolic import Expr
from castiron.errors import CompileError
from castiron.format.bytecode import Arg
from castiron.format.native import ALIGNMENT, Operand, Space, Variant
from castiron.format.opcodes import INT64_MAX
from castiron.format.program import Port, parameter_types
from castiron.format.signatures import BUILTIN_PREFIX, BUILTINS, INT, TENSOR, VM

_GROWS: Final = (BUILTIN_PREFIX + "grow", BUILTIN_PREFIX + "regrow")
_RETURN_NEW_MEMORY: Final = (*_GROWS, *(BUILTIN_PREFIX + name for name in ("sequence_concat", "stack", "zip_maps")))


def assemble(
    exports: Sequence[plan.Export],
    variants: Iterable[Variant],
    sizes: Sequence[plan.SizeFunction],
    blobs: Sequence[plan.Blob],
    *,
    state: Mapping[str, str],
    optimize: bool,
    strip: bool,
    buffer_size: int = INT64_MAX,
) -> Module:
    """In `variants`, the ordinal of an operand in Space.CONSTANT indexes `blobs`. They are asked for last of all.

    No constant buffer has more than `buffer_size` bytes, unless one constant alone needs more.
    """
    if not exports:
        raise CompileError("there is no model to compile", fix="give at least one")
    carried = carried_values(exports, state)
    exports = with_known_state(exports, carried)
    builder = ExecBuilder()

    def pooled(blob: plan.Blob, array: Array) -> Arg:
        nonlocal buffer_size
        buffer_size = max(buffer_size, array.nbytes + -array.nbytes % ALIGNMENT)
        assert (array.dtype, array.shape) == (blob.dtype.numpy, blob.shape), f"{blob.source} is not as declared"
        return builder.convert_constant(array, "device", source=blob.source)

    constant = functools.cache(lambda blob: pooled(blob, blob.produce()))
    inputs = [port for export in exports for port in export.inputs if port.name in carried.values()]
    initial = {port.name: constant(port.default) for port in reversed(inputs) if port.default}
    variables = {
        name: builder.declare_global(name, initial.get(name)) for name in dict.fromkeys(p.name for p in inputs)
    }
    _refuse_clashes(exports, {each.name for each in sizes})
    for export in exports:
        _ExportEmitter(builder, export, constant, variables).emit(carried)
    for function in sizes:
        _emit_sizes(builder, function)
    with contextlib.closing(produced(blobs)) as arrays:
        ordinals = [pooled(blob, next(arrays)).value for blob in blobs]
    for variant in variants:
        _refuse_clashes(exports, {each.function for each in variant.command_lists})
        builder.add_variant(_with_pooled_constants(variant, ordinals.__getitem__))
    return builder.get(optimize=optimize, strip=strip, limits=BufferLimits(max_allocation=buffer_size))


def _refuse_clashes(exports: Sequence[plan.Export], internal: set[str]) -> None:
    for export in exports:
        if export.name in internal:
            raise CompileError(f"the compiler needs the name {export.name!r} for itself", fix="rename that export")


def _emit_sizes(builder: ExecBuilder, function: plan.SizeFunction) -> None:
    count = len(function.parameters)
    with builder.function(function.name, count, param_types=[INT] * count, export=False):
        scalars = ScalarEmitter(builder, count)
        for index, symbol in enumerate(function.parameters):
            scalars.bind(symbol, builder.r(index))
        builder.emit_ret(scalars.builtin("make_shape", *map(scalars.emit, function.results)))


def _with_pooled_constants(variant: Variant, pooled: Callable[[int], int]) -> Variant:
    def operand(each: Operand) -> Operand:
        return replace(each, ordinal=pooled(each.ordinal)) if each.space == Space.CONSTANT else each

    lists = [
        replace(each, commands=tuple(replace(c, operands=tuple(map(operand, c.operands))) for c in each.commands))
        for each in variant.command_lists
    ]
    return replace(variant, command_lists=tuple(lists))


def _growing_slots(block: plan.Block) -> Iterator[object]:
    """Those that may hold the start of a longer buffer, which making it a tensor would copy."""
    for step in block.steps:
        if isinstance(step, plan.Call) and step.function in _GROWS:
            yield from (step.arguments[0], *step.results)
        elif isinstance(step, plan.If):
            inner = {*_growing_slots(step.then), *_growing_slots(step.otherwise)}
            yield from inner
            for result, *sources in zip(step.results, step.then.results, step.otherwise.results, strict=True):
                if not inner.isdisjoint(sources):
                    yield result


class _ExportEmitter:
    def __init__(
        self,
        builder: ExecBuilder,
        export: plan.Export,
        constant: Callable[[plan.Blob], Arg],
        variables: Mapping[str, Arg],
    ) -> None:
        self._builder = builder
        self._export = export
        self._constant = constant
        self._variables = variables
        self._scalars = ScalarEmitter(builder, len(export.inputs))
        self._slots: dict[plan.Slot, Arg] = {}
        # For a tensor that is certainly this call's own or its state's: the memory that it may be, or be a view of.
        self._memory: dict[plan.Slot, frozenset[plan.Slot]] = {}
        self._growing = set(_growing_slots(export.body))

    def emit(self, carried: Mapping[str, str]) -> None:
        builder, export, builtin = self._builder, self._export, self._scalars.builtin
        inputs = tuple(self._input_port(port) for port in export.inputs)
        names = [port.name for port in inputs if port.state < 0]
        with builder.function(export.name, len(names), names, param_types=parameter_types(inputs)):
            registers = map(builder.r, range(len(names)))
            for port, slot in zip(inputs, export.parameters, strict=True):
                if port.state < 0:
                    self._slots[slot] = next(registers)
                else:
                    value = builtin("load_global", self._variables[port.name])
                    is_tensor = not port.containers and slot not in self._growing
                    self._slots[slot] = builtin("to_tensor", value) if is_tensor else value
                    if not port.containers:
                        self._memory[slot] = frozenset((slot,))
            if export.strings:
                encoded = [each.encode() for each in export.strings.numbers]
                text = np.frombuffer(b"".join(encoded), np.uint8)
                ends = np.cumsum(list(map(len, encoded)), dtype=np.int64)
                self._slots[export.strings.slot] = builtin("string_table", text, ends)
            self._steps(export.body)
            results = list(zip(export.outputs, self._owned_results(carried), strict=True))
            for output, value in results:
                if output.name in carried:
                    builder.emit_call(BUILTIN_PREFIX + "store_global", [self._variables[carried[output.name]], value])
            builder.emit_ret(builtin("make_tuple", *(value for output, value in results if output.name not in carried)))
        outputs = [Port(p.name, p.dtype, p.shape, p.containers) for p in export.outputs if p.name not in carried]
        builder.reflect(export.name, inputs, outputs, export.metadata)

    def _input_port(self, port: plan.Port) -> Port:
        initializer = self._constant(port.default).value if port.default else -1
        state = self._variables[port.name].value if port.name in self._variables else -1
        return Port(port.name, port.dtype, port.shape, port.containers, initializer, state)

    def _owned_results(self, carried: Mapping[str, str]) -> list[Arg]:
        """Results that share memory with nothing else, except that a state's value may stay what it was."""
        export, taken, results = self._export, set[plan.Slot](), []
        parameters = {port.name: slot for port, slot in zip(export.inputs, export.parameters, strict=True)}
        for output, slot in zip(export.outputs, export.body.results, strict=True):
            others = (each for name, each in parameters.items() if name != carried.get(output.name))
            is_usable = slot in self._memory and (output.name in carried or slot not in self._growing)
            if is_usable and self._memory[slot].isdisjoint((*taken, *others)):
                taken |= self._memory[slot]
                results.append(self._slots[slot])
            else:
                results.append(self._scalars.builtin("clone", self._slots[slot]))
        return results

    def _steps(self, block: plan.Block) -> None:
        for step in block.steps:
            self._step(step)

    def _step(self, step: plan.Step) -> None:
        builder, scalars, slots = self._builder, self._scalars, self._slots
        match step:
            case plan.Allocate(result) if result in slots:
                pass  # kernels add to a buffer that a builtin gave
            case plan.Allocate(result, dtype, shape):
                with builder.location(result.name):
                    slots[result] = scalars.builtin("allocate", builder.vm_state(), dtype, *map(scalars.emit, shape))
                self._memory[result] = frozenset((result,))
            case plan.LoadConstant(result, blob):
                slots[result] = self._constant(blob)
            case plan.BindShape(tensor, symbols):
                query = "size_of" if tensor in self._growing else "dim"
                for axis, symbol in enumerate(symbols):
                    if symbol is not None:
                        scalars.bind(symbol, scalars.builtin(query, slots[tensor], axis))
            case plan.BindValues(tensor, symbols):
                for index, symbol in enumerate(symbols):
                    scalars.bind(symbol, scalars.builtin("element", slots[tensor], index))
            case plan.Require(condition, where, cause, values):
                with builder.location(where):
                    args = [scalars.emit(condition), cause, *map(scalars.emit, values)]
                    builder.emit_call(BUILTIN_PREFIX + "require", args)
            case plan.Launch(function, tensors, integers):
                builder.declare_function(
                    function, "native", param_types=[TENSOR] * len(tensors) + [INT] * len(integers)
                )
                builder.emit_call(function, [*(slots[each] for each in tensors), *map(scalars.emit, integers)])
            case plan.Call():
                self._call(step)
            case plan.If():
                self._if(step)
            case plan.Loop():
                self._loop(step)

    def _call(self, step: plan.Call) -> None:
        builder, scalars = self._builder, self._scalars
        args = [
            self._slots[each] if isinstance(each, plan.Slot) else scalars.emit(each) if isinstance(each, Expr) else each
            for each in step.arguments
        ]
        if step.function in BUILTINS and BUILTINS[step.function].parameters[:1] == (VM,):
            args.insert(0, builder.vm_state())
        values = [scalars.fresh()]
        if step.function in BUILTINS or step.function in TYPED_BUILTINS:
            builder.emit_call(step.function, args, values[0])
        else:
            builder.declare_function(step.function, "import")
            # Copies go both ways: the host may change what it is given, and may reuse what it returns.
            given = [scalars.builtin("clone", each) if isinstance(each, Arg) else each for each in args]
            if step.keywords:
                given.append(scalars.builtin("make_keywords", *(each for pair in step.keywords for each in pair)))
            builder.emit_call(step.function, given, values[0])
            results = scalars.builtin("expect_results", values[0], len(step.results), step.function)
            values = [
                scalars.builtin("clone", scalars.builtin("tuple_getitem", results, index))
                for index in range(len(step.results))
            ]
        for result, value in zip(step.results, values, strict=True):
            if not isinstance(result, plan.Slot):
                scalars.bind(result, value)
                continue
            self._slots[result] = value
            if step.function in _RETURN_NEW_MEMORY:
                self._memory[result] = frozenset((result,))
            elif step.function == BUILTIN_PREFIX + "reshape":
                self._share_memory(result, step.arguments[:1])

    def _share_memory(self, slot: plan.Slot, sources: Sequence[object]) -> None:
        known = [self._memory[each] for each in sources if isinstance(each, plan.Slot) and each in self._memory]
        if len(known) == len(sources):
            self._memory[slot] = frozenset().union(*known)

    def _if(self, step: plan.If) -> None:
        builder = self._builder
        results = [self._scalars.fresh() for _ in step.results]
        to_otherwise = self._jump_forward(self._scalars.emit(step.condition))
        self._branch(step.then, step.results, results)
        to_end = self._jump_forward()
        builder.patch_jump(to_otherwise)
        self._branch(step.otherwise, step.results, results)
        builder.patch_jump(to_end)
        self._slots.update(zip(step.results, results, strict=True))
        for result, *sources in zip(step.results, step.then.results, step.otherwise.results, strict=True):
            owned = (each for each in sources if each in self._memory or result not in self._growing)
            self._share_memory(result, list(owned))

    def _branch(self, block: plan.Block, slots: Sequence[plan.Slot], results: Sequence[Arg]) -> None:
        with self._scalars.scope():
            self._steps(block)
            values = [self._slots[each] for each in block.results]
            for position, (slot, source) in enumerate(zip(slots, block.results, strict=True)):
                # A copy after the branches would also copy the cache that the other branch grows.
                if slot in self._growing and source not in self._memory:
                    values[position] = self._scalars.builtin("clone", values[position])
            self._assign(results, values)

    def _loop(self, step: plan.Loop) -> None:
        builder, scalars = self._builder, self._scalars
        trips = None if step.trips is None else scalars.emit(step.trips)
        counter, proceed, *carried = (scalars.fresh() for _ in range(2 + len(step.carried)))
        first = [builder.imm(0), scalars.emit(step.start), *(self._slots[each] for each in step.initial)]
        self._assign([counter, proceed, *carried], first)
        top = builder.position
        exits = [self._jump_forward(proceed)]
        if trips is not None:
            exits.append(self._jump_forward(scalars.builtin("less", counter, trips)))
        with scalars.scope():
            scalars.bind(step.counter, counter)
            self._slots.update(zip(step.carried, carried, strict=True))
            self._steps(step.body)
            following = [scalars.builtin("add", counter, 1), scalars.emit(step.proceed)]
            following += [self._slots[each] for each in step.body.results]
            # Through temporaries, since the body may hand its values on in another order.
            self._assign([counter, proceed, *carried], [scalars.builtin("copy", each) for each in following])
        builder.emit_goto(top - builder.position)
        for position in exits:
            builder.patch_jump(position)
        self._slots.update(zip(step.results, carried, strict=True))

    def _jump_forward(self, unless: Arg | None = None) -> int:
        """The position of a jump whose target is still to be patched."""
        if unless is None:
            self._builder.emit_goto(1)
        else:
            self._builder.emit_if(unless, 1)
        return self._builder.position - 1

    def _assign(self, registers: Sequence[Arg], values: Sequence[Arg]) -> None:
        for register, value in zip(registers, values, strict=True):
            self._builder.emit_call(BUILTIN_PREFIX + "copy", [value], register)
