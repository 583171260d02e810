"""The settings of a pytest run, and the networks that hand-written tests compile."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pytest
from numpy.typing import ArrayLike

from crosskern.boards.choice import open_place
from crosskern.boards.inventory import DEFAULT_FILE
from crosskern.errors import CrosskernError, InputError
from crosskern.network import Network, choose_targets, load_network
from crosskern.options import FIXED, SWITCHES, Options, given, keywords
from crosskern.plugins import read_plugin
from crosskern.pytest_plugin.options import PLUGIN, PluginOptions, values_of
from crosskern.pytest_plugin.properties import record
from crosskern.reports.text import printable, shortened
from crosskern.runtimes.child import RuntimeRunner
from crosskern.runtimes.registry import RuntimeTarget, runtimes
from crosskern.targets import Target
from crosskern.verification.run_options import RunOptions, run_options
from crosskern.verification.trial import toolchain


@dataclass(frozen=True)
class Lab:
    target_names: list[str] | None
    options: RunOptions
    own: PluginOptions
    replay: tuple[Path, ...]

    @cached_property
    def targets(self) -> list[Target | RuntimeTarget]:
        """Found once, since it may take a connection to the board."""
        return self.resolve(self.target_names)

    def resolve(self, names: Sequence[str] | None) -> list[Target | RuntimeTarget]:
        settings = self.options_for(names).runner_options or {}
        return choose_targets(names, self.options.board_choice, settings, self.options.own_targets)

    def options_for(self, names: Sequence[str] | None) -> RunOptions:
        """Drops the settings of runtimes that this run leaves out, which an ini file may keep for other runs."""
        settings = (self.options.runner_options or {}).items()
        kept = {name: table for name, table in settings if name in (names or ()) or name not in runtimes()}
        return replace(self.options, runner_options=kept)


@cache
def lab(config: pytest.Config) -> Lab:
    folders = config.getoption("crosskern_replay") or config.getini("crosskern_replay")
    replay = tuple(config.invocation_params.dir / folder for folder in folders)
    if missing := [folder for folder in replay if not folder.is_dir()]:
        raise InputError(f"{missing[0]} is not a folder; give crosskern_replay what `crosskern ops --prepare` wrote")
    targets = config.getoption("crosskern_targets") or config.getini("crosskern_targets") or None
    with_inventory = {"boards": config.invocation_params.dir / DEFAULT_FILE} | values_of(config)
    return Lab(targets, run_options(**with_inventory), PluginOptions(**values_of(config, PLUGIN)), replay)


class Workbench:
    """The networks of one test on one target."""

    def __init__(self, lab: Lab, target: str, item: pytest.Item) -> None:
        self._options, self._item = lab.options, item
        self._target = lab.resolve([target])[0]
        self._networks: list[Network] = []

    @keywords(*SWITCHES)
    def compile(
        self,
        model: str | os.PathLike[str] | Any,
        *,
        inputs: Mapping[str, Sequence[int | str] | None] | None = None,
        outputs: Iterable[str] | None = None,
        bind: Mapping[str, ArrayLike] | None = None,
        dims: Mapping[str, tuple[int, int]] | None = None,
        state: Mapping[str, str] | None = None,
        plugin: str | os.PathLike[str] | None = None,
        **switches: Any,
    ) -> Network:
        """A switch or a plug-in that the test gives overrides the run's."""
        __tracebackhide__ = True
        options, board = Options(**{**self._options.switches, **given(SWITCHES, switches)}), self._options.board_choice
        if board or (isinstance(self._target, Target) and self._target.custom and self._target.custom.serial):
            self.close()  # or the test would wait for the board that it holds
        place, target = open_place(board), self._target
        try:
            sizing, timeout = FIXED.overridden({"dims": dims, "state": state}), self._options.timeout
            own = read_plugin(plugin) or self._options.plugin_source
            network = load_network(model, target, options, inputs or {}, outputs, bind, sizing, own, timeout, place)
        except CrosskernError as error:
            if error.log:
                self._item.add_report_section("call", "log of crosskern", printable(shortened(error.log)))
            raise error.with_traceback(None) from None
        self._networks.append(network)
        if isinstance(network, RuntimeRunner):
            tool, is_emulated = network.title, network.is_emulated
        else:
            assert isinstance(target, Target)
            tool, is_emulated = toolchain(target), place.is_emulated
        facts = {"target": target.name, "toolchain": tool, "board": place.board, "emulated": str(is_emulated).lower()}
        record(self._item, ((name, value) for name, value in facts.items() if value))
        return network

    def close(self) -> None:
        while self._networks:
            self._networks.pop().close()
