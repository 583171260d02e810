"""Uploads a program to a locked board, and checks that it can run there."""

import re
import shlex
import signal
from dataclasses import dataclass
from pathlib import Path

from crosskern.boards.ssh.connection import Done, OnBoard
from crosskern.boards.ssh.hold import BoardLock
from crosskern.boards.ssh.store import describe_file, upload
from crosskern.build.host import compiler_variable
from crosskern.errors import BoardFailure
from crosskern.runners.channel import Program

# By e_machine in an ELF header: the architecture, and the `uname -m` of the kernels that may run it.
_MACHINES = {
    40: ("ARMv7", "arm.*|aarch64"),
    62: ("x86_64", "x86_64"),
    164: ("Hexagon", "hexagon"),
    183: ("aarch64", "aarch64|arm64"),
    243: ("riscv64", "riscv64"),
}
_CHOOSE_ANOTHER = "choose another target"


@dataclass(frozen=True)
class Deployed:
    command: tuple[str, ...]  # a call of board.sh
    is_emulated: bool


def deploy(hold: BoardLock, program: Program) -> Deployed:
    connection, launcher = hold.connection, shlex.split(hold.connection.keys.launcher)
    files = {path: describe_file(path) for path in (program.executable, *program.arguments) if isinstance(path, Path)}
    survey = connection.run("survey", hold.id, *(file.name for file in files.values()))
    if "files" not in (facts := survey.facts):
        hold.confirm()
        raise BoardFailure("cannot use crosskern's folder; check its disk, or set another workdir", survey.log)
    if "noexec" in facts:
        raise BoardFailure(f"{facts['folder']} is on a noexec mount; set workdir to a folder where programs may run")
    mismatch = _other_architecture(program, facts["machine"])
    if mismatch and not launcher:
        raise BoardFailure(mismatch)
    upload(hold, list(files.values()), facts)
    words = [OnBoard(word) for word in (["env", *launcher] if launcher else [])]  # `env` takes leading NAME=VALUE
    command = ("launch", hold.id, *words, files[program.executable].on_board(hold))
    probe = connection.run(*command, "--probe")
    if probe.status or "probed" not in probe.facts:
        hold.confirm()
        raise BoardFailure(_explain_failure(hold, program, probe, launcher, mismatch, facts["machine"]), probe.log)
    if len(probe.output.splitlines()) > 1:
        raise BoardFailure("its launcher writes to stdout, which carries the results; send that to stderr")
    features = probe.facts["probed"].split()
    if lacking := [feature for feature in program.target.features if feature not in features]:
        raise BoardFailure(
            f"its processor lacks {' and '.join(lacking)}, which {program.target.name} needs; {_CHOOSE_ANOTHER}"
        )
    arguments = (files[word].on_board(hold) if isinstance(word, Path) else word for word in program.arguments)
    return Deployed((*command, *arguments), bool(mismatch) or any("qemu" in Path(word).name for word in launcher))


def _other_architecture(program: Program, machine: str) -> str:
    with program.executable.open("rb") as file:
        name, kernels = _MACHINES.get(int.from_bytes(file.read(20)[18:], "little"), ("", ".*"))
    if re.fullmatch(kernels, machine):
        return ""
    built = f"{program.target.name} is built for {name}"
    return f"its architecture is {machine}, but {built}; {_CHOOSE_ANOTHER}, or set launcher to an emulator of {name}"


def _explain_failure(
    hold: BoardLock, program: Program, probe: Done, launcher: list[str], mismatch: str, machine: str
) -> str:
    target = program.target
    if old := re.findall(r"(\S*/libc\.so\.6): version `GLIBC_([0-9.]+)' not found", probe.log):
        needed = max((version for _, version in old), key=lambda version: [*map(int, version.split("."))])
        return (
            f"it has {_glibc(hold, old[0][0], launcher)}, but the program that loads libraries needs glibc {needed}; "
            f"name an older toolchain in {compiler_variable(target)}"
        )
    if probe.status == 128 + signal.SIGILL:
        lacking = " or ".join(target.features) or "an instruction"
        return f"its processor lacks {lacking}, which {target.name} needs; {_CHOOSE_ANOTHER}"
    if program.is_dynamic and re.search(r"ld-linux|/files/\w+'?: (not found|No such file)", probe.log):
        return f"it has no glibc for {target.name}, which a shared library needs; with qemu, add -L to launcher"
    if probe.status == 127 and launcher:
        return f"its launcher, {launcher[0]}, was not found there; install it, or correct launcher"
    through = " through its launcher" if launcher else ""
    return mismatch or f"a program for {target.name} did not start{through} on {machine} (exit status {probe.status})"


def _glibc(hold: BoardLock, path: str, launcher: list[str]) -> str:
    """Reads the glibc version from the file that the dynamic linker chose, under qemu's -L prefix if there is one."""
    root = launcher[launcher.index("-L") + 1] if "-L" in launcher[:-1] else ""
    for candidate in (OnBoard(root + path), path):
        if banner := re.search(rb"release version (\d+\.\d+)", hold.connection.run("cat", candidate).output):
            return f"glibc {banner[1].decode()}"
    return "an older glibc"
