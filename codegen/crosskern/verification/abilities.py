"""What a machine can build and run, for choosing among the workers of a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

from crosskern.boards.board import Board
from crosskern.boards.choice import BoardChoice
from crosskern.targets import NAMED


@dataclass(frozen=True)
class Abilities:
    """Targets are listed by name, from least to most preferred."""

    machine: str
    compiled: Sequence[str]
    installed: Sequence[str]  # with an emulator too, where one is needed
    native: Sequence[str]
    runtimes: Sequence[str]
    boards: dict[str, Sequence[str]]  # those that it can log in to, each with its targets

    def reached(self, choice: BoardChoice | None, target: str) -> tuple[Board, ...]:
        """The chosen boards that it can log in to, and that take the target."""
        boards = choice.boards if choice else ()
        return tuple(board for board in boards if board.name in self.boards and board.takes(NAMED[target]))
