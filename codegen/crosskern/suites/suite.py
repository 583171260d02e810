"""Finds suites on disk, and reads a suite's settings, model and cases."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from crosskern.arrays import check_count, read_array
from crosskern.errors import InputError
from crosskern.importers.external import SAVED_MODEL, model_file
from crosskern.ir.dtypes import Array
from crosskern.suites import tarball, tosa
from crosskern.suites.export_manifest import read_manifest
from crosskern.suites.record_file import RECORD, Record, check_files, damage, read_record
from crosskern.suites.settings import Settings, is_named, read_settings
from crosskern.suites.staging import finish_interrupted
from crosskern.suites.step_files import StepFile
from crosskern.suites.ties import TIES
from crosskern.suites.tolerance_file import RecordedOutput, read_tolerances
from crosskern.system.files import MACOS_FOLDER
from crosskern.system.text import natural_key

SETTINGS = "suite.toml"
# Wider than what can be imported, so that a suite in another format is reported and not passed over.
_MODEL_SUFFIXES = (".onnx", ".pb", ".tflite", ".h5", ".keras", ".pt2", ".tosa")
_SAVED_MODEL_EXTRAS = ("fingerprint.pb", "keras_metadata.pb")
ARRAY_FILE = re.compile(r"(input|output)_(\d+)\.(np[yz]|pb)", re.IGNORECASE)
_EXTENSION = re.compile(r"\.(?!v\d)[a-z][a-z0-9]*", re.IGNORECASE)  # of a file, unlike those of net_0.25 and net.v2
# With what savez, a browser, a file manager or a hidden extension makes of a name. Such a case must not be passed over.
_NEAR_MISS = re.compile(r"(input|output)[-_ ]?(\d*\.(npy|pb)|\d+( ?\(\d+\)|( -)? copy)?(\.np[yz]){1,2})", re.IGNORECASE)


@dataclass(frozen=True)
class FolderCase:
    path: Path
    digests: Mapping[str, str] = field(default_factory=dict, compare=False)  # of its files, if it was recorded
    is_sequence: bool = False  # its files hold the steps of one stream
    _sound: set[str] = field(default_factory=set, init=False, compare=False, repr=False)  # prefixes already checked

    def check(self, prefix: str) -> None:
        """Verifies the checksums of the recorded files whose paths have this prefix, such as `input` or `layers/`."""
        if prefix not in self._sound:  # or each step of a sequence would read them all again
            check_files(self.path, (x for x in self.digests.items() if x[0].startswith(prefix)), self.path.parent)
            self._sound.add(prefix)

    def count(self, role: str) -> int:
        return len(self._files(role))

    def read(self, role: str, names: Sequence[str], are_chosen: bool) -> list[Array]:
        """Of a sequence it reads the first step."""
        if self.is_sequence:
            return [next(file.steps()) for file in self.step_files(role, names)]
        return [read_array(path) for path in self._checked(role, names)]

    def step_files(self, role: str, names: Sequence[str]) -> list[StepFile]:
        return [StepFile(path) for path in self._checked(role, names)]

    def _checked(self, role: str, names: Sequence[str]) -> list[Path]:
        self.check(role)
        files = self._files(role)
        try:
            check_count(role, names, len(files))
        except InputError as error:
            raise InputError(f"{self.path}: {error}; give each a file, or choose among them in {SETTINGS}") from None
        return files

    @property
    def files(self) -> list[Path]:
        return [self.path / name for name in self.names]

    @cached_property
    def names(self) -> list[str]:
        """The names of the files that are meant as its arrays, even if they are misspelled."""
        return list(filter(_NEAR_MISS.fullmatch, _names(self.path)))

    def _files(self, role: str) -> list[Path]:
        """The input or output files, in order."""
        meant = [name for name in self.names if name.lower().startswith(role)]
        usable = (name for name in meant if self.is_sequence or not name.lower().endswith(".npz"))
        numbered = sorted((int(match[2]), match[0]) for match in map(ARRAY_FILE.fullmatch, usable) if match)
        if (meant and not numbered) or [number for number, _ in numbered] != list(range(len(numbered))):
            names = ", ".join([name for _, name in numbered] or sorted(meant))
            raise InputError(f"{self.path} has {names}; number them from {role}_0 up, once each, as .npy files")
        return [self.path / name for _, name in numbered]


Case: TypeAlias = FolderCase | tarball.TarballCase | tosa.TosaCase


def sequence_of(case: Case) -> FolderCase | None:
    return case if isinstance(case, FolderCase) and case.is_sequence else None


def ties_of(case: Case) -> Path | None:
    """The case's file of ties, if it has one."""
    if not isinstance(case, FolderCase) or case.is_sequence:
        return None
    case.check(TIES)
    return path if (path := case.path / TIES).exists() else None


