"""Parses an ONNX file, or says what the file is instead."""

import os
import re
from pathlib import Path
from typing import Final

import onnx
from google.protobuf.message import DecodeError

from castiron.errors import CompileError
from castiron.format.container import MAGIC

MAX_NESTING: Final = 24
"""How deeply subgraphs may nest. Protobuf gives up a few levels further down."""

_MAX_BYTES: Final = 2**31 - 1  # protobuf's limit
_EXPORT: Final = "export the model to ONNX first"
_FETCH: Final = "download it again"
LFS_POINTER: Final = b"version https://git-lfs"
LFS_FIX: Final = "fetch the real file with `git lfs pull`"

_OTHER_FORMATS: Final = (
    (re.escape(MAGIC), "a .iron file, which is compiled already", "load it, or compile its ONNX file again"),
    (re.escape(LFS_POINTER), "a Git LFS pointer, not the model itself", LFS_FIX),
    (rb"PK\x03\x04.{26}[^/]*/(data\.pkl|data/|\.data/|version|byteorder|\.format_version|archive_format)",
     "a PyTorch file", "export the model with torch.onnx.export"),
    (rb"PK\x03\x04", "a ZIP archive, such as a PyTorch or Keras file", f"unpack it, or {_EXPORT}"),
    (rb".{4}\0{4}\s*\{", "a safetensors file, which holds weights but no graph", _EXPORT),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as a PyTorch file", _EXPORT),
    (rb"GGUF", "a GGUF file", _EXPORT),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", _EXPORT),
    (rb".{4}TFL3", "a TensorFlow Lite file", _EXPORT),
    (rb".{4}ORTM", "in ONNX Runtime's own .ort format", "compile the ONNX file that it came from"),
    (rb"\x1f\x8b", "compressed with gzip", "unpack it"),
    (rb"(?i)\s*<(!doctype|html|\?xml)", "a web page or XML, as a failed download leaves", _FETCH),
    (rb"\Z", "empty", _FETCH),
)  # fmt: skip


class NotOnnxError(CompileError):
    """The data is something else, or is damaged."""


def too_deep(where: str = "") -> CompileError:
    return CompileError(f"subgraphs are nested more than {MAX_NESTING} deep", where=where, fix="flatten the model")


def read_file(path: str | os.PathLike[str]) -> onnx.ModelProto:
    where = repr(os.fspath(path))
    try:
        with Path(path).open("rb") as file:
            if os.fstat(file.fileno()).st_size > _MAX_BYTES:
                _refuse_other_formats(file.read(1024), where)
                fix = "save the model with external data: onnx.save(..., save_as_external_data=True)"
                raise CompileError("an ONNX file cannot be larger than 2 GiB", where=where, fix=fix)
            data = file.read()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise CompileError(f"it cannot be read: {cause}", where=where, fix="give the path of a .onnx file") from None
    return parse(data, where)


def parse(data: bytes, where: str) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise too_deep(where) from None
    else:
        if model.HasField("graph"):
            return model
    _refuse_other_formats(data[:1024], where)
    if data.startswith(b"\x08") and (needed := _declared_length(data)) > len(data):  # the IR version comes first
        raise NotOnnxError(f"it is truncated: it has {len(data)} of at least {needed} bytes", where=where, fix=_FETCH)
    raise NotOnnxError(
        "it is not an ONNX model, or is truncated or damaged", where=where, fix=f"{_FETCH}, or {_EXPORT}"
    )


def _refuse_other_formats(start: bytes, where: str) -> None:
    for pattern, kind, fix in _OTHER_FORMATS:
        if re.match(pattern, start, re.DOTALL):
            raise NotOnnxError(f"it is {kind}", where=where, fix=fix)


def _declared_length(data: bytes) -> int:
    """Where the last of a message's fields would end."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte = data[position] if position < len(data) else 0
            position, value = position + 1, value | (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    while position < len(data):
        wire_type, value = varint() & 7, varint()
        if wire_type not in (0, 2):  # a model has only integers and strings of bytes
            return 0
        position += value if wire_type == 2 else 0
    return position
