"""A call of a small model takes less time in its kernels than in the bytecode around them.

Where that has no branch and reads no size from data, it does the same for equal shapes. So once shapes repeat, its
arithmetic and its checks are done once, and only its calls are left.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from castiron.format import bytecode
from castiron.format.bytecode import Arg
from castiron.format.opcodes import CALL, RET
from castiron.format.signatures import BUILTIN_PREFIX, BUILTINS, INT, VM
from castiron.format.tables import Array
from castiron.runtime.interpreter.steps import getter
from castiron.runtime.interpreter.values import is_tensor
from castiron.runtime.linked import LinkedModule, Shortcut

_SMALL: Final = 4096  # elements; larger tensors are worth recycling, and releasing early


def shortcut_for(module: LinkedModule, function: int, examples: Sequence[Array]) -> Shortcut | None:
    """For arguments like `examples`, with which the function has just succeeded."""
    program = module.program
    template: list[Any] = [None] * len(examples)  # each value has a place of its own
    places = dict(
        zip(
            bytecode.parameter_registers(program.functions[function].signature.parameters),
            range(len(examples)),
            strict=True,
        )
    )
    shapes = {place: each.shape for place, each in enumerate(examples)}
    calls: list[tuple[int, Callable[..., object], Callable[[list[Any]], Sequence[Any]]]] = []

    def keep(value: object) -> int:
        template.append(value)
        return len(template) - 1

    def place_of(arg: Arg) -> int:
        if arg.is_register:
            return places[arg]
        return keep(module.constants.value(arg.value) if arg.kind == bytecode.CONSTANT else arg.value)

    for op, result, args, *_ in module.code[function]:
        if op.name in ("release", "require"):
            continue
        name = program.functions[args[0].value].name if op is CALL else op.name
        is_allocation = name == BUILTIN_PREFIX + "allocate"
        given = args[(op is CALL) + is_allocation :]
        if not all(each.is_register or each.kind in (bytecode.CONSTANT, bytecode.IMMEDIATE) for each in given):
            return None
        operands = list(map(place_of, given))
        values = [template[each] for each in operands]
        if op is RET:
            return _replaying(template[len(examples) :], calls, operands[0], examples)
        if op.evaluate:
            places[result] = keep(op.evaluate(*values))
        elif op.name == "dim" and operands[0] in shapes:
            places[result] = keep(shapes[operands[0]][values[1]])
        elif is_allocation and math.prod(values[1:]) <= _SMALL:
            places[result] = keep(None)
            shapes[places[result]] = shape = tuple(values[1:])
            calls.append((places[result], np.empty, getter([keep(shape), operands[0]])))
        elif op is CALL and (program.functions[args[0].value].kind == "native" or _is_pure(name)):
            places[result] = keep(None)
            calls.append((places[result], module.callable(args[0].value), getter(operands)))
        else:
            return None
    return None


def _is_pure(name: str) -> bool:
    """Whether it is a builtin that can be called again, and gives nothing that a size could depend on."""
    return name in BUILTINS and BUILTINS[name].result != INT and VM not in BUILTINS[name].parameters


def _replaying(
    rest: list[Any], calls: Sequence[tuple[int, Any, Any]], returned: int, examples: Sequence[Array]
) -> Shortcut:
    expected = [(place, each.shape, each.dtype) for place, each in enumerate(examples)]

    def replay(args: Sequence[Any]) -> Any:
        for place, shape, dtype in expected:
            value = args[place]
            if not (is_tensor(value) and value.shape == shape and value.dtype == dtype):
                return None
        frame = [*args, *rest]
        try:
            for place, function, operands in calls:
                frame[place] = function(*operands(frame))
        except Exception:
            return None  # the interpreter fails in the same way, and says where
        return frame[returned]

    return replay