@dataclass(frozen=True)
class Suite:
    folder: Path
    settings: Settings
    cases: tuple[Case, ...]
    record: Record | None = field(default=None, compare=False)

    @property
    def settings_file(self) -> Path:
        return _settings_file(self.folder)

    @cached_property
    def model(self) -> Path:
        """The model's file. It is looked for on first use, since verifying a prebuilt library needs none."""
        if self.record:  # unless suite.toml names a model of another name, to hold it to the same outputs
            name = next(iter(self.record.model))
            if (path := model_file(self.folder / (self.settings.model or name))).name == name:
                check_files(path.parent, self.record.model.items(), self.folder)
                return path
        if self.settings.model is not None:
            _check_spelling(self.settings.model, self.settings_file)
            return model_file(self.folder / self.settings.model)
        if tosa.is_test(self.folder):
            return tosa.TosaCase(self.folder / tosa.DESCRIPTION).model
        models = _models(self.folder) or _saved_models(self.folder)
        if not models:
            raise InputError(f"{self.folder} holds no model; add one, or set `model` in {SETTINGS}")
        if len(models) > 1:
            names = ", ".join(str(model.relative_to(self.folder)) for model in models)
            raise InputError(f"{self.folder} holds {names}; choose one with `model` in {SETTINGS}")
        return models[0]

    @cached_property
    def recorded_tolerances(self) -> list[RecordedOutput]:
        return read_tolerances(self.folder)

    def inputs(self, case: Case, names: Sequence[str]) -> list[Array]:
        return case.read("input", names, are_chosen=bool(self.settings.inputs))

    def outputs(self, case: Case, names: Sequence[str]) -> list[Array]:
        return case.read("output", names, are_chosen=bool(self.settings.outputs))


def read_suite(folder: Path) -> Suite:
    if not folder.is_dir():
        reason = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {reason}; give a suite, which `crosskern record MODEL -o SUITE` makes of a model")
    finish_interrupted(folder)
    entries = _entries(folder)
    if broken := [p for p in entries if _is_broken_link(p) or (p.name.lower() == SETTINGS and not p.exists())]:
        raise InputError(f"{broken[0]} is a link to nothing; restore what it points to, or remove it")
    settings, record = suite_settings(folder), read_record(folder)
    cases = tuple(_marked(case, settings) for case in _cases(entries, record.cases if record else {}))
    if record and (lost := sorted(record.cases.keys() - {case.path.name for case in cases})):
        others = f", like {len(lost) - 1} more" if len(lost) > 1 else ""
        raise damage(f"the case {folder / lost[0]} was recorded, but is missing{others}", folder)
    if not cases and not settings.expected_refusal:
        raise InputError(f"{folder} has no cases; add a folder such as case0 with input_0.npy and output_0.npy")
    lists = [("cases", mark.cases) for mark in (*settings.skip.values(), *settings.expected_failure.values())]
    for key, patterns in [*lists, ("sequences", settings.sequences)]:
        for pattern in patterns:
            if pattern != "*" and not any(is_named(case.path.name, pattern) for case in cases):
                raise InputError(f"{folder / SETTINGS}: `{key}` has {pattern!r}, but no case has such a name")
    return Suite(folder, settings, cases, record)


def _marked(case: Case, settings: Settings) -> Case:
    if not any(is_named(case.path.name, pattern) for pattern in settings.sequences):
        return case
    if not isinstance(case, FolderCase):
        raise InputError(f"{case.path} is no folder, so it cannot be a sequence; narrow `sequences` in {SETTINGS}")
    return replace(case, is_sequence=True)


def suite_settings(folder: Path) -> Settings:
    settings = read_settings(_settings_file(folder))
    return tosa.TosaCase(folder / tosa.DESCRIPTION).settings(settings) if tosa.is_test(folder) else settings


