"""Reads and writes a recorded suite's manifest, and verifies its checksums. docs/suites.md has the format."""

import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from crosskern.errors import InputError
from crosskern.suites.tolerance_file import TOLERANCES
from crosskern.system.files import digest
from crosskern.system.validation import check_version

RECORD = "crosskern-record.json"
FORMAT_VERSION = 2  # in which a case may be a sequence
# How `Record.inputs` describes values that came from no file, and what tells a file with such a name from them.
_NO_FILE = re.compile(r"(seeded, |always |bound to )(?!.*\.(np[yz]|pb|png|jpe?g|bmp|gif|tiff?|webp|p[pgb]m)\b)", re.I)


@dataclass(frozen=True)
class Record:
    format_version: int
    crosskern_version: str
    runtime: str  # its name and version
    runtime_options: dict[str, str]
    seed: int
    inputs: dict[str, str]  # where the values of each came from, in words
    pins: dict[str, tuple[int, ...]]  # the shapes that the user gave
    outputs: tuple[str, ...]
    model: dict[str, str]  # the SHA-256 of its file, and then of its external data, by their paths from its folder
    is_model_copied: bool  # if not, those files are the user's
    cases: dict[str, dict[str, str]]  # the SHA-256 of each file, by its path from the case's folder
    accepted: tuple[str, ...] = ()  # what has been changed or removed on purpose since
    tolerances: str = ""  # the SHA-256 of the file of tolerances as it was written, which only tells edits

    @property
    def files(self) -> set[str]:
        """The files that recording wrote, and so may replace."""
        arrays = {f"{case}/{name}" for case, files in self.cases.items() for name in files}
        return arrays.union(self.model if self.is_model_copied else (), [TOLERANCES] if self.tolerances else ())

    @property
    def given_files(self) -> dict[str, list[str]]:
        """For each input whose values came from the user's files, the files of the cases that hold them."""
        return {
            name: [f"{case}/{x}" for case, files in self.cases.items() for x in files if x.startswith(f"input_{n}.")]
            for n, (name, origin) in enumerate(self.inputs.items())
            if not _NO_FILE.match(origin)
        }

    def encoded(self) -> bytes:
        return f"{json.dumps(asdict(self), indent=1)}\n".encode()


@cache
def _adapter() -> TypeAdapter[Record]:
    return TypeAdapter(Record)


def read_record(folder: Path) -> Record | None:
    """Reads a suite's record. Returns None if the suite was not recorded."""
    if not ((path := folder / RECORD).exists() or path.is_symlink()):
        return None
    try:
        values = json.loads(path.read_bytes())
        check_version(values["format_version"], FORMAT_VERSION, path)
        record = _adapter().validate_python(values)
        parts = {part for name in {*record.files, *record.model} for part in name.split("/")}
        if not record.model or parts & {"", ".", ".."} or any("\0" in part for part in parts):
            raise ValueError("it names no model, or a file outside its folder")
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged; restore it, or delete it to use the suite without checksums") from None
    return record


def check_files(folder: Path, digests: Iterable[tuple[str, str]], suite: Path) -> None:
    for name, expected in digests:
        path = folder / name
        try:
            if digest(path) != expected:
                raise damage(f"{path} has changed since it was recorded", suite)
        except FileNotFoundError:
            raise damage(f"{path} was recorded, but is missing", suite) from None
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None


def damage(what: str, suite: Path) -> InputError:
    accept = f"crosskern record --accept {shlex.quote(str(suite))}"
    return InputError(f"{what}; restore it or record again, or accept a deliberate change with: {accept}")
