"""Suites on disk: finding them, their model and their cases."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from crosskern.arrays import check_count, read_array
from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.verification import tarball
from crosskern.verification.settings import Settings, read_settings

SETTINGS = "suite.toml"
# Wider than what can be imported, so that a suite in another format is reported and not passed over.
_MODEL_SUFFIXES = (".onnx", ".pb", ".tflite", ".h5", ".keras", ".pt2", ".tosa")
_ARRAY = re.compile(r"(input|output)_(\d+)\.(npy|pb)", re.IGNORECASE)
_NEAR_MISS = re.compile(r"(input|output)[-_ ]?\d*\.(npy|pb)", re.IGNORECASE)


@dataclass(frozen=True)
class FolderCase:
    path: Path

    def count(self, role: str) -> int:
        return len(self._files(role))

    def read(self, role: str, names: Sequence[str], are_chosen: bool) -> list[Array]:
        files = self._files(role)
        try:
            check_count(role, names, len(files))
        except InputError as error:
            raise InputError(f"{self.path}: {error}; give each a file, or choose among them in {SETTINGS}") from None
        return [read_array(path) for path in files]

    def _files(self, role: str) -> list[Path]:
        """Of the inputs or the outputs, in order."""
        matches = ((_ARRAY.fullmatch(path.name), path) for path in _entries(self.path))
        numbered = sorted((int(match[2]), path) for match, path in matches if match and match[1].lower() == role)
        misnamed = [] if numbered else [path for path in _entries(self.path) if _is_array(path, role)]
        if misnamed or [number for number, _ in numbered] != list(range(len(numbered))):
            names = ", ".join(path.name for path in misnamed or [path for _, path in numbered])
            raise InputError(f"{self.path} has {names}; number them from {role}_0 up, once each")
        return [path for _, path in numbered]


Case: TypeAlias = FolderCase | tarball.TarballCase


@dataclass(frozen=True)
class Suite:
    folder: Path
    settings: Settings
    cases: tuple[Case, ...]

    @property
    def model(self) -> Path:
        """Looked for only when asked for: a prebuilt library needs none."""
        if self.settings.model is not None:
            return self.folder / self.settings.model
        models = _models(self.folder)
        if not models:
            raise InputError(f"{self.folder} holds no model; add one, or set `model` in {SETTINGS}")
        if len(models) > 1:
            names = ", ".join(model.name for model in models)
            raise InputError(f"{self.folder} holds {names}; choose one with `model` in {SETTINGS}")
        return models[0]

    def inputs(self, case: Case, names: Sequence[str]) -> list[Array]:
        return case.read("input", names, are_chosen=bool(self.settings.inputs))

    def outputs(self, case: Case, names: Sequence[str]) -> list[Array]:
        return case.read("output", names, are_chosen=bool(self.settings.outputs))


def read_suite(folder: Path) -> Suite:
    if not folder.is_dir():
        reason = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {reason}; give the folder of a suite, or a folder of suites")
    if broken := [
        path for path in _entries(folder) if _is_lost_folder(path) or (path.name == SETTINGS and not path.exists())
    ]:
        raise InputError(f"{broken[0]} is a link to nothing; restore what it points to, or remove it")
    settings, cases = read_settings(_settings_file(folder)), _cases(folder)
    if not cases:
        raise InputError(f"{folder} has no cases; add a folder such as case0 with input_0.npy and output_0.npy")
    return Suite(folder, settings, cases)


def find_suites(paths: Iterable[Path]) -> list[Path]:
    """Whatever is meant to be a suite, valid or not. A path with none stays in, so that reading it says why."""
    found = [suite for path in paths for suite in (path.is_dir() and _search(path)) or [path]]
    return list({path.resolve(): path for path in found}.values())


def _search(root: Path) -> list[Path]:
    candidates = list(_candidates(root, set()))
    borrowed = set()  # a folder that only keeps other suites' models is no suite
    for folder in candidates:
        with suppress(InputError):
            if model := read_settings(_settings_file(folder)).model:
                borrowed.add((folder / model).resolve().parent)
    return [folder for folder in candidates if _is_suite(folder) or folder.resolve() not in borrowed]


def _candidates(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    is_suite = _is_suite(folder)
    if is_suite or _models(folder):
        yield folder
    cases = {case.path for case in _cases(folder)}
    for child in _entries(folder):
        if _is_lost_folder(child) and not is_suite:
            yield child
        elif child.is_dir() and child not in cases:
            yield from (inner for inner in _candidates(child, seen) if not is_suite or _is_suite(inner))


def _is_suite(folder: Path) -> bool:
    return _is_lost_folder(folder) or os.path.lexists(_settings_file(folder)) or bool(_cases(folder))


def _is_lost_folder(path: Path) -> bool:
    """A broken link may have been a case or a suite, and passing over it would be a false pass."""
    return not path.suffix and path.is_symlink() and not path.exists()


def _is_array(path: Path, role: str = "") -> bool:
    """Whether it is meant to be one of a case's files."""
    return bool(_NEAR_MISS.fullmatch(path.name)) and path.name.lower().startswith(role)


def _settings_file(folder: Path) -> Path:
    return next((path for path in _entries(folder) if path.name.lower() == SETTINGS), folder / SETTINGS)


def _models(folder: Path) -> list[Path]:
    return [p for p in _entries(folder) if p.suffix.lower() in _MODEL_SUFFIXES and not _ARRAY.fullmatch(p.name)]


def _cases(folder: Path) -> tuple[Case, ...]:
    return tuple(filter(None, map(_case, _entries(folder))))


def _case(path: Path) -> Case | None:
    if path.is_dir():
        return FolderCase(path) if any(map(_is_array, _entries(path))) else None
    return tarball.TarballCase(path) if tarball.is_case(path) else None


def _entries(folder: Path) -> list[Path]:
    """Without hidden files, and with case2 before case10."""
    try:
        visible = [path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX"]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    return sorted(visible, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name), path))
