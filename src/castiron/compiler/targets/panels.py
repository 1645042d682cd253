"""The layouts in which products read their right operand."""

import enum
from dataclasses import dataclass
from typing import Final

from castiron.compiler.kernel_ir import formats
from castiron.compiler.kernel_ir.builder import Builder
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.symbolic import Size
from castiron.format.dtypes import DType

F32: Final = DType.float32
PANEL: Final = 16
"""Columns. A panel holds them for one step of the depth after another."""


class Packing(enum.Enum):
    """How a panel's values are stored. Offsets into panels always count 32-bit words."""

    float32 = "a word for each value"
    float16 = "in order"
    bfloat16 = "two steps share each column's word"
    int8 = "a step is four values, which share their column's word"

    @property
    def words(self) -> int:
        """For each unit of depth."""
        return PANEL * DType[self.name].itemsize // 4

    @property
    def step(self) -> int:
        """The depth that one multiplication covers."""
        return 4 if self is Packing.int8 else 1

    @property
    def is_narrow(self) -> bool:
        """Whether its values are widened before they are multiplied."""
        return self in (Packing.float16, Packing.bfloat16)

    @property
    def word(self) -> DType:
        """The type of the sums, and of pointers to panels."""
        return DType.int32 if self is Packing.int8 else F32


@dataclass(frozen=True)
class Right:
    panels: Value
    stride: Size
    packing: Packing = Packing.float32


def widened_steps(b: Builder, packing: Packing, panels: Value, offset: Size) -> tuple[Value, Value]:
    """Two steps of a narrow panel, as float32."""
    stored = b.load_vector(panels, offset, PANEL)
    if packing is Packing.bfloat16:
        words = b.bitcast(stored, DType.uint32)
        return b.bitcast(words << 16, F32), b.bitcast(words & 0xFFFF0000, F32)
    halves = b.bitcast(stored, DType.uint16)
    low, high = (formats.decode(b, b.shuffle(halves, halves, range(i, i + PANEL)), DType.float16) for i in (0, PANEL))
    return low, high
