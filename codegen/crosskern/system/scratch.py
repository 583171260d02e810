"""Temporary folders. A killed process cannot remove its own, so the next one that needs a folder does."""

import fcntl
import os
import re
import shutil
import tempfile
import uuid
import weakref
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from crosskern.errors import EnvironmentFailure

# A folder's lock is not seen by the other machines that share its disk, so each sweeps only its own.
_PREFIX = f"crosskern-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
_OURS = re.compile(rf"\.?{_PREFIX}[0-9a-f]{{32}}")  # nothing else is ever removed


class Scratch:
    """It is locked while it is in use, and a lock ends with its process. As a context manager it gives its path."""

    def __init__(self, parent: Path | None = None) -> None:
        """By default it lies in the system's folder. Among a user's files it is hidden."""
        root = Path(parent or tempfile.gettempdir()).absolute()
        _sweep(root)
        while True:
            self.path = root / f"{'.' if parent else ''}{_PREFIX}{uuid.uuid4().hex}"
            self.path.mkdir(0o700)
            with suppress(FileNotFoundError):  # another process may sweep it before it is locked
                self.close = weakref.finalize(self, _remove, self.path, lock := os.open(self.path, os.O_RDONLY))
                with suppress(OSError):  # where folders cannot be locked, none is swept
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if self.path.exists():
                    return

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def is_empty(folder: Path) -> bool:
    """Whether it is absent, or holds nothing but a killed process's scratch folders."""
    return all(_OURS.fullmatch(path.name) for path in folder.glob("*"))


def copy_whole(source: Path, folder: Path) -> None:
    """Copies a folder to one that is empty or absent. An absent one appears in a single step, or not at all."""
    is_new = not folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Scratch(folder.parent if is_new else folder) as work:
        try:
            copy = Path(shutil.copytree(source, work / "copy"))
        except shutil.Error as error:
            raise EnvironmentFailure(f"cannot write {folder}: {error.args[0][0][2]}") from None
        if is_new:
            copy.rename(folder)
        else:  # it may be a mount point or the working folder, so it stays
            for path in sorted(copy.iterdir(), key=Path.is_dir):  # a suite's settings come before its cases
                path.rename(folder / path.name)


def _remove(path: Path, lock: int) -> None:
    shutil.rmtree(path, ignore_errors=True)
    os.close(lock)


@cache
def _sweep(root: Path) -> None:
    with suppress(OSError):
        for name in filter(_OURS.fullmatch, os.listdir(root)):  # noqa: PTH208 - there may be thousands
            with suppress(OSError):
                lock = os.open(root / name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    if os.fstat(lock).st_uid == os.getuid():
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(root / name)
                finally:
                    os.close(lock)
