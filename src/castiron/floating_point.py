"""Shields our own arithmetic from a thread's floating-point mode.

A library that was built with -ffast-math sets flush-to-zero when it is loaded, and some change the rounding.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import Final

_LIBC: Final = ctypes.PyDLL(None) if sys.platform == "linux" else None  # the compiler runs on other systems too
_FE_DFL_ENV: Final = ctypes.c_void_p(-1)  # in glibc and in musl
_Environment: Final = ctypes.c_uint64 * 4  # room for a fenv_t


@contextlib.contextmanager
def default_float_mode() -> Iterator[None]:
    """Rounds to nearest and keeps subnormal numbers, in this thread and in those that it starts."""
    if _LIBC is None:
        yield
        return
    callers = _Environment()
    _LIBC.fegetenv(callers)
    try:
        _LIBC.fesetenv(_FE_DFL_ENV)
        yield
    finally:
        _LIBC.fesetenv(callers)
