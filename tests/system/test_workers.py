import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import psutil
import pytest

from crosskern.system.workers import Pool, Worker, WorkerLost, ready
from tests.support.processes import end, is_alive, until

# It has no `__main__` guard.
PARENT = """
import sys
from functools import partial
from pathlib import Path
from crosskern.system.workers import Worker
Worker(float(sys.argv[1]), scratch=Path("scratch")).call(partial(exec, sys.argv[2]))
"""
BUSY = """
import ctypes, pathlib, subprocess, time
subprocess.Popen(["sleep", "999"])
try:
    pathlib.Path("started").touch()
    {}
finally:
    pathlib.Path("unwound").touch()
"""


def test_results_and_output_are_kept_apart(capfd):
    with closing(Worker(has_log=True)) as logged, closing(Worker(env={"COLOUR": "red"})) as plain:
        assert logged.call(partial(os.write, 1, b"to the log")) == 10
        assert plain.call(partial(print, "to stderr")) is None
        assert plain.call(partial(os.getenv, "COLOUR")) == "red"
        assert plain.call(partial(bytes.upper, b"x" * 3_000_000)) == b"X" * 3_000_000
    assert (logged.log(), *capfd.readouterr()) == ("to the log", "", "to stderr\n")


@pytest.mark.parametrize(
    ("code", "timeout", "status", "words"),
    [
        ("import os; os.kill(os.getpid(), 9)", 60, -9, "died (Killed)"),
        ("1 / 0", 60, 1, "ZeroDivisionError"),
        ("import os, time; os._exit(4) if os.fork() else time.sleep(99)", 60, 4, "exit status 4"),
        ("while True: pass", 0.2, None, "no answer in 0.2 s"),
    ],
)
def test_a_pool_replaces_only_a_lost_worker(code, timeout, status, words):
    with closing(Pool(partial(Worker, has_log=True))) as pool:
        first = pool.acquire("a")
        pid = first.call(os.getpid)
        assert pool.release(first) == "a" and pool.acquire("b") is first
        first.submit(partial(exec, code), timeout)
        assert until(lambda: ready(pool.busy), 30) == [first]
        with pytest.raises(WorkerLost) as caught:
            first.result()
        assert caught.value.status == status and words in f"{caught.value} {caught.value.log}"
        pool.release(first)
        assert pool.acquire("c").call(os.getpid) != pid


def test_an_interrupted_call_does_not_answer_the_next():
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with closing(Worker()) as worker:
            with pytest.raises(KeyboardInterrupt):
                worker.call(
                    partial(exec, f"import os, time; os.kill({os.getpid()}, {signal.SIGUSR1:d}); time.sleep(1)")
                )
            with pytest.raises(WorkerLost):
                worker.call(time.time)
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize(
    ("grace", "work", "unwinds"),
    [(30, "time.sleep(999)", True), (0.2, "while True: ctypes.PyDLL(None).system(b'sleep 999')", False)],
    ids=["python", "holding the GIL"],
)
def test_nothing_outlives_a_killed_parent(tmp_path, grace, work, unwinds):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "parent.py").write_text(PARENT)
    parent, family = subprocess.Popen([sys.executable, "parent.py", str(grace), BUSY.format(work)], cwd=tmp_path), []
    try:
        until((tmp_path / "started").exists)
        until(lambda: len(psutil.Process(parent.pid).children(recursive=True)) >= (3 if unwinds else 4))
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
        until(lambda: not any(map(is_alive, family)), 20)
    finally:
        end(family)
        parent.kill()
        parent.wait()
    assert (tmp_path / "unwound").exists() == unwinds and not (tmp_path / "scratch").exists()
