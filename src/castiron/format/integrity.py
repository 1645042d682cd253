"""Checks the whole of a file, with the parts that a load leaves alone: other variants and the archive."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from castiron.errors import LoadError
from castiron.format.container import CHUNK, Container
from castiron.format.tables import DAMAGED


class Finding(NamedTuple):
    part: str
    problem: str


def find_damage(path: str | os.PathLike[str], container: Container) -> list[Finding]:
    """Runs no native code. Opening the container has already checked its metadata and its bytecode's checksum."""
    findings = [*_check_program(container), *_check_tensors(container)]
    # The archive's checksums cover the same bytes again, and the padding too, but they cannot name a weight.
    return findings or list(_check_archive(path, container))


def _check_program(container: Container) -> Iterator[Finding]:
    program = container.program
    for index, function in enumerate(program.functions):
        try:
            if function.kind == "bytecode":
                program.code(index)
        except LoadError as error:
            yield Finding("bytecode", error.cause.removeprefix(DAMAGED))
    for variant in program.variants:
        try:
            variant.command_lists(program.functions)
            container.read(variant.segment, "executable")
        except LoadError as error:
            yield Finding(f"variant {variant.target}", error.cause.removeprefix(DAMAGED))


def _check_tensors(container: Container) -> Iterator[Finding]:
    program = container.program
    for index in range(len(program.tables["tensors"])):
        tensor = program.tensor(index)
        checksum = 0
        for chunk in container.chunks(container.segments[tensor.segment].offset + tensor.offset, tensor.size):
            checksum = zlib.crc32(chunk, checksum)
        if checksum != tensor.checksum:
            part = f"weight {tensor.source!r}" if tensor.source else f"weight {index}"
            yield Finding(part, f"its {tensor.dtype}{list(tensor.shape)} does not match its checksum")


def _check_archive(path: str | os.PathLike[str], container: Container) -> Iterator[Finding]:
    sizes = [container.metadata_size, *(each.size for each in container.segments)]
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if [(each.file_size, each.compress_type) for each in members] != [(n, zipfile.ZIP_STORED) for n in sizes]:
                raise zipfile.BadZipFile("its directory does not list the file's parts")
            for member in members:
                with archive.open(member) as stream:
                    while stream.read(CHUNK):
                        pass
    except (zipfile.BadZipFile, EOFError, OSError, OverflowError, RuntimeError, ValueError) as error:
        yield Finding("ZIP archive", str(error) or "it is cut short")
