"""Runs x86-avx512 and x86-avxvnni in Bochs on an x86 host that lacks their instructions, as qemu has neither.

It is for tests and fuzzing, and runs only statically linked programs of one thread.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from crosskern.build import host
from crosskern.targets import X86_64

_FOLDER = Path(__file__).parent
_ROM_FLAGS = (
    "-std=c++17 -O2 -Wall -Werror -ffreestanding -fno-exceptions -fno-pie -fno-stack-protector -fcf-protection=none "
    "-fno-asynchronous-unwind-tables -mgeneral-regs-only -mno-red-zone -nostdlib -static "
    "-Wl,--oformat=binary,--build-id=none,-N,-Ttext=0xf0000,-Tbss=0x10000,--section-start=.reset=0xffff0"
)
_product_emulator = host.emulator


def is_needed(target):
    return target.architecture == X86_64 and not target.emulated_cpu and not host.runs_natively(target)


def host_is_x86():
    return platform.machine() in X86_64.machines


def launcher():
    """The prefix of a program's command. It builds the firmware at its first use."""
    source = _FOLDER / "rom.cpp"
    digest = hashlib.sha256(source.read_bytes() + _ROM_FLAGS.encode()).hexdigest()
    rom = _FOLDER.parents[2] / "build" / f"bochs-{digest[:16]}.rom"
    if not rom.exists():
        rom.parent.mkdir(exist_ok=True)
        partial = rom.with_suffix(f".{os.urandom(8).hex()}")
        subprocess.run(["g++", *_ROM_FLAGS.split(), source, "-o", partial], check=True)
        partial.replace(rom)
    return (sys.executable, "-I", "-S", str(_FOLDER / "launch.py"), "--rom", str(rom))


def emulator(target):
    """Takes the place of `host.emulator`."""
    if not (is_needed(target) and host_is_x86()):
        return _product_emulator(target)
    if not shutil.which("bochs-bin"):
        return host.Tool(("bochs-bin",), False, "run `make toolchains`")
    options = ("--claim-every-feature",) if "avx_vnni" in target.features else ()
    return host.Tool((*launcher(), *options), True, "")
