"""All that the VM knows of a driver, and the adapter for the CPU's."""

import mmap
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, Final, Protocol

import numpy as np

from castiron.errors import LoadError, RunError
from castiron.format.container import Container
from castiron.format.tables import Array
from castiron.format.variants import StoredCommandList, StoredVariant

TARGET_VARIABLE: Final = "CASTIRON_TARGET"
SMALLER_INPUTS: Final = "use smaller inputs, such as a smaller batch"
_VULKAN: Final = "vulkan"  # a target, and a kind of device


class DeviceTensor:
    """A row-major tensor that the host cannot address. Nothing changes it once the list that makes it has run.

    It has as much of an array's interface as the VM uses. Whatever needs its values gets a copy.
    """

    __slots__ = ("address", "dtype", "nbytes", "shape")
    address: int  # of its first byte, on the device
    dtype: np.dtype[Any]
    nbytes: int
    shape: tuple[int, ...]

    def reshape(self, shape: Sequence[int]) -> "DeviceTensor":
        raise NotImplementedError

    def item(self, index: int) -> object:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.nbytes // self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __index__(self) -> int:
        array = np.asarray(self)
        return operator.index(array.astype(np.uint8) if array.dtype == np.bool else array)


def address_of(tensor: Array | DeviceTensor) -> int:
    return tensor.address if isinstance(tensor, DeviceTensor) else int(tensor.__array_interface__["data"][0])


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


class Executable(Protocol):
    """One variant's code on its device."""

    threads: int

    def prepare(
        self,
        commands: StoredCommandList,
        constants: Array,
        tensor_count: int,
        sizes: Callable[..., tuple[int, ...]],
        on_fault: Callable[[int, int], Exception],
    ) -> Callable[..., None]:
        """A function of (*tensors, *integers). `constants` has the address of each of the module's tensors."""


class HostMemory:
    def allocate(self, shape: Sequence[int], dtype: Any) -> Array:
        try:
            return np.empty(shape, dtype)
        except (MemoryError, ValueError):
            fix = "" if min(shape, default=0) < 0 else SMALLER_INPUTS
            raise RunError(f"cannot allocate a tensor of {np.dtype(dtype)}{list(shape)}", fix=fix) from None

    def map(self, pages: Array) -> Array | None:
        return pages

    def reserve(self, size: int) -> Array:
        try:
            return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        except OSError:
            fix = "use constants='map', or raise `ulimit -l` if the process locks its memory"
            raise LoadError(f"cannot allocate {size:,} bytes for constants", fix=fix) from None

    def upload(self, buffer: Array, offset: int, staged: memoryview) -> None:
        buffer[offset : offset + len(staged)] = np.frombuffer(staged, np.uint8)

    def read_back(self, values: tuple[object, ...]) -> tuple[object, ...]:
        return values


class CpuCode:
    def __init__(self, container: Container, variant: StoredVariant, threads: int | None) -> None:
        from castiron.runtime.cpu.driver import CpuExecutable  # a module without native code needs no driver

        image = container.read(variant.segment, f"executable for {variant.target}")
        self.driver = CpuExecutable(image, variant.entry_points[:, 1].tolist(), variant.scratch, threads)
        self.threads = self.driver.threads

    def prepare(
        self,
        commands: StoredCommandList,
        constants: Array,
        tensor_count: int,
        sizes: Callable[..., tuple[int, ...]],
        on_fault: Callable[[int, int], Exception],
    ) -> Callable[..., None]:
        rows = commands.commands[:, :3]
        return self.driver.prepare(rows, commands.operands, commands.arena, constants, tensor_count, sizes, on_fault)


def open_accelerator(container: Container, device: object) -> tuple[Memory, StoredVariant | None, Executable | None]:
    """For any device but the CPU. A module without native code has no variant, and still needs the device to exist."""
    kind, colon, number = device.partition(":") if isinstance(device, str) else ("", "", "")
    if kind != _VULKAN or (colon and not number.isdecimal()):
        fix = "use 'cpu', 'vulkan', or 'vulkan:N' with a number that `castiron devices` lists"
        raise LoadError(f"there is no device {device!r}", fix=fix)
    variants = container.program.variants
    variant = next((each for each in variants if each.target == _VULKAN), None)
    if variants and variant is None:
        cause = f"the file has no code for vulkan, only for {', '.join(each.target for each in variants)}"
        raise LoadError(cause, fix="compile the model with --target vulkan, or load it with device='cpu'")

    from castiron.runtime.vulkan.driver import open_vulkan  # a run on the CPU never pays for it

    memory, executable = open_vulkan(container, variant, int(number) if colon else None)
    return memory, variant, executable


def choose_cpu_variant(variants: Sequence[StoredVariant]) -> StoredVariant:
    from castiron.runtime.cpu.driver import missing_features

    variants = [each for each in variants if each.target != _VULKAN]
    if not variants:
        fix = "load it with device='vulkan' (--device vulkan), or compile it with --target host too"
        raise LoadError("the file has code only for vulkan, and none for a CPU", fix=fix)
    fix = "compile the model on this machine with --target host, or elsewhere with this CPU's level as a --target"
    if forced := os.environ.get(TARGET_VARIABLE):
        fix = f"unset {TARGET_VARIABLE}, or set it to another of the file's variants"
        targets = [each.target for each in variants]
        if forced not in targets:
            raise LoadError(f"{TARGET_VARIABLE} asks for {forced!r}, and the file has only {targets}", fix=fix)
        variants = [variants[targets.index(forced)]]
    lacking = []
    for variant in variants:
        missing = missing_features(variant.features)
        if not missing:
            return variant
        lacking.append(f"{variant.target} needs {', '.join(missing)}")
    raise LoadError(f"this CPU cannot run the file's code: {'; '.join(lacking)}", fix=fix)
