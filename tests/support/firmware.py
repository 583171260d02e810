"""The example firmware, faults planted in a step, and its board with a serial line that can go wrong."""

import os
import select
import shutil
import subprocess
import threading
import tty

from crosskern.emit import project
from crosskern.emit.functions import Function
from crosskern.system.validation import encode_toml, read_toml
from tests.support.models import ROOT

FIRMWARE = ROOT / "examples/firmware"
QEMU = "qemu-system-arm", "-M", "mps2-an386", "-nodefaults", "-display", "none"


def plant_in_steps(monkeypatch, statement, where=lambda step: True):
    """Ends the chosen steps with a C++ statement. Their result is `y`."""
    written = project.function

    def function(step):
        plain = written(step)
        return Function(plain.parameters, (*plain.body, statement)) if where(step) else plain

    monkeypatch.setattr(project, "function", function)


def target_file(folder, **keys):
    """Writes a target file with the example's board, as `mps2`, and these keys in place of its emulator."""
    shutil.copytree(FIRMWARE, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("build"))
    table = read_toml(folder / "targets.toml")["mps2"]
    del table["emulator"]
    (folder / "targets.toml").write_bytes(encode_toml({"mps2": table | keys}))
    return folder / "targets.toml"


class SerialBoard:
    """qemu's UART on a pty. Copying an image to `self.image` flashes the board, and restarts it.

    `to_board` and `to_host` see each byte that goes in their direction, and return what goes on instead.
    """

    def __init__(self, folder):
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        os.set_blocking(self._master, False)
        self.port, self.image, self._loaded = os.ttyname(self._slave), folder / "image.elf", folder / "loaded.elf"
        self.to_board = self.to_host = bytes
        self._qemu, self._is_open = None, True
        self._relay = threading.Thread(target=self._work)
        self._relay.start()

    @property
    def flash(self):
        """A command that returns once the board has taken the image."""
        script = 'cp "$1" "$2.new" && mv "$2.new" "$2" && while [ -e "$2" ]; do sleep 0.01; done'
        return ["sh", "-c", script, "flash", "{program}", str(self.image)]

    def reset(self):
        self._stop()
        command, pipe = [*QEMU, "-serial", "stdio", "-kernel", self._loaded], subprocess.PIPE
        self._qemu = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0)

    def close(self):
        self._is_open = False
        self._relay.join()
        self._stop()
        os.close(self._master)
        os.close(self._slave)

    def _stop(self):
        if self._qemu:
            with self._qemu:
                self._qemu.kill()

    def _work(self):
        while self._is_open:
            if self.image.exists():
                shutil.copyfile(self.image, self._loaded)
                self.reset()
                self.image.unlink()
            ready, _, _ = select.select([self._master, self._qemu.stdout] if self._qemu else [], [], [], 0.01)
            if self._master in ready:
                data = _passed(self.to_board, os.read(self._master, 4096))
                self._qemu.stdin.write(data)
            elif ready:
                data = _passed(self.to_host, self._qemu.stdout.read(4096))
                if select.select([], [self._master], [], 0)[1]:
                    os.write(self._master, data)


def _passed(change, data):
    return b"".join(change(data[n : n + 1]) for n in range(len(data)))
