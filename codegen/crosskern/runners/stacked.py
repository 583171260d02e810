"""Runs generated code on many samples in one exchange, since a round trip can take longer than a small network."""

from collections.abc import Sequence

import numpy as np

from crosskern.errors import GeneratedCodeError
from crosskern.ir.dtypes import Array
from crosskern.runners.process import Command, ProcessRunner, encode_request

_UNREAD = 1 << 14  # bytes of replies that fit any pipe, so that the runner never waits while we are still sending
_HEAD = 16  # bytes of a reply's length and status


class StackRunner(ProcessRunner):
    def most_at_once(self, stacks: Sequence[Array]) -> int:
        """How many of these samples `run_stacked` can take. It is 1 if they must go through `run`."""
        if self._dims.sizes or any((stacks[n] != value).any() for n, value in (self._bound or {}).items()):
            return 1
        return 1 + _UNREAD // (_HEAD * (len(self.inputs) + 3) + self._sizes[len(self.inputs)])

    def run_stacked(self, stacks: Sequence[Array]) -> Array:
        """Runs each sample from the initial state, and stacks the first outputs. Memory is poisoned once, beforehand.

        The stacks have the inputs' types. After an error the runner is of no more use, and the cause is not told.
        """
        count, output, size = len(stacks[0]), self.outputs[0], self._sizes[len(self.inputs)]
        preparation = self._preparation([stack[0] for stack in stacks])
        requests: list[tuple[Command, tuple[int, ...], bytes]] = [
            *([(Command.RESET, (), b"")] if self.has_state else []),
            *(request for request in preparation if request[0] == Command.WRITE),
            (Command.RUN, (0, self.step_count), b""),
            (Command.READ, (len(self.inputs), 0, size), b""),
        ]
        frames = [encode_request(*request) for request in requests]
        message, end = np.tile(np.frombuffer(b"".join(frames), np.uint8), (count, 1)), 0
        for frame, (command, arguments, data) in zip(frames, requests, strict=True):
            end += len(frame)
            if command == Command.WRITE:
                stack = np.ascontiguousarray(stacks[arguments[0]], self.inputs[arguments[0]].dtype)
                message[:, end - len(data) : end] = stack.reshape(count, -1).view(np.uint8)
        heads = np.array([(8, 0)] * (len(requests) - 1) + [(8 + size, 0)], "<u8").view(np.uint8).ravel()
        with self._lock:
            self._exchange([request for request in preparation if request[0] == Command.FILL])
            self._channel.send(message.data.cast("B"), is_model=True)
            replies = np.frombuffer(self._channel.receive(count * (heads.size + size)), np.uint8).reshape(count, -1)
        if (replies[:, : heads.size] != heads).any():
            raise GeneratedCodeError("the runner refused a request, or its answer is garbled")
        return replies[:, heads.size :].copy().view(output.dtype).reshape(count, *output.shape)
