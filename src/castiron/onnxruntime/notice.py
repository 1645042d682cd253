"""Tells a person who waits at a terminal why."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Final

MOMENT: Final = 0.5  # seconds


@contextlib.contextmanager
def saying_if_slow(text: str) -> Iterator[None]:
    """Writes a line to the standard error if the block takes more than a moment. A pipe or a log gets nothing."""

    def say() -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the stream may be missing, or closed
            if sys.stderr.isatty():
                print(text, file=sys.stderr, flush=True)

    timer = threading.Timer(MOMENT, say)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
