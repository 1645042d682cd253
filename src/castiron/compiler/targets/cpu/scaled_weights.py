"""Float weights as 16-bit integers, with a scale for each column's block of the depth.

A block is scaled so that its Euclidean norm stays under the root of 2^31. The left operand's blocks are too, so by the
Cauchy-Schwarz inequality no sum of their products can overflow an int32.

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

LARGEST_NORM: Final = 46300  # rounding 384 values adds under 10 to it, and the limit is 46340
LARGEST_CODE: Final = 32766
LEAST_SCALE: Final = 2.0**-126  # its reciprocal is still finite
GRAIN: Final = 4  # a block is padded to a multiple of this, the depth of two steps

_RANGE: Final = 2.0**-50, 2.0**50  # of the largest weight, so that no scale overflows or underflows
_LOST: Final = 2.0**-12  # of a column's typical weight: what is below this gets a code of 0 or 1
_MOST_LOST: Final = 1 / 16  # of all weights
_CHUNK: Final = 1 << 18  # weights that are looked at together


@dataclass(frozen=True, eq=False)
class ScaledWeights(Blob):
    """For each batch, in 32-bit words: the equalisers, and then each panel's blocks.

    A block is its columns' scales, and then steps in which two neighbours along the depth share their column's word.
    """

    blocks: tuple[int, ...]  # the depth of each, before padding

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


def packed(
    blobs: Blobs, product: Contraction, blocks: Sequence[int], transform: Callable[[Array], Array] = np.asarray
) -> ScaledWeights | None:
    """None for weights that shared scales would spoil. `transform` may change the depth, as Winograd's does."""
    batch, columns, depth = math.prod(map(int, product.batch)), int(product.columns), sum(blocks)
    start, stride, panels = _equaliser_words(blocks), panel_words(blocks), -(-columns // PANEL)
    width = max(_CHUNK // (batch * depth * PANEL), 1) * PANEL

    def make() -> ScaledWeights | None:
        values = constants.evaluate(product.rhs)
        equalisers = _equalisers(lambda: (part for _, part in chunks(values)))
        if equalisers is None:
            return None
        shape = (batch, start + panels * stride)
        return ScaledWeights(DType.int32, shape, lambda: produce(equalisers), weights.source_of(product), (*blocks,))

    def chunks(values: Array) -> Iterator[tuple[int, Array]]:
        for first in range(0, columns, width):
            part = np.ascontiguousarray(transform(values[..., first : first + width]), np.float32)
            yield first, part.reshape(batch, depth, -1)

    def produce(equalisers: Array) -> Array:
        words = np.zeros((batch, start + panels * stride), np.int32)
        words[:, :depth] = equalisers.view(np.int32)
        divisors = np.where(equalisers > 0, equalisers, np.float32(1))[..., None]
        for first, part in chunks(constants.evaluate(product.rhs)):
            own = _in_panels(np.pad(part / divisors, ((0, 0), (0, 0), (0, -part.shape[-1] % PANEL))), blocks)
            words[:, start + first // PANEL * stride :][:, : own.shape[1]] = own
        return words

    return blobs.in_layout(product.rhs, ("scaled", len(product.batch), tuple(blocks), transform), make)


def _equalisers(parts: Callable[[], Iterable[Array]]) -> Array | None:
    """[batch, depth], at most 1. `parts` gives the columns, a few at a time.

    Each column has its own scale, so it gets an equal say, however large its weights are. That takes the columns' sizes
    with the rows' taken out, and the reverse, so each is estimated from the other in turn.
    """
    rows = np.float32(0)
    largest = np.float32(0)
    for part in parts():
        sizes = np.abs(part)
        rows, largest = np.maximum(rows, sizes.max(axis=2)), np.maximum(largest, sizes.max())
    if not _RANGE[0] <= largest <= _RANGE[1]:
        return None
    is_live = rows > 0
    for _ in range(2):
        squares, lost, live = np.float64(0), 0, 0
        divisors = np.where(is_live, rows, np.float32(1))[..., None]
        for part in parts():
            sizes = np.abs(part / divisors)
            tops = sizes.max(axis=1, keepdims=True)
            sizes = np.square(sizes / np.where(tops > 0, tops, np.float32(1)))
            typical = sizes.mean(axis=1, keepdims=True)
            sizes /= np.where(tops > 0, typical, np.float32(1))
            squares = squares + sizes.sum(axis=2, dtype=np.float64)
            counts = (tops > 0).sum(axis=(1, 2))
            live += int((counts * is_live.sum(axis=1)).sum())
            lost += int((counts * is_live.sum(axis=1)).sum()) - int(np.count_nonzero(sizes >= _LOST**2))
        rows = (rows * np.sqrt(squares / np.maximum(squares.max(), 1))).astype(np.float32)
    # A weight of zero is there to keep an input out, and a large input would get in through the scale that it shares.
    if lost > _MOST_LOST * live:
        return None
    exponents = np.frexp(rows / rows.max())[1] - 1
    return np.where(is_live, np.ldexp(np.float32(1), np.maximum(exponents, -60)), np.float32(0))


def _in_panels(values: Array, blocks: Sequence[int]) -> Array:
    """From [batch, depth, whole panels of columns] to [batch, words]."""
    batch, pieces = len(values), []
    for start, size in zip(itertools.accumulate(blocks, initial=0), blocks, strict=False):
        block = values[:, start : start + size]
        norms = np.sqrt(np.square(block, dtype=np.float64).sum(axis=1))
        least = np.maximum(np.abs(block).max(axis=1) / np.float32(LARGEST_CODE), np.float32(LEAST_SCALE))
        scales = np.maximum(norms / LARGEST_NORM, least).astype(np.float32)
        codes = np.zeros((batch, padded(size), block.shape[-1]), np.int32)
        codes[:, :size] = np.rint(block / scales[:, None])
        pieces += [scales[:, None].view(np.int32), codes[:, 0::2] & 0xFFFF | codes[:, 1::2] << 16]
    lines = np.concatenate(pieces, axis=1)
    return lines.reshape(batch, lines.shape[1], -1, PANEL).transpose(0, 2, 1, 3).reshape(batch, -1)
