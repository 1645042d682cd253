"""The loop that times calls, for the commands and for the benchmarks."""

import time
from collections.abc import Callable


def time_calls(
    call: Callable[[], object], seconds: float = 0, *, at_least: int = 1, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Calls until `seconds` have passed and there have been `at_least` calls. Gives the seconds that each took."""
    times: list[float] = []
    end = clock() + seconds
    while (began := clock()) < end or len(times) < at_least:
        call()
        times.append(clock() - began)
    return times
