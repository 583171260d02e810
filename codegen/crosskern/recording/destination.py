"""Checks the folder that a suite is recorded into, places the model there, and protects the user's files."""

import os
import shlex
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from crosskern.errors import InputError
from crosskern.importers.external import external_data
from crosskern.suites.record_file import RECORD, Record, read_record
from crosskern.suites.settings import Settings
from crosskern.suites.staging import finish_interrupted, staged
from crosskern.suites.suite import ARRAY_FILE, SETTINGS, Suite, case_names, suite_settings
from crosskern.suites.ties import TIES
from crosskern.suites.tolerance_file import TOLERANCES
from crosskern.system.files import digest


@dataclass(frozen=True)
class PlacedModel:
    path: str  # for suite.toml
    digests: dict[str, str]
    is_copied: bool


def open_destination(folder: Path, model: Path) -> Suite:
    """Reads the existing suite, without its cases. Refuses a folder that has another purpose."""
    if file := next((path for path in (folder, *folder.parents) if path.exists() and not path.is_dir()), None):
        raise InputError(f"{file} is a file; give -o a folder")
    if not folder.exists():
        return Suite(folder, Settings(), ())
    finish_interrupted(folder)
    if not (record := read_record(folder)):
        if case_names(folder):
            raise InputError(f"{folder} holds cases that `crosskern record` did not make; give -o a new folder")
        others = [path for path in folder.iterdir() if not path.name.startswith(".") and path.name.lower() != SETTINGS]
        if others and not _relative_path(folder, model):
            raise InputError(f"{folder} holds {min(others).name}, and is no recorded suite; give -o a new folder")
    return Suite(folder, suite_settings(folder), (), record)


def place_model(model: Path, old: Suite, draft: Path) -> PlacedModel:
    """Copies the model into the draft, unless it already lies in the suite or where suite.toml says."""
    digests, before = _model_digests(model), old.record
    named = old.settings.model and old.folder / old.settings.model
    is_named = named and named.name == model.name and named.exists() and named.samefile(model)
    if path := (old.settings.model if is_named else _relative_path(old.folder, model)):
        is_ours = before and before.is_model_copied and before.model == digests and path == model.name
        return PlacedModel(path, digests, bool(is_ours))
    ours = before.files if before else set()
    theirs = [name for name in digests if name not in ours and os.path.lexists(old.folder / name)]
    if other := next((n for n in theirs if not (old.folder / n).is_file() or digest(old.folder / n) != digests[n]), ""):
        raise _in_the_way(old.folder / other)
    for name in digests.keys() - theirs:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(model.parent / name, draft / name)
    return PlacedModel(model.name, digests, not theirs)


def check_case_names(old: Suite, names: Iterable[str]) -> None:
    if os.path.lexists(old.folder / TOLERANCES) and not (old.record and old.record.tolerances):
        raise _in_the_way(old.folder / TOLERANCES)
    for name in names:
        is_ours = old.record and name in old.record.cases
        if not is_ours and (old.folder / name).exists() and any((old.folder / name).glob("*put_*")):
            raise _in_the_way(old.folder / name)
        ours = old.record.cases.get(name, {}) if old.record else {}
        arrays = (path for path in (old.folder / name).glob("*") if ARRAY_FILE.fullmatch(path.name))
        if other := next((path for path in arrays if path.name not in ours), None):
            raise _in_the_way(other)
        if other := next((p for p in (old.folder / name).glob("layers/[!.]*") if f"layers/{p.name}" not in ours), None):
            raise InputError(f"{other} was not recorded, and would not fit the new inputs; move it away")


