"""Builds the list runner and the other code that the runtime ships. After a change here or to a .ll file, run

python -m castiron.compiler.targets.cpu.runner src/castiron/runtime/cpu
"""

import dataclasses
import hashlib
import itertools
import string
import sys
from pathlib import Path
from typing import Final

from castiron.compiler.targets.llvm.link import link
from castiron.compiler.targets.llvm.objects import compile_object
from castiron.format import runner
from castiron.format.levels import LEVELS

BASELINES: Final = {
    "x86_64": dataclasses.replace(LEVELS["x86-64-v2"], name="x86-64", features=("x86_64",), llvm_cpu="x86-64"),
    "aarch64": LEVELS["aarch64"],
}

IMAGES: Final = ("runner", "checksum", "bus_error")
"""Each is built from the .ll file of its name, and entered at the function of its name."""

_INSTRUCTIONS: Final = {
    "x86_64": {
        "pause": "call void @llvm.x86.sse2.pause()",
        "enter_default_mode": """
            %callers.mode = alloca i32
            call void @llvm.x86.sse.stmxcsr(ptr %callers.mode)
            %default.mode = alloca i32
            store i32 u0x1F80, ptr %default.mode ; every exception is masked, and no other bit is set
            call void @llvm.x86.sse.ldmxcsr(ptr %default.mode)""",
        "restore_callers_mode": "call void @llvm.x86.sse.ldmxcsr(ptr %callers.mode)",
    },
    "aarch64": {
        "pause": "call void @llvm.aarch64.isb(i32 15)",  # `yield` takes no time at all on most cores
        "enter_default_mode": """
            %callers.fpcr = call i64 @llvm.aarch64.get.fpcr()
            call void @llvm.aarch64.set.fpcr(i64 0)""",
        "restore_callers_mode": "call void @llvm.aarch64.set.fpcr(i64 %callers.fpcr)",
    },
}

_SETTINGS: Final = {
    "max_threads": runner.MAX_THREADS,
    "value_count": 1 + runner.MAX_OPERANDS,
    "host_placeholder": runner.HOST_PLACEHOLDER.decode(),
    "status_shift": runner.STATUS_SHIFT,
    "slice_nanoseconds": 50_000_000,  # between returns to Python, which handles signals
    "eager_rounds": 256,  # 5 to 20 microseconds, which covers most waits between commands
    "spin_nanoseconds": 1_000_000,  # covers Python's work between two steps of a decoder
}


def _source(name: str, architecture: str) -> str:
    template = string.Template(Path(__file__).with_name(f"{name}.ll").read_text(encoding="utf-8"))
    return template.substitute(_SETTINGS, **_INSTRUCTIONS[architecture])


def source_digest(name: str, architecture: str) -> str:
    """An image holds this, so that a test can tell whether it is current with any version of LLVM."""
    return hashlib.sha256(_source(name, architecture).encode()).hexdigest()


def build_image(name: str, architecture: str) -> bytes:
    level, digest = BASELINES[architecture], source_digest(name, architecture)
    source = f'{_source(name, architecture)}\n@stamp = constant [{len(digest)} x i8] c"{digest}"\n'
    return link([compile_object(source, level)], level, entry=name).data


if __name__ == "__main__":
    for image, machine in itertools.product(IMAGES, BASELINES):
        Path(sys.argv[1], f"{image}-{machine}.elf").write_bytes(build_image(image, machine))
