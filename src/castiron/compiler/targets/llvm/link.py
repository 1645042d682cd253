"""Links objects into one image that needs no loader: every reference in it is relative."""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from castiron.compiler.targets.llvm import elf
from castiron.compiler.targets.llvm.objects import compile_object
from castiron.errors import CompileError
from castiron.format.levels import Level

_WHERE: Final = "linking"
_FIX: Final = "this is a fault in castiron; please report it with the model"


@dataclass(frozen=True)
class Image:
    data: bytes  # an ELF file whose offsets are its addresses; it runs from any page boundary
    symbols: Mapping[str, int]  # the offsets of its global symbols


def link(objects: Sequence[bytes], level: Level, *, entry: str | None = None) -> Image:
    """`entry` names the symbol that the ELF header gives as its entry point."""
    parts = [elf.read_object(data) for data in objects]
    if any(not s.section and s.name in ("memcpy", "memmove", "memset") for part in parts for s in part.symbols):
        parts.append(elf.read_object(_memory_functions(level)))

    memory = bytearray(elf.HEADERS_SIZE)
    addresses: list[dict[int, int]] = [{} for _ in parts]
    filler = b"\xcc" if level.architecture == "x86_64" else b"\0"  # both trap
    _place(parts, elf.EXECUTABLE, filler, memory, addresses)
    code_end = len(memory)
    _place(parts, 0, b"\0", memory, addresses)

    defined = [
        symbol._replace(value=starts[symbol.section] + symbol.value)
        for part, starts in zip(parts, addresses, strict=True)
        for symbol in part.symbols
        if symbol.section in starts and symbol.kind in (elf.FUNCTION, elf.OBJECT) and not symbol.name.startswith(".L")
    ]
    exported = _global_symbols(defined)
    for part, starts in zip(parts, addresses, strict=True):
        _relocate(part, starts, exported, _RELOCATIONS[level.architecture], memory)
    start = exported[entry] if entry else 0
    return Image(elf.write_image(bytes(memory), code_end, defined, level.architecture, start), exported)


def _place(
    parts: Sequence[elf.Object], kind: int, filler: bytes, memory: bytearray, addresses: Sequence[dict[int, int]]
) -> None:
    for part, starts in zip(parts, addresses, strict=True):
        for index, section in enumerate(part.sections):
            if not section.flags & elf.ALLOCATED or section.flags & elf.EXECUTABLE != kind:
                continue
            if section.flags & elf.WRITABLE and section.size:
                raise CompileError(f"the code has writable data, in {section.name}", where=_WHERE, fix=_FIX)
            # Code starts on a cache line, so that a kernel's speed does not depend on the objects before it.
            memory += filler * (-len(memory) % max(section.alignment, 64 if kind else 1))
            starts[index] = len(memory)
            memory += section.data


def _global_symbols(defined: Sequence[elf.Symbol]) -> dict[str, int]:
    strong: dict[str, int] = {}
    weak: dict[str, int] = {}
    for symbol in defined:
        if symbol.binding == elf.WEAK:
            weak.setdefault(symbol.name, symbol.value)
        elif symbol.binding == elf.GLOBAL:
            if symbol.name in strong:
                raise CompileError(f"the symbol {symbol.name!r} is defined twice", where=_WHERE, fix=_FIX)
            strong[symbol.name] = symbol.value
    return weak | strong


Patch = Callable[[bytearray, int, int], None]
"""Makes the field at a place refer to a target."""


def _relocate(
    part: elf.Object,
    starts: Mapping[int, int],
    exported: Mapping[str, int],
    patches: Mapping[int, Patch],
    memory: bytearray,
) -> None:
    for index, start in starts.items():
        for offset, kind, number, addend in part.sections[index].relocations:
            symbol = part.symbols[number]
            if symbol.binding == elf.LOCAL:
                target = starts[symbol.section] + symbol.value
            elif symbol.name in exported:
                target = exported[symbol.name]
            else:
                raise CompileError(f"the symbol {symbol.name!r} is undefined", where=_WHERE, fix=_FIX)
            if kind not in patches:
                cause = f"a reference to {symbol.name!r} has the unsupported relocation type {kind}"
                raise CompileError(cause, where=_WHERE, fix=_FIX)
            patches[kind](memory, start + offset, target + addend)


def _distance(layout: str) -> Patch:
    return lambda memory, place, target: struct.pack_into(layout, memory, place, target - place)


def _set_bits(memory: bytearray, place: int, value: int, low: int, width: int) -> None:
    mask = (1 << width) - 1 << low
    (instruction,) = struct.unpack_from("<I", memory, place)
    struct.pack_into("<I", memory, place, instruction & ~mask | value << low & mask)


