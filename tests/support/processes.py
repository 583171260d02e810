"""Waiting for things to happen in other processes."""

import time
from contextlib import suppress

import psutil


def until(condition, seconds=120):
    """Its value, once that is true. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def runners(pid):
    """The generated programs that this process, or one below it, is running."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess, IndexError):
            if process.cmdline()[0].endswith("_runner") and process.cpu_times().user > 0.1:
                found.append(process)
    return found


def end(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
