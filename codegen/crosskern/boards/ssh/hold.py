"""The lock on a board: a shell there that lives for as long as it gets our heartbeats."""

import os
import socket
import threading
import time
from contextlib import suppress

from crosskern.boards.board import Busy
from crosskern.boards.ssh.connection import Call, Connection
from crosskern.errors import BoardFailure

_BEATS = 4  # in each span of patience


def _owner() -> str:
    job = os.environ.get("BUILD_TAG")  # Jenkins's
    who = f"{os.environ.get('USER') or os.getuid()}@{socket.gethostname()} (process {os.getpid()})"
    return " ".join(f"{who}{f' for {job}' if job else ''} since {time.strftime('%F %T', time.gmtime())} UTC".split())


class BoardLock:
    def __init__(self, connection: Connection) -> None:
        self.connection, self._patience = connection, connection.keys.patience
        self._call = Call(connection, "hold", _owner(), str(self._patience))
        word, _, self.id = (self._call.read_line() or "").partition(" ")
        if word != "held":
            log = self._call.finish().log.strip()
            if word == "busy":
                raise Busy(f"it is held by {self.id or 'another job'}")
            cause = log.rpartition("\n")[2] or "it has no /proc"
            raise BoardFailure(f"cannot make crosskern's folder ({cause}); free some space or set another workdir")
        self._lock, self._released = threading.Lock(), threading.Event()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def confirm(self) -> None:
        """Checks that the board answers and is still locked by us."""
        with self._lock:
            self._call.write_all(b"\n")
            if self._call.read_line() is None:
                raise self.connection.lost()

    def release(self) -> None:
        """Returns once the board has ended every program that ran under the hold, or is lost."""
        self._released.set()
        try:
            with suppress(BoardFailure), self._lock:
                self._call.finish()
        finally:
            self.connection.close()

    def _send_heartbeats(self) -> None:
        with suppress(BoardFailure):
            while not self._released.wait(self._patience / _BEATS):
                self.confirm()
