"""Reads a shared library's architecture and interface from its ELF file, without loading it."""

import io
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from crosskern.build.host import is_installed, resolve_targets
from crosskern.errors import InputError
from crosskern.targets import AARCH64, ARMV7, NAMED, TARGETS, X86_64, Architecture, Target

_ARCHITECTURES = {("EM_X86_64", 64): X86_64, ("EM_AARCH64", 64): AARCH64, ("EM_ARM", 32): ARMV7}
_ARM_SOFT_FLOAT = 0x200  # in e_flags

_OUR_FUNCTIONS = ("info", "run", "reset")
BLUEOIL_PREFIX = "network"
_BLUEOIL_FUNCTIONS = (
    *("create", "init", "run", "delete"),
    *("get_input_rank", "get_output_rank", "get_input_shape", "get_output_shape"),
)


@dataclass(frozen=True)
class SharedLibrary:
    path: Path
    architecture: Architecture
    prefix: str
    is_blueoils: bool  # its interface is `network_create` and so on
    built_for: Target | None  # if it says so

    def suits(self, target: Target) -> bool:
        if target.architecture:
            return target.architecture == self.architecture
        return platform.machine() in self.architecture.machines

    def targets(self, names: Sequence[str] | None) -> list[Target]:
        """Resolves target names. The default is the one it was built for, or else its architecture's most basic."""
        suitable = [target for target in TARGETS.values() if self.suits(target)]
        if names is None:
            return [self.built_for or next(target for target in suitable if target.architecture)]
        every = [target.name for target in suitable if is_installed(target)] or [suitable[0].name]
        chosen = resolve_targets(one for name in names for one in (every if name == "all" else [name]))
        if wrong := [target.name for target in chosen if not self.suits(target)]:
            raise InputError(
                f"{self.path} is built for {self.architecture.machines[0]}, so it cannot run on {wrong[0]}; "
                f"leave out -t, or choose {' or '.join(target.name for target in suitable)}"
            )
        return chosen


def read_library(path: Path, prefix: str | None = None) -> SharedLibrary:
    """`prefix` chooses among the interfaces of a library that has several."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the library {path}: {error.strerror}") from None
    if data.startswith((b"!<arch>", b"!<thin>")):
        raise InputError(f"{path} is a static library; add --adapter FILE.c, which defines crosskern_run to call it")
    if not data.startswith(b"\x7fELF"):
        raise InputError(f"{path} is not an ELF file; give a shared library for Linux (.so)")
    try:
        elf: Any = ELFFile(io.BytesIO(data))
        architecture, exports = _architecture(path, elf), _exports(path, elf, len(data))
    except InputError:
        raise
    except Exception as error:  # the parser raises many kinds of error on damaged bytes
        raise InputError(f"{path} is truncated or damaged ({error}); copy or build it again") from None
    prefix, is_blueoils = _interface(path, exports, prefix)
    # Our `crosskern_info` names the target, so that string is in the file. One with several levels has its own too.
    named = [t for t in NAMED.values() if t.architecture == architecture and f"{t.name}\0".encode() in data]
    return SharedLibrary(path.absolute(), architecture, prefix, is_blueoils, named[-1] if named else None)


def _architecture(path: Path, elf: Any) -> Architecture:
    if elf["e_machine"] == "EM_QDSP6":
        raise InputError(
            f"{path} is built for Hexagon, where the runner cannot load a shared library; "
            "leave out --library, and verify the model with -t hexagon-hvx"
        )
    architecture = _ARCHITECTURES.get((elf["e_machine"], elf.elfclass))
    if not architecture or not elf.little_endian:
        raise InputError(
            f"{path} is built for {elf.elfclass}-bit {'little' if elf.little_endian else 'big'}-endian "
            f"{elf.get_machine_arch()}, which is no target; build it for one of "
            f"{', '.join(name for name, target in TARGETS.items() if target.has_shared_library)}"
        )
    if architecture == ARMV7 and elf["e_flags"] & _ARM_SOFT_FLOAT:
        raise InputError(f"{path} is built for soft-float ARM; build it with {ARMV7.triplet}-g++")
    return architecture


def _exports(path: Path, elf: Any, size: int) -> set[str]:
    # The dynamic linker maps a file that is too short without complaint, and crashes on reading it.
    if any(segment["p_offset"] + segment["p_filesz"] > size for segment in elf.iter_segments("PT_LOAD")):
        raise EOFError("a segment ends after the file")
    if elf["e_type"] != "ET_DYN" or any(True for _ in elf.iter_segments("PT_INTERP")):
        raise InputError(f"{path} is a program or an object file; give a shared library (.so)")
    symbols = (symbol for segment in elf.iter_segments("PT_DYNAMIC") for symbol in segment.iter_symbols())
    return {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}


def _interface(path: Path, exports: set[str], wanted: str | None) -> tuple[str, bool]:
    """The prefix, and whether the functions are Blueoil's."""
    prefixes = {prefix for prefix, _, function in (e.rpartition("_") for e in exports) if function in _OUR_FUNCTIONS}
    interfaces = {(prefix, False): _OUR_FUNCTIONS for prefix in sorted(prefixes)} | {
        (BLUEOIL_PREFIX, True): _BLUEOIL_FUNCTIONS
    }
    missing = {
        key: [name for function in functions if (name := f"{key[0]}_{function}") not in exports]
        for key, functions in interfaces.items()
    }
    whole = [key for key in interfaces if not missing[key]]
    if chosen := [key for key in whole if wanted in (None, key[0])]:
        if len(chosen) > 1:
            raise InputError(f"{path} has the interfaces {', '.join(key[0] for key in chosen)}; choose one with --name")
        return chosen[0]
    for key in interfaces:
        if wanted in (None, key[0]) and len(missing[key]) < len(interfaces[key]) / 2:
            raise InputError(f"{path} does not export {', '.join(missing[key])}; link it with the whole interface")
    if whole:
        raise InputError(f"{path} has no interface named {wanted}, only {', '.join(key[0] for key in whole)}")
    raise InputError(
        f"{path} exports neither NAME_info, NAME_run and NAME_reset nor network_create and its companions; "
        "give a library that crosskern or Blueoil generated, with those functions visible, "
        "or another generator's static library with --adapter"
    )
