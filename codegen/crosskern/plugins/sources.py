"""Reads the C file of a custom operator, with the files of the user's that it includes."""

import codecs
import hashlib
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from crosskern.errors import InputError

_INCLUDE = re.compile(rb'(?:^|(?<=\r))[ \t]*#[ \t]*include[ \t]*"([^"\r\n\0]+)"', re.MULTILINE)


@dataclass(frozen=True)
class CSource:
    """`files` has each file's content by its path from their common folder. The C file itself is the first."""

    files: tuple[tuple[str, bytes], ...] = field(repr=False)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.files).encode()).hexdigest()


def read_source(path: Path) -> CSource:
    """An include that is not beside its includer is left to the compiler, which may know it or never reach it."""
    found: dict[Path, bytes] = {}
    pending = [path.absolute()]
    for file in pending:
        if (file := Path(os.path.normpath(file))) not in found:
            found[file] = _content(file)
            included = (file.parent / os.fsdecode(name) for name in _INCLUDE.findall(found[file]))
            pending += filter(os.path.isfile, included)
    root = os.path.commonpath([file.parent for file in found])
    return CSource(tuple((file.relative_to(root).as_posix(), content) for file, content in found.items()))


def _content(path: Path) -> bytes:
    """The file as every compiler takes it: with no byte order mark, and not in UTF-16."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the C file {path}: {error.strerror}") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace").encode()
    return content.removeprefix(codecs.BOM_UTF8)
