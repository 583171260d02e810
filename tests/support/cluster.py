"""A real Dask scheduler and its workers, on loopback."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.support.processes import end, is_alive, until

_LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
_HIDE = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']


class DaskCluster:
    """Where the kernel lets a user do so, the workers have an empty folder in the place of `hidden`."""

    def __init__(self, folder, hidden=None):
        self.folder, self.processes, self._prefix = folder, {}, []
        with suppress(FileNotFoundError):
            if hidden and not subprocess.run([*_HIDE, hidden, "true"], capture_output=True, check=False).returncode:
                self._prefix = [*_HIDE, hidden]

    def __enter__(self):
        try:
            self._start("scheduler", [], "scheduler", "--port", "0", "--scheduler-file", "address.json")
            self.address = until(self._address)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        family = self.family()
        end(family)
        for process in self.processes.values():
            process.wait()

    def add_worker(self, name, *options, **environment):
        arguments = "worker", self.address, "--nthreads", "1", "--local-directory", "local", *options
        self._start(name, self._prefix, *arguments, **environment)

    def wait_for(self, *names):
        until(lambda: all("Registered to" in (self.folder / name / "log").read_text() for name in names))

    def family(self):
        roots = [psutil.Process(process.pid) for process in self.processes.values() if process.poll() is None]
        return [member for root in roots for member in (root, *root.children(recursive=True)) if is_alive(member)]

    def _start(self, name, prefix, *arguments, **environment):
        (home := self.folder / name).mkdir(parents=True)
        own = {"CROSSKERN_CACHE": str(home / "cache"), "TMPDIR": str(home)}
        with (home / "log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [*prefix, sys.executable, "-m", "dask", *arguments, *_LOOPBACK],
                cwd=home,
                env=os.environ | own | environment,
                stdout=log,
                stderr=log,
            )

    def _address(self):
        with suppress(OSError, ValueError):
            return json.loads((self.folder / "scheduler/address.json").read_text())["address"]
