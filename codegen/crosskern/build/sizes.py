"""Measures the memory that a built network takes."""

import io
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from crosskern.build.archive import archive_members
from crosskern.build.cmake import Products
from crosskern.build.stack import survey
from crosskern.targets import CORTEX_M, Target

_WRITABLE, _ALLOCATED, _EXECUTABLE = 1, 2, 4  # a section's flags
_WASM_HEADER = 8  # bytes
_WASM_CODE, _WASM_DATA = 10, 11  # the numbers of those sections


@dataclass(frozen=True)
class Sizes:
    """In bytes. A program grows by `code` and `weights`; its caller provides `arena` and `state`."""

    code: int
    weights: int  # with the initial value of the state
    arena: int
    state: int
    stack: int | None = None  # the most that a run can take; known only on a microcontroller

    @property
    def known(self) -> dict[str, int]:
        return {part: size for part, size in asdict(self).items() if size is not None}


def measure_code(products: Products, target: Target) -> tuple[int, int | None]:
    """Returns the bytes of code and of stack. A Cortex-M's code includes the C library's routines that it calls."""
    own = _library_code(products)
    if target.architecture != CORTEX_M or not (found := survey(products)):
        return own, None
    return own + found.library_code, found.stack


def growth(program: Path, baseline: Path) -> Sizes:
    """What a program has beyond another. Its constants count as weights, and its variables as the arena."""
    code, constants, variables = (max(a - b, 0) for a, b in zip(_parts(program), _parts(baseline), strict=True))
    return Sizes(code, constants, variables, 0)


def _parts(program: Path) -> tuple[int, int, int]:
    """The bytes of code, of constants and of variables. A variable with an initial value is in both of the last."""
    if (data := program.read_bytes()).startswith(b"\0asm"):
        sizes = _wasm_sections(data)
        return sizes[_WASM_CODE], sizes.get(_WASM_DATA, 0), 0  # which does not list its variables
    sections = _allocated(data)
    stored = sum(x["sh_size"] for x in sections if x["sh_type"] != "SHT_NOBITS")
    code, variables = (sum(x["sh_size"] for x in sections if x["sh_flags"] & flag) for flag in (_EXECUTABLE, _WRITABLE))
    return code, stored - code, variables


def _library_code(products: Products) -> int:
    """Counts the bytes that the static library loads, except weights: instructions, constants and unwind tables."""
    members = list(archive_members(products.static_library.read_bytes()))
    if modules := [member for member in members if member.startswith(b"\0asm")]:
        return sum(_wasm_code(module) for module in modules)
    sections = [section for member in members if member.startswith(b"\x7fELF") for section in _sections(member)]
    weights = sum(size for name, size in sections if name == f".rodata.{products.name}_weights")
    if not any(size for name, size in sections if name.startswith(".text")):
        # With -flto only linking makes code. What the linker adds is then counted too.
        linked = products.shared_library if products.shared_library.exists() else products.runner
        sections = list(_sections(linked.read_bytes()))
    return sum(size for _, size in sections) - weights


def _wasm_code(module: bytes) -> int:
    """The size of a WebAssembly object's functions and, if it has any, of their constants."""
    sizes = _wasm_sections(module)
    return sizes[_WASM_CODE] + sizes.get(_WASM_DATA, 0) if _WASM_CODE in sizes else 0


def _wasm_sections(module: bytes) -> dict[int, int]:
    from elftools.common.construct_utils import ULEB128

    file, sizes = io.BytesIO(module[_WASM_HEADER:]), dict[int, int]()
    while kind := file.read(1):
        sizes[kind[0]] = size = ULEB128("size").parse_stream(file)
        file.seek(size, io.SEEK_CUR)
    return sizes


def _sections(data: bytes) -> Iterator[tuple[str, int]]:
    return ((x.name, x["sh_size"]) for x in _allocated(data) if x["sh_type"] != "SHT_NOBITS")


def _allocated(data: bytes) -> list[Any]:
    from elftools.elf.elffile import ELFFile

    elf: Any = ELFFile(io.BytesIO(data))
    return [section for section in elf.iter_sections() if section["sh_flags"] & _ALLOCATED]
