"""Uploads files to a board, where they are cached under their checksums."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from crosskern.boards.ssh.hold import BoardLock
from crosskern.errors import BoardFailure

_MB = 1 << 20
_SPARE = 1 << 16  # bytes, for the file system's own use
_OURS = re.compile(r"([0-9a-f]{64}|[\w.-]+\.part):(\d+)")


@dataclass(frozen=True)
class File:
    path: Path
    size: int
    name: str
    fingerprints: tuple[str, ...]  # whichever of them the board's tools can take

    def on_board(self, hold: BoardLock) -> str:
        """Its path from the hold's folder. The detour through the hold's id marks a process as the hold's."""
        return f"../../holds/{hold.id}/../../files/{self.name}"


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_MB), b"")


def describe_file(path: Path) -> File:
    sha256, md5, size = hashlib.sha256(), hashlib.md5(usedforsecurity=False), 0
    for block in _blocks(path):
        sha256.update(block)
        md5.update(block)
        size += len(block)
    return File(path, size, sha256.hexdigest(), (sha256.hexdigest(), md5.hexdigest(), str(size)))


def free_bytes(facts: dict[str, str]) -> int | None:
    """Parses the free space from the output of `df`. Returns None if that does not give it."""
    figures = re.search(r"\s([1-9]\d*)\s+\d+\s+(\d+)\s+\d+%", facts.get("space", ""))
    return int(figures[2]) << 10 if figures else None


def megabytes(size: float) -> str:
    return f"{size / _MB:.1f} MB"


def upload(hold: BoardLock, files: Sequence[File], facts: dict[str, str]) -> None:
    """Uploads the files that the board lacks or has damaged. `facts` is the output of board.sh's `survey`."""
    missing = [file for file in files if facts.get(file.name) not in file.fingerprints]
    if names := _to_remove(hold, files, missing, facts):
        hold.connection.run("remove", hold.id, *names)
    for file in missing:
        done = hold.connection.run("receive", hold.id, file.name, " ".join(file.fingerprints), data=_blocks(file.path))
        if done.status:
            hold.confirm()
            cause = done.log.strip().rpartition("\n")[2]
            raise BoardFailure(f"cannot store a file in {facts['folder']} ({cause}); check its disk and free space")


def _to_remove(hold: BoardLock, files: Sequence[File], missing: Sequence[File], facts: dict[str, str]) -> list[str]:
    """Chooses files to delete: damaged ones, and the least recently used until the limit and the disk are met."""
    limit, needed = hold.connection.keys.max_size_mb * _MB, sum(file.size for file in files)
    if needed > limit:
        raise BoardFailure(f"the run needs {megabytes(needed)} there, over its limit; raise max_size_mb")
    stored = {found[1]: int(found[2]) for found in map(_OURS.fullmatch, facts["files"].split()) if found}
    damaged = {file.name: stored[file.name] for file in missing if file.name in stored}
    others = {name: size for name, size in stored.items() if all(name != file.name for file in files)}
    excess = needed + sum(others.values()) - limit
    if missing and (free := free_bytes(facts)) is not None:
        wanted, free = sum(file.size for file in missing) + _SPARE, free + sum(damaged.values())
        if wanted > (most := free + sum(others.values())):
            raise BoardFailure(
                f"{facts['folder']} has {megabytes(most)} of free space, and the run needs {megabytes(wanted)}; "
                "free some, or set another workdir"
            )
        excess = max(excess, wanted - free)
    names = list(damaged)
    for name, size in others.items():
        if excess > 0:
            names.append(name)
            excess -= size
    return names
