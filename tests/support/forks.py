"""Runs `python -m crosskern` or `-m pytest` as a fork of a warm interpreter. Starting up is most of a short command."""

import atexit
import gc
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import platformdirs

from crosskern.compiler import compile_graph
from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.graph import Graph, Port
from crosskern.ops.basic import placeholder
from crosskern.targets import TARGETS

_IMPORTED = ("cli", "network", "importers.onnx", "reports.results", "reports.junit", "distribution.run")


def _interpreter_settings():
    return {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LC_", "LANG", "LD_"))}


class Forks:
    def __init__(self, module):
        self._command = [sys.executable, __file__, module]
        self._settings, self._lock, self._server = _interpreter_settings(), threading.Lock(), None
        atexit.register(self._stop)

    def run(self, arguments, cwd=None):
        """The status and the output, or None where only a new interpreter will do."""
        if _interpreter_settings() != self._settings or not self._lock.acquire(blocking=False):
            return None
        try:
            return self._ask([*map(str, arguments)], str(Path(cwd or ".").absolute()))
        except BaseException:
            self._stop()  # or its late answer would be taken for the next one's
            raise
        finally:
            self._lock.release()

    def _ask(self, arguments, cwd):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = self._server or subprocess.Popen(self._command, text=True, **pipes)
        with tempfile.NamedTemporaryFile("r") as output:
            print(json.dumps([arguments, cwd, dict(os.environ), output.name]), file=self._server.stdin, flush=True)
            return int(self._server.stdout.readline()), output.read()

    def _stop(self):
        if server := self._server:
            self._server = None
            with server:
                server.kill()


def _next_request():
    """Returns only in a child. The parent reports how each one ended."""
    while line := sys.stdin.readline():
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def _warm_up(module):
    for name in (module, *(f"crosskern.{name}" for name in _IMPORTED)):
        importlib.import_module(name)
    port = Port("x", placeholder((1,), FLOAT32))
    compile_graph(Graph((port,), (port,)), [TARGETS["generic"]])  # which compiles the Jinja templates
    # It has a pytest plugin, and pytest would warn that it is too late to rewrite that one's assertions.
    platformdirs.__doc__ = "PYTEST_DONT_REWRITE"


def _serve(module):
    _warm_up(module)
    gc.freeze()  # a collection would copy every page
    sys.argv[1:], sys.path[0], environment, output = _next_request()
    os.chdir(sys.path[0])
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
