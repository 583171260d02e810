"""The folder that `crosskern run` writes into.

Its files have the names of a case's expected outputs, and nothing in a .npy file says who wrote it. So a ledger beside
them keeps the checksums of those that `run` wrote.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from crosskern.arrays import encode_array, storable
from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.suites.settings import Settings
from crosskern.suites.suite import ARRAY_FILE, Suite
from crosskern.system.files import remove_drafts, write_all
from crosskern.system.outputs import (
    by_checksum,
    check_folder,
    check_replaceable,
    checksum,
    is_same,
    read_ledger,
    write_ledger,
)

_LEDGER = ".crosskern-run.json"


def clear_outputs(folder: Path, inputs: Sequence[Path]) -> None:
    """Removes an earlier run's outputs, so that a run which fails leaves none. Those that are now inputs stay."""
    check_folder("-o", folder)
    earlier = _arrays(folder, "output")
    if earlier and _is_case(folder, inputs):
        raise InputError(f"{folder} is a case, and {earlier[0]} is its expected output; give -o another folder")
    _check_are_ours(folder, earlier)
    for path in earlier:
        if path.is_symlink() or not any(is_same(path, given) for given in inputs):
            path.unlink()
    remove_drafts(folder)
    if not _arrays(folder, "output"):
        (folder / _LEDGER).unlink(missing_ok=True)


def write_outputs(folder: Path, arrays: Sequence[Array]) -> list[Path]:
    """Writes the outputs, or on a full disk none of them. Call `clear_outputs` first."""
    files = {folder / f"output_{n}.npy": encode_array(storable(array)) for n, array in enumerate(arrays)}
    _check_are_ours(folder, earlier := _arrays(folder, "output"))
    new = {(path.name, hashlib.sha256(data).hexdigest()) for path, data in files.items()}
    write_ledger(folder / _LEDGER, new | {checksum(folder, path) for path in earlier})
    write_all(files)
    for path in set(earlier) - files.keys():
        path.unlink()
    return list(files)


def _check_are_ours(folder: Path, paths: Sequence[Path]) -> None:
    objection = "is not known as an output of `crosskern run`, and may be an expected one"
    check_replaceable("-o", paths, by_checksum(objection, folder, read_ledger(folder / _LEDGER)))


def _arrays(folder: Path, role: str) -> list[Path]:
    return sorted(
        path for path in folder.glob("*") if (match := ARRAY_FILE.fullmatch(path.name)) and match[1].lower() == role
    )


def _is_case(folder: Path, inputs: Sequence[Path]) -> bool:
    """A folder with input files is a case, unless it lies in no suite and is where this run gets its inputs."""
    if not _arrays(folder, "input"):
        return False
    is_source = any(is_same(path.parent, folder) for path in inputs)
    return not is_source or any(map(_is_suite, (folder.absolute().parent, folder.resolve().parent)))


def _is_suite(folder: Path) -> bool:
    with suppress(InputError):
        suite = Suite(folder, Settings(), ())
        return suite.settings_file.exists() or suite.model.exists()
    return False
