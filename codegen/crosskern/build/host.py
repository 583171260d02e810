"""Finds the compiler and the emulator of each target on this machine."""

import hashlib
import importlib.util
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from types import MappingProxyType
from typing import TypeAlias

from crosskern.build import ascend
from crosskern.errors import EnvironmentFailure, InputError
from crosskern.targets import NAMED, TARGETS, Target

Own: TypeAlias = Mapping[str, Target]  # the targets of the user's --target-file, by name
NO_TARGETS: Own = MappingProxyType({})


@dataclass(frozen=True)
class Tool:
    """A program that a target needs."""

    command: tuple[str, ...]  # with a full path, if it was found; empty if no such program exists
    is_found: bool
    mend: str  # what to do if it was not
    need: str = ""  # what the target needs, if installing the command would not help

    def problem(self, target: Target) -> str:
        return f"{target.name} needs {self.need or f'{self.command[0]}, which was not found'}; {self.mend}"

    def required(self, target: Target) -> tuple[str, ...]:
        if not self.is_found:
            raise EnvironmentFailure(self.problem(target))
        return self.command


def _tool(command: str, mend: str) -> Tool:
    try:
        program, *arguments = shlex.split(command)
    except ValueError:
        program, arguments = command, []
    path = shutil.which(program)
    return Tool((str(Path(path).absolute()) if path else program, *arguments), path is not None, mend)


def _install(package: str) -> str:
    return f"install it with: sudo apt-get install {package}"


