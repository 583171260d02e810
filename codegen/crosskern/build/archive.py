"""Reads a static library, to tell which targets it can be linked for."""

import io
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosskern.errors import InputError
from crosskern.system.files import read_file
from crosskern.targets import AARCH64, ARMV7, CORTEX_M, HEXAGON, RISCV64, TARGETS, WASM32, X86_64, Architecture, Target

_ARCHIVE, _THIN, _ELF, _WASM = b"!<arch>\n", b"!<thin>\n", b"\x7fELF", b"\0asm"
_MEMBER_HEADER = 60  # bytes
_ARCHITECTURES = {
    ("EM_X86_64", 64): X86_64,
    ("EM_AARCH64", 64): AARCH64,
    ("EM_ARM", 32): ARMV7,
    ("EM_QDSP6", 32): HEXAGON,
    ("EM_RISCV", 64): RISCV64,
}
_CORES = {10: "cortex-m4", 11: "cortex-m0", 12: "cortex-m0", 13: "cortex-m4"}  # by Tag_CPU_arch, before ARMv8-M
_FPV5 = 7  # as Tag_FP_arch
_RISCV_FLOAT_ABI, _RISCV_DOUBLES = 6, 4  # in e_flags
_CXX_SYMBOL = re.compile(rb"__cxa_(?!atexit)|__gxx_personality|_Zn[wa][jm]|_Zd[la]Pv|_ZN?K?St|_ZT[VI]N10__cxxabi")


@dataclass(frozen=True)
class Code:
    """What an object file is built for."""

    title: str
    architecture: Architecture | None = None  # None if no target has it
    core: str = ""  # the least Cortex-M target that runs it
    is_soft_float: bool | None = None  # it passes floats in integer registers; None where there is no choice


@dataclass(frozen=True)
class Archive:
    path: Path
    code: Code
    is_cxx: bool  # it may need a C++ library

    @property
    def target(self) -> Target | None:
        """The most basic target that has its instructions."""
        code = self.code
        suitable = (t for t in TARGETS.values() if code.architecture and t.architecture == code.architecture)
        return TARGETS[code.core] if code.core else next(suitable, None)

    def objection(self, target: Target) -> str:
        """Says why it cannot be linked for a target. Only the linker can tell what the user's own toolchain takes."""
        code, custom = self.code, target.custom
        if custom and custom.toolchain:
            return ""
        if not (least := self.target):
            return f"is built for {code.title}, which is no target; name its toolchain in a --target-file"
        if target.architecture:
            is_same = target.architecture == code.architecture
        else:
            is_same = bool(code.architecture and platform.machine() in code.architecture.machines)
        if is_same and custom and custom.flags:
            return ""
        order = list(TARGETS).index
        if not is_same or (code.core and order(code.core) > order(target.base_name)):
            return f"is built for {code.title}, so it cannot run on {target.name}; choose -t {least.name}"
        if code.is_soft_float and code.core and target.base_name != "cortex-m0":
            return (
                f"has the soft-float ABI, but {target.name} has the hard one; build it with -mfloat-abi=hard, "
                f'or give a --target-file with base = "{target.base_name}" and flags = "-mfloat-abi=softfp"'
            )
        if code.is_soft_float and not code.core:
            return f"has the soft-float ABI, but {target.name} has the hard one; build it for that"
        return ""


def read_archive(path: Path) -> Archive:
    """An object file will do too."""
    data = read_file(path)
    if data.startswith(_THIN):
        raise InputError(f"{path} is a thin archive, which only names its objects; make it with `ar rcs`, without T")
    try:
        members = archive_members(data) if data.startswith(_ARCHIVE) else [data]
        codes = {_code(path, member) for member in members if member.startswith((_ELF, _WASM))}
    except InputError:
        raise
    except Exception as error:  # the parser raises many kinds of error on damaged bytes
        raise InputError(f"{path} is truncated or damaged ({error}); copy or build it again") from None
    if not codes:
        raise InputError(
            f"{path} has no ELF or WebAssembly objects; give a static library (.a), built without Clang's -flto"
        )
    return Archive(path, most_demanding(codes, f"{path} mixes objects"), bool(_CXX_SYMBOL.search(data)))


def most_demanding(codes: set[Code], mixture: str) -> Code:
    """`mixture` starts the message for code that cannot be linked together."""
    order = ["", *TARGETS].index
    code = max(codes, key=lambda one: (order(one.core), one.is_soft_float is not None, one.is_soft_float is False))
    allowed = [code.architecture, ARMV7] if code.core else [code.architecture]  # data is often assembled for plain ARM
    if others := {one.title for one in codes if one.architecture not in allowed}:
        raise InputError(f"{mixture} for {code.title} and for {min(others)}; build them all for one processor")
    return code


def archive_members(data: bytes) -> Iterator[bytes]:
    file = io.BytesIO(data)
    file.seek(len(_ARCHIVE))
    while header := file.read(_MEMBER_HEADER):
        if len(member := file.read(size := int(header[48:58]))) < size:
            raise EOFError("a member ends after the file")
        yield member[int(header[3:16]) :] if header.startswith(b"#1/") else member  # BSD's starts with its name
        file.read(size % 2)


def _code(path: Path, member: bytes) -> Code:
    from elftools.elf.elffile import ELFFile

    if member.startswith(_WASM):
        return Code("WebAssembly", WASM32)
    elf: Any = ELFFile(io.BytesIO(member))
    if elf["e_type"] != "ET_REL":
        raise InputError(f"{path} is a shared library or a program; with --adapter, give a static library (.a)")
    architecture = _ARCHITECTURES.get((elf["e_machine"], elf.elfclass)) if elf.little_endian else None
    if not architecture:
        return Code(f"{elf.elfclass}-bit {'' if elf.little_endian else 'big-endian '}{elf.get_machine_arch()}")
    if architecture == ARMV7:
        return _arm_code(elf)
    is_soft = elf["e_flags"] & _RISCV_FLOAT_ABI != _RISCV_DOUBLES if architecture == RISCV64 else None
    return Code(architecture.machines[0], architecture, is_soft_float=is_soft)


def _arm_code(elf: Any) -> Code:
    sections = elf.iter_sections("SHT_ARM_ATTRIBUTES")
    vendors = (vendor for section in sections for vendor in section.iter_subsections("aeabi"))
    groups = (group for vendor in vendors for group in vendor.iter_subsubsections())
    tags = {attribute.tag: attribute.value for group in groups for attribute in group.iter_attributes()}
    is_soft = tags.get("TAG_ABI_VFP_ARGS", 0) == 0 if tags.get("TAG_ABI_FP_NUMBER_MODEL") else None
    if tags.get("TAG_CPU_ARCH_PROFILE") != ord("M"):
        return Code("32-bit ARM", ARMV7, is_soft_float=is_soft)
    core = _CORES.get(tags.get("TAG_CPU_ARCH", 0), "cortex-m55")
    if tags.get("TAG_FP_ARCH", 0) >= _FPV5:  # as on an M7
        core = "cortex-m55"
    return Code(f"the instructions of {core}", CORTEX_M, core, is_soft)
