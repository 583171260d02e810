"""Keeps the build cache within its bound, while other processes build in it and run from it.

A key has up to three things: the entry `KEY/`, work folders `KEY.work-*/`, and `KEY.lock`, which is held to make or
remove any of them. Whoever uses an entry holds a shared lock on its checksums. Locks end with their process.
"""

import fcntl
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from crosskern.errors import InputError
from crosskern.system.files import is_litter

CHECKSUMS = "checksums.json"  # its time is that of the entry's last use
_DEFAULT_BOUND = "5G"
_OURS = re.compile(r"([0-9a-f]{40})(\.lock|\.work-\w+)?")  # nothing else is ever removed
# A key looks like a Git commit's name, and CROSSKERN_CACHE may name a folder that has the user's builds of commits.
# So a folder is ours only if it holds nothing but the files of an entry, or the parts of a work folder.
_ENTRY_FILE = re.compile(r"checksums\.json|code-size|\w+_runner|lib\w+\.so")
_WORK_PARTS = {"source", "build", "entry"}


@dataclass(frozen=True, order=True)
class Entry:
    used: float
    size: int  # bytes
    folder: Path


def bound() -> int:
    """The cache's size limit in bytes."""
    text = os.environ.get("CROSSKERN_CACHE_SIZE") or _DEFAULT_BOUND
    if not (match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())):
        raise InputError(f"CROSSKERN_CACHE_SIZE is {text!r}, which is not a size; write it like 500M or 20G")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


@contextmanager
def holding(entry: Path, wait: bool = True) -> Iterator[None]:
    """Locks a key, so that its files may be changed. Without `wait`, it may raise BlockingIOError."""
    path = entry.with_suffix(".lock")
    while True:
        with path.open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_still(path, lock.fileno()):  # or the last holder has removed it
                try:
                    yield
                finally:
                    if not os.fstat(lock.fileno()).st_size:  # ours are empty
                        path.unlink(missing_ok=True)
                    fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if the process has forked
                return


def is_still(path: Path, descriptor: int) -> bool:
    """Whether the path leads to the file that was opened."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def entries(builds: Path) -> list[Entry]:
    """Lists the cache's entries, the least recently used first."""
    found = []
    for folder in (builds / key for key, names in _listing(builds).items() if key in names):
        with suppress(OSError), os.scandir(folder) as files:
            facts = {file.name: file.stat() for file in files}
            if CHECKSUMS in facts and any(name.endswith("_runner") for name in facts) and _are_ours(facts):
                found.append(Entry(facts[CHECKSUMS].st_mtime, sum(fact.st_size for fact in facts.values()), folder))
    return sorted(found)


def sweep(builds: Path) -> None:
    """Removes what killed builds have left."""
    for key, names in _listing(builds).items():
        if names != [key]:
            with suppress(OSError), holding(builds / key, wait=False):
                for name in names:
                    if ".work-" in name and _are_ours({path.name for path in (builds / name).glob("*")} - _WORK_PARTS):
                        shutil.rmtree(builds / name, ignore_errors=True)


def trim(builds: Path, most: int) -> None:
    """Removes entries until the rest have at most so many bytes, or are all in use."""
    found = entries(builds)
    excess = sum(entry.size for entry in found) - most
    for entry in found:
        if excess > 0:
            with suppress(OSError), holding(entry.folder, wait=False):
                _remove(entry.folder)
                excess -= entry.size


def _remove(folder: Path) -> None:
    """Removes an entry. It is first renamed to a work folder, so that `sweep` finishes an interrupted removal."""
    with suppress(FileNotFoundError), (folder / CHECKSUMS).open("r+b") as checksums:
        fcntl.flock(checksums, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder.rename(work := folder.with_suffix(f".work-{os.urandom(4).hex()}"))
        shutil.rmtree(work, ignore_errors=True)


def _are_ours(names: Iterable[str]) -> bool:
    return all(_ENTRY_FILE.fullmatch(name) or is_litter(Path(name)) for name in names)


def _listing(builds: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    with suppress(FileNotFoundError):
        for match in filter(None, map(_OURS.fullmatch, os.listdir(builds))):  # noqa: PTH208 - there are thousands
            names[match[1]].append(match[0])
    return names
