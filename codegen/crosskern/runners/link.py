"""The checked link to a runner on bare metal, as templates/runner/bare_metal.h defines it."""

import hashlib
import re
import struct
import time
import zlib
from collections import deque
from pathlib import Path

from crosskern.errors import CrosskernError, EnvironmentFailure, GeneratedCodeError
from crosskern.runners.channel import GENERATED, Channel, RunTimeout

_GREETING = re.compile(rb"<crosskern runner (.{16})>", re.DOTALL)
_UNSTAMPED = b"<crosskern runner " + b"." * 16
_READY, _ASK, _BEGIN = b"<ready>\n", b"\x05", b"\x02"
_CRASHED = 4
_START = 30.0  # seconds for an emulator or a board to start its runner
_PAUSE = 0.25  # seconds between two questions; and for more to arrive, when an answer makes no sense
_SHOWN = 60  # bytes of such an answer


def stamp(program: Path, copy: Path) -> bytes:
    """Copies a runner, with a digest of itself in its greeting. Returns the digest."""
    data = program.read_bytes()
    digest = hashlib.sha256(data).hexdigest()[:16].encode()
    if _UNSTAMPED not in data:
        raise EnvironmentFailure(f"{program.name} has no runner in it; its port must call crosskern_serve")
    copy.write_bytes(data.replace(_UNSTAMPED, _UNSTAMPED[:-16] + digest))
    return digest


class Link(Channel):
    """It sends one request at a time, since a board that is busy would drop the bytes of the next.

    Nothing of a reply is handed on before its checksum has been found right.
    """

    most_repeats = 32

    def __init__(self, line: Channel, digest: bytes, timeout: float, subject: str) -> None:
        super().__init__(timeout)
        self._line, self._subject = line, subject
        self._requests, self._reply, self._checksum = deque[bytes](), b"", 0
        try:
            self._shake_hands(digest, time.monotonic() + min(max(timeout, line.least_wait), _START))
        except BaseException:
            line.close()
            raise

    def _shake_hands(self, digest: bytes, deadline: float) -> None:
        heard, has_begun, strangers = b"", False, 0
        while not (has_begun and heard.endswith(_READY)):
            if strangers > 1:  # the first may have come before the flashing
                raise EnvironmentFailure(f"{self._subject} runs another build; {self._line.advice}")
            if time.monotonic() > deadline:
                answer = f"sends only {heard[-_SHOWN:]!r}" if heard else "is silent"
                raise EnvironmentFailure(f"the runner did not start: {self._subject} {answer}; {self._line.advice}")
            try:
                more = self._line.poll(_PAUSE)
                heard = heard[-4096:] + more
                if has_begun:
                    continue
                if digest in (greetings := _GREETING.findall(heard)):
                    self._line.send(_BEGIN)
                    heard, has_begun = b"", True
                elif not more:
                    self._line.send(_ASK)
                    heard, strangers = (b"", strangers + 1) if greetings else (heard, strangers)
            except GeneratedCodeError as error:  # none of the model's code has run yet
                raise EnvironmentFailure(f"the runner did not start: {error}; {self._line.advice}", error.log) from None

    def _write(self, data: memoryview, seconds: float) -> int:
        size = 8 + int.from_bytes(data[:8], "little")
        self._requests.append(bytes(data[:size]))
        return size

    def _read(self, size: int, seconds: float) -> bytes:
        if not self._reply:
            try:
                self._reply = self._exchange(self._requests.popleft())
            except BaseException:
                self._line.close()  # whatever it sends next answers nothing
                raise
        data, self._reply = self._reply[:size], self._reply[size:]
        return data

    def _exchange(self, request: bytes) -> bytes:
        self._line.send(request)
        self._line.start_clock(self.is_model)
        reply = self._received(b"", 16)
        length, status = struct.unpack("<2Q", reply)
        if status > _CRASHED or not 8 <= length < 2**32:
            raise self._garbled(reply)
        self._line.start_clock(is_model=False)
        whole = self._received(reply, length + 12)
        reply, self._checksum = whole[:-4], zlib.crc32(request + whole[:-4], self._checksum)
        if self._checksum != int.from_bytes(whole[-4:], "little"):
            raise self._garbled(whole)
        if status == _CRASHED:
            cause = reply[16:].decode(errors="replace")
            raise self._line.blamed(GeneratedCodeError(f"{GENERATED} crashed ({cause})"))
        return reply

    def _received(self, start: bytes, size: int) -> bytes:
        data = bytearray(start)
        try:
            while len(data) < size:
                data += self._line.receive_some(size - len(data))
        except (EnvironmentFailure, RunTimeout):
            if _GREETING.search(data):
                raise self._garbled(bytes(data)) from None
            raise
        return bytes(data)

    def _garbled(self, heard: bytes) -> CrosskernError:
        end = time.monotonic() + _PAUSE
        while time.monotonic() < end:
            heard += self._line.poll(_PAUSE / 4)
        if _GREETING.search(heard):
            return self._line.fault(f"{self._subject} reset in the middle of its work")
        return self._line.fault(f"{self._subject} sent bytes that fail their check, beginning {heard[:_SHOWN]!r}")

    def _close(self) -> None:
        self._line.close()
