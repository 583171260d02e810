"""Reads and writes layers as `NNN_<name>.npy`, with a names.json that gives each file's exact tensor name."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from crosskern.arrays import encode_array, read_array
from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.suites.layer_files import encode_names, file_names, file_stem
from crosskern.suites.step_files import StepFile
from crosskern.suites.suite import Case
from crosskern.suites.tarball import TarballCase
from crosskern.system.files import remove_drafts, write_whole
from crosskern.system.outputs import Kind, check_folder, check_replaceable

_NAMES = "names.json"
_NUMBERED = re.compile(r"[0-9]{3,9}_(.*)\.npy", re.DOTALL | re.IGNORECASE)


def read_layers(
    case: Case, names: Sequence[str], wanted: Sequence[str] | None = None, step: int | None = None
) -> dict[str, Array]:
    """Reads the `wanted` ones of the named tensors, leaving out those that the case has no file for."""
    wanted = names if wanted is None else wanted
    if isinstance(case, TarballCase):
        return {name: value for name, value in case.layers(names).items() if name in wanted}
    case.check("layers/")
    folder = case.path / "layers"
    if not folder.is_dir():
        return {}
    files = _listed(folder) if (folder / _NAMES).exists() else _matched(folder, names)
    return {name: _read(folder / files[name], step) for name in wanted if name in files}


def _read(path: Path, step: int | None) -> Array:
    if step is None:
        return read_array(path)
    if step >= (file := StepFile(path)).count:
        raise InputError(f"{path} has {file.count} step(s), which is fewer than its case; make the layers again")
    return next(file.steps(step))


def check_layers(folder: Path) -> None:
    """Refuses a folder that has a names.json or numbered arrays which `write_layers` did not write."""
    check_folder("--dump", folder)
    ours = _written(folder)
    found = [path for path in sorted(folder.glob("*")) if path.name == _NAMES or _NUMBERED.fullmatch(path.name)]
    check_replaceable("--dump", found, Kind("is not from an earlier dump", lambda path: path.name in ours))


def write_layers(folder: Path, names: Sequence[str], values: Mapping[str, Array]) -> None:
    """Writes the values, numbered by their place among `names`. It removes only the files of an earlier call."""
    check_layers(folder)
    remove_drafts(folder)
    for file in _written(folder):
        (folder / file).unlink(missing_ok=True)
    if files := {file: name for file, name in file_names(names).items() if name in values}:
        write_whole(folder / _NAMES, encode_names(files))  # first, since it says which of the others are ours
    for file, name in files.items():
        write_whole(folder / file, encode_array(values[name]))


def _written(folder: Path) -> list[str]:
    """Lists the files of an earlier `write_layers`, with names.json last, whose exact bytes show that it is ours."""
    with suppress(InputError, OSError):
        files = {file: name for name, file in _listed(folder).items()}
        is_named_by_us = all(file.partition("_")[2] == f"{file_stem(name)}.npy" for file, name in files.items())
        if files and is_named_by_us and (folder / _NAMES).read_bytes() == encode_names(files):
            return [*files, _NAMES]
    return []


def _plain(name: str) -> str:
    return re.sub("[^A-Za-z0-9]", "_", name)


def _listed(folder: Path) -> Mapping[str, str]:
    path = folder / _NAMES
    try:
        table = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}); make the layers again") from None
    if not isinstance(table, dict) or not all(
        isinstance(name, str) and file.endswith((".npy", ".npz")) and Path(file).name == file
        for file, name in table.items()
    ):
        raise InputError(f"{path} must map the names of .npy files beside it to tensors' names")
    return {name: file for file, name in table.items()}


def _matched(folder: Path, names: Sequence[str]) -> Mapping[str, str]:
    """Matches tensors to files by their letters and digits. If a match is ambiguous, the tensor gets no file."""
    found = [(_plain(match[1]), match[0]) for path in folder.iterdir() if (match := _NUMBERED.fullmatch(path.name))]
    files, file_count, name_count = dict(found), Counter(key for key, _ in found), Counter(map(_plain, names))
    return {name: files[key] for name in names if file_count[key := _plain(name)] == name_count[key] == 1}
