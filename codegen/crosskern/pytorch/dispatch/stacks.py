"""Finds the stack trace in the user's code that led to a call."""

import sys
import threading
from collections import OrderedDict
from types import FrameType

import torch

_LIBRARIES = {"torch", "torch_npu", "crosskern", "contextlib"}
_DEPTH = 16  # the innermost frames
_NODES = 1 << 15  # how many forward calls are remembered for their backward pass

Stack = tuple[str, ...]


class Stacks:
    """A backward call has no stack of its own. It gets that of `backward()`, and then that of its forward call."""

    def __init__(self) -> None:
        self._owner = threading.get_ident()
        self._next = {self._owner: torch.autograd._get_sequence_nr()}  # by thread: each numbers its own nodes
        self._origins: OrderedDict[int, tuple[int, Stack]] = OrderedDict()
        self._lock = threading.Lock()

    def note(self) -> None:
        """Remembers a forward call's stack. Call it for every operator; autograd has made its node by then."""
        thread, number = threading.get_ident(), torch.autograd._get_sequence_nr()
        with self._lock:
            if self._next.get(thread, 0) != number:
                self._next[thread] = number
                is_ambiguous = self._origins.get(number - 1, (thread,))[0] != thread
                self._origins[number - 1] = thread, () if is_ambiguous else _frames(sys._getframe())
                if len(self._origins) > _NODES:
                    self._origins.popitem(last=False)

    def here(self) -> Stack:
        stack = _frames(sys._getframe())
        if threading.get_ident() != self._owner:  # autograd's own thread, for which the user's is waiting
            stack = _frames(sys._current_frames().get(self._owner)) + stack
        if (node := torch._C._current_autograd_node()) is None:
            return stack
        _, origin = self._origins.get(node._sequence_nr(), (0, ()))
        return (*stack, f"in {node.name()}, the backward pass of" if origin else f"in {node.name()}", *origin)


def _frames(frame: FrameType | None) -> Stack:
    found: list[str] = []
    while frame and len(found) < _DEPTH:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            found.append(sys.intern(f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"))
        frame = frame.f_back
    return tuple(found[::-1])
