"""Comparison in other processes, while the model runs on."""

import os
import pickle
import signal
import struct
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

import torch

from crosskern.errors import CrosskernError
from crosskern.pytorch.dispatch.judging import Task
from crosskern.pytorch.dispatch.records import Finding
from crosskern.pytorch.dispatch.tensors import tensors
from crosskern.runners.local import Child

MAX_BYTES = 256 << 20  # of tensors that wait, beside those of the newest call
_MAX_WAITING = 8  # calls for each worker
_TIMEOUT = 3600
_LENGTH = struct.Struct("<Q")
# Not multiprocessing's: a fork cannot use the parent's threads, and a spawn would run the user's script again.
_START = (
    "import os, sys; sys.path[:] = sys.argv[2:]; os.environ['TORCH_DEVICE_BACKEND_AUTOLOAD'] = '0'; "
    f"from {__name__} import serve; serve(int(sys.argv[1]))"
)


class Workers:
    """Findings are delivered in the order in which things were added. With no workers, tasks run as they come."""

    def __init__(self, count: int, deliver: Callable[[Finding], None]) -> None:
        self._count, self._deliver = count, deliver
        self._threads = ThreadPoolExecutor(max(count, 1))
        self._waiting: deque[tuple[Future[Finding], int]] = deque()
        self._idle: SimpleQueue[Child | None] = SimpleQueue()
        for _ in range(count):
            self._idle.put(None)

    def add(self, work: Task | Finding) -> None:
        """Holds the model up while the queue is full."""
        if not self._count:
            self._deliver(work.run() if isinstance(work, Task) else work)
            return
        held = tensors([work.call.arguments, work.call.result, work.call.changed]) if isinstance(work, Task) else {}
        self._waiting.append((self._threads.submit(self._ask, work), sum(x.nbytes for x in held.values())))
        while self._waiting and (self._waiting[0][0].done() or self._is_full()):
            self._deliver(self._waiting.popleft()[0].result())

    def close(self) -> None:
        try:
            while self._waiting:
                self._deliver(self._waiting.popleft()[0].result())
        finally:
            self._threads.shutdown(cancel_futures=True)
            while not self._idle.empty():
                if child := self._idle.get():
                    child.close()

    def _is_full(self) -> bool:
        return len(self._waiting) > _MAX_WAITING * self._count or sum(size for _, size in self._waiting) > MAX_BYTES

    def _ask(self, work: Task | Finding) -> Finding:
        if isinstance(work, Finding):
            return work
        child = self._idle.get()
        try:
            threads = max(torch.get_num_threads() // self._count, 1)
            command = [sys.executable, "-c", _START, str(threads), *map(str, sys.path)]
            child = child or Child(command, _TIMEOUT, "the worker process", keeps_folder=True)
            child.send(_frame(work))
            child.start_clock(True)
            finding: Finding = pickle.loads(child.receive(*_LENGTH.unpack(child.receive(_LENGTH.size))))
        except Exception as error:  # it costs this call, and the next gets a new process
            if child:
                child.close()
            child, log = None, error.log.strip().splitlines() if isinstance(error, CrosskernError) else []
            finding = Finding(work.place, "error", ": ".join([str(error), *log[-1:]]))
        finally:
            self._idle.put(child)
        return finding


def _frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return _LENGTH.pack(len(data)) + data


def serve(threads: int) -> None:
    """The worker's side. It ends when its stdin closes, and so also when its parent is killed."""
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints is no answer
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C the parent still wants what is under way
    torch.set_num_threads(threads)
    while length := requests.read(_LENGTH.size):
        task: Task = pickle.loads(requests.read(*_LENGTH.unpack(length)))
        torch.set_default_dtype(task.call.default_dtype)
        answers.write(_frame(task.run()))
        answers.flush()
