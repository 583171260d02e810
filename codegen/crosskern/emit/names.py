"""Chooses and checks a project's name, which prefixes its symbols and names its header, libraries and CMake targets."""

import re
from pathlib import Path

from crosskern.errors import InputError

# As NAME.h or libNAME.a these would hide a system's own, and CMake keeps the first few for its targets.
_RESERVED = frozenset(
    """all clean help install package test codegen edit_cache rebuild_cache package_source preinstall debug general
    optimized crosskern c m dl rt gcc gcc_s pthread alloca arm_neon assert complex ctype dirent dlfcn elf endian errno
    error fcntl features fenv float immintrin inttypes limits link locale malloc math memory poll sched search setjmp
    signal stdarg stdbool stddef stdint stdio stdlib string strings threads time unistd wchar wctype""".split()  # noqa: SIM905
)


def default_name(model: Path) -> str:
    """Makes an identifier from the stem of the model's file name."""
    name = "_".join(re.findall(r"[A-Za-z0-9]+", model.stem))
    return name if _is_usable(name) else f"model_{name}".rstrip("_")


def check_name(name: str) -> None:
    if not _is_usable(name):
        raise InputError(
            f"{name!r} cannot name a project: give --name a C identifier that starts with a letter "
            "and is not the name of a system header, a system library or one of CMake's own targets"
        )


def _is_usable(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)) and name.lower() not in _RESERVED
