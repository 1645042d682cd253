"""All that the interpreter knows of a driver."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Final, Protocol

from castiron.format.tables import Array
from castiron.format.variants import StoredCommandList
from castiron.runtime.device.tensor import DeviceTensor

REMEMBERED_SHAPES: Final = (
    16  # for each list: a service's usual batch sizes fit, and a decoder's endless lengths do not pile up
)
SMALLER_INPUTS: Final = "use smaller inputs, such as a smaller batch"


class Memory(Protocol):
    """Where constant buffers and tensors live."""

    def allocate(self, shape: Sequence[int], dtype: Any) -> Array | DeviceTensor: ...

    def map(self, pages: Array) -> Array | DeviceTensor | None:
        """A buffer that is these bytes of the mapped file, or None if they cannot be used in place."""

    def reserve(self, size: int) -> Array | DeviceTensor:
        """A buffer to upload into."""

    def upload(self, buffer: Any, offset: int, staged: memoryview) -> None:
        """May return before the bytes are there. Whatever is submitted later finds them."""

    def read_back(self, values: tuple[object, ...]) -> tuple[object, ...]:
        """A call's outputs as numpy arrays."""


class BoundList(SimpleNamespace):
    """A command list, with what it needs of its module."""

    stored: StoredCommandList
    constants: Array  # the address of each of the module's tensors
    tensor_count: int
    sizes: Callable[..., tuple[int, ...]]
    on_fault: Callable[[int, int], Exception]  # of a command's index and its status


class Executable(Protocol):
    """One variant's code on its device."""

    threads: int

    def prepare(self, bound: BoundList) -> Callable[..., None]:
        """A function of (*tensors, *integers)."""