@cache
def cpu_features() -> frozenset[str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return frozenset(word for key, _, words in lines if key.strip() in ("flags", "Features") for word in words.split())


def _has_host_architecture(target: Target) -> bool:
    return not target.architecture or platform.machine() in target.architecture.machines


def runs_natively(target: Target) -> bool:
    if target.custom and target.custom.runs_its_own_way:
        return False
    return _has_host_architecture(target) and cpu_features().issuperset(target.features)


def is_emulated(target: Target) -> bool:
    """Whether this machine stands in for the target: with an emulator, or with Ascend kernels lowered to its CPU."""
    if target.has_device:
        return not ascend.cann()
    return bool((tool := emulator(target)) and tool.command)


def check_timeable(target: Target) -> None:
    if target.has_device and is_emulated(target):
        raise InputError(
            f"without CANN the kernels of {target.name} run on the CPU, where their time says nothing; "
            "measure it on a machine that has the device"
        )


def compiler_variable(target: Target) -> str:
    return f"CROSSKERN_CXX_{target.name.upper().replace('-', '_')}"


def compiler(target: Target) -> Tool:
    """Finds a target's compiler. CROSSKERN_CXX_<TARGET> overrides it, and so does CXX for the host's architecture.

    One that is too old for the target, or builds for another processor, counts as not found.
    """
    if target.custom and (file := target.custom.toolchain):  # it names the compiler, to CMake alone
        return Tool((str(file),), file.is_file(), f"correct toolchain in {target.custom.file}")
    if target.has_device and (absent := [x for x in ascend.programs().values() if not x.path]):
        return Tool((absent[0].name,), False, absent[0].mend)
    tool = _chosen_compiler(target)
    if tool.is_found and not target.custom and runs_natively(target) and (other := _foreign_machine(tool.command)):
        need = f"a compiler for this machine, but {tool.command[0]} builds for {other}"
        return Tool(tool.command, False, f"{tool.mend}, and choose that processor with -t or --target-file", need)
    for level in target.levels or [target]:
        if tool.is_found and level.oldest_compilers and (flag := _refused_flag(tool.command, level.flags)):
            need = f"at least {level.oldest_compilers}, but {tool.command[0]} does not know {flag}"
            return Tool(tool.command, False, f"name a newer compiler in {compiler_variable(target)}", need)
    return tool


@cache
def _foreign_machine(command: tuple[str, ...]) -> str:
    """The triplet that a compiler builds for, if that is known to be another processor than this machine's."""
    triplet = _output_of(*command, "-dumpmachine")
    known = {name: t.architecture for t in TARGETS.values() if t.architecture for name in t.architecture.machines}
    built_for = known.get(re.sub(r"^(arm|thumb)(?!64).*", "arm", triplet.partition("-")[0]))
    return triplet if built_for and platform.machine() not in built_for.machines else ""


@cache
def _refused_flag(command: tuple[str, ...], flags: tuple[str, ...]) -> str:
    """The first flag that a compiler fails on and names. If it fails for another reason, the build will say why."""
    done = _run(*command, *flags, "-E", "-x", "c++", os.devnull)
    return next((flag for flag in flags if done.returncode and flag.encode() in done.stderr), "")


def _chosen_compiler(target: Target) -> Tool:
    own = compiler_variable(target)
    for variable in (own, "CXX") if _has_host_architecture(target) else (own,):
        if command := os.environ.get(variable, "").strip():
            return _tool(command, f"correct or unset {variable}")
    if target.architecture and target.architecture.needs_zig:
        package = importlib.util.find_spec("ziglang")
        zig = Path(package.origin).with_name("zig") if package and package.origin else "zig"
        return _tool(shlex.join([str(zig), "cc"]), "install it with: pip install 'crosskern[zig]'")
    if target.architecture and not _has_host_architecture(target):
        triplet = target.architecture.triplet
        return _tool(
            f"{triplet}-g++", _install(target.architecture.compiler_packages or f"g++-{triplet.replace('_', '-')}")
        )
    return _tool("c++", _install("g++"))


def emulator(target: Target) -> Tool | None:
    """Finds a target's emulator. Returns None if the target runs natively, or on a serial board."""
    if target.custom and target.custom.runs_its_own_way:
        command, mend = target.custom.emulator, f"install it, or correct emulator in {target.custom.file}"
        return _tool(shlex.join(command), mend) if command else None
    if runs_natively(target) or not target.architecture:
        return None
    if not target.emulated_cpu:
        lacking = ", ".join(feature for feature in target.features if feature not in cpu_features())
        need = f"a processor with {lacking}, which this one lacks and qemu cannot emulate"
        return Tool((), False, "run it on such a machine, with --board or from `verify --export`", need)
    cpu = target.emulated_cpu.format(templates=shlex.quote(str(files("crosskern.templates"))))
    return _tool(target.architecture.emulator.format(cpu), _install(target.architecture.emulator_package))


def check_runnable(target: Target) -> None:
    """Refuses a target that this machine cannot run whatever is installed, so that no time goes into building it."""
    if (tool := emulator(target)) and not tool.command:
        tool.required(target)


def launcher(target: Target, is_dynamic: bool = False) -> tuple[str, ...]:
    """The prefix of a program's command. Under qemu, a dynamically linked program uses its toolchain's libraries."""
    if not (tool := emulator(target)):
        return ()
    if not is_dynamic or target.custom or os.environ.get("QEMU_LD_PREFIX"):
        return tool.required(target)
    libc = Path(_output_of(*compiler(target).required(target), "-print-file-name=libc.so.6")).resolve()
    root = next((folder.parent for folder in libc.parents if folder.name.startswith("lib")), Path("/"))
    return (*tool.required(target), "-L", str(root))


def is_installed(target: Target) -> bool:
    return all(tool.is_found for tool in (compiler(target), emulator(target)) if tool)


def best_target(targets: Iterable[Target]) -> Target:
    """The last of the targets, passing over those that their compilers are too old for."""
    first, *others = targets
    for target in reversed(others):
        if not (tool := compiler(target)).need:
            return target
        warn_once(f"Passed over a faster target: {tool.problem(target)}")
    return first


@cache
def warn_once(message: str) -> None:
    logging.getLogger("crosskern").warning("%s", message)


def warn_of_unused_toolchain_file() -> None:
    if file := os.environ.get("CMAKE_TOOLCHAIN_FILE"):
        warn_once(f"CMAKE_TOOLCHAIN_FILE is ignored. To build with {file}, name it in a --target-file.")


def native_among(names: Container[str]) -> Target:
    """What `native` means for code that exists already: the best of its targets that this machine runs natively."""
    suitable = [target for target in TARGETS.values() if runs_natively(target)]
    return ([target for target in suitable if target.name in names] or suitable)[-1]


def resolve_targets(names: Iterable[str], to_run: bool = True, own: Own = NO_TARGETS) -> list[Target]:
    """Resolves target names, in order and once each. `all` is every installed target, or every one if not `to_run`.

    The user's `own` targets are always part of `all`.
    """
    targets: list[Target] = []
    named = {**NAMED, **own}
    for name in names:
        if name == "native":
            targets.append(best_target(filter(runs_natively, TARGETS.values())))
        elif name == "all":
            # With nothing installed, the first target stays, to say what it lacks.
            targets += [t for t in TARGETS.values() if is_installed(t) or not to_run] or [TARGETS["generic"]]
            targets += own.values()
        elif name in named:
            targets.append(named[name])
        else:
            raise InputError(f"there is no target {name!r}; choose from native, all, {', '.join(named)}")
    if not targets:
        raise InputError("no target was given; choose at least one, such as native")
    return list(dict.fromkeys(targets))


def version(command: tuple[str, ...]) -> str:
    """The first line of a program's `--version`."""
    return _output_of(*command, "--version").partition("\n")[0]


def compiler_title(target: Target) -> str:
    command = compiler(target).required(target)
    if target.has_device:
        kernels = version((ascend.cmake_settings()["CROSSKERN_BISHENGIR_COMPILE"],)).partition(" (")[0]
        return f"{kernels} and {version(command)}" + (", kernels lowered to the CPU" if is_emulated(target) else "")
    return (
        f"the toolchain of {Path(command[0]).name}" if target.custom and target.custom.toolchain else version(command)
    )


def fingerprint(target: Target) -> list[object]:
    """A value that changes with the compiler, its assembler and linker, or the libraries of a static binary."""
    command = compiler(target).required(target)
    if target.custom:
        return [target.custom.reading]
    if target.has_device:
        return [*ascend.fingerprint(), *fingerprint(replace(target, has_device=False))]
    if zig := _zig(command):
        # It is its own assembler and linker, and builds its C library from sources that come with it. It is too
        # large to hash on every use.
        stat = Path(command[0]).stat()
        return [command, _output_of(*zig, "version"), stat.st_size, stat.st_mtime_ns]
    parts = [shutil.which(_output_of(*command, f"-print-prog-name={name}")) for name in ("cc1plus", "as", "ld")]
    parts += [_output_of(*command, f"-print-file-name={name}") for name in ("libc.a", "libm.a", "libgcc.a")]
    stats = [Path(part).stat() for part in parts if part and Path(part).is_file()]
    driver = hashlib.sha256(Path(command[0]).read_bytes()).hexdigest()
    return [command, driver, version(command), parts, [(stat.st_size, stat.st_mtime_ns) for stat in stats]]


def _zig(command: tuple[str, ...]) -> tuple[str, ...]:
    """The part before `cc`, if the command is Zig's compiler."""
    ends = (n for n in range(1, len(command)) if command[n] in ("cc", "c++") and "zig" in Path(command[n - 1]).name)
    return command[: next(ends, 0)]


def _output_of(*command: str) -> str:
    return _run(*command).stdout.decode(errors="replace").strip()


def _run(*command: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EnvironmentFailure(f"cannot run {command[0]}: {error}; reinstall it") from None
