"""Finds a free board among those that the user chose, and starts a program on it."""

import logging
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from crosskern.boards.connection import Connection
from crosskern.boards.deploy import deploy
from crosskern.boards.hold import Busy, Hold
from crosskern.boards.inventory import Board
from crosskern.boards.login import Unreachable
from crosskern.boards.remote import Remote
from crosskern.errors import BoardFailure, ConnectionLost
from crosskern.runners.channel import Channel, Place, Program

_PAUSES = (0.1, 0.8)  # seconds; at random, so that rivals fall out of step
_LOGINS = 5  # sshd drops some connections when many come at once


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("crosskern").warning("%s", message)


@dataclass
class _Try:
    """How one board has fared. The connection to a busy one is kept for the next look."""

    board: Board
    connection: Connection | None = None
    fault: BoardFailure | None = None
    drops: int = 0
    has_hope: bool = True

    def disconnect(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None


class Fleet(Place):
    def __init__(self, name: str, boards: Sequence[Board], wait: float, failure: str) -> None:
        self.board, self._boards, self._wait, self._known_failure = name, boards, wait, failure
        self._lost: dict[Board, float] = {}  # when
        self._random = random.SystemRandom()

    def open(self, program: Program, timeout: float) -> Channel:
        """A board that is broken or gone is passed over. One that was lost comes last, and gets time to return."""
        if self._known_failure:
            raise BoardFailure(self._known_failure)
        boards = [board for board in self._boards if board.takes(program.target)]
        self._random.shuffle(boards)
        boards.sort(key=lambda board: self._lost.get(board, -math.inf))
        tries = [_Try(board) for board in boards]
        deadline = time.monotonic() + self._wait
        try:
            while True:
                for one in tries:
                    if one.has_hope and (channel := self._attempt(one, program, timeout)):
                        for other in tries:
                            if not other.has_hope:
                                _warn_once(f"Passed over {other.board.name}: {other.fault}")
                        return channel
                is_late = time.monotonic() >= deadline and any(isinstance(one.fault, Busy) for one in tries)
                if is_late or not any(one.has_hope for one in tries):
                    raise self._failure(tries, is_late)
                time.sleep(self._random.uniform(*_PAUSES))
        finally:
            for one in tries:
                one.disconnect()

    def _attempt(self, one: _Try, program: Program, timeout: float) -> Channel | None:
        try:
            one.connection = one.connection or Connection(one.board)
            channel = self._start(Hold(one.connection), program, timeout)
        except Busy as busy:
            one.fault, one.drops = busy, 0
        except BoardFailure as fault:
            one.fault = fault
            one.disconnect()
            if isinstance(fault, ConnectionLost):
                self._lose(one.board)
                one.drops += 1
                one.has_hope = one.drops < _LOGINS
            else:
                may_return = time.monotonic() < self._lost.get(one.board, -math.inf) + one.board.keys.patience
                one.has_hope = isinstance(fault, Unreachable) and may_return
        else:
            one.connection = None  # it is the channel's now
            return channel
        return None

    def _start(self, hold: Hold, program: Program, timeout: float) -> Channel:
        board = hold.connection.board
        try:
            deployed = deploy(hold, program)
            self.board, self.is_emulated = board.name, deployed.is_emulated
            return Remote(hold, deployed.command, timeout, partial(self._lose, board))
        except BoardFailure:
            hold.release()
            raise

    def _lose(self, board: Board) -> None:
        self._lost[board] = time.monotonic()

    def _failure(self, tries: list[_Try], is_late: bool) -> BoardFailure:
        """It is never a ConnectionLost: those have been tried again."""
        lines = sorted(f"{one.board.name}: {one.fault}" for one in tries)
        if is_late:
            lines.insert(0, f"no board came free in {self._wait:g} s; raise --board-wait to wait longer")
        return BoardFailure("\n".join(lines), "".join(one.fault.log for one in tries if one.fault))