def _settings_file(folder: Path) -> Path:
    """Finds suite.toml in any letter case. Missing it could loosen a tolerance, so a near miss is an error."""
    names = sorted(_names(folder))
    if len(found := [name for name in names if name.lower() == SETTINGS]) > 1:
        raise InputError(f"{folder} holds {' and '.join(found)}; keep one")
    if not found and (other := next((name for name in names if name.lower() == f"{SETTINGS}.txt"), None)):
        raise InputError(f"{folder / other} has the extension that an editor adds; rename it to {SETTINGS}")
    return folder / (found[0] if found else SETTINGS)


def _check_spelling(model: str, settings: Path) -> None:
    """Windows and macOS find a file by names that Linux does not, and some of those look the same as the right one."""

    def folded(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    path = settings.parent
    if os.path.lexists(path / model):
        return
    for part in Path(model.replace("\\", "/")).parts:
        path /= next((other.name for other in path.glob("*") if folded(other.name) == folded(part)), part)
    if path.exists():
        cause = "its slashes, its case or the encoding of its accents"
        raise InputError(f"{settings}: model = {model!a} differs from {str(path)!a} in {cause}; make them the same")


def find_suites(paths: Iterable[Path]) -> list[Path]:
    """Finds the suites under the paths, valid or not. A path with none is returned too, so that reading it says why."""
    found = [suite for path in paths for suite in (path.is_dir() and _search(path)) or [path]]
    return list({path.resolve(): path for path in found}.values())


def has_suites(folder: Path) -> bool:
    return bool(_search(folder))


def _search(root: Path) -> list[Path]:
    candidates = list(_candidates(root, set()))
    borrowed = set()  # a folder that only keeps other suites' models is no suite
    for folder in candidates:
        with suppress(InputError):
            if model := suite_settings(folder).model:
                borrowed.add(model_file(folder / model).resolve().parent)
    return [folder for folder in candidates if folder.resolve() not in borrowed or _is_suite(folder)]


def _candidates(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    if manifest := read_manifest(folder):  # a suite that it has lost is reported
        yield from (folder / name for name in manifest.suites)
    is_suite = _is_suite(folder)
    if is_suite or _models(folder):
        yield folder
    for child in _entries(folder):
        if _is_broken_link(child) and not is_suite:
            yield child
        elif child.is_dir() and not _case(child):
            yield from (inner for inner in _candidates(child, seen) if not is_suite or _is_suite(inner))


def _is_suite(folder: Path) -> bool:
    if _is_broken_link(folder):
        return True
    return any(name.lower() in (SETTINGS, RECORD) or _case(folder / name) for name in _names(folder))


def _is_broken_link(path: Path) -> bool:
    """A broken link may have been a case or a suite, and passing over it would be a false pass."""
    return not _EXTENSION.fullmatch(path.suffix) and path.is_symlink() and not path.exists()


def _models(folder: Path) -> list[Path]:
    names = [
        name for name in _names(folder) if name.lower().endswith(_MODEL_SUFFIXES) and not ARRAY_FILE.fullmatch(name)
    ]
    if SAVED_MODEL in names:
        names = [name for name in names if name not in _SAVED_MODEL_EXTRAS]
    return [folder / name for name in sorted(names)]


def _saved_models(folder: Path) -> list[Path]:
    return [model for child in _entries(folder) if (model := model_file(child)) != child and not _is_suite(child)]


def case_names(folder: Path) -> list[str]:
    return [case.path.name for case in _cases(_entries(folder), {})] if folder.is_dir() else []


def _cases(entries: Iterable[Path], digests: Mapping[str, Mapping[str, str]]) -> Iterator[Case]:
    return filter(None, (_case(path, digests.get(path.name)) for path in entries))


def _case(path: Path, digests: Mapping[str, str] | None = None) -> Case | None:
    if path.is_dir():  # a TOSA test is a suite, though its arrays have names such as input-0.npy
        return case if (case := FolderCase(path, digests or {})).names and not tosa.is_test(path) else None
    if path.name == tosa.DESCRIPTION and tosa.is_test(path.parent):
        return tosa.TosaCase(path)
    return tarball.TarballCase(path) if tarball.is_case(path) else None


def _entries(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(_names(folder), key=natural_key)]


def _names(folder: Path) -> list[str]:
    """Lists a folder without its hidden files, in no order."""
    try:
        names = os.listdir(folder)  # noqa: PTH208 - making a Path of each costs more than the listing
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    return [name for name in names if not name.startswith(".") and name != MACOS_FOLDER]
