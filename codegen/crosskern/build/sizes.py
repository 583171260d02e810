"""Measures the memory that a built network takes."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosskern.build.cmake import Products

_ALLOCATED = 2  # SHF_ALLOC: the section is in the program's memory
_ARCHIVE_START, _MEMBER_HEADER = 8, 60  # bytes


@dataclass(frozen=True)
class Sizes:
    """In bytes. A program grows by `code` and `weights`; its caller provides `arena` and `state`."""

    code: int
    weights: int  # with the initial value of the state
    arena: int
    state: int


def measure_code(products: Products) -> int:
    """Counts the bytes that the static library loads, except weights: instructions, constants and unwind tables."""
    members = list(_members(products.static_library))
    sections = [section for member in members if member.startswith(b"\x7fELF") for section in _sections(member)]
    weights = sum(size for name, size in sections if name == f".rodata.{products.name}_weights")
    if not any(size for name, size in sections if name.startswith(".text")):
        # With -flto only linking makes code. What the linker adds is then counted too.
        linked = products.shared_library if products.shared_library.exists() else products.runner
        sections = list(_sections(linked.read_bytes()))
    return sum(size for _, size in sections) - weights


def _members(archive: Path) -> Iterator[bytes]:
    with archive.open("rb") as file:
        file.seek(_ARCHIVE_START)
        while header := file.read(_MEMBER_HEADER):
            size = int(header[48:58])
            yield file.read(size)
            file.read(size % 2)


def _sections(data: bytes) -> Iterator[tuple[str, int]]:
    from elftools.elf.elffile import ELFFile

    elf: Any = ELFFile(io.BytesIO(data))
    return ((section.name, section["sh_size"]) for section in elf.iter_sections() if section["sh_flags"] & _ALLOCATED)
