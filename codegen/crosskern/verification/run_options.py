"""The options of one run, checked and with their files read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from crosskern.boards.choice import BoardChoice, choose_board
from crosskern.build.target_file import read_target_file
from crosskern.compare.overrides import Overrides, overrides
from crosskern.importers import Selection
from crosskern.options import (
    BUDGET,
    JUDGING,
    LIBRARY,
    RUNNING,
    SWITCHES,
    WORKERS,
    Given,
    Judging,
    Library,
    Running,
    Workers,
    command_line,
    given,
    only,
)
from crosskern.options.sizing import FIXED, Sizing
from crosskern.plugins import Plugin, read_plugin
from crosskern.suites.model import select_model
from crosskern.suites.suite import Suite
from crosskern.targets import Target


@dataclass(frozen=True, kw_only=True)
class RunOptions(Running, Judging, Library, Workers):
    """`tolerance`, `switches`, `sizing` and `budget` hold only what the user gave, which overrides a suite's own."""

    tolerance: Overrides = field(default_factory=Overrides)
    switches: Given = field(default_factory=dict)
    sizing: Sizing = FIXED
    budget: Given = field(default_factory=dict)
    board_choice: BoardChoice | None = None  # None is this machine
    plugin_source: Plugin | None = None
    own_targets: Mapping[str, Target] = field(default_factory=dict)  # those of the target file

    @property
    def board_arguments(self) -> list[str]:
        """The arguments that choose the same boards and targets in another command."""
        return command_line(only(RUNNING, "target_file", *(("board", "boards") if self.board else ())), vars(self))

    def select(self, suite: Suite) -> Selection:
        """Reads a suite's model with this run's dimensions, states and custom operators."""
        return select_model(suite, sizing=self.sizing, plugin=self.plugin_source)


def run_options(**values: object) -> RunOptions:
    """Takes the options by their names, from any interface. A bad value is refused here, before any work is done."""
    wanted = RunOptions(**given((*RUNNING, *JUDGING, *LIBRARY, *WORKERS), values))
    return replace(
        wanted,
        tolerance=overrides(**values),
        switches=given(SWITCHES, values),
        sizing=FIXED.overridden(values),
        budget=given(BUDGET, values),
        plugin_source=read_plugin(wanted.plugin),
        board_choice=choose_board(wanted.board, wanted.boards, wanted.board_wait),
        own_targets=read_target_file(wanted.target_file, wanted.board_wait),
    )
