"""The rule for every output: a command may replace only its own earlier product of the same kind.

A `Kind` recognises such a product, either by how it starts or by a checksum that was stored when it was written.
Commands check their outputs here before they do any work.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from crosskern.errors import InputError
from crosskern.system.files import digest, is_stream, write_whole

Checksums: TypeAlias = set[tuple[str, str]]  # pairs of a path within a folder and a SHA-256 that it may have
Inputs: TypeAlias = Sequence[tuple[str, Path | None]]  # each with its title in a message, such as "the model"

_HEAD = 1 << 16  # bytes in which a signature is looked for


@dataclass(frozen=True)
class Kind:
    objection: str  # what a message says of any other file, such as "is not a trace from crosskern"
    recognises: Callable[[Path], bool]  # it is asked only about regular files that are not empty


@dataclass(frozen=True)
class Output:
    option: str  # the one that names it, such as --json
    path: Path
    kind: Kind


def by_signature(title: str, pattern: bytes) -> Kind:
    """A kind of file that starts with a match of this regular expression."""

    def recognises(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(_HEAD), re.DOTALL))

    return Kind(f"is not {title}", recognises)


def by_checksum(objection: str, folder: Path, checksums: Collection[tuple[str, str]]) -> Kind:
    """A kind of file that lies in this folder and still has a stored checksum. A link never counts."""
    return Kind(objection, lambda path: not path.is_symlink() and checksum(folder, path) in checksums)


def checksum(folder: Path, path: Path) -> tuple[str, str]:
    return str(path.relative_to(folder)), digest(path)


def read_ledger(path: Path) -> Checksums:
    """A ledger keeps the checksums of files that have no manifest. One that is missing or damaged lists nothing."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return {(str(name), str(sha256)) for name, sha256 in json.loads(path.read_bytes())}
    return set()


def write_ledger(path: Path, checksums: Checksums) -> None:
    """Call it before writing the files, with their old and new checksums, so that an interruption disowns none."""
    write_whole(path, json.dumps(sorted(checksums), indent=1) + "\n")


def is_replaceable(path: Path, kind: Kind) -> bool:
    """Whether it is absent, of this kind, or empty as an interrupted run leaves it."""
    return not path.exists() or (path.is_file() and (not path.stat().st_size or kind.recognises(path)))


def check_replaceable(option: str, paths: Iterable[Path], kind: Kind) -> None:
    """Refuses to go on if writing or removing one of these would destroy something that is not of this kind."""
    for path in paths:
        try:
            if not is_replaceable(path, kind):
                raise InputError(f"{path} {kind.objection}; to keep it, move it or change {option}, or else delete it")
        except OSError as error:
            raise InputError(f"cannot read {path}, which would be replaced: {error.strerror}") from None


def check_outputs(outputs: Sequence[Output], inputs: Inputs = ()) -> None:
    """Checks that each output is a stream, or a distinct, writable file that holds only an earlier product."""
    read = {_identity(path): title for title, path in inputs if path}
    written: dict[object, str] = {}
    for output in outputs:
        option, path = output.option, output.path
        if _check_file(option, path):
            if title := read.get(identity := _identity(path)):
                raise InputError(f"{option} would overwrite {path}; give it a file of its own, not {title}")
            if (other := written.setdefault(identity, option)) != option:
                raise InputError(f"{other} and {option} both name {path}; give each a file of its own")
            check_replaceable(option, [path], output.kind)


def claim_outputs(outputs: Sequence[Output], inputs: Inputs = ()) -> None:
    """Checks the outputs, and then empties the earlier products so that a run which fails leaves no stale one."""
    check_outputs(outputs, inputs)
    for path in (output.path for output in outputs):
        if path.is_file() and not is_stream(path):
            write_whole(path, b"")


def check_folder(option: str, folder: Path) -> None:
    """Checks a folder that is to be written into. It need not exist yet."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        what = "a file" if nearest.exists() else "a link to nothing"
        raise InputError(f"{nearest} is {what}; give {option} a folder")


def is_same(one: Path, other: Path) -> bool:
    """Whether two paths name one file, through links or not. It need not exist yet."""
    return _identity(one) == _identity(other)


def _identity(path: Path) -> object:
    try:
        return (status := path.stat()).st_dev, status.st_ino
    except OSError:
        return os.path.realpath(path)


def _check_file(option: str, path: Path) -> bool:
    """Refuses a path that cannot be written. Returns False for a stream, which needs no other check."""
    try:
        if is_stream(path):
            return False
        with suppress(FileNotFoundError):
            path.stat()
        nearest = next(place for place in (path.resolve(), *path.resolve().parents) if place.exists())
        if path.is_dir():
            reason = "it is a folder"
        elif not os.access(nearest, os.W_OK):
            reason = f"{nearest} is read-only"
        else:
            return True
    except OSError as error:
        reason = str(error.strerror)
    raise InputError(f"cannot write {path}: {reason}; give {option} another file")
