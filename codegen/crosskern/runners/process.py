"""Drives generated code in another process, with the protocol that templates/runner/serve.h defines."""

import math
import struct
import threading
from collections.abc import Mapping, Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from crosskern.arrays import TensorInfo
from crosskern.errors import EnvironmentFailure, GeneratedCodeError, RejectedInput
from crosskern.ir.dtypes import Array
from crosskern.ir.sizes import bounds
from crosskern.runners.base import Runner
from crosskern.runners.channel import Channel, wrong_processor
from crosskern.runners.dims import Dims

_PROTOCOL = 1  # an export keeps its runners, so this one must always be spoken
_MAX_TEXT = 16 << 20  # bytes of a message or a description
_REJECTED = 2  # the status of a run whose inputs failed a check
_UNSUITED = 3  # and of any call of the model on a processor that lacks its instructions
_POISON = 0xFF  # a NaN in every float type
_WATCHED = 4096  # bytes after an output that is shorter than its buffer, which must stay poisoned
_BATCH = 64  # requests: few enough that neither side's pipe fills while the other is still writing


class Command(IntEnum):
    DESCRIBE, WRITE, READ, FILL, RESET, RUN, TIME, TARGET = range(8)


_Request = tuple[Command, tuple[int, ...], bytes]


def encode_request(command: Command, arguments: tuple[int, ...], data: bytes) -> bytes:
    words = (command, *arguments)
    return struct.pack(f"<{len(words) + 1}Q", 8 * len(words) + len(data), *words) + data


def receive_reply(channel: Channel, is_model: bool = False, size: int | None = None) -> tuple[int, bytearray]:
    """Reads a reply: its status, which is 0 unless the request was refused, and its content.

    The content must have `size` bytes, if that is given. With `is_model`, the user's timeout applies.
    """
    channel.start_clock(is_model)
    length, status = struct.unpack("<2Q", channel.receive(16))
    if status > _UNSUITED or not (8 <= length <= _MAX_TEXT if status or size is None else length == 8 + size):
        raise GeneratedCodeError("the runner's answer is garbled")
    return status, channel.receive(length - 8)


def _receive(channel: Channel, command: Command, arguments: tuple[int, ...], is_model: bool) -> tuple[int, bytearray]:
    unit = {Command.READ: 1, Command.TIME: 8}.get(command)  # their last argument is a count
    size = None if command in (Command.DESCRIBE, Command.TARGET) else unit * arguments[-1] if unit else 0
    return receive_reply(channel, is_model, size)


