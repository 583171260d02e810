"""Puts a recording into a suite's folder, whole or not at all.

The files are first written into a hidden folder there. Renaming that folder is the moment of commitment: before it the
old suite is untouched, and after it whoever opens the suite finishes the move. The suite's folder itself is never
replaced, since it may be a mount point or the working folder, and holds the user's files.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.suites.record_file import RECORD, read_record

_DRAFT, _COMMITTED = ".crosskern-draft", ".crosskern-committed"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a folder to fill, with a record among its files. It replaces the earlier record's files at the end."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder, waits=False):
        _finish(folder)
        shutil.rmtree(draft := folder / _DRAFT, ignore_errors=True)  # of a recording that was killed
        try:
            draft.mkdir()
            yield draft
            _check_destinations(folder, [*_files(draft), *_stale(folder, draft)])
            draft.rename(folder / _COMMITTED)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            _prune(made)
            raise
        _finish(folder)


def finish_interrupted(folder: Path) -> None:
    """Finishes a recording that was interrupted after it was committed."""
    if (folder / _COMMITTED).exists():
        try:
            with _locked(folder, waits=True):
                _finish(folder)
        except OSError as error:
            raise EnvironmentFailure(f"cannot finish the interrupted recording in {folder}: {error}") from None


@contextmanager
def _locked(folder: Path, waits: bool) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except BlockingIOError:
            raise InputError(f"another `crosskern record` is writing {folder}; wait for it to end") from None
        except OSError:  # NFS cannot lock a folder
            pass
        yield
    finally:
        os.close(handle)


def _finish(folder: Path) -> None:
    """Moves a committed draft into place. It is safe to repeat, since the old record is replaced last."""
    if not (new := folder / _COMMITTED).exists():
        return
    if new.is_symlink():
        raise InputError(f"{new} is a link, which no recording makes; remove it")
    if (new / RECORD).exists():
        stale, names = _stale(folder, new), sorted(_files(new), key=lambda name: name == RECORD)
        _check_destinations(folder, [*stale, *names])
        for name in stale:
            (folder / name).unlink(missing_ok=True)
        _prune(folder / parent for parent in sorted(_parents(stale), reverse=True))
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).replace(folder / name)
    shutil.rmtree(new)


def _stale(folder: Path, new: Path) -> set[str]:
    before, after = read_record(folder), read_record(new)
    assert after
    return before.files - after.files - after.model.keys() if before else set()


def _check_destinations(folder: Path, names: list[str]) -> None:
    """Refuses anything that would stop the move half-way, or lead it out of the suite."""
    for path in (folder / parent for parent in _parents(names)):
        if path.is_symlink() or (path.exists() and not (path.is_dir() and os.access(path, os.W_OK))):
            raise InputError(f"{path} is a link, a file or read-only, where recording needs a folder; move it away")
    if blocked := next((name for name in names if (folder / name).is_dir()), None):
        raise InputError(f"{folder / blocked} is a folder, where recording needs a file; move it away")


def _files(folder: Path) -> list[str]:
    return [os.path.relpath(f"{root}/{name}", folder) for root, _, names in os.walk(folder) for name in names]


def _parents(names: Iterable[str]) -> set[Path]:
    inner = {Path(name.rpartition("/")[0]) for name in names}
    return {parent for path in inner for parent in (path, *path.parents)} - {Path()}


def _prune(folders: Iterable[Path]) -> None:
    for path in folders:
        with suppress(OSError):  # it holds something else
            path.rmdir()
