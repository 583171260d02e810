"""Works out which suites and tables a pytest command line asks for."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Request:
    paths: list[Path]  # to search for suites
    within: list[Path] | None  # if given, only the suites in these folders
    ids: list[tuple[Path, list[str]]]  # a suite, with a job and perhaps a case in it
    tables: list[tuple[Path, list[str]]]  # each perhaps with a target, and a row
    holders: set[Path]  # those of `paths` that have tables, and so need have no suite


def take_request(config: pytest.Config) -> Request | None:
    """Returns what was asked for, and takes it out of `config.args` so that pytest does not collect it."""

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
