"""What ExecBuilder.get() returns."""

import os
from typing import IO

from castiron.compiler.bytecode.declarations import Options, Source
from castiron.compiler.bytecode.file_tables import Layout
from castiron.compiler.bytecode.pipeline import compile_functions
from castiron.compiler.bytecode.to_python import as_python
from castiron.errors import CompileError, LoadError
from castiron.filesystem.writing import check_destination, explaining_failure, write_atomically
from castiron.format import archive, tables, text
from castiron.format.program import Program


class Module:
    """A compiled program, ready to be saved or given to a VirtualMachine."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source
        self._options = options
        self._layout = Layout(source, compile_functions(source, options), options)
        # Reading it back as the loader will is what checks the variants, and the work of the passes.
        try:
            self._program = program = Program(self._layout.tables, self._layout.words)
            self._instructions = sum(len(program.code(n)) for n, f in enumerate(program.functions) if f.words)
            for variant in program.variants:
                variant.command_lists(program.functions)
        except LoadError as error:
            raise CompileError(error.cause.removeprefix(tables.DAMAGED)) from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces any file at `path` in one step, and only once the new one is whole."""
        destination = check_destination(path, CompileError)
        with explaining_failure(destination, CompileError):
            write_atomically(destination, self.write)

    def write(self, file: IO[bytes]) -> None:
        """Streams the module into an empty file that can seek."""
        archive.write_archive(file, self._layout.tables, self._layout.segments)

    def as_text(self, *, annotated: bool = False) -> str:
        return text.as_text(self._program, annotated=annotated)

    def as_python(self) -> str:
        """A script that builds the same bytes again, and leaves them in `module`."""
        return as_python(self._source, self._options)

    def stats(self) -> dict[str, int]:
        program, segments = self._program, self._layout.segments
        kinds = [each.kind for each in program.functions]
        buffers = [each.size for each in segments if each.kind in tables.SCOPES.values()]
        return {
            "exports": len(program.exports),
            "bytecode_functions": kinds.count("bytecode"),
            "imports": kinds.count("import"),
            "native_functions": kinds.count("native"),
            "instructions": self._instructions,
            "scalar_registers": max((each.banks[0] for each in program.functions), default=0),
            "reference_registers": max((each.banks[1] for each in program.functions), default=0),
            "globals": len(program.globals),
            "constants": len(program.constants),
            "tensors": len(program.tables["tensors"]),
            "constant_buffers": len(buffers),
            "constant_bytes": sum(buffers),
            "bytecode_bytes": segments[0].size,
            "executable_bytes": sum(each.size for each in segments if each.kind == tables.EXECUTABLE),
            "variants": len(program.variants),
        }
