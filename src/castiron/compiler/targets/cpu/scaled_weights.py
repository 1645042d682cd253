"""Float weights as 16-bit integers, with a scale for each column's block of the depth.

Each block is scaled to a Euclidean norm, and so is each of the left operand's. The two norms multiply to under 2^31,
so by the Cauchy-Schwarz inequality no sum of their products can overflow an int32.

A shared scale loses small values beside large ones. So each depth index's weights are first divided by a power of two
near their size, its equaliser, and the left operand is multiplied by that. A value's size then says what it adds.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from castiron.compiler.host.plan import Blob
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.kernels import constants
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.schedule.commands import Blobs
from castiron.compiler.targets import weights
from castiron.compiler.targets.panels import PANEL
from castiron.format.dtypes import DType

# Weights get the larger norm, since their errors are the same for every row, and so add up through a model.
LEFT_NORM: Final = 32700  # rounding a block adds at most 8 to either
_NORM: Final = 65500
_LARGEST_CODE: Final = 32766
LONGEST_BLOCK: Final = 256  # the error grows with its root, and is then about half of TF32's
LEAST_SCALE: Final = 2.0**-126  # its reciprocal is still finite
GRAIN: Final = 4  # a block is padded to a multiple of this, the depth of two steps

_RANGE: Final = 2.0**-50, 2.0**50  # of the largest weight, so that no scale overflows or underflows
_LOST: Final = 2.0**-12  # of a column's typical weight: what is below this gets a code of 0 or 1
_LARGEST_OUTLIER: Final = 256  # times its column's typical weight, since it makes the whole block's codes coarser
_NORMAL_SQUARES: Final = 2.19  # the mean square of a normal distribution, over its typical value's
_FLOAT16_BLOCK: Final = 64
_LONGEST_NORMAL_BLOCK: Final = 512  # of normal weights, which would have three quarters of TF32's error
_MOST_LOST: Final = 1 / 16  # of all weights
_MOST_ZEROS: Final = 2.0**-14  # of all weights; training in 16 bits leaves up to half as many by chance
_CHUNK: Final = 1 << 18  # weights that are looked at together
_MOST_KEPT: Final = 1 << 23  # weights that are transposed and transformed just once for both looks


@dataclass(frozen=True, eq=False)
class ScaledWeights(Blob):
    """For each batch, in 32-bit words: the equalisers, and then each panel's blocks.

    A block is its columns' scales, and then steps in which two neighbours along the depth share their column's word.
    """

    blocks: tuple[int, ...]  # the depth of each, before padding
    longest_block: int  # that they were cut for

    @property
    def panels_start(self) -> int:
        return _equaliser_words(self.blocks)

    @property
    def panel_words(self) -> int:
        return panel_words(self.blocks)


def padded(depth: int) -> int:
    return -(-depth // GRAIN) * GRAIN


def panel_words(blocks: Sequence[int]) -> int:
    return sum(1 + padded(size) // 2 for size in blocks) * PANEL


def _equaliser_words(blocks: Sequence[int]) -> int:
    """Whole cache lines, with room for a vector that starts at the last equaliser."""
    return (sum(blocks) // PANEL + 2) * PANEL


def longest_block(blobs: Blobs, product: Contraction) -> int:
    """TF32 keeps 16-bit weights exact, so we must nearly do so too.

    With a power of two as their scale, only the smallest lose bits. Those of float16 need short blocks for that.
    """
    return _FLOAT16_BLOCK if weights.packed(blobs, product).dtype is DType.float16 else LONGEST_BLOCK


def packed(
    blobs: Blobs, product: Contraction, blocks: Sequence[int], transform: Callable[[Array], Array] = np.asarray
) -> ScaledWeights | None:
    """None for weights that shared scales would spoil. `transform` may change the depth, as Winograd's does."""
    batch, columns, depth = math.prod(map(int, product.batch)), int(product.columns), sum(blocks)
    start, stride, panels = _equaliser_words(blocks), panel_words(blocks), -(-columns // PANEL)
    width = max(_CHUNK // (batch * depth * PANEL), 1) * PANEL

    def make() -> ScaledWeights | None:
        values = constants.evaluate(product.rhs)
        kept = list(chunks(values)) if batch * depth * columns <= _MOST_KEPT else None
        equalisers = _equalisers(lambda: (part for _, part in kept or chunks(values)), max(blocks))
        if equalisers is None:
            return None
        shape = (batch, start + panels * stride)
        source, longest = weights.source_of(product), longest_block(blobs, product)
        return ScaledWeights(DType.int32, shape, lambda: produce(equalisers), source, tuple(blocks), longest)

    def chunks(values: Array) -> Iterator[tuple[int, Array]]:
        for first in range(0, columns, width):
            part = np.ascontiguousarray(transform(values[..., first : first + width]), np.float32)
            yield first, part.reshape(batch, depth, -1)

    def produce(equalisers: Array) -> Array:
        words = np.zeros((batch, start + panels * stride), np.int32)
        words[:, :depth] = equalisers.view(np.int32)
        divisors = np.where(equalisers > 0, equalisers, np.float32(1))[..., None]
        for first, part in chunks(constants.evaluate(product.rhs)):
            whole = np.zeros((batch, depth, -(-part.shape[-1] // PANEL) * PANEL), np.float32)
            np.divide(part, divisors, out=whole[..., : part.shape[-1]])
            own = _in_panels(whole, blocks, is_narrow=weights.packed(blobs, product).dtype is not DType.float32)
            words[:, start + first // PANEL * stride :][:, : own.shape[1]] = own
        return words

    return blobs.in_layout(product.rhs, ("scaled", len(product.batch), tuple(blocks), transform), make)


def _equalisers(parts: Callable[[], Iterable[Array]], block: int) -> Array | None:
    """[batch, depth], at most 1. `parts` gives the columns, a few at a time.

    A depth index's size is the square of the mean root of its weights. A plain mean would follow a few huge ones, such
    as those through which a transformer's largest activations go, and those activations would then swamp their blocks.
    """
    roots, largest = np.zeros(()), np.float32(0)
    for part in parts():
        sizes = np.abs(part)
        roots, largest = roots + np.sqrt(sizes).sum(axis=2), np.maximum(largest, sizes.max())
    if not _RANGE[0] <= largest <= _RANGE[1]:
        return None
    is_live = roots > 0
    rows = np.maximum(np.square(roots / roots.max()), _RANGE[0]).astype(np.float32)
    live_rows, excess, squares, live, kept, nonzero = is_live.sum(axis=1), np.ones_like(rows), 0.0, 0, 0, 0
    for part in parts():
        sizes = np.abs(part) / rows[..., None]
        typical = np.square(np.sqrt(sizes).sum(axis=1) / np.maximum(live_rows, 1)[:, None]).astype(np.float32)
        sizes /= np.where(typical > 0, typical, np.float32(1))[:, None]
        excess = np.maximum(excess, sizes.max(axis=2) / _LARGEST_OUTLIER)
        squares += float(np.square(np.minimum(sizes, _LARGEST_OUTLIER)).sum())
        live, kept = live + int((typical > 0).sum(axis=1) @ live_rows), kept + int(np.count_nonzero(sizes >= _LOST))
        nonzero += int(np.count_nonzero(part))
    # A weight of zero is there to keep an input out, and a large input would get in through the scale that it shares.
    if live - kept > _MOST_LOST * live or live - nonzero > _MOST_ZEROS * live:
        return None
    # A block's norm sets the step of its codes, so heavy tails coarsen the typical weight as a longer block would.
    if block * squares > _LONGEST_NORMAL_BLOCK * _NORMAL_SQUARES * live:
        return None
    rows *= excess
    return np.where(is_live, np.ldexp(np.float32(1), np.frexp(rows / rows.max())[1] - 1), np.float32(0))


def _in_panels(values: Array, blocks: Sequence[int], *, is_narrow: bool) -> Array:
    """From [batch, depth, whole panels of columns] to [batch, words]."""
    batch, pieces = len(values), []
    for start, size in zip(itertools.accumulate(blocks, initial=0), blocks, strict=False):
        block = values[:, start : start + size]
        norms = np.sqrt(np.square(block, dtype=np.float64).sum(axis=1))
        least = np.maximum(np.abs(block).max(axis=1) / np.float32(_LARGEST_CODE), np.float32(LEAST_SCALE))
        scales = np.maximum(norms / _NORM, least).astype(np.float32)
        if is_narrow:
            scales = np.ldexp(np.float32(1), np.frexp(scales)[1])
        codes = np.zeros((batch, padded(size), block.shape[-1]), np.int32)
        codes[:, :size] = np.rint(block / scales[:, None])
        pieces += [scales[:, None].view(np.int32), codes[:, 0::2] & 0xFFFF | codes[:, 1::2] << 16]
    lines = np.concatenate(pieces, axis=1)
    return lines.reshape(batch, lines.shape[1], -1, PANEL).transpose(0, 2, 1, 3).reshape(batch, -1)
