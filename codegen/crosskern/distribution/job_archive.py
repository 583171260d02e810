"""Packs the files of a job for a machine that cannot see them."""

import os
import pickle
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from crosskern.suites.record_file import RECORD
from crosskern.suites.suite import read_suite
from crosskern.suites.ties import TIES
from crosskern.suites.tolerance_file import TOLERANCES
from crosskern.system.validation import encode_toml, read_toml
from crosskern.verification.job import Job
from crosskern.verification.results import Result

CHUNK = 8 << 20  # bytes: about as much as the sender holds at once
_SUITE = "suite"


class JobArchive:
    """Holds only what verifying reads, and no notes, data sets or other suites that are in the folder."""

    def __init__(self, job: Job) -> None:
        """Raises InputError for a suite that no machine could get as far as building."""
        suite = read_suite(job.folder)
        self._files: dict[str, Path | bytes] = {}
        self.origins = {_SUITE: str(job.folder)}  # what the user calls each of its folders
        for case in suite.cases:
            self._add(_SUITE, job.folder, case.files)
        recorded = job.folder / TOLERANCES, *(case.path / TIES for case in suite.cases)
        self._add(_SUITE, job.folder, filter(os.path.lexists, recorded))
        settings = suite.settings_file if suite.settings_file.exists() else None
        if settings:
            self._add(_SUITE, job.folder, [settings])
        if suite.record:
            self._add(_SUITE, job.folder, [job.folder / RECORD])
        needed = job.dependencies(suite)
        for group in (needed, *needed.others):
            self._add(str(Path(_SUITE, group.destination)), group.folder, group.paths)
        if settings and needed.settings:
            table = {**read_toml(settings), **needed.settings}
            self._files[f"{_SUITE}/{settings.name}"] = encode_toml(table)

    def _add(self, folder: str, origin: Path, paths: Iterable[Path]) -> None:
        self.origins[folder] = str(origin)
        self._files |= {os.path.normpath(folder / path.relative_to(origin)): path for path in paths}

    def chunks(self) -> Iterator[bytes]:
        pieces, size = [], 0
        for name, source in self._files.items():
            for piece in _pieces(source):
                pieces.append((name, piece))
                size += len(name) + len(piece or b"")
                if size >= CHUNK:
                    yield pickle.dumps(pieces)
                    pieces, size = [], 0
        yield pickle.dumps(pieces)


def _pieces(source: Path | bytes) -> Iterator[bytes | None]:
    """Reads a file in chunks. None stands for one that cannot be opened, which fails only its own case."""
    if isinstance(source, bytes):
        yield source
    elif source.is_file() and os.access(source, os.R_OK):
        yield b""
        with source.open("rb") as file:
            yield from iter(lambda: file.read(CHUNK), b"")
    else:
        yield None


def unpack(job: Job, chunks: Iterable[bytes], root: Path) -> Job:
    """Writes an archive's files under `root`, and returns the job as it runs from there."""
    for chunk in chunks:
        for name, piece in pickle.loads(chunk):
            path = root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if piece is None:
                path.symlink_to(root / "nothing")
            else:
                with path.open("ab") as file:
                    file.write(piece)
    return job.moved_to(root / _SUITE)


def with_users_paths(result: Result, root: Path, origins: dict[str, str]) -> Result:
    """Puts the user's paths into a result's texts. `origins` are those of the archive unpacked in `root`."""
    renames: dict[str, str] = {}
    for folder, origin in origins.items():
        for spelling in (f"{root}/{folder}", os.path.normpath(f"{root}/{folder}")):
            renames |= {spelling: origin, f"{spelling}/": "" if origin == "." else f"{origin.rstrip('/')}/"}
    pattern = re.compile("|".join(map(re.escape, sorted(renames, key=len, reverse=True))))
    texts = {field.name: text for field in fields(result) if isinstance(text := getattr(result, field.name), str)}
    renamed: dict[str, Any] = {name: pattern.sub(lambda old: renames[old[0]], text) for name, text in texts.items()}
    return replace(result, **renamed)
