"""The options of a run that no suite can set: where it runs, what it checks, and how strictly."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from crosskern.errors import InputError
from crosskern.options.declaration import Given, declared, only, option, reworded

DEFAULT_TIMEOUT = 300.0  # seconds for one run of a model, on the slowest target
DEFAULT_BOARD_WAIT = 600.0
RunnerOptions: TypeAlias = Mapping[str, Mapping[str, str]]  # the settings of each runtime, by its name


def parse_runner_options(arguments: Iterable[str]) -> RunnerOptions:
    options: dict[str, dict[str, str]] = {}
    for argument in arguments:
        head, equals, value = argument.partition("=")
        name, _, key = head.rpartition(":")
        if not (name and key and equals):
            raise InputError(f"the runner option {head!r} is not NAME:KEY=VALUE; write it like litert:kernels=xnnpack")
        options.setdefault(name, {})[key] = value
    return options


@dataclass(frozen=True)
class Running:
    runner_options: RunnerOptions | None = option(
        None,
        "A setting of the runtime NAME.",
        flags=("--runner-option",),
        metavar="NAME:KEY=VALUE",
        gather=parse_runner_options,
    )
    target_file: Path | None = option(None, "A TOML file with targets of your own. Its commands are run.")
    board: str | None = option(None, "Run on a board: its name, a tag, or ssh://USER@HOST:PORT.", metavar="BOARD")
    boards: Path | None = option(None, "The inventory.  [default: boards.toml]")
    board_wait: float = option(
        DEFAULT_BOARD_WAIT, "How long to wait for a board that is in use.", metavar="SECONDS", most=math.inf
    )
    timeout: float = option(
        DEFAULT_TIMEOUT, "How long one run of the model may take.", metavar="SECONDS", is_positive=True, most=math.inf
    )


@dataclass(frozen=True)
class Judging:
    plugin: Path | None = option(None, "A Python file with your own methods or operators. It is run.")
    strict: bool = option(False, "Fail a weak case, and one whose errors have a pattern.")
    require_offload: float | None = option(
        None,
        "Fail if less of the work runs on Hexagon's HVX or on Ascend.",
        heading="Budgets",
        metavar="PERCENT",
        most=100,
    )


@dataclass(frozen=True)
class Library:
    library: Sequence[Path] | None = option(
        None,
        "Check this library in place of the suites' models: a shared one, or static ones with --adapter.",
        kind=Path,
        metavar="LIB",
        gather=tuple,
    )
    adapter: Path | None = option(None, "The C or C++ file that calls another generator's code.", metavar="FILE.c")
    adapter_flags: str | None = option(None, "For compiling the adapter, such as '-I DIR -D NAME'.", metavar="FLAGS")
    name: str | None = option(None, "For --library: its prefix, if it holds several networks.", metavar="NAME")
    outputs: Sequence[str] = option(
        (), "For --library: an output that it returns, if not all.", flags=("--output",), metavar="NAME", gather=tuple
    )


@dataclass(frozen=True)
class Workers:
    jobs: int = option(1, "Suites and targets to work on at once.", flags=("-j", "--jobs"), least=1)
    scheduler: str | None = option(None, "Give the jobs to a Dask cluster, in place of -j.", metavar="ADDRESS")


RUNNING, JUDGING = declared(Running, "Running"), declared(Judging, "Comparison")
LIBRARY, WORKERS = declared(Library), declared(Workers)
BOARD = only(RUNNING, "target_file", "board", "boards", "board_wait")
TARGET_FILE = only(RUNNING, "target_file")
OPERATORS = reworded(JUDGING, "plugin", "A Python file with your own operators. It is run.", heading="Options")


def files_named(values: Given) -> list[tuple[str, Path | None]]:
    """The files that these options tell a run to read, which no report may replace."""
    roles = {
        "adapter": "the adapter",
        "plugin": "the plug-in",
        "boards": "the inventory",
        "target_file": "the target file",
    }
    libraries = [("the library", Path(path)) for path in values.get("library") or ()]
    return [*libraries, *((role, values.get(name)) for name, role in roles.items())]
