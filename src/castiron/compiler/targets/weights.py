"""Packs a product's constant operand into panels."""

import itertools
import math
from collections.abc import Callable
from typing import Final

import numpy as np

from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.kernels import constants
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.fusion import ancestry
from castiron.compiler.schedule.commands import Blobs
from castiron.compiler.targets.panels import PANEL, Packing
from castiron.format.dtypes import DType

_CHUNK: Final = 1 << 18
_SMALLEST_NARROWED: Final = 1 << 14  # elements: fewer stay in cache, where widening them is the larger cost


def packed(blobs: Blobs, product: Contraction) -> Blob:
    """[batch, panel, depth, PANEL], with zeros after the last column, in the narrowest type that loses nothing.

    Bytes are [batch, panel, depth / 4, PANEL, 4], with zeros after the depth too.
    """
    rhs, depth = product.rhs, math.prod(map(int, product.depth))

    def make() -> Blob:
        if rhs.dtype is DType.int8:
            return in_panels(product, depth, Packing.int8)
        narrows = depth % 2 == 0 and int(rhs.size) >= _SMALLEST_NARROWED
        return in_panels(product, depth, _narrowest(constants.evaluate(rhs)) if narrows else Packing.float32)

    return blobs.in_layout(rhs, ("panels", len(product.batch)), make)


def in_panels(
    product: Contraction, depth: int, packing: Packing, transform: Callable[[Array], Array] = np.asarray
) -> Blob:
    batch, panels = math.prod(map(int, product.batch)), -(-int(product.columns) // PANEL)
    shape = (batch, panels, *((-(-depth // 4), PANEL, 4) if packing is Packing.int8 else (depth, PANEL)))

    def produce() -> Array:
        values, result = constants.evaluate(product.rhs), np.zeros(shape, DType[packing.name].numpy)
        for panel in range(panels):
            part = transform(values[..., panel * PANEL : (panel + 1) * PANEL])
            _pack(part.reshape(batch, depth, part.shape[-1]), packing, result[:, panel])
        return result

    return Blob(DType[packing.name], shape, produce, source_of(product))


def source_of(product: Contraction) -> str:
    """The largest initializer that its weights come from."""
    return max(ancestry([product.rhs]), key=lambda tensor: (not tensor.reads, tensor.constant_size)).source


def _narrowest(values: Array) -> Packing:
    def survive(narrowed: Callable[[Array], Array]) -> bool:
        """Bits are compared, since a processor may be set to take subnormal numbers for zero."""
        rest = np.nditer(values, ["external_loop", "buffered"], buffersize=_CHUNK)
        parts = itertools.chain([values.flat[:PANEL]], rest)  # the first few settle it for most weights
        bits = (np.asarray(part, np.float32).view(np.uint32) for part in parts)
        with np.errstate(all="ignore"):
            return all(np.array_equal(narrowed(each), each) for each in bits)

    if survive(lambda bits: bits & 0xFFFF0000):
        return Packing.bfloat16
    if survive(lambda bits: bits.view(np.float32).astype(np.float16).astype(np.float32).view(np.uint32)):
        return Packing.float16
    return Packing.float32


def _pack(part: Array, packing: Packing, panel: Array) -> None:
    batch, depth, width = part.shape
    if packing is Packing.int8:
        for byte in range(4):
            panel[:, : len(range(byte, depth, 4)), :width, byte] = part[:, byte::4]
    elif packing is Packing.bfloat16:
        bits = part.astype(np.float32, copy=False).view(np.uint32)
        words = panel.view(np.uint32).reshape(batch, depth // 2, PANEL)
        words[..., :width] = bits[:, 0::2] >> 16 | bits[:, 1::2]
    else:
        panel[..., :width] = part
