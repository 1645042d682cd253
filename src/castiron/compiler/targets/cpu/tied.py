"""Reads a table from a product's panels where they hold its transpose, as language models' embeddings often are."""

from collections.abc import Iterable
from functools import cache
from typing import Final

import numpy as np

from castiron.compiler.kernels import constants
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.schedule.kernel_cache import StageKey
from castiron.compiler.targets.panels import F32

_SMALLEST: Final = 1 << 16  # elements; a row is slower to read from panels, so the saving must be worth it
_ROWS_COMPARED: Final = 256


class TiedTables:
    def __init__(self, products: Iterable[Contraction]) -> None:
        self._products = [each for each in products if each.dtype is F32 and each.rhs.constant_size is not None]
        self._product_of = cache(self._find_product)

    def looked_up_by(self, key: StageKey) -> dict[Tensor, Contraction]:
        tables = (read.tensor for read in key.reads if key.is_indirect(read))
        return {table: product for table in tables if (product := self._product_of(table))}

    def _find_product(self, table: Tensor) -> Contraction | None:
        if table.constant_size is None or table.rank != 2 or int(table.size) < _SMALLEST:
            return None
        alike = (
            each for each in self._products if (each.rhs.dtype, each.rhs.shape) == (table.dtype, table.shape[::-1])
        )
        return next((each for each in alike if _is_transpose(table, each.rhs)), None)


def _is_transpose(table: Tensor, matrix: Tensor) -> bool:
    """Bit for bit."""
    left, right = (constants.evaluate(each).view(f"u{table.dtype.itemsize}") for each in (table, matrix))
    blocks = (slice(row, row + _ROWS_COMPARED) for row in range(0, len(left), _ROWS_COMPARED))
    return all(np.array_equal(left[rows], right.T[rows]) for rows in blocks)
