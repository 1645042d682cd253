"""Elementary functions of float32 and float64 values, built from the IR's exact operations.

Kernels therefore need no math library. Each function is accurate to a few ulp whether or not the target fuses `fma`,
and treats NaN, infinities and signed zeros as C does.
"""

from castiron.compiler.kernel_ir.mathematics.exponentials import (
    cosh,
    erf,
    exp,
    exp_nonpositive,
    expm1,
    one_plus_erf,
    sigmoid,
    sinh,
    tanh,
)
from castiron.compiler.kernel_ir.mathematics.floats import copysign, remainder, sqrt
from castiron.compiler.kernel_ir.mathematics.logarithms import acosh, asinh, atanh, log, log1p, power
from castiron.compiler.kernel_ir.mathematics.trigonometry import acos, asin, atan, cos, sin, tan

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "copysign",
    "cos",
    "cosh",
    "erf",
    "exp",
    "exp_nonpositive",
    "expm1",
    "log",
    "log1p",
    "one_plus_erf",
    "power",
    "remainder",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
]
