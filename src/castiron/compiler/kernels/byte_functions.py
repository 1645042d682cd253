"""Finds the results that depend on one byte each, such as an activation between two quantizations.

Such a function has 256 values, which are computed at compile time, by the operators' own lowerings.
"""

from collections.abc import Callable
from typing import Final

import numpy as np

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.kernels import constants, views
from castiron.compiler.kernels.fusion import KernelBuilder, ancestry
from castiron.compiler.kernels.indexing import Index, any_index
from castiron.compiler.kernels.quantized import Flipped
from castiron.compiler.kernels.tensor import Constant, Pointwise, Tensor
from castiron.compiler.kernels.trace import Trace
from castiron.compiler.symbolic import Symbol
from castiron.format.dtypes import DType

_BYTES: Final = (DType.uint8, DType.int8)
_CODES: Final = np.arange(256, dtype=np.uint8)
_LONGEST_CHAIN: Final = 40  # tensors that are searched, which bounds the time for each quantization


class _LookedUp(Pointwise):
    """A later search may go on through it, as from both factors of x * sigmoid(x) to x."""


def simplified(x: Pointwise) -> Tensor:
    """A tensor of uint8 as the bytes that it comes from, or as a table of them, if it has no other input."""
    if x.constant_size is not None:
        return x
    function = _function(x, lambda tensor: False) or _function(x, lambda tensor: isinstance(tensor, _LookedUp))
    if function is None:
        return x
    argument, values = function
    if np.array_equal(values, _CODES) and argument.dtype is x.dtype:
        return argument
    if np.array_equal(values, _CODES ^ 128) and argument.dtype is not x.dtype:
        return Flipped(argument)
    table = Constant.of(values, x.dtype)
    return _LookedUp(x.dtype, x.shape, lambda b, index: b.look_up(table, b.convert(argument.load(b, index), x.dtype)))


def _function(x: Pointwise, passes: Callable[[Tensor], bool]) -> tuple[Tensor, Array] | None:
    """Its argument in x's shape, and its values by that one's bits. The search stops at bytes, unless `passes`."""
    chain: set[Tensor] = set()

    def follows(tensor: Tensor) -> bool:
        is_between = isinstance(tensor, Pointwise) and tensor.constant_size is None and len(chain) < _LONGEST_CHAIN
        if is_between and (tensor is x or tensor.dtype not in _BYTES or passes(tensor)):
            chain.add(tensor)
        return tensor in chain

    leaves = [each for each in ancestry([x], follows) if each not in chain and each.constant_size is None]
    if len(leaves) != 1 or (source := leaves[0]).dtype not in _BYTES:
        return None
    trace, index = Trace(chain.__contains__), any_index(x.shape)
    result = trace.computed(x.element(trace, index))
    reads = [read for read in trace.reads if read.tensor is source]
    if len(reads) != 1 or reads[0].masked or reads[0].nested or trace.is_indirect(reads[0]):
        return None
    (read,) = reads
    del trace.reads[read]
    if trace.sizes_used(result):
        return None

    def element(b: KernelBuilder, code: Index) -> Value:
        with b.given({source: b.convert(b.integer(code[0]), source.dtype)}, through=chain):
            return x.element(b, (symbolic.ZERO,) * x.rank)

    def place(at: Index) -> Index:
        replacements = {i.atom: new for i, new in zip(index, at, strict=True) if isinstance(i.atom, Symbol)}
        return tuple(i.substitute(replacements) for i in read.index)

    table = Pointwise(x.dtype, _CODES.shape, element)
    if table.constant_size is None:
        return None
    is_in_place = (read.index, source.shape) == (index, x.shape)
    return source if is_in_place else views.view(source, x.shape, place), constants.evaluate(table)
