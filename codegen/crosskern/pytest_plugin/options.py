"""The plugin's options, and which suites a command line asks for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from crosskern.errors import CrosskernError

# Each is an option, --crosskern-NAME, and an ini setting, crosskern_NAME.
_SINGLE = {
    "board": ("BOARD", "a board's name or tag, or ssh://USER@HOST:PORT (default: this machine)"),
    "boards": ("FILE", "the inventory of boards (default: ./boards.toml)"),
    "board_wait": ("SECONDS", "how long to wait for a free board"),
    "timeout": ("SECONDS", "how long one run of a model may take"),
    "plugin": ("FILE", "a Python file with your own methods of comparison, or hooks for tables"),
    "seed": ("N", "for the inputs of tables (default: 0)"),
}


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("crosskern")
    paths, targets = "a suite, a table of operators, or a folder of them", "a target (default: native)"
    group.addoption("--crosskern", dest="crosskern_paths", action="append", metavar="PATH", help=f"{paths}; repeatable")
    parser.addini("crosskern_paths", f"on each line, {paths}", "paths")
    group.addoption(
        "--crosskern-target", dest="crosskern_targets", action="append", metavar="TARGET", help=f"{targets}; repeatable"
    )
    parser.addini("crosskern_targets", f"on each line, {targets}", "args")
    setting = "NAME:KEY=VALUE, a setting of the runtime NAME"
    group.addoption("--crosskern-runner-option", dest="crosskern_runner_options", action="append", help=setting)
    parser.addini("crosskern_runner_options", f"on each line, {setting}", "linelist")
    replay = "a folder of prepared data for tables"
    group.addoption("--crosskern-replay", action="append", metavar="DIR", help=f"{replay}; repeatable")
    parser.addini("crosskern_replay", f"on each line, {replay}", "paths")
    strict = "fail a weak case, and one whose errors have a pattern"
    group.addoption("--crosskern-strict", action="store_true", help=strict)
    parser.addini("crosskern_strict", strict, "bool")
    for name, (metavar, text) in _SINGLE.items():
        group.addoption(f"--crosskern-{name.replace('_', '-')}", metavar=metavar, help=text)
        parser.addini(f"crosskern_{name}", text)


def is_strict(config: pytest.Config) -> bool:
    return bool(config.getoption("crosskern_strict") or config.getini("crosskern_strict"))


@contextmanager
def usage() -> Iterator[None]:
    try:
        yield
    except CrosskernError as error:
        raise pytest.UsageError(f"crosskern: {error}") from None


@dataclass(frozen=True)
class Request:
    paths: list[Path]  # to search for suites
    within: list[Path] | None  # if given, only the suites in these folders
    ids: list[tuple[Path, list[str]]]  # a suite, with a job and perhaps a case in it
    tables: list[tuple[Path, list[str]]]  # each perhaps with a target, and a row
    holders: set[Path]  # those of `paths` that have tables, and so need have no suite


def take_request(config: pytest.Config) -> Request | None:
    """Also takes out of `config.args` what pytest itself should not collect."""

    def absolute(path: str | Path) -> Path:
        return Path(os.path.normpath(config.invocation_params.dir / path))

    has_arguments = config.args_source == pytest.Config.ArgsSource.ARGS
    ids, tables, others = [], [], []
    for argument in config.args:
        path, *names = argument.split("::", 2)
        if names and not config.getoption("pyargs") and absolute(path).is_dir():  # which pytest would refuse
            ids.append((absolute(path), names))
        elif path.lower().endswith((".csv", ".tsv")) and _is_table(absolute(path)):
            tables.append((absolute(path), names))
        else:
            others.append(argument)
    paths, within = list(map(absolute, config.getoption("crosskern_paths") or ())), None
    if ids or tables or paths:
        config.args = others if has_arguments else []
    if paths:
        paths = [] if ids or any(names for _, names in tables) else paths
    else:
        paths = list(map(absolute, config.getini("crosskern_paths")))
        if has_arguments:
            within = [folder for folder in map(absolute, others) if folder.is_dir()]
            paths = [path for path in paths if any(path.is_relative_to(f) or f.is_relative_to(path) for f in within)]
    if not (paths or ids or tables):
        return None
    from crosskern.optables.sheet import find_tables

    found = {path: list(find_tables(path)) for path in paths}
    own = (table for group in found.values() for table in group)
    tables += [(table, []) for table in own if within is None or any(map(table.is_relative_to, within))]
    holders = {path for path in paths if found[path]}
    return Request([path for path in paths if found[path] != [path]], within, ids, tables, holders)


def _is_table(path: Path) -> bool:
    from crosskern.optables.sheet import is_table

    return is_table(path)
