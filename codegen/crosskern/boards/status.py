"""Reads a board's processor, free space and lock holder, without changing anything on it."""

import platform
from contextlib import closing, suppress
from dataclasses import dataclass

from crosskern.boards.connection import Connection
from crosskern.boards.inventory import Board
from crosskern.boards.store import free_bytes
from crosskern.errors import BoardFailure
from crosskern.targets import TARGETS


@dataclass(frozen=True)
class Status:
    machine: str
    features: frozenset[str]
    free_bytes: int | None
    holder: str | None


def read_status(board: Board) -> Status:
    with closing(Connection(board)) as connection:
        facts = connection.run("describe").facts
    return Status(facts["machine"], frozenset(facts["features"].split()), free_bytes(facts), facts.get("holder"))


def is_reachable(board: Board) -> bool:
    with suppress(BoardFailure):
        return bool(read_status(board))
    return False


def detect_targets(board: Board) -> list[str]:
    """Names the targets that the board runs without an emulator."""
    status = read_status(board)
    names = [
        name
        for name, target in TARGETS.items()
        if status.machine in (target.architecture.machines if target.architecture else [platform.machine()])
        and status.features.issuperset(target.features)
    ]
    if not names:
        raise BoardFailure(f"no target suits its processor ({status.machine}); name one with -t")
    return names
