"""Compares calls in worker processes while the model runs on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch

from crosskern.errors import CrosskernError
from crosskern.pytorch.dispatch.judging import Task
from crosskern.pytorch.dispatch.records import Finding
from crosskern.pytorch.dispatch.tensors import tensors
from crosskern.system.workers import Pool, Worker

MAX_BYTES = 256 << 20  # of tensors that wait, beside those of the newest call
_MAX_WAITING = 8  # calls for each worker
_TIMEOUT = 3600
_NO_DEVICES = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


class Workers:
    """Delivers findings in the order in which they were added. With no workers, a task runs when it is added."""

    def __init__(self, count: int, deliver: Callable[[Finding], None]) -> None:
        self._count, self._deliver = count, deliver
        self._threads = ThreadPoolExecutor(max(count, 1))
        self._waiting: deque[tuple[Future[Finding], int]] = deque()
        self._pool = Pool[None](partial(Worker, has_log=True, env=_NO_DEVICES))

    def add(self, work: Task | Finding) -> None:
        """Blocks the model while the queue is full."""
        if not self._count:
            self._deliver(work.run() if isinstance(work, Task) else work)
            return
        held = tensors([work.call.arguments, work.call.result, work.call.changed]) if isinstance(work, Task) else {}
        self._waiting.append((self._threads.submit(self._compare, work), sum(x.nbytes for x in held.values())))
        while self._waiting and (self._waiting[0][0].done() or self._is_full()):
            self._deliver(self._waiting.popleft()[0].result())

    def close(self) -> None:
        try:
            while self._waiting:
                self._deliver(self._waiting.popleft()[0].result())
        finally:
            self._threads.shutdown(cancel_futures=True)
            self._pool.close()

    def _is_full(self) -> bool:
        return len(self._waiting) > _MAX_WAITING * self._count or sum(size for _, size in self._waiting) > MAX_BYTES

    def _compare(self, work: Task | Finding) -> Finding:
        if isinstance(work, Finding):
            return work
        worker = None
        try:
            worker = self._pool.acquire(None)
            return worker.call(partial(_run, work, max(torch.get_num_threads() // self._count, 1)), _TIMEOUT)
        except Exception as error:  # only this call is lost: the next gets a new process
            log = error.log.strip().splitlines() if isinstance(error, CrosskernError) else []
            return Finding(work.place, "error", ": ".join([str(error), *log[-1:]]))
        finally:
            if worker:
                self._pool.release(worker)


def _run(task: Task, threads: int) -> Finding:
    torch.set_num_threads(threads)
    torch.set_default_dtype(task.call.default_dtype)
    return task.run()
