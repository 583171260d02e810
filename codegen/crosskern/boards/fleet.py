"""Finds a free board among those that the user chose, and starts a program on it."""

import math
import random
import time
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial

from crosskern.boards.board import Board, Busy, Unreachable
from crosskern.build.host import warn_once
from crosskern.errors import BoardFailure, ConnectionLost
from crosskern.runners.channel import Channel, Place, Program

_PAUSES = (0.1, 0.8)  # seconds; at random, so that rivals fall out of step
_LOGINS = 5  # a server such as sshd drops some connections when many come at once


@dataclass
class _Candidate:
    """The state of the attempts on one board. It has its own copy of the board, which may keep a connection."""

    board: Board
    fault: BoardFailure | None = None
    drops: int = 0
    is_viable: bool = True


class Fleet(Place):
    def __init__(self, name: str, boards: Sequence[Board], wait: float, failure: str) -> None:
        self.board, self._boards, self._wait, self._known_failure = name, boards, wait, failure
        self._lost: dict[str, float] = {}  # when, by the board's name
        self._random = random.SystemRandom()

    def open(self, program: Program, timeout: float) -> Channel:
        """Starts the program on the first free board.

        A board that is broken or unreachable is skipped. One that was lost is tried last, and gets time to return.
        """
        if self._known_failure:
            raise BoardFailure(self._known_failure)
        boards = [board for board in self._boards if board.takes(program.target)]
        self._random.shuffle(boards)
        boards.sort(key=lambda board: self._lost.get(board.name, -math.inf))
        candidates = [_Candidate(copy(board)) for board in boards]
        deadline = time.monotonic() + self._wait
        try:
            while True:
                for candidate in candidates:
                    if candidate.is_viable and (channel := self._attempt(candidate, program, timeout)):
                        for other in candidates:
                            if not other.is_viable:
                                warn_once(f"Passed over {other.board.name}: {other.fault}")
                        return channel
                is_late = time.monotonic() >= deadline and any(isinstance(x.fault, Busy) for x in candidates)
                if is_late or not any(candidate.is_viable for candidate in candidates):
                    raise self._failure(candidates, is_late)
                time.sleep(self._random.uniform(*_PAUSES))
        finally:
            for candidate in candidates:
                candidate.board.disconnect()

    def _attempt(self, candidate: _Candidate, program: Program, timeout: float) -> Channel | None:
        board = candidate.board
        try:
            channel = board.open(program, timeout)
        except Busy as busy:
            candidate.fault, candidate.drops = busy, 0
        except BoardFailure as fault:
            candidate.fault = fault
            board.disconnect()
            if isinstance(fault, ConnectionLost):
                self._lose(board)
                candidate.drops += 1
                candidate.is_viable = candidate.drops < _LOGINS
            else:
                deadline = self._lost.get(board.name, -math.inf) + board.keys.patience
                candidate.is_viable = isinstance(fault, Unreachable) and time.monotonic() < deadline
        else:
            self.board, self.is_emulated = board.name, board.is_emulated
            channel.on_loss = partial(self._lose, board)
            return channel
        return None

    def _lose(self, board: Board) -> None:
        self._lost[board.name] = time.monotonic()

    def _failure(self, candidates: list[_Candidate], is_late: bool) -> BoardFailure:
        """Sums up why no board could be used. It is never a ConnectionLost, since those have been retried."""
        lines = sorted(f"{candidate.board.name}: {candidate.fault}" for candidate in candidates)
        if is_late:
            lines.insert(0, f"no board came free in {self._wait:g} s; raise --board-wait to wait longer")
        return BoardFailure("\n".join(lines), "".join(x.fault.log for x in candidates if x.fault))
