"""Makes temporary folders, and writes whole folders atomically.

A killed process cannot remove its temporary folders, so the next process that needs one does.
"""

import fcntl
import os
import re
import shutil
import tempfile
import uuid
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from crosskern.errors import EnvironmentFailure

# A folder's lock is not seen by the other machines that share its disk, so each sweeps only its own.
_PREFIX = f"crosskern-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
_OURS = re.compile(rf"\.?{_PREFIX}[0-9a-f]{{32}}")  # nothing else is ever removed


class Scratch:
    """A temporary folder, locked until it is closed or its process ends. As a context manager it gives its path."""

    def __init__(self, parent: Path | None = None) -> None:
        """It is made in the system's temporary folder, or as a hidden folder in `parent`."""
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


@contextmanager
def drafted_folder(folder: Path, replace: bool = False) -> Iterator[Path]:
    """Gives a hidden folder to fill, and renames it to `folder` if the block succeeds.

    Unless it is to be replaced, an existing `folder` must be empty. It is then kept, since it may be a mount point or
    the working folder, and the draft's contents are moved into it.
    """
    is_kept = folder.exists() and not replace
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Scratch(folder if is_kept else folder.parent) as work:
        (draft := work / "new").mkdir()
        yield draft
        if is_kept:
            for path in sorted(draft.iterdir(), key=Path.is_dir):  # a suite's settings come before its cases
                path.rename(folder / path.name)
        else:
            if replace and folder.exists():
                folder.rename(work / "old")
            draft.rename(folder)


def copy_whole(source: Path, folder: Path) -> None:
    """Copies a folder to one that is empty or absent, as `drafted_folder` does."""
    with drafted_folder(folder) as draft:
        try:
            shutil.copytree(source, draft, dirs_exist_ok=True)
        except shutil.Error as error:
            raise EnvironmentFailure(f"cannot write {folder}: {error.args[0][0][2]}") from None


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
