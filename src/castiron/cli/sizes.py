"""What a file's command lists do, in names and sizes. No native code is loaded, so any machine can ask."""

from collections.abc import Sequence
from typing import NamedTuple

from castiron.format.program import Program
from castiron.format.variants import StoredCommandList, StoredVariant
from castiron.runtime.constants import Constants
from castiron.runtime.host_memory import HostMemory
from castiron.runtime.interpreter.builtins import IMPLEMENTATIONS
from castiron.runtime.interpreter.invocation import Invocation, LoadedModule


class Work(NamedTuple):
    """Of one command, as compiler/schedule/cost_estimates.py counts it."""

    operations: int
    bytes: int


class SizeFunctions(LoadedModule):
    """Links nothing but those functions, which are plain arithmetic."""

    def __init__(self, program: Program, constants: Constants) -> None:
        super().__init__(program, constants, HostMemory())
        self._indices = {each.name: index for index, each in enumerate(program.functions)}
        self._callables = {i: IMPLEMENTATIONS[name] for name, i in self._indices.items() if name in IMPLEMENTATIONS}

    def sizes(self, commands: StoredCommandList, threads: int, integers: Sequence[int]) -> tuple[int, ...]:
        """With a zero at the end, which is what an operand's size of -1 stands for."""
        return (*self._evaluate(commands.sizes, threads, integers), 0)

    def work(self, commands: StoredCommandList, threads: int, integers: Sequence[int]) -> list[Work] | None:
        """A stripped file does not say."""
        index = self._indices.get(f"{self.program.functions[commands.sizes].name}.work")
        if index is None:
            return None
        values = self._evaluate(index, threads, integers)
        return list(map(Work, values[::2], values[1::2]))

    def _evaluate(self, index: int, threads: int, integers: Sequence[int]) -> tuple[int, ...]:
        if index not in self.code:
            self.code[index] = self.program.code(index)
        values = Invocation(self, []).run(index, (threads, *integers))
        assert isinstance(values, tuple)
        return values


def kernel_names(program: Program, variant: StoredVariant) -> list[str]:
    return [program.pools.text(name) or f"#{entry}" for entry, name in enumerate(variant.entry_points["name"].tolist())]
