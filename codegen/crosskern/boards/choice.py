"""Resolves --board to a set of boards, and opens the place where programs run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from crosskern.boards.board import Board
from crosskern.boards.fleet import Fleet
from crosskern.boards.inventory import DEFAULT_FILE, board_at, read_inventory
from crosskern.build.host import NO_TARGETS, Own, best_target, resolve_targets
from crosskern.errors import BoardFailure, InputError
from crosskern.options.running import DEFAULT_BOARD_WAIT
from crosskern.runners.channel import Place
from crosskern.runners.local import Local
from crosskern.targets import TARGETS, Target


@dataclass(eq=False)
class BoardChoice:
    """A set of boards, any free one of which may run a job."""

    name: str
    boards: tuple[Board, ...]
    wait: float = DEFAULT_BOARD_WAIT
    failure: str = ""  # why the board could not say which targets it runs; every job on it ends with this

    def targets(self, names: Sequence[str] | None, own: Own = NO_TARGETS) -> list[Target]:
        """Resolves target names. `native`, the default, is the best that the boards run, and `all` is every one."""
        listed = [target.name for target in TARGETS.values() if any(target in board.targets for board in self.boards)]
        if not listed and {"native", "all"}.intersection(names or ["native"]):
            listed = self._detect()
        meanings = {"all": listed}
        if listed and "native" in (names or ["native"]):
            meanings["native"] = [best_target(TARGETS[name] for name in listed).name]
        chosen = resolve_targets(
            (one for name in (["native"] if names is None else names) for one in meanings.get(name, [name])), own=own
        )
        return self.check(chosen)

    def _detect(self) -> list[str]:
        try:
            status = self.boards[0].status()
        except BoardFailure as error:
            self.failure = f"{self.name}: {error}"
            return ["generic"]
        if not status.targets:
            self.failure = f"{self.name}: no target suits its processor ({status.machine}); name one with -t"
        return status.targets or ["generic"]

    def check(self, targets: list[Target]) -> list[Target]:
        for target in targets:
            if target.has_device:
                raise InputError(f"{target.name} takes no --board; run crosskern on the machine that has the device")
            if not target.platform.is_linux or (target.custom and target.custom.runs_its_own_way):
                raise InputError(f"{target.name} does not run on a board with Linux; leave --board out")
        if lacking := [target.name for target in targets if not any(board.takes(target) for board in self.boards)]:
            listed = ", ".join(dict.fromkeys(name for board in self.boards for name in board.keys.targets))
            raise InputError(f"{self.name} does not list {lacking[0]} among its targets; choose from {listed}")
        return targets


def open_place(choice: BoardChoice | None) -> Place:
    return Fleet(choice.name, choice.boards, choice.wait, choice.failure) if choice else Local()


def choose_board(
    name: str | None, inventory: Path | None = None, wait: float = DEFAULT_BOARD_WAIT
) -> BoardChoice | None:
    """Resolves a board's name, a tag or an address. None stands for this machine."""
    if name is None:
        return None
    if "://" in name:
        board = board_at(name)
        return BoardChoice(board.name, (board,), wait)
    boards = read_inventory(inventory)
    chosen = [board for board in boards if board.name == name] or [b for b in boards if name in b.keys.tags]
    if not chosen:
        known = dict.fromkeys(label for board in boards for label in (board.name, *board.keys.tags))
        shown = "of that name" if ":" in name else repr(name)  # user:password@host is not repeated
        raise InputError(
            f"{inventory or DEFAULT_FILE} has no board or tag {shown}; it has {', '.join(known) or 'none'}"
        )
    return BoardChoice(name, tuple(chosen), wait)
