"""Remembers which files were found whole, so that the next load need not read their weights.

The record is one file with a fixed number of slots. A slot that is missing, torn or taken costs only another check.
"""

import contextlib
import os
import zlib
from typing import Final

from castiron.filesystem.cache_folder import cache_folder

_SLOTS: Final = 1024  # few of a machine's models meet in one, and the record stays within 256 KiB
_SLOT_BYTES: Final = 256


class CheckedFile:
    """One version of one file, until the machine restarts: a crash can lose blocks that had not reached the disk."""

    def __init__(self, status: os.stat_result, fingerprint: int) -> None:
        self._path = os.path.join(cache_folder(), "checked")
        self._file = b"%d %d" % (status.st_dev, status.st_ino)
        self._version = b"%d %d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, fingerprint)
        self._offset = zlib.crc32(self._file) % _SLOTS * _SLOT_BYTES

    def is_remembered(self) -> bool:
        with contextlib.suppress(OSError), open(self._path, "rb", buffering=0) as record:
            return os.pread(record.fileno(), _SLOT_BYTES, self._offset) == self._slot()
        return False

    def remember(self) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as record:
                os.pwrite(record.fileno(), self._slot(), self._offset)

    def _slot(self) -> bytes:
        with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as boot:
            return b" ".join([self._file, self._version, boot.read()]).ljust(_SLOT_BYTES)
