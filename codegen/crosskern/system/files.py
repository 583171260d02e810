"""Writes files atomically, so that a full disk or a killed process never leaves a part of one, and reads them."""

import errno
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from crosskern.errors import EnvironmentFailure, InputError

LFS_POINTER = b"version https://git-lfs"  # the start of a file that Git LFS has not fetched
MACOS_FOLDER = "__MACOSX"  # macOS adds it to the zip archives that it makes
_DRAFT = re.compile(r"\.crosskern-(draft|[0-9a-f]{16})")
_LITTER = re.compile(rf"\._.*|\.DS_Store|{MACOS_FOLDER}|Thumbs\.db|desktop\.ini")
# Why renaming fails where writing would not: a mount point, a sticky folder, or a draft that another run removed.
_NOT_REPLACEABLE = (errno.EBUSY, errno.EPERM, errno.EACCES, errno.ENOENT)
_MAX_LINKS = 40  # as in Linux


def read_file(path: Path, size: int = -1) -> bytes:
    """Reads a user's file, or its first `size` bytes. A failure is an `InputError`."""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def write_whole(path: Path, content: str | bytes) -> None:
    """Writes one file as `write_all` does. Text is written as UTF-8."""
    write_all({path: content if isinstance(content, bytes) else content.encode(errors="backslashreplace")})


def write_all(files: Mapping[Path, bytes]) -> None:
    """Writes a hidden draft beside each file, and then renames the drafts in order. A full disk thus changes no file.

    A symbolic link is followed. Other hard links to a file keep its old content. What cannot be replaced, such as a
    pipe or a file that is mounted into a container, is written to directly.
    """
    drafts: dict[Path, Path] = {}
    try:
        for path, data in files.items():
            with _reporting_failure(path):
                if _can_be_replaced(path):
                    drafts[path] = path.resolve().with_name(f".crosskern-{os.urandom(8).hex()}")
                    drafts[path].parent.mkdir(parents=True, exist_ok=True)
                    drafts[path].write_bytes(data)
        for path, data in files.items():
            if not (path in drafts and _replace(drafts[path], path.resolve())):
                with _reporting_failure(path):
                    _write_directly(path, data)
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a terminal or a file that was opened for us, so that writing to it replaces nothing."""
    return _descriptor(path) is not None or path.is_fifo() or path.is_char_device()


def is_draft(path: Path) -> bool:
    return bool(_DRAFT.fullmatch(path.name)) and path.is_file()


def remove_drafts(folder: Path) -> None:
    """Removes the drafts that a killed process left in a folder."""
    for draft in filter(is_draft, folder.glob(".crosskern-*")):
        draft.unlink(missing_ok=True)


def is_litter(path: Path) -> bool:
    """Whether it is one of the files and folders that macOS and Windows leave anywhere."""
    return bool(_LITTER.fullmatch(path.name))


def digest(path: Path) -> str:
    """The SHA-256 of a file, in hexadecimal."""
    sha256 = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            sha256.update(block)
    return sha256.hexdigest()


def _can_be_replaced(path: Path) -> bool:
    return not is_stream(path) and (not path.exists() or os.access(path.resolve().parent, os.W_OK))


def _replace(draft: Path, path: Path) -> bool:
    with suppress(OSError):
        draft.chmod(path.stat().st_mode)
    try:
        draft.replace(path)
    except OSError as error:
        if error.errno not in _NOT_REPLACEABLE:
            raise
        return False
    return True


def _write_directly(path: Path, data: bytes) -> None:
    if (descriptor := _descriptor(path)) is not None:  # opening it again would empty a log that it is redirected to
        with os.fdopen(descriptor, "wb", closefd=False) as stream:
            stream.write(data)
        return
    try:
        path.write_bytes(data)
    except OSError:
        with suppress(OSError):
            os.truncate(path, 0)
        raise


def _descriptor(path: Path) -> int | None:
    """The file descriptor that a path such as /dev/stdout or /dev/fd/3 stands for."""
    for _ in range(_MAX_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


@contextmanager
def _reporting_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EnvironmentFailure(f"cannot write {path}: {error.strerror}") from None
