"""The manifest of an export, whose suites have runners in place of models. See docs/automation.md."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from crosskern.build.sizes import Sizes
from crosskern.compare.overrides import Overrides
from crosskern.emit import Offload
from crosskern.errors import InputError, Stage
from crosskern.options import SWITCHES, Given
from crosskern.system.validation import check_version

MANIFEST = "crosskern-export.json"
FORMAT_VERSION = 1  # it stands for the protocol of the runners too

Tensor = tuple[str, str, tuple[int | str, ...]]  # name, type and shape, with open extents as text


@dataclass(frozen=True)
class Build:
    runner: str  # a file in the suite's folder
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    offload: Offload | None
    sizes: Sizes
    bound: dict[int, str] = field(default_factory=dict)  # the bound inputs' bytes in hexadecimal, by position


@dataclass(frozen=True)
class Settled:
    """A result that needs no run: a fault, or the verdict on an expected refusal."""

    stage: Stage
    exit_status: int
    message: str
    log: str
    is_refusal: bool


@dataclass(frozen=True, eq=False)
class Part:
    """A suite on one target."""

    target: str
    variant: str
    switches: tuple[bool | int | str | None, ...]  # in the order of their declaration; None for one that was not given
    toolchain: str
    builds: tuple[Build, ...]
    settled: dict[str, Settled]  # by case; under "" for the whole suite
    settings: str = ""  # of a target of the user's own

    @property
    def given_switches(self) -> Given:
        pairs = zip(SWITCHES, self.switches, strict=False)  # another release may have more of them, or fewer
        return {switch.name: value for switch, value in pairs if value is not None}


@dataclass(eq=False)
class ExportedSuite:
    files: dict[str, str]  # the SHA-256 of each
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    aliases: dict[str, str]  # the outputs' full names, by the names that suite.toml uses
    steps: dict[str, float]
    parts: list[Part]
    # The type and the shape that the model's file states, of inputs and outputs.
    declared: dict[str, tuple[str | None, tuple[int | str, ...] | None]] = field(default_factory=dict)
    is_stateful: bool | None = None  # None if it is not stated


@dataclass(frozen=True)
class Manifest:
    format_version: int
    crosskern_version: str
    tolerance: Overrides  # from the command line that made it
    suites: dict[str, ExportedSuite]  # by folder


def pins_file(build: Build, case: str) -> str:
    """Names the file, in the suite's folder, that says where a runner stores a case's ties."""
    return f"{case}/ties-{build.runner}.npz"


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_text(json.dumps(TypeAdapter(Manifest).dump_python(manifest), indent=1))


def read_manifest(folder: Path) -> Manifest | None:
    """Returns None if the folder is not an export."""
    if not (path := folder / MANIFEST).is_file():
        return None
    try:
        values = json.loads(path.read_bytes())
        check_version(values["format_version"], FORMAT_VERSION, path)
        manifest = TypeAdapter(Manifest).validate_python(values)
    except (OSError, ValueError, LookupError, TypeError, RecursionError, ValidationError):
        raise InputError(f"{path} is damaged; copy the export again, or delete it and export again") from None
    names = [name for folder, suite in manifest.suites.items() for name in (folder, *suite.files)]
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
        raise InputError(f"{path} names a file outside its folder; export it again")
    return manifest
