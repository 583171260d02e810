"""The channel to a program that runs on a board."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from crosskern.boards.ssh.connection import Call
from crosskern.boards.ssh.hold import BoardLock
from crosskern.errors import ConnectionLost, CrosskernError
from crosskern.runners.channel import FROM_OUTSIDE, Channel, ended

_STALL = 5  # seconds for a mere echo, beyond which a late answer is not the model's fault
_HICCUP = 0.3


class Remote(Channel):
    """Code is blamed for a crash or a hang only if the board still answers. Closing releases the hold."""

    def __init__(self, name: str, hold: BoardLock, command: tuple[str, ...], timeout: float) -> None:
        super().__init__(timeout)
        self._name, self._hold = name, hold
        self._call = Call(hold.connection, *command)

    def _write(self, data: memoryview, seconds: float) -> int:
        with self._reporting_loss():
            if (count := self._call.write(data, seconds)) is None:
                raise self._ended()
        return count

    def _read(self, size: int, seconds: float) -> bytes:
        with self._reporting_loss():
            if (data := self._call.read(size, seconds)) is None:
                raise self._ended()
        return data

    def _close(self) -> None:
        self._hold.release()

    def _hung(self) -> CrosskernError:
        with self._reporting_loss():
            asked = time.monotonic()
            self._hold.confirm()
            delay = time.monotonic() - asked
            if delay > _STALL or (delay > _HICCUP and self._call.read(1) != b""):  # the answer was held up too
                raise ConnectionLost("the connection stalled")
        self.close()
        return super()._hung()

    def _ended(self) -> CrosskernError:
        done = self._call.finish()
        self._hold.confirm()
        if done.status - 128 in FROM_OUTSIDE:
            return ConnectionLost("the runner was told to stop", done.log)
        return ended(128 - done.status if 128 < done.status < 128 + signal.NSIG else done.status, done.log)

    @contextmanager
    def _reporting_loss(self) -> Iterator[None]:
        try:
            yield
        except ConnectionLost as error:
            self.on_loss()
            raise ConnectionLost(f"{self._name}: {error}", error.log) from None
