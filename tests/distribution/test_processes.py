import signal
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from crosskern.distribution.processes import in_own_process
from tests.support.compilers import before_each_run, wrap_compiler
from tests.support.models import doubling_suite
from tests.support.processes import end, is_alive, runners, until


@pytest.fixture(scope="module")
def hanging(tmp_path_factory):
    """Two suites whose code spins for ever, and so never sees its stdin close."""
    folder = tmp_path_factory.mktemp("hanging")
    with pytest.MonkeyPatch.context() as patch:
        wrap_compiler(folder, patch, before_each_run("for (volatile int spin = 1; spin;) {}"))
        yield [doubling_suite(folder / name) for name in "ab"]


def start(suites, jobs):
    command = [sys.executable, "-m", "crosskern", "verify", *suites, "-t", "generic", "-j", str(jobs)]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )


@pytest.mark.parametrize(
    ("jobs", "number"),
    [(1, signal.SIGINT), (1, signal.SIGTERM), (2, signal.SIGINT), (2, signal.SIGTERM), (2, signal.SIGKILL)],
)
def test_a_signal_leaves_no_process(hanging, jobs, number):
    parent, family = start(hanging, jobs), []
    try:
        until(lambda: len(runners(parent.pid)) == jobs)
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(number)
        assert "Traceback" not in parent.communicate(timeout=60)[0]
        assert parent.returncode in (-number, 128 + number)
        until(lambda: not any(map(is_alive, family)), 30)
    finally:
        end(family)
        parent.kill()


def test_a_process_that_dies_costs_only_its_job(hanging, tmp_path):
    (doubling_suite(tmp_path / "other") / "model.onnx").write_bytes(b"junk")
    parent, killed = start([hanging[0], tmp_path / "other"], 2), []
    try:
        for _ in range(2):  # it is tried again
            (runner,) = until(lambda: runners(parent.pid))
            killed.append(runner)
            runner.parent().kill()
            until(lambda: not is_alive(killed[-1]), 30)
        output = parent.communicate(timeout=60)[0]
    finally:
        end(killed)
        parent.kill()
    assert "the worker process died" in output and "not an ONNX model" in output


def test_a_job_in_its_own_process_ends_once_it_is_not_wanted(tmp_path):
    def results(expression, is_wanted=True):
        return in_own_process(SimpleNamespace(run=partial(eval, expression)), tmp_path, lambda: is_wanted)

    assert results("[1 + 1]") == [2]
    assert results("__import__('os')._exit(1)") is None
    assert results("__import__('time').sleep(999)", is_wanted=False) is None
