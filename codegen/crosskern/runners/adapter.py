"""Drives the runner of an adapter. templates/runner/adapter.cpp is its other side."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from crosskern.arrays import TensorInfo
from crosskern.emit.adapter import REPORT_SIZE
from crosskern.errors import CrosskernError, GeneratedCodeError, RejectedInput
from crosskern.ir.dtypes import Array
from crosskern.runners.channel import Channel
from crosskern.runners.process import Command, ProcessRunner


class Report(NamedTuple):
    has_reset: int
    is_measured: int
    heap: int  # the most bytes so far
    stack: int


class AdapterRunner(ProcessRunner):
    """If the network has a state and the adapter cannot reset it, a reset starts the program again.

    Without a state one program serves every case, as in an application, so that what a run leaves behind shows.
    """

    model_commands = (*ProcessRunner.model_commands, Command.RESET)

    def __init__(
        self, start: Callable[[], Channel], inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], has_state: bool
    ) -> None:
        self._start, self._must_restart, self.has_run = start, False, False
        super().__init__(start(), inputs, outputs)
        try:
            self._must_restart = has_state and not self.report().has_reset
        except BaseException:
            self.close()
            raise

    def run(self, *arrays: ArrayLike) -> list[Array]:
        self.has_run = True
        outputs = super().run(*arrays)
        given = [np.asarray(array).tobytes() for array in arrays]
        after = self._exchange([(Command.READ, (n, 0, len(data)), b"") for n, data in enumerate(given)])
        if changed := [info.name for info, was, now in zip(self.inputs, given, after, strict=True) if was != now]:
            raise GeneratedCodeError(
                f"the code wrote to its input {changed[0]!r}; if it is meant to, give it a copy in the adapter"
            )
        return outputs

    def reset(self) -> None:
        if self._must_restart and self.has_run:
            self._channel.close()
            self._channel, self.has_run = self._start(), False
        super().reset()

    def begin(self, *arrays: ArrayLike) -> None:
        self.reset()
        self.take(*arrays)

    def take(self, *arrays: ArrayLike) -> None:
        self.has_run = True
        super().take(*arrays)

    def report(self) -> Report:
        self.run_steps(0, 0)
        return Report(*struct.unpack("<4Q", self.read(len(self.inputs) + len(self.outputs), 0, REPORT_SIZE)))

    def _exchange(self, requests: Sequence[tuple[Command, tuple[int, ...], bytes]]) -> list[bytearray]:
        try:
            return super()._exchange(requests)
        except RejectedInput as failure:  # which is how any status but 0 arrives
            message, _, printed = str(failure).partition("\n")
            raise GeneratedCodeError(message, printed or self._last_words()) from None

    def _last_words(self) -> str:
        """Ends a process, since only then does its channel give the log."""
        try:
            self.run_steps(1, 1)
        except CrosskernError as end:
            return end.log
        return ""
