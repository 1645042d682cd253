"""The rules for NaN and for hidden rows that every target's attention follows, as it keeps a running peak and total."""

import math

from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.attention import Attention
from castiron.compiler.symbolic import less


def greater(peak: Value, score: Value) -> Value:
    """A NaN is passed over here, and reaches the total through its weight instead."""
    return peak.builder.select(score > peak, score, peak)


def shift_for(peak: Value) -> Value:
    """What is taken from each score. While a mask has hidden every key, taking the peak would make a NaN."""
    return peak.builder.select(peak.eq(-math.inf), 0, peak)


def has_lost_weights(total: Value) -> Value:
    """Whether a guarded row's weights all become zero. They must still let the values' own NaNs through."""
    return total.ne(total)


def divisor(attention: Attention, total: Value) -> Value:
    """A row without keys gives zeros. So does a hidden one if it is guarded, and otherwise it gives NaN."""
    b = total.builder
    return b.select(total > 0 if attention.is_guarded else less(0, attention.keys.shape[-2]), total, 1)
