"""Reads an ONNX model's description. This imports the compiler, so only a cold start comes here."""

from pathlib import Path

import onnx_ir as ir

from castiron.compiler.frontend import files, read
from castiron.compiler.graph.node import dtype_of
from castiron.compiler.graph.signature import containers_of
from castiron.errors import CompileError
from castiron.onnxruntime.capi import onnxruntime_pybind11_state as exceptions
from castiron.onnxruntime.description import Declared, Description, ModelMetadata, type_string


def describe(source: Path | bytes) -> Description:
    try:
        model = read.read_model(source, None, ())
    except CompileError as error:
        kinds = {files.NotOnnxError: exceptions.InvalidProtobuf, read.UnsupportedError: exceptions.NotImplemented}
        raise kinds.get(type(error), exceptions.InvalidGraph)(error.cause, where=error.where, fix=error.fix) from None
    metadata = ModelMetadata(
        custom_metadata_map=dict(model.metadata_props),
        description=model.doc_string or "",
        domain=model.domain or "",
        graph_description=model.graph.doc_string or "",
        graph_name=model.graph.name or "",
        producer_name=model.producer_name or "",
        version=model.model_version or 0,
    )
    return Description(
        inputs=list(map(_declared, model.graph.inputs)),
        outputs=list(map(_declared, model.graph.outputs)),
        metadata=metadata._asdict(),
        data_files=sorted(model.meta[read.DATA_FILES]),
    )


def _declared(value: ir.Value) -> Declared:
    name, kind, shape = value.name or "", None, None
    if value.dtype is not None:
        kind = type_string(dtype_of(value.dtype, repr(name)), containers_of(value.type, repr(name)))
    if value.shape is not None:
        shape = [(size if size >= 0 else None) if isinstance(size, int) else size.value for size in value.shape]
    return Declared(name=name, type=kind, shape=shape, has_default=value.const_value is not None)
