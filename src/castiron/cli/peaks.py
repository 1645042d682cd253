"""The most that this machine's cores can multiply and read, measured with two small kernels."""

from collections.abc import Callable
from typing import Final, NamedTuple

import numpy as np

from castiron.cli.timing import time_calls
from castiron.format.levels import Level
from castiron.runtime.cpu.driver import CpuExecutable

_CHAINS: Final = 12  # independent sums: more than any core has in flight, and few enough for 16 registers
_STREAMS: Final = 4  # a core reads faster from several places at once
_MULTIPLY_STEPS: Final = 1 << 19
_READ_BYTES: Final = 512 << 20  # far beyond the caches
_TASKS_PER_THREAD: Final = 8
_TRIES: Final = 5


class Peaks(NamedTuple):
    flops: float  # float32 operations in a second, without matrix units
    bytes_per_second: float  # read from main memory


def measure_peaks(level: Level, threads: int) -> Peaks | None:
    """None in an installation without the compiler."""
    try:
        from castiron.compiler.targets.llvm.link import link
        from castiron.compiler.targets.llvm.objects import compile_object
    except ModuleNotFoundError:
        return None
    tasks, vector_bytes = threads * _TASKS_PER_THREAD, 4 * level.lanes
    read_steps = _READ_BYTES // (tasks * _STREAMS * vector_bytes)
    multiply = _kernel("multiply", level.lanes, _CHAINS, _MULTIPLY_STEPS, _multiply_step)
    read = _kernel("read", level.lanes, _STREAMS, read_steps, _read_step)
    image = link([compile_object(multiply + read, level)], level)
    executable = CpuExecutable(image.data, [image.symbols["multiply"], image.symbols["read"]], vector_bytes, threads)
    memory = np.ones(_READ_BYTES // 4, np.float32)
    return Peaks(
        tasks * _MULTIPLY_STEPS * _CHAINS * 2 * level.lanes / _fastest(executable, 0, tasks, memory),
        tasks * read_steps * _STREAMS * vector_bytes / _fastest(executable, 1, tasks, memory),
    )


def _multiply_step(vector: str, chain: int, steps: int) -> str:
    return f"""
  %product{chain} = fmul contract {vector} %sum{chain}, splat (float 0.5)
  %next{chain} = fadd contract {vector} %product{chain}, splat (float 1.0)"""


def _read_step(vector: str, chain: int, steps: int) -> str:
    return f"""
  %first{chain} = mul i64 %task, {_STREAMS * steps}
  %own{chain} = getelementptr {vector}, ptr %memory, i64 %first{chain}
  %stream{chain} = getelementptr {vector}, ptr %own{chain}, i64 {chain * steps}
  %at{chain} = getelementptr {vector}, ptr %stream{chain}, i64 %step
  %ahead{chain} = getelementptr i8, ptr %at{chain}, i64 1024
  call void @llvm.prefetch.p0(ptr %ahead{chain}, i32 0, i32 3, i32 1)
  %loaded{chain} = load {vector}, ptr %at{chain}, align 4
  %next{chain} = fadd {vector} %sum{chain}, %loaded{chain}"""


def _kernel(name: str, lanes: int, chains: int, steps: int, step: Callable[[str, int, int], str]) -> str:
    """A loop that takes each %sum to its %next. Volatile ends keep LLVM from merging or dropping the chains."""
    vector = f"<{lanes} x float>"

    def for_each(line: str) -> str:
        return "\n  ".join(line.format(chain=chain, vector=vector) for chain in range(chains))

    return f"""
define i32 @{name}(ptr %operands, i64 %task, ptr %scratch) {{
entry:
  %memory = load ptr, ptr %operands
  {for_each("%start{chain} = load volatile {vector}, ptr %memory, align 4")}
  br label %loop
loop:
  %step = phi i64 [0, %entry], [%following, %loop]
  {for_each("%sum{chain} = phi {vector} [%start{chain}, %entry], [%next{chain}, %loop]")}
  {"".join(step(vector, chain, steps) for chain in range(chains))}
  %following = add i64 %step, 1
  %done = icmp eq i64 %following, {steps}
  br i1 %done, label %end, label %loop
end:
  {for_each("store volatile {vector} %next{chain}, ptr %scratch")}
  ret i32 0
}}
"""


def _fastest(executable: CpuExecutable, entry: int, tasks: int, memory: np.ndarray) -> float:
    run = executable.prepare_kernel(entry, tensor_count=1)
    return min(time_calls(lambda: run(memory, tasks), at_least=_TRIES))
