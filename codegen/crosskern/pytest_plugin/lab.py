"""Where tests run, as the options and the ini file say, and the networks of hand-written tests."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import pytest

from crosskern.build.host import resolve_targets
from crosskern.errors import CrosskernError, InputError
from crosskern.importers import load_graph
from crosskern.network import Network, build
from crosskern.passes import Options
from crosskern.pytest_plugin.properties import record
from crosskern.reports.text import printable, shortened
from crosskern.runners.boards.inventory import DEFAULT_FILE, BoardChoice, choose_board, open_place
from crosskern.runners.channel import check_timeout
from crosskern.targets import DEFAULT_BOARD_WAIT, DEFAULT_TIMEOUT, Target
from crosskern.verification.job import toolchain


@dataclass(frozen=True)
class Lab:
    target_names: list[str] | None
    board: BoardChoice | None
    timeout: float

    @cached_property
    def targets(self) -> list[Target]:
        """Found once, since it may take a connection to the board."""
        return self.resolve(self.target_names)

    def resolve(self, names: Sequence[str] | None) -> list[Target]:
        return self.board.targets(names) if self.board else resolve_targets(names or ["native"])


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

    ini_file = config.inipath if config.getoption("crosskern_boards") is None and setting("boards") else None
    folder = ini_file.parent if ini_file else config.invocation_params.dir
    inventory = folder / (setting("boards") or DEFAULT_FILE)
    return Lab(
        config.getoption("crosskern_targets") or config.getini("crosskern_targets") or None,
        choose_board(setting("board"), inventory, seconds("board_wait", DEFAULT_BOARD_WAIT)),
        check_timeout(seconds("timeout", DEFAULT_TIMEOUT)),
    )


class Workbench:
    """The networks of one test on one target."""

    def __init__(self, lab: Lab, target: str, item: pytest.Item) -> None:
        self._lab, self._item = lab, item
        self._target = lab.resolve([target])[0]
        self._networks: list[Network] = []

    def compile(
        self,
        model: str | os.PathLike[str],
        *,
        inputs: Mapping[str, Sequence[int] | None] | None = None,
        outputs: Iterable[str] | None = None,
        hard_quantize: bool = True,
        threshold_skipping: bool = True,
        fuse_qdq: bool = True,
    ) -> Network:
        __tracebackhide__ = True
        if self._lab.board:
            self.close()  # or the test would wait for the board that it holds
        place = open_place(self._lab.board)
        try:
            graph = load_graph(Path(model), inputs or {}, [outputs] if isinstance(outputs, str) else outputs or ())
            built = build(graph, self._target, Options(hard_quantize, threshold_skipping, fuse_qdq))
            self._networks.append(built.start(self._lab.timeout, place))
        except CrosskernError as error:
            if error.log:
                self._item.add_report_section("call", "log of crosskern", printable(shortened(error.log)))
            raise error.with_traceback(None) from None
        facts = {"target": self._target.name, "toolchain": toolchain(self._target), "board": place.board}
        facts["emulated"] = str(place.is_emulated).lower()
        record(self._item, ((name, value) for name, value in facts.items() if value))
        return self._networks[-1]

    def close(self) -> None:
        while self._networks:
            self._networks.pop().close()
