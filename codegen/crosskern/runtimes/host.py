"""Loads a runtime. As a program it serves one, so that its crash or hang is not crosskern's.

Each message is a length and a pickle. The first asks for the runtime to be imported, the second for the model to be
loaded, and each later one for a run; None asks for the model to be loaded again, and a request for another model in its
place. An answer may be an error.
"""

import os
import pickle
import select
import signal
import struct
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from crosskern.errors import CrosskernError, GeneratedCodeError, InputError
from crosskern.ir.dtypes import Array
from crosskern.runtimes.base import Runtime, RuntimeRequest
from crosskern.runtimes.registry import RuntimeTarget

LENGTH = struct.Struct("<Q")


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


def load_runtime(target: RuntimeTarget, request: RuntimeRequest) -> Runtime:
    cls, model = target.load(), request.model
    target.check_format(model, cls.formats)
    if cls.options is not None and (unknown := [key for key, _ in target.options if key not in cls.options]):
        raise InputError(f"{target.name} has no option {unknown[0]!r}; it has {', '.join(cls.options) or 'none'}")
    try:
        return cls(replace(request, options={**(cls.options or {}), **dict(target.options), **target.implied}))
    except CrosskernError as error:
        raise type(error)(f"{target.name} cannot take {model}: {error}", error.log) from None
    except Exception as error:  # runtimes have no base classes of their own
        log = "" if cls.__module__.startswith("crosskern.") else traceback.format_exc()  # for a plug-in's author
        raise InputError(f"{target.name} cannot take {model}: {error}", log) from None


def _run(target: RuntimeTarget, runtime: Runtime, count: int, arrays: list[Array]) -> list[Array]:
    try:
        outputs = [np.asarray(output) for output in runtime.run(*arrays)]
    except CrosskernError:
        raise
    except Exception as error:
        raise GeneratedCodeError(f"{target.name} failed while running: {error}", traceback.format_exc()) from None
    if len(outputs) != count or any(output.dtype.kind in "OSU" for output in outputs):
        raise GeneratedCodeError(f"{target.name} did not return {count} array(s) of numbers")
    return outputs


def _serve(requests: BinaryIO, replies: BinaryIO) -> None:
    def receive() -> Any:
        if not (head := requests.read(LENGTH.size)):
            os._exit(0)
        return pickle.loads(requests.read(*LENGTH.unpack(head)))

    def answer(work: Callable[[], object]) -> None:
        try:
            result = work()
        except CrosskernError as error:
            result = error
        replies.write(frame(result))
        replies.flush()

    def load() -> tuple[str, bool]:
        loaded[:] = [runtime := load_runtime(target, request)]
        return str(runtime.title), bool(runtime.is_emulated)

    target, loaded = receive(), list[Runtime]()
    answer(lambda: target.load().__name__)
    request = receive()
    answer(load)
    while True:
        if isinstance(arrays := receive(), RuntimeRequest):
            request, arrays = arrays, None
        answer(load if arrays is None else partial(_run, target, loaded[0], len(request.outputs), arrays))


def _end_with_the_client() -> None:
    """When stdin closes, a watcher kills this process and all that the runtime has started, even if it hangs."""
    os.setpgid(0, 0)
    if not os.fork():
        os.close(1)
        (watch := select.poll()).register(0, select.POLLHUP)
        watch.poll()
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _end_with_the_client()
    # The messages get streams of their own, so that what a runtime prints goes to the log.
    streams = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    _serve(*streams)
