"""Calls a C library that a damaged file can crash or hang, in a fork of this process."""

import faulthandler
import gc
import os
import pickle
import resource
import signal
from collections.abc import Callable
from typing import BinaryIO, TypeVar

_T = TypeVar("_T")


def isolated(work: Callable[[], _T], seconds: float) -> _T | None:
    """Runs `work` in a fork, and returns or raises its outcome.

    Returns None if it crashes or passes `seconds` of CPU.
    """
    readable, writable = os.pipe()
    with os.fdopen(readable, "rb") as answer:
        with os.fdopen(writable, "wb") as pipe:
            if not (child := os.fork()):
                try:
                    answer.close()
                    _answer(work, seconds, pipe)
                finally:
                    os._exit(0)
        try:
            outcome: _T | Exception | None = pickle.load(answer)
        except (EOFError, pickle.UnpicklingError):
            outcome = None
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGKILL:
        raise MemoryError
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _answer(work: Callable[[], object], seconds: float, pipe: BinaryIO) -> None:
    gc.disable()  # the parent's garbage is not ours to finalise
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        outcome = work()
    except Exception as error:
        outcome = error
    pickle.dump(outcome, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()
