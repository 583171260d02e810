"""Runs programs on an emulated core, and counts the instructions between two of their readings of a clock."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from crosskern.build.host import version
from crosskern.runners.channel import Channel, Place, Program
from crosskern.runners.local import LocalChannel
from crosskern.targets import AARCH64


@dataclass(frozen=True)
class Core:
    """A core as qemu emulates it and as /proc/cpuinfo describes it, with crosskern's best target for it."""

    title: str
    cpu: str  # qemu's -cpu
    part: int  # Arm's part number, by which the peers choose among kernels
    features: str
    target: str
    multiplier: str  # its best instruction for bytes, as `Count.multiplier` names it


_QEMU = AARCH64.emulator.split()[0]
_BASE = "fp asimd aes pmull sha1 sha2 crc32 cpuid"
_V8_2 = f"{_BASE} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
CORES = {
    "a53": Core("Cortex-A53", "cortex-a53", 0xD03, _BASE, "aarch64-neon", ""),
    "a76": Core("Cortex-A76", "cortex-a76", 0xD0B, _V8_2, "aarch64-dotprod", "dotprod"),
    # qemu has no model of this core. Without SVE and SME, both sides use vectors of 128 bits, as the real one has.
    "a710": Core("Cortex-A710", "max,sve=off,sme=off,pauth=off", 0xD47, f"{_V8_2} i8mm bf16", "aarch64-i8mm", "i8mm"),
}


@dataclass(frozen=True)
class Count:
    instructions: int
    dot_products: int  # sdot and udot
    matrix_products: int  # smmla, ummla and usmmla

    def __sub__(self, other: "Count") -> "Count":
        return Count(
            self.instructions - other.instructions,
            self.dot_products - other.dot_products,
            self.matrix_products - other.matrix_products,
        )

    @property
    def multiplier(self) -> str:
        """The newest extension for products of bytes that was executed, if any was."""
        if self.matrix_products:
            return "i8mm"
        return "dotprod" if self.dot_products else ""


class Counter(Place):
    """Starts one program at a time under qemu with the plug-in, which it builds in a new `folder`."""

    is_emulated = True

    def __init__(self, core: Core, folder: Path) -> None:
        self.core, self._log = core, folder / "readings"
        folder.mkdir()
        source, plugin = Path(__file__).with_name("plugin.cpp"), folder / "plugin.so"
        subprocess.run(["c++", "-O1", "-shared", "-fPIC", source, "-o", plugin], check=True)
        self._log.write_text("")
        option = ",".join(part.replace(",", ",,") for part in (f"file={plugin}", f"log={self._log}"))
        self.launcher = _QEMU, "-cpu", core.cpu, "-plugin", option

    def open(self, program: Program, timeout: float) -> Channel:
        return LocalChannel([*self.launcher, str(program.executable.absolute())], timeout)

    def last_interval(self, clock: int) -> Count:
        """Returns what was executed between the last two readings of a clock, and forgets all readings."""
        lines = [[*map(int, line.split())] for line in self._log.read_text().splitlines()]
        self._log.write_text("")
        *_, start, end = (Count(*totals) for number, *totals in lines if number == clock)
        return end - start


def require_qemu() -> str:
    """Returns qemu's version. From 9.0, it no longer has the interface that the plug-in uses."""
    found = re.search(r"(\d+)\.(\d+)", version((_QEMU,)))
    if not found or not (7, 2) <= (int(found[1]), int(found[2])) < (9, 0):
        sys.exit(f"counting needs {_QEMU} 7.2 to 8.2, such as Debian 12's; put one first in PATH")
    return found[0]
