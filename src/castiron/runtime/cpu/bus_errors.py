"""Lets a process outlive the truncation of a file that it has mapped. bus_error.ll is the signal's handler."""

import ctypes
import mmap
import struct
import weakref
from typing import Final

import numpy as np

from castiron.format.runner import HOST_PLACEHOLDER
from castiron.runtime.cpu import system

_SIGBUS: Final = 7
_ACTION: Final = struct.Struct("Q128xi12x")  # struct sigaction, of which we set the handler and the flags
_FLAGS: Final = 0x4 | 0x0800_0000  # SA_SIGINFO, and SA_ONSTACK, which Go's runtime demands of every handler
_SERVICES: Final = ("mmap", "sigaction", "raise")

_Range: Final = ctypes.c_uint64 * 3  # the next range, start, size
_host: Final = (ctypes.c_uint64 * (1 + len(_SERVICES) + _ACTION.size // 8))()
# The handler may walk these at any moment, so a range is emptied and used again, and never freed.
_chain: Final[list[ctypes.Array[ctypes.c_uint64]]] = [_host]
_empty: Final[list[ctypes.Array[ctypes.c_uint64]]] = []


def zero_when_unreadable(mapping: mmap.mmap) -> None:
    """Once a page of the file cannot be read, the whole mapping holds zeros."""
    try:
        entry = _empty.pop()
    except IndexError:
        entry = _Range()
        # The list's order decides each entry's place, so this needs no lock, which a fork could leave held.
        _chain.append(entry)
        place = _chain.index(entry)
        _chain[place - 1][0] = ctypes.addressof(entry)
        if place == 1:
            _install_handler()
    entry[1], entry[2] = np.frombuffer(mapping, np.uint8).ctypes.data, len(mapping)
    weakref.finalize(mapping, _release, entry).atexit = False


def _release(entry: "ctypes.Array[ctypes.c_uint64]") -> None:
    entry[2] = 0
    _empty.append(entry)


def _install_handler() -> None:
    image, offset = system.shipped_image("bus_error")
    code = system.map_code(image.replace(HOST_PLACEHOLDER, struct.pack("Q", ctypes.addressof(_host))))
    system.keep_forever((code, _chain))
    _host[1 : 1 + len(_SERVICES)] = [*system.addresses_of(*_SERVICES)]
    earlier = ctypes.byref(_host, 8 * (1 + len(_SERVICES)))
    system.libc().sigaction(_SIGBUS, _ACTION.pack(code.address + offset, _FLAGS), earlier)
