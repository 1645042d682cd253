"""Who may read a file, and how a file that is made from it is kept to the same people."""

import contextlib
import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Final, NamedTuple

_ACL: Final = "system.posix_acl_access"
_ACL_HEADER_BYTES: Final = 4
_ACL_ENTRY: Final = struct.Struct("<HHI")  # tag, permissions, user or group


class Readers(NamedTuple):
    """Everyone, one group, or nobody beside the owner. A set that a mode cannot express is rounded down."""

    is_everyone: bool = False
    group: int | None = None

    def __and__(self, other: "Readers") -> "Readers":
        if self.is_everyone or other.is_everyone:
            return other if self.is_everyone else self
        return self if self == other else OWNER


EVERYONE: Final = Readers(is_everyone=True)
OWNER: Final = Readers()


def readers_of(sources: Iterable[Path], folder: Path) -> Readers:
    """Those who can read all the sources, and so may read what is made from them in `folder`.

    A folder above a source counts too, unless it is also above the new file and guards that in the same way.
    """
    readers, folder = EVERYONE, Path(os.path.realpath(folder))
    shared = {folder, *folder.parents}
    for source in sources:
        real = Path(os.path.realpath(source))
        readers &= _granted(real, os.R_OK)
        for above in set(real.parents) - shared:
            readers &= _granted(above, os.X_OK)
    return readers


def set_permissions(descriptor: int, mode: int, readers: Readers) -> None:
    """Gives a file as much of `mode` as `readers` allows. On the way it is never open to more people."""
    if not readers.is_everyone:
        os.fchmod(descriptor, mode & stat.S_IRWXU)
        # With an access control list, the group's bits would also let in each user that it names.
        if readers.group is None or _acl_permissions(descriptor):
            return
        if os.fstat(descriptor).st_gid != readers.group:
            mode &= ~stat.S_IWGRP  # which was meant for another group
            try:
                os.fchown(descriptor, -1, readers.group)
            except OSError:  # this user is not in that group
                return
        mode &= ~stat.S_IRWXO
    os.fchmod(descriptor, mode)


def change_readers(path: Path, mode: int, readers: Readers) -> None:
    """For a file that exists. One that belongs to another user, or to a read-only image, stays as it is."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        set_permissions(file.fileno(), mode, readers)


def default_mode(unused_path: Path) -> int:
    """What a new file gets there. Python cannot read the umask without changing it for every thread."""
    unused_path.touch(exist_ok=False)
    try:
        return stat.S_IMODE(unused_path.stat().st_mode)
    finally:
        unused_path.unlink()


def _granted(path: Path, permission: int) -> Readers:
    try:
        status = path.stat()
    except OSError:
        return OWNER
    if not all(each & permission for each in [status.st_mode >> 3, *_acl_permissions(path)[:-1]]):
        return OWNER
    return EVERYONE if status.st_mode & permission else Readers(group=status.st_gid)


def _acl_permissions(file: Path | int) -> list[int]:
    """Of each entry in its access control list, if it has one. The last is for others, as in the mode."""
    with contextlib.suppress(OSError):
        return [each for _, each, _ in _ACL_ENTRY.iter_unpack(os.getxattr(file, _ACL)[_ACL_HEADER_BYTES:])]
    return []
