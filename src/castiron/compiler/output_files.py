"""The files that a compile writes. None takes the place of an input, or has more readers than the models have."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Final

from castiron.compiler.bytecode.module import Module
from castiron.compiler.frontend import files
from castiron.errors import CompileError
from castiron.filesystem.permissions import readers_of
from castiron.filesystem.writing import check_destination, explaining_failure, find_same_file, write_atomically
from castiron.format.container import MAGIC

# With its text forms, ONNX Runtime's own format, and the usual names of external data.
_ONNX_NAME: Final = re.compile(r".*\.(onnx(txt|text|json|[._]data\w*)?|ort)", re.IGNORECASE)


class OutputFiles:
    def __init__(self, path: object, dump: object) -> None:
        self._path = check_destination(path, CompileError)
        if not isinstance(dump, str | os.PathLike | None) or "\0" in str(dump):
            raise CompileError(f"{dump!r} is not a path", where="dump", fix="name a folder")
        self._dump = None if dump is None else Path(dump)
        self._inputs: list[Path] = []
        self._weights: list[Path] = []

    def protect(self, inputs: Sequence[Path], role: str) -> None:
        if find_same_file(self._path, inputs):
            cause = f"the compiled file would replace {role}"
            raise CompileError(cause, where=str(self._path), fix="give another path, ending in .iron")
        self._inputs += inputs

    def protect_other_models(self) -> None:
        if _is_onnx(self._path):
            cause = "the compiled file would replace an ONNX model or its data"
            raise CompileError(cause, where=str(self._path), fix="end the path in .iron, or delete that file first")

    def limit_readers(self, sources: Sequence[Path]) -> None:
        """To those who can read these files."""
        self._weights += sources

    def write_dump(self, name: str, content: Callable[[], str | bytes]) -> None:
        if self._dump is None:
            return
        path, data = self._dump / name, content()
        if clash := find_same_file(path, [*self._inputs, self._path]):
            raise CompileError(f"the dump would replace {clash}", where=str(path), fix="dump into another folder")
        try:
            self._dump.mkdir(parents=True, exist_ok=True)
            readers = readers_of(self._weights, self._dump)  # small constants are part of the code
            write_atomically(path, data.encode() if isinstance(data, str) else data, readers)
        except OSError as error:
            cause = f"cannot write the dump: {error.strerror}"
            raise CompileError(cause, where=str(self._dump), fix="name a folder that can be written to") from error

    def save(self, module: Module) -> None:
        with explaining_failure(self._path, CompileError):
            write_atomically(self._path, module.write, readers_of(self._weights, self._path.parent))


def _is_onnx(path: Path) -> bool:
    """By its content, or by its name, which also covers a damaged model and one whose download is unfinished."""
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) in (MAGIC, b""):
                return False
    except OSError:
        pass
    if _ONNX_NAME.fullmatch(path.name):
        return os.path.exists(path)
    try:
        files.read_file(path)
    except CompileError:
        return False
    return True
