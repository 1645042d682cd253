"""A program as its builder was told it, before any pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from castiron.compiler.bytecode.code import Body
from castiron.compiler.bytecode.constants import ConstantPool
from castiron.compiler.bytecode.packing import BufferLimits
from castiron.format.native import Variant
from castiron.format.program import Global, Port
from castiron.format.signatures import Signature


class Reflection(NamedTuple):
    """What an export that was made from a model says about itself."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    attributes: Mapping[str, str]


@dataclass(frozen=True)
class Declaration:
    name: str
    kind: str | None = None  # None while it has only been referred to
    signature: Signature | None = None
    body: Body | None = None
    parameter_names: tuple[str, ...] = ()
    export: bool = False
    reflection: Reflection | None = None


@dataclass
class Source:
    """Operands index `functions`, `globals` and the pool's values."""

    pool: ConstantPool = field(default_factory=ConstantPool)
    functions: list[Declaration] = field(default_factory=list)
    globals: list[Global] = field(default_factory=list)
    variants: list[Variant] = field(default_factory=list)


class Options(NamedTuple):
    optimize: bool
    strip: bool
    limits: BufferLimits