def _branch(memory: bytearray, place: int, target: int) -> None:
    assert abs(target - place) < 1 << 27
    _set_bits(memory, place, target - place >> 2, 0, 26)


def _page(memory: bytearray, place: int, target: int) -> None:
    pages = (target >> 12) - (place >> 12)
    _set_bits(memory, place, pages, 29, 2)
    _set_bits(memory, place, pages >> 2, 5, 19)


def _within_page(scale: int) -> Patch:
    return lambda memory, place, target: _set_bits(memory, place, target % 4096 // scale, 10, 12)


_RELOCATIONS: Final[Mapping[str, Mapping[int, Patch]]] = {
    "x86_64": {
        2: _distance("<i"),  # PC32
        4: _distance("<i"),  # PLT32
        24: _distance("<q"),  # PC64
    },
    "aarch64": {
        260: _distance("<q"),  # PREL64
        261: _distance("<i"),  # PREL32
        275: _page,  # ADR_PREL_PG_HI21
        277: _within_page(1),  # ADD_ABS_LO12_NC
        278: _within_page(1),  # LDST8_ABS_LO12_NC
        282: _branch,  # JUMP26
        283: _branch,  # CALL26
        284: _within_page(2),  # LDST16_ABS_LO12_NC
        285: _within_page(4),  # LDST32_ABS_LO12_NC
        286: _within_page(8),  # LDST64_ABS_LO12_NC
        299: _within_page(16),  # LDST128_ABS_LO12_NC
    },
}


@functools.cache
def _memory_functions(level: Level) -> bytes:
    """LLVM may call these three from any code. Each moves whole vectors, and then the bytes that are left."""
    width = 4 * level.lanes
    vector = f"<{width} x i8>"

    def sweep(name: str, argument: str, value: str, *, downwards: bool = False) -> str:
        text = f"define internal void @{name}(ptr %to, {argument}, i64 %size) alwaysinline {{\nstart:\n"
        text += "  br label %wide\n"
        for loop, kind, step, before, done, after in (
            ("wide", vector, width, "start", "0", "narrow"),
            ("narrow", "<1 x i8>", 1, "wide", "%wide.done", "end"),
        ):
            at = f"sub i64 %size, %{loop}.next" if downwards else f"add i64 %{loop}.done, 0"
            text += f"""{loop}:
  %{loop}.done = phi i64 [{done}, %{before}], [%{loop}.next, %{loop}.body]
  %{loop}.next = add i64 %{loop}.done, {step}
  %{loop}.fits = icmp ule i64 %{loop}.next, %size
  br i1 %{loop}.fits, label %{loop}.body, label %{after}
{loop}.body:
  %{loop}.at = {at}
  {value.format(loop=loop, kind=kind, lanes=step)}
  %{loop}.to = getelementptr i8, ptr %to, i64 %{loop}.at
  store {kind} %{loop}.value, ptr %{loop}.to, align 1
  br label %{loop}
"""
        return text + "end:\n  ret void\n}\n"

    load = """%{loop}.from = getelementptr i8, ptr %from, i64 %{loop}.at
  %{loop}.value = load {kind}, ptr %{loop}.from, align 1"""
    splat = """%{loop}.one = insertelement {kind} poison, i8 %byte, i64 0
  %{loop}.value = shufflevector {kind} %{loop}.one, {kind} poison, <{lanes} x i32> zeroinitializer"""
    helpers = sweep("up", "ptr %from", load) + sweep("down", "ptr %from", load, downwards=True)
    return compile_object(helpers + sweep("fill", "i8 %byte", splat) + _MEMORY_FUNCTIONS, level)


_MEMORY_FUNCTIONS: Final = """
define weak ptr @memcpy(ptr %to, ptr %from, i64 %size) {
  call void @up(ptr %to, ptr %from, i64 %size)
  ret ptr %to
}

define weak ptr @memmove(ptr %to, ptr %from, i64 %size) {
  %lower = icmp ule ptr %to, %from
  br i1 %lower, label %upwards, label %downwards
upwards:
  call void @up(ptr %to, ptr %from, i64 %size)
  ret ptr %to
downwards:
  call void @down(ptr %to, ptr %from, i64 %size)
  ret ptr %to
}

define weak ptr @memset(ptr %to, i32 %value, i64 %size) {
  %byte = trunc i32 %value to i8
  call void @fill(ptr %to, i8 %byte, i64 %size)
  ret ptr %to
}
"""
