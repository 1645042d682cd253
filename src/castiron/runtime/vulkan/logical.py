"""An open device: its one queue, the timeline that orders it, and the lifetime of its objects."""

import os
import threading
import weakref
from collections import Counter
from typing import Any, Final

from castiron.errors import RunError
from castiron.runtime.vulkan.api import NULL, check, ffi, lib, pointer, vk
from castiron.runtime.vulkan.physical import FORKED, FORKED_FIX, FeatureChain, PhysicalDevice

_WAIT_SLICE: Final = 50_000_000  # nanoseconds; Python handles signals in between
_SPECIAL_FUNCTIONS: Final = {"DeviceMemory": ("vkAllocateMemory", "vkFreeMemory")}


class LogicalDevice:
    """Submissions run in order, and each is known by its timepoint: the value that it gives the timeline."""

    def __init__(self, physical: PhysicalDevice) -> None:
        self.physical = physical
        self.lost = False
        self.live = Counter[str]()  # objects by kind
        self._process = os.getpid()
        self._turn = threading.RLock()  # a finalizer may need it in a thread that holds it
        self._timepoint = 0
        self.handle = _create_device(physical)
        self._timeline = ffi.new("VkSemaphore *")
        weakref.finalize(self, _destroy_device, self._process, self.handle, self._timeline).atexit = False

        queue = ffi.new("VkQueue *")
        lib.vkGetDeviceQueue(self.handle, physical.queue_family, 0, queue)
        self._queue = queue[0]
        info = vk.VkSemaphoreCreateInfo(pNext=vk.VkSemaphoreTypeCreateInfo(semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE))
        self.check(lib.vkCreateSemaphore(self.handle, pointer(info), NULL, self._timeline), "making its timeline")
        self._signal = ffi.new("uint64_t *")
        self._commands = ffi.new("VkCommandBuffer *")
        self._submission = vk.VkSubmitInfo(
            pNext=vk.VkTimelineSemaphoreSubmitInfo(signalSemaphoreValueCount=1, pSignalSemaphoreValues=self._signal),
            commandBufferCount=1,
            pCommandBuffers=self._commands,
            signalSemaphoreCount=1,
            pSignalSemaphores=self._timeline,
        )

    def require_usable(self) -> None:
        """Comes before any lock is taken, since a fork may have stranded it."""
        if os.getpid() != self._process:
            raise RunError(FORKED, fix=FORKED_FIX)
        if self.lost:
            check(vk.VK_ERROR_DEVICE_LOST, "running earlier work")

    def check(self, result: int, doing: str) -> None:
        if result == vk.VK_ERROR_DEVICE_LOST:
            self.lost = True
        check(result, doing)

    def submit(self, command_buffer: Any) -> int:
        with self._turn:
            self._timepoint += 1  # first, so that an interrupt can leave a gap but never repeat a value
            self._signal[0], self._commands[0] = self._timepoint, command_buffer
            self.check(lib.vkQueueSubmit(self._queue, 1, pointer(self._submission), NULL), "taking work")
            return self._timepoint

    def wait(self, timepoint: int) -> None:
        value = ffi.new("uint64_t *", timepoint)
        fields = (vk.VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, NULL, 0, 1, self._timeline, value)
        info = ffi.new("VkSemaphoreWaitInfo *", fields)
        while (result := lib.vkWaitSemaphores(self.handle, info, _WAIT_SLICE)) == vk.VK_TIMEOUT:
            pass
        self.check(result, "running the model")

    def adopt(self, kind: str) -> None:
        with self._turn:
            self.live[kind] += 1

    def destroy(self, objects: list[tuple[str, Any]]) -> None:
        """The last first, and only once the queue is idle, since submitted work may still use them."""
        if not objects or os.getpid() != self._process:
            return
        with self._turn:
            lib.vkQueueWaitIdle(self._queue)
            while objects:
                kind, handle = objects.pop()
                getattr(lib, _functions(kind)[1])(self.handle, handle, NULL)
                self.live[kind] -= 1


class Objects:
    """Vulkan objects that are destroyed together: on leaving a `with` block, or once nothing refers to this."""

    def __init__(self, logical: LogicalDevice) -> None:
        self._logical = logical
        self._objects: list[tuple[str, Any]] = []
        self._kept: list[object] = []
        weakref.finalize(self, _destroy_objects, logical, self._objects, self._kept).atexit = False

    def keep(self, value: object) -> None:
        """Keeps it alive until the objects are gone."""
        self._kept.append(value)

    def create(self, kind: str, info: Any, doing: str) -> Any:
        """`kind` is the name of the handle's type, without Vk."""
        handle = ffi.new(f"Vk{kind} *")
        create = getattr(lib, _functions(kind)[0])
        self._logical.check(create(self._logical.handle, pointer(info), NULL, handle), doing)
        return self.adopt(kind, handle[0])

    def adopt(self, kind: str, handle: Any) -> Any:
        self._objects.append((kind, handle))
        self._logical.adopt(kind)
        return handle

    def __enter__(self) -> "Objects":
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def destroy(self) -> None:
        self._logical.destroy(self._objects)


def _destroy_objects(logical: LogicalDevice, objects: list[tuple[str, Any]], kept: list[object]) -> None:
    logical.destroy(objects)
    kept.clear()


def _functions(kind: str) -> tuple[str, str]:
    return _SPECIAL_FUNCTIONS.get(kind, (f"vkCreate{kind}", f"vkDestroy{kind}"))


def _create_device(physical: PhysicalDevice) -> Any:
    features = FeatureChain(physical.extensions)
    features.enable(physical.features)
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=physical.queue_family, queueCount=1, pQueuePriorities=[1.0])
    info = vk.VkDeviceCreateInfo(
        pNext=features.head, pQueueCreateInfos=[queue], ppEnabledExtensionNames=sorted(physical.extensions)
    )
    handle = ffi.new("VkDevice *")
    check(lib.vkCreateDevice(physical.handle, pointer(info), NULL, handle), f"opening {physical}")
    return handle[0]


def _destroy_device(process: int, handle: Any, timeline: Any) -> None:
    if os.getpid() == process:
        lib.vkDeviceWaitIdle(handle)
        lib.vkDestroySemaphore(handle, timeline[0], NULL)
        lib.vkDestroyDevice(handle, NULL)
