"""Integer expressions for sizes and indices: polynomials over symbols and a few other operations.

The form is canonical, so `==` tells whether two expressions are *known* to be equal. Conditions are expressions
that come to 0 or 1. Division rounds down, the remainder takes the divisor's sign, and both give 0 for a divisor of 0,
unless it cancels: n // n is 1, since nothing indexes an empty axis. Nothing wraps here. A model's own arithmetic
does, so kernels/arithmetic.py keeps it as an expression only where that makes no difference.
"""

from castiron.compiler.symbolic.derived import (
    all_of,
    any_of,
    ceildiv,
    clamp,
    less,
    step_range,
    unequal,
    within,
    without_remainders,
)
from castiron.compiler.symbolic.expressions import (
    INT64_MAX,
    INT64_MIN,
    ONE,
    ZERO,
    Atom,
    Expr,
    Monomial,
    Operation,
    Size,
    Symbol,
    at_least,
    equal,
    expr,
    is_nonnegative,
    maximum,
    minimum,
    product,
    select,
    symbol,
    total,
)
from castiron.compiler.symbolic.magnitudes import LONGEST_AXIS, operands_in, stays_in_64_bits
from castiron.compiler.symbolic.memory import forget, remembered

__all__ = [
    "INT64_MAX",
    "INT64_MIN",
    "LONGEST_AXIS",
    "ONE",
    "ZERO",
    "Atom",
    "Expr",
    "Monomial",
    "Operation",
    "Size",
    "Symbol",
    "all_of",
    "any_of",
    "at_least",
    "ceildiv",
    "clamp",
    "equal",
    "expr",
    "forget",
    "is_nonnegative",
    "less",
    "maximum",
    "minimum",
    "operands_in",
    "product",
    "remembered",
    "select",
    "stays_in_64_bits",
    "step_range",
    "symbol",
    "total",
    "unequal",
    "within",
    "without_remainders",
]
