"""One engine in a process of its own. It takes (method, *arguments) on its input, and answers on its output.

Before the first call it imports nothing that numpy does not, so that no part of an engine's start-up is done for it.
"""

import os
import pickle
import sys
import time

import numpy as np

from benchmarks.engines import ENGINES


def private_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon:"))


class Worker:
    def __init__(self, engine, source, folder, threads):
        self.engine = ENGINES[engine]
        self.place = source, folder, int(threads)

    def prepare(self, options=None):
        began = time.perf_counter()
        self.engine.prepare(*self.place, **(options or {}))
        return time.perf_counter() - began

    def start(self, inputs):
        """Gives the start-up time, and the growth of private memory once calls are steady."""
        self.inputs = inputs
        memory, began = private_bytes(), time.perf_counter()
        self.run = self.engine.load(*self.place)
        self.run(inputs)
        first = time.perf_counter() - began
        self.run(inputs)
        steady = self.time(0.3)
        return first - steady, private_bytes() - memory

    def time(self, seconds):
        """Calls for that long, and gives the median call."""
        from castiron.cli.timing import time_calls  # only now, since importing castiron is part of its start-up

        calls = sorted(time_calls(lambda: self.run(self.inputs), seconds))
        return (calls[len(calls) // 2] + calls[(len(calls) - 1) // 2]) / 2

    def outputs(self):
        return [np.array(value) for value in self.run(self.inputs)]


def serve():
    worker = Worker(*sys.argv[1:])
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever an engine prints must not get among the answers
    while sys.stdin.buffer.peek(1):
        method, *arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(worker, method)(*arguments), answers)
        answers.flush()


if __name__ == "__main__":
    serve()
