"""How the CPU driver calls the list runner, which the compiler generates and the runtime ships.

None of this is in a model's file, so it may change freely. The runner's entry point is

    int64 runner(Team *team, List *list, int64 *sizes, tuple arguments, void *workspace, int64 first, int64 *profile)

It runs commands from `first` on, and returns the index of the next one when the list ends or its time is up.
After a fault it returns that command's index, plus the kernel's status shifted left by STATUS_SHIFT.

team       TEAM_BYTES of zeros that start with the addresses of clock_gettime, sched_yield, pthread_create and
           syscall, and the number of the futex call
list       the int64 fields of LIST_FIELDS
command    three int64: the kernel's address, the index of its first operand and their count; the first is `tasks`
operand    OPERAND_FIELDS, worth bases[base] + sizes[size] + offset. The bases are zero, the arena, and the data
           of each array at the start of `arguments`
workspace  each thread's scratch memory, then the arena
profile    null, or nanoseconds to add to, one for each command
"""

from typing import Final

MAX_THREADS: Final = 1024
MAX_OPERANDS: Final = 256
STATUS_SHIFT: Final = 32
TEAM_BYTES: Final = 128 * (4 + MAX_THREADS)

LIST_FIELDS: Final = (
    "commands",
    "command_count",
    "operands",
    "tensor_count",
    "threads",
    "scratch",  # bytes for each thread
    "items_offset",  # of the items in a tuple object
    "data_offset",  # of the data pointer in an array object
)
OPERAND_FIELDS: Final = (("base", "<i4"), ("size", "<i4"), ("offset", "<i8"))
BASE_ZERO, BASE_ARENA, BASE_TENSORS = 0, 1, 2

HOST_PLACEHOLDER: Final = b"HOSTHERE"
"""The bytes in the image of SIGBUS's handler that the runtime replaces with the address of its data."""
