"""Writes numbers and users' text as C++ and CMake literals."""

import re
import shlex
from collections.abc import Iterable

import numpy as np

from crosskern.ir.dtypes import BOOL, C_TYPES, FLOAT32, Array


def number(value: Array) -> str:
    """Writes a scalar with exactly this value and type."""
    dtype = value.dtype
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype.kind == "f":
        suffix = "f" if dtype == FLOAT32 else ""
        if np.isfinite(value):
            return f"{value[()]!s}{suffix}"
        magnitude = f'__builtin_nan{suffix}("")' if np.isnan(value) else f"__builtin_inf{suffix}()"
        return f"-{magnitude}" if value < 0 else magnitude
    if dtype.kind == "i" and value == np.iinfo(dtype).min:
        digits = f"{dtype.name.upper()}_MIN"
    else:
        digits = f"{value}u" if dtype.kind == "u" else f"{value}"
    return f"{C_TYPES[dtype]}{{{digits}}}"


def string(text: str) -> str:
    """Writes UTF-8 text as a literal of plain ASCII, which is also safe at the end of a `//` comment."""
    escaped = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?*' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace")
    )
    return f'"{"".join(escaped)}"'


def cmake_string(text: object) -> str:
    """Writes a quoted argument, in which CMake expands no variable."""
    return '"' + re.sub(r'[\\"$]', r"\\\g<0>", str(text)) + '"'


def cmake_shell(words: Iterable[str]) -> str:
    """Writes options as one, since CMake would otherwise drop each word that it has seen before."""
    return "SHELL:" + " ".join('"' + re.sub(r'[\\"]', r"\\\g<0>", word) + '"' for word in words)


def make_shell(words: Iterable[str]) -> str:
    """Writes words that Make or Ninja passes on to the shell."""
    return shlex.join(words).replace("$", "$$")
