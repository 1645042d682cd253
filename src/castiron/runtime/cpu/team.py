"""The process's one team of threads, and the runner that leads it. The runner starts workers as it needs them."""

import ctypes
import struct
from collections.abc import Callable

from castiron.format.runner import TEAM_BYTES
from castiron.runtime.cpu import system


class Team:
    def __init__(self) -> None:
        image, entry = system.shipped_image("runner")
        self._code = system.map_code(image)
        self._state = system.Pages(TEAM_BYTES)
        self._services = system.runner_services()
        address, integer = ctypes.c_void_p, ctypes.c_int64
        signature = ctypes.CFUNCTYPE(integer, address, address, address, ctypes.py_object, address, integer, address)
        self.run: Callable[..., int] = signature(self._code.address + entry)
        self.address = self._state.address
        self._introduce_host()

    def renew(self) -> None:
        """A forked child has none of the workers, nor the caller that may have been leading them."""
        ctypes.memset(self.address, 0, TEAM_BYTES)
        self._introduce_host()

    def _introduce_host(self) -> None:
        struct.pack_into(f"{len(self._services)}Q", self._state.memory, 0, *self._services)


_teams: list[Team] = []


def process_team() -> Team:
    """Takes no lock, which a fork could leave held. If two threads both make a team, the second is never used."""
    if not _teams:
        team = Team()
        system.keep_forever(team)
        system.after_fork(team.renew)
        _teams.append(team)
    return _teams[0]