class ProcessRunner(Runner):
    """Outputs and arena are poisoned before each run, so that a value which was never computed cannot pass."""

    model_commands: tuple[Command, ...] = (Command.RUN, Command.TIME)  # which the user's timeout applies to

    def __init__(
        self,
        channel: Channel,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        bound: Mapping[int, Array] | None = None,
    ) -> None:
        self._channel, self.inputs, self.outputs = channel, tuple(inputs), tuple(outputs)
        self._bound, self._lock = bound, threading.Lock()
        self._dims = Dims(inputs, outputs)
        self._sizes = [math.prod(bounds(t.shape)) * t.dtype.itemsize for t in (*inputs, *outputs)]
        try:
            protocol, self.step_count, *layout = self._describe()
            tensors = layout[: -3 if self._dims.sizes else -2]
            if [protocol, *tensors] != [_PROTOCOL, len(inputs), len(outputs), *self._sizes]:
                raise GeneratedCodeError("the sizes of the code's tensors do not match their shapes")
            self.has_state = layout[len(tensors) + 1] > 0
            self.reset()
        except BaseException:
            channel.close()
            raise

    def _describe(self) -> list[int]:
        try:
            if len(answer := self.request(Command.DESCRIBE)) % 8 or len(answer) < 16:
                raise GeneratedCodeError("its answer is garbled")
        except GeneratedCodeError as error:  # none of the model's code has run yet
            raise EnvironmentFailure(f"the runner did not start: {error}; {self._channel.advice}", error.log) from None
        return [word for (word,) in struct.iter_unpack("<Q", answer)]

    def level(self) -> str:
        """Names the target of the code that runs. The runners of older exports cannot be asked."""
        return self.request(Command.TARGET).decode(errors="replace")

    def request(self, command: Command, *arguments: int, data: bytes = b"") -> bytearray:
        return self._exchange([(command, arguments, data)])[0]

    def _exchange(self, requests: Sequence[_Request]) -> list[bytearray]:
        """Requests go out together, so that a distant board costs one round trip and not one for each."""
        answers = []
        for start in range(0, len(requests), _BATCH):
            batch = requests[start : start + _BATCH]
            self._channel.send(b"".join(encode_request(*request) for request in batch))
            replies = [_receive(self._channel, x, arguments, x in self.model_commands) for x, arguments, _ in batch]
            for (command, *_), (status, answer) in zip(batch, replies, strict=True):
                if status == _REJECTED:
                    raise RejectedInput(answer.decode(errors="replace"))
                if status == _UNSUITED:
                    raise wrong_processor(answer.decode(errors="replace"))
                if status:
                    reason = answer.decode(errors="replace")
                    raise GeneratedCodeError(f"the runner refused {command.name.lower()}: {reason}")
                answers.append(answer)
        return answers

    def run(self, *arrays: ArrayLike) -> list[Array]:
        requests = [*self._preparation(arrays), (Command.RUN, (0, self.step_count), b"")]
        with self._lock:
            return self._outputs_after(requests)

    def begin(self, *arrays: ArrayLike) -> None:
        """Resets the state and takes the inputs, for a caller that then runs the steps itself."""
        self._exchange([(Command.RESET, (), b""), *self._preparation(arrays)])

    def take(self, *arrays: ArrayLike) -> None:
        """Like `begin`, but the state stays as it is."""
        self._exchange(self._preparation(arrays))

    def run_steps(self, first: int, stop: int) -> None:
        self.request(Command.RUN, first, stop)

    def read(self, buffer: int, offset: int, size: int) -> bytearray:
        """Buffers are numbered: the inputs, the outputs, the arena, the state, the dimensions."""
        return self.request(Command.READ, buffer, offset, size)

    def write(self, buffer: int, offset: int, data: bytes) -> None:
        self.request(Command.WRITE, buffer, offset, data=data)

    def read_outputs(self) -> list[Array]:
        return self._outputs_after([])

    def _preparation(self, arrays: Sequence[ArrayLike]) -> list[_Request]:
        inputs, call = self._dims.fitted(arrays, self._bound)
        dims = np.array(call.dims, "<i8").tobytes()
        first = 0 if self._dims.sizes else len(inputs)  # what lies beyond a short input is poisoned too
        return [
            *((Command.FILL, (n, _POISON), b"") for n in range(first, len(self._sizes) + 1)),
            *((Command.WRITE, (n, 0), array.tobytes()) for n, array in enumerate(inputs)),
            *([(Command.WRITE, (len(self._sizes) + 2, 0), dims)] if self._dims.sizes else []),
        ]

    def _outputs_after(self, requests: Sequence[_Request]) -> list[Array]:
        shapes, first = [x.shape for x in self.outputs], len(self.inputs)
        if self._dims.sizes:
            *_, dims = self._exchange(
                [*requests, (Command.READ, (len(self._sizes) + 2, 0, 8 * len(self._dims.sizes)), b"")]
            )
            shapes, requests = self._dims.shapes(np.frombuffer(dims, "<i8").tolist()), []
        sizes = [math.prod(shape) * x.dtype.itemsize for shape, x in zip(shapes, self.outputs, strict=True)]
        reads = [
            (Command.READ, (n, 0, min(size + _WATCHED, self._sizes[n])), b"") for n, size in enumerate(sizes, first)
        ]
        outputs = []
        for answer, info, shape, size in zip(
            self._exchange([*requests, *reads])[len(requests) :], self.outputs, shapes, sizes, strict=True
        ):
            if answer[size:].strip(bytes([_POISON])):
                raise GeneratedCodeError(
                    f"the code wrote beyond the end of {info.name!r}, whose shape is {list(shape)}"
                )
            outputs.append(np.frombuffer(answer, info.dtype, math.prod(shape)).reshape(shape))
        return outputs

    def time(self, repeats: int) -> Array:
        """Repeats the run on the last inputs, and returns each one's seconds by the runner's own clock."""
        with self._lock:
            most = self._channel.most_repeats
            counts = [min(most, repeats - done) for done in range(0, repeats, most)]
            return np.asarray(np.concatenate(self._times([(0, self.step_count, count) for count in counts])) * 1e-9)

    def nanoseconds(self, stretches: Sequence[range]) -> list[int]:
        """Runs each stretch of steps once, in order, and returns how long each took."""
        return [int(times[0]) for times in self._times([(steps.start, steps.stop, 1) for steps in stretches])]

    def _times(self, requests: Sequence[tuple[int, int, int]]) -> list[Array]:
        return [np.frombuffer(data, "<u8") for data in self._exchange([(Command.TIME, x, b"") for x in requests])]

    def reset(self) -> None:
        with self._lock:
            self.request(Command.RESET)

    def close(self) -> None:
        self._channel.close()
