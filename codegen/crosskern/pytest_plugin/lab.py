"""Where tests run, as the options and the ini file say, and the networks of hand-written tests."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pytest
from numpy.typing import ArrayLike

from crosskern.boards.choice import BoardChoice, choose_board, open_place
from crosskern.boards.inventory import DEFAULT_FILE
from crosskern.compare.plugin import read_plugin
from crosskern.errors import CrosskernError, InputError
from crosskern.importers import convert
from crosskern.network import Network, build, choose_targets, selected, start_runtime
from crosskern.options.switches import switches_among
from crosskern.pytest_plugin.options import is_strict
from crosskern.pytest_plugin.properties import record
from crosskern.reports.text import printable, shortened
from crosskern.runners.channel import check_timeout
from crosskern.runtimes.registry import RunnerOptions, RuntimeTarget, parse_options, runtimes
from crosskern.targets import DEFAULT_BOARD_WAIT, DEFAULT_TIMEOUT, Target
from crosskern.verification.job import Demands, toolchain
from crosskern.verification.plan import board_options


@dataclass(frozen=True)
class Lab:
    target_names: list[str] | None
    board: BoardChoice | None
    timeout: float
    runner_options: RunnerOptions
    demands: Demands
    board_options: tuple[str, ...]  # which choose `board` on a command line
    seed: int
    replay: tuple[Path, ...]

    @cached_property
    def targets(self) -> list[Target | RuntimeTarget]:
        """Found once, since it may take a connection to the board."""
        return self.resolve(self.target_names)

    def resolve(self, names: Sequence[str] | None) -> list[Target | RuntimeTarget]:
        return choose_targets(names, self.board, self.options_for(names))

    def options_for(self, names: Sequence[str] | None) -> RunnerOptions:
        """An ini file may keep those of a runtime that this run leaves out."""
        return {
            name: table
            for name, table in self.runner_options.items()
            if name in (names or ()) or name not in runtimes()
        }


@cache
def lab(config: pytest.Config) -> Lab:
    """An option overrides its ini setting. A path in the ini file is relative to that file."""

    def setting(name: str) -> str | None:
        given = config.getoption(f"crosskern_{name}")
        return str(config.getini(f"crosskern_{name}") if given is None else given) or None

    def seconds(name: str, default: float) -> float:
        try:
            return float(setting(name) or default)
        except ValueError:
            raise InputError(f"crosskern_{name} is {setting(name)!r}; give a number of seconds") from None

    def path(name: str, default: str | Path = "") -> Path:
        ini_file = config.inipath if config.getoption(f"crosskern_{name}") is None and setting(name) else None
        return (ini_file.parent if ini_file else config.invocation_params.dir) / (setting(name) or default)

    inventory, seed = path("boards", DEFAULT_FILE), setting("seed") or "0"
    if not seed.isdecimal():
        raise InputError(f"crosskern_seed is {seed!r}; give a whole number")
    folders = config.getoption("crosskern_replay") or config.getini("crosskern_replay")
    replay = tuple(config.invocation_params.dir / folder for folder in folders)
    if missing := [folder for folder in replay if not folder.is_dir()]:
        raise InputError(f"{missing[0]} is not a folder; give crosskern_replay what `crosskern ops --prepare` wrote")
    return Lab(
        config.getoption("crosskern_targets") or config.getini("crosskern_targets") or None,
        choose_board(setting("board"), inventory, seconds("board_wait", DEFAULT_BOARD_WAIT)),
        check_timeout(seconds("timeout", DEFAULT_TIMEOUT)),
        parse_options(
            [*config.getini("crosskern_runner_options"), *(config.getoption("crosskern_runner_options") or ())]
        ),
        Demands(is_strict(config), read_plugin(path("plugin") if setting("plugin") else None)),
        board_options(setting("board"), inventory if setting("boards") else None),
        int(seed),
        replay,
    )


class Workbench:
    """The networks of one test on one target."""

    def __init__(self, lab: Lab, target: str, item: pytest.Item) -> None:
        self._lab, self._item = lab, item
        self._target = lab.resolve([target])[0]
        self._networks: list[Network] = []
        self._files = ExitStack()

    def compile(
        self,
        model: str | os.PathLike[str] | Any,
        *,
        inputs: Mapping[str, Sequence[int] | None] | None = None,
        outputs: Iterable[str] | None = None,
        bind: Mapping[str, ArrayLike] | None = None,
        hard_quantize: bool = True,
        threshold_skipping: bool = True,
        fuse_qdq: bool = True,
        winograd: bool = True,
        optimize: str = "speed",
        threads: int = 1,
    ) -> Network:
        __tracebackhide__ = True
        options = switches_among(locals()).over()
        if self._lab.board:
            self.close()  # or the test would wait for the board that it holds
        place = open_place(self._lab.board)
        try:
            pins, target = inputs or {}, self._target
            selection = self._files.enter_context(selected(model, pins, outputs, bind))
            if isinstance(target, RuntimeTarget):
                self._networks.append(runtime := start_runtime(target, selection, pins, self._lab.timeout))
                tool, place.is_emulated = runtime.title, runtime.is_emulated
            else:
                built = build(convert(selection, pins), target, options)
                self._networks.append(built.start(self._lab.timeout, place))
                tool = toolchain(target)
        except CrosskernError as error:
            if error.log:
                self._item.add_report_section("call", "log of crosskern", printable(shortened(error.log)))
            raise error.with_traceback(None) from None
        facts = {"target": self._target.name, "toolchain": tool, "board": place.board}
        facts["emulated"] = str(place.is_emulated).lower()
        record(self._item, ((name, value) for name, value in facts.items() if value))
        return self._networks[-1]

    def close(self) -> None:
        while self._networks:
            self._networks.pop().close()
        self._files.close()
