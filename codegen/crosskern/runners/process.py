"""Generated code in a child process, spoken to in the frames that templates/runner/serve.h defines."""

import math
import struct
import threading
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from crosskern.arrays import TensorInfo, as_inputs
from crosskern.errors import EnvironmentFailure, GeneratedCodeError
from crosskern.ir.dtypes import Array
from crosskern.runners.base import Runner
from crosskern.runners.channel import Channel

_PROTOCOL = 1
_POISON = 0xFF  # a NaN in every float type


class Command(IntEnum):
    DESCRIBE, WRITE, READ, FILL, RESET, RUN, TIME = range(7)


def receive_reply(channel: Channel) -> tuple[bool, bytearray]:
    """Whether it is a refusal, and its content."""
    length, status = struct.unpack("<2Q", channel.receive(16))
    if length < 8 or status > 1:
        raise GeneratedCodeError("the runner's answer is garbled")
    return bool(status), channel.receive(length - 8)


class ProcessRunner(Runner):
    """Outputs and arena are poisoned before each run, so that a value which was never computed cannot pass."""

    def __init__(self, channel: Channel, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._channel, self.inputs, self.outputs = channel, tuple(inputs), tuple(outputs)
        self._turn = threading.Lock()
        self._sizes = [math.prod(t.shape) * t.dtype.itemsize for t in (*inputs, *outputs)]
        try:
            protocol, self.step_count, *layout = self._describe()
            if [protocol, *layout[:-2]] != [_PROTOCOL, len(inputs), len(outputs), *self._sizes]:
                raise GeneratedCodeError("the sizes of the code's tensors do not match their shapes")
            self.reset()
        except BaseException:
            channel.close()
            raise

    def _describe(self) -> list[int]:
        try:
            words: list[int] = np.frombuffer(self.request(Command.DESCRIBE), "<u8").tolist()
        except GeneratedCodeError as error:  # none of the model's code has run yet
            raise EnvironmentFailure(f"the runner did not start: {error}; see `crosskern doctor`", error.log) from None
        return words

    def request(self, command: Command, *arguments: int, data: bytes = b"") -> bytearray:
        words = (command, *arguments)
        frame = struct.pack(f"<{len(words) + 1}Q", 8 * len(words) + len(data), *words) + data
        self._channel.send(frame, is_limited=command in (Command.RUN, Command.TIME))
        is_refused, answer = receive_reply(self._channel)
        if is_refused:
            raise GeneratedCodeError(f"the runner refused {command.name.lower()}: {answer.decode(errors='replace')}")
        return answer

    def run(self, *arrays: ArrayLike) -> list[Array]:
        with self._turn:
            return self._run(as_inputs(self.inputs, arrays))

    def _run(self, arrays: Sequence[Array]) -> list[Array]:
        for buffer, array in enumerate(arrays):
            self.request(Command.WRITE, buffer, 0, data=array.tobytes())
        arena = len(self._sizes)
        for buffer in range(len(self.inputs), arena + 1):
            self.request(Command.FILL, buffer, _POISON)
        self.request(Command.RUN, 0, self.step_count)
        return [
            np.frombuffer(self.request(Command.READ, buffer, 0, self._sizes[buffer]), info.dtype).reshape(info.shape)
            for buffer, info in enumerate(self.outputs, len(self.inputs))
        ]

    def reset(self) -> None:
        with self._turn:
            self.request(Command.RESET)

    def close(self) -> None:
        self._channel.close()