def check_inputs_are_kept(old: Suite, given: Collection[str], seeded: Collection[str]) -> None:
    """Refuses to put seeded values in the place of inputs that came from the user's files."""
    if not (record := old.record):
        return
    was_seeded = record.inputs.keys() - record.given_files.keys()
    for name, files in record.given_files.items():
        kept = [old.folder / file for file in files if (old.folder / file).exists()]
        if kept and name not in given and set(seeded) - was_seeded:
            raise InputError(
                f"{kept[0]} holds your own input ({record.inputs[name]}), and seeded values would replace it; "
                f"give the files again, or the suite's copies as in {shlex.quote(f'{name}={kept[0]}')}, "
                "or give -o a new folder"
            )


def back_up_user_files(old: Suite, new: Record, draft: Path) -> str:
    """Keeps a copy of what recording could not make again, and gives the folder of the copies if there are any.

    Those are the recorded files that have changed since, and the user's own inputs unless the new suite has them too.
    """
    if not (record := old.record):
        return ""
    folder = next(name for n in count(1) if not os.path.lexists(old.folder / (name := f".replaced-{n}")))
    digests, surviving = _digests(record), set(_digests(new).values())
    dropped = {name for files in record.given_files.values() for name in files if digests[name] not in surviving}
    for name in record.files:
        path = old.folder / name
        if path.is_file() and (name in dropped or name in record.accepted or digest(path) != digests[name]):
            (draft / folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, draft / folder / name)
    return folder if (draft / folder).exists() else ""


def accept(folder: Path) -> list[str]:
    """Stores new checksums for the recorded files, and returns the names of those that had changed or gone."""
    finish_interrupted(folder)
    if not (folder.is_dir() and read_record(folder)):
        raise InputError(f"{folder} is no recorded suite, so it has no checksums to change")
    with staged(folder) as draft:
        old = read_record(folder)
        assert old
        model = Suite(folder, suite_settings(folder), ()).model
        if not model.is_file():
            raise InputError(f"{model} is missing; restore it, or set `model` in {SETTINGS}")
        present = {
            case: {name: digest(path) for name in files if (path := folder / case / name).is_file()}
            for case, files in old.cases.items()
        }
        cases = {case: files for case, files in present.items() if any(map(ARRAY_FILE.fullmatch, files))}
        digests = _model_digests(model)
        cases = {case: _without_stale_layers(old.cases[case], now, digests != old.model) for case, now in cases.items()}
        new = replace(old, model=digests, cases=cases)
        changed = sorted({name for name, _ in _digests(old).items() ^ _digests(new).items()})
        is_copied = old.is_model_copied and old.model == new.model
        accepted = tuple(sorted({*old.accepted, *changed}))
        (draft / RECORD).write_bytes(replace(new, is_model_copied=is_copied, accepted=accepted).encoded())
    return changed


def _without_stale_layers(before: dict[str, str], now: dict[str, str], is_new_model: bool) -> dict[str, str]:
    """Layers that were recorded for other inputs or another model would make `debug` blame sound code.

    Ties go with their inputs. They stay for another model, since they only help code to give the recorded values.
    """
    changed = {name for name, _ in before.items() ^ now.items()}
    if has_new_inputs := any(name.startswith("input_") for name in changed):
        now = {name: value for name, value in now.items() if name != TIES}
    is_stale = is_new_model or has_new_inputs
    if not is_stale or any("/" in name for name in changed):
        return now
    return {name: value for name, value in now.items() if "/" not in name}


def _digests(record: Record) -> dict[str, str]:
    arrays = {f"{case}/{name}": value for case, files in record.cases.items() for name, value in files.items()}
    return record.model | arrays | {TOLERANCES: record.tolerances}


def _model_digests(model: Path) -> dict[str, str]:
    return {str(path.relative_to(model.parent)): digest(path) for path in (model, *external_data(model))}


def _relative_path(folder: Path, model: Path) -> str | None:
    """The model's path from the folder, if it lies there."""
    path, root = model.parent.resolve() / model.name, folder.resolve()
    return str(path.relative_to(root)) if path.is_relative_to(root) else None


def _in_the_way(path: Path) -> InputError:
    return InputError(f"{path} was not recorded, and recording would overwrite it; move it away")
