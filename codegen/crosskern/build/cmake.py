"""Builds a generated project with CMake and Ninja."""

import json
import logging
import os
import re
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import cmake
import ninja

from crosskern.build import ascend
from crosskern.build.host import compiler, warn_of_unused_toolchain_file
from crosskern.errors import EnvironmentFailure, GeneratedCodeError, InputError, TooLarge
from crosskern.system.outputs import Kind, check_replaceable
from crosskern.targets import Target

CMAKE = str(Path(cmake.CMAKE_BIN_DIR) / "cmake")
NINJA = str(Path(ninja.BIN_DIR) / "ninja")

_TIMEOUT = 3600  # seconds
_SLOW_CONFIGURE = 15  # seconds, after which the user is told why it takes so long
_MIN_FREE_SPACE = 1 << 20  # bytes
_SKIP_COMPILER_CHECK = {"CMAKE_CXX_ABI_COMPILED": "ON"}  # CMake takes its test program to have compiled
_SIGNALS = "(Killed|Terminated|Hangup|Interrupt|(File size|CPU time) limit exceeded)"  # no fault in code raises these
_ENVIRONMENT_ERROR = re.compile(
    "No space left|Disk quota|File too large|Read-only file system|Input/output error|Too many open files"
    "|out of memory|memory exhausted|Cannot allocate memory|Resource temporarily unavailable"
    r"|cannot find -l[^\s:]*"
    rf"|{_SIGNALS} signal|(^|execute command: ){_SIGNALS}|signal \d+ \[{_SIGNALS}\]"  # from GCC, sh, Clang and ld
    r"|Subprocess (killed|terminated)|interrupted by user|code=(129|130|137|143)\b",  # from CMake and Ninja
    re.MULTILINE,
)
_CUSTOM_ERROR = re.compile(  # from the compiler, or from the linker
    r"src/custom/(?:\d+/)?([^:\n]+:[\d:]+ (?:fatal )?error: .*)"
    r"|((?:undefined|multiple|duplicate) (?:reference|symbol|def).*)"
)


@dataclass(frozen=True)
class Products:
    """The paths of the files that a build makes."""

    folder: Path
    name: str

    @property
    def static_library(self) -> Path:
        return self.folder / f"lib{self.name}.a"

    @property
    def shared_library(self) -> Path:
        return self.folder / f"lib{self.name}.so"

    @property
    def runner(self) -> Path:
        return self.folder / f"{self.name}_runner"

    @property
    def code_size(self) -> Path:
        """A file with the sizes of the code and its stack, which the cache keeps in place of the static library."""
        return self.folder / "code-size"

    @property
    def measured(self) -> tuple[int, int | None]:
        """The bytes of code and, if they are known, of stack."""
        code, stack = json.loads(self.code_size.read_bytes())
        return code, stack

    @property
    def built(self) -> list[Path]:
        """The libraries and the runner, if they exist. Not every toolchain makes all three."""
        return [path for path in (self.static_library, self.shared_library, self.runner) if path.exists()]


def build_in_place(source: Path, products: Products, target: Target) -> None:
    """Builds in the user's folder, which must be new or hold an earlier build. A failure removes the products."""
    folder = products.folder
    warn_of_unused_toolchain_file()
    is_build = any((folder / name).exists() for name in ("CMakeCache.txt", "CMakeFiles", ".ninja_log"))
    kind = Kind("is not from an earlier build", lambda _: is_build)
    check_replaceable("DIR", [*products.built, folder / "build.ninja", folder / "cmake_install.cmake"], kind)
    try:
        build_project(source, products, target)
    except BaseException:
        for path in products.built:
            path.unlink()
        raise


def configuration_files(folder: Path) -> list[Path]:
    """The files of a build folder in which CMake records its settings and what it detected about the toolchain."""
    return [*folder.glob("CMakeCache.txt"), *folder.glob("CMakeFiles/[0-9]*/CMake*.cmake")]


def build_project(source: Path, products: Products, target: Target, is_configured: bool = False) -> None:
    """Configures and builds a project. With `is_configured`, the folder already has its `configuration_files`.

    CMake's compiler check is slow, so it runs only after a failure, to tell a broken toolchain from broken code.
    """
    folder = str(products.folder.absolute())
    if not is_configured or _cmake(folder)[0] != 0:  # a fresh start mends the failure, or explains it
        _configure(source, products, target, _SKIP_COMPILER_CHECK)
    status, log = _cmake("--build", folder)
    if not status:
        return
    _raise_if_disk_full(products, target, log)
    if status < 0:
        raise EnvironmentFailure(f"the build for {target.name} was stopped ({signal.strsignal(-status)})", log)
    if full := re.search(r"region [`'](\S+)'(?:: | )overflowed by (\d+) bytes", log):
        raise TooLarge(_too_large(target, full[1], int(full[2])), log)
    _configure(source, products, target, {})
    if cause := _ENVIRONMENT_ERROR.search(log):
        raise EnvironmentFailure(f"this machine could not build for {target.name}: {cause[0]}", log)
    if (source / "src/custom").exists() and (fault := _CUSTOM_ERROR.search(log)):
        reason = fault[1] or fault[2]
        raise InputError(f"the C file of a custom operator does not build for {target.name}: {reason}", log)
    if target.custom and not _cmake("--build", folder, "--target", products.name)[0]:
        raise EnvironmentFailure(f"the library builds for {target.name}, but its runner does not; {_mend(target)}", log)
    if target.custom and target.custom.compiles_its_own_way:
        mend = f"{_mend(target)}, or try -t {target.base_name} to rule them out"
        raise EnvironmentFailure(f"the code does not compile for {target.name}; {mend}", log)
    raise GeneratedCodeError(f"the generated code did not compile for {target.name}", log)


def _too_large(target: Target, region: str, excess: int) -> str:
    size = {"FLASH": target.memory.flash, "RAM": target.memory.ram}.get(region)
    if size and not target.custom:
        return f"with its runner the model needs {size + excess:,} bytes of {region}, but {target.name} has {size:,}"
    return f"with its runner the model needs {excess:,} bytes more than the region {region} of {target.name} has"


def _mend(target: Target) -> str:
    return f"check its settings in {target.custom.file}" if target.custom else "see `crosskern doctor`"


def _configure(source: Path, products: Products, target: Target, overrides: dict[str, str]) -> None:
    settings = {
        "CMAKE_MAKE_PROGRAM": NINJA,
        "CMAKE_TOOLCHAIN_FILE": source.absolute() / "toolchains" / f"{target.name}.cmake",
        "CMAKE_CXX_COMPILER": ";".join(compiler(target).required(target)),
        "CROSSKERN_TARGET": target.name,
        **(ascend.cmake_settings() if target.has_device else {}),
        **overrides,
    }
    if target.custom and target.custom.toolchain:
        del settings["CMAKE_CXX_COMPILER"]
    definitions = [f"-D{key}={value}" for key, value in settings.items()]
    folder = str(products.folder.absolute())
    with _warn_if_slow(target):
        status, log = _cmake("--fresh", "-G", "Ninja", "-S", str(source.absolute()), "-B", folder, *definitions)
    if status:
        _raise_if_disk_full(products, target, log)
        paths = f"{source.absolute()} or {folder}"
        if bad := re.search(r'[;"\\]', paths):
            raise EnvironmentFailure(f"CMake cannot work in a path with {bad[0]} in it; rename or move {paths}", log)
        raise EnvironmentFailure(f"the toolchain for {target.name} does not work; {_mend(target)}", log)


def _raise_if_disk_full(products: Products, target: Target, log: str) -> None:
    """Checks the free space after a failure, since not every tool reports a full disk, or does so in English."""
    if products.folder.exists() and shutil.disk_usage(products.folder).free < _MIN_FREE_SPACE:
        raise EnvironmentFailure(f"cannot build for {target.name}: the disk of {products.folder} is full", log)


@contextmanager
def _warn_if_slow(target: Target) -> Iterator[None]:
    """Explains a long wait: Zig builds its C library the first time that CMake links a program."""
    message = "The first link for %s on a machine builds its C library, which takes about a minute."
    timer = threading.Timer(_SLOW_CONFIGURE, logging.getLogger("crosskern").warning, [message, target.name])
    if target.architecture and target.architecture.needs_zig:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _cmake(*arguments: str) -> tuple[int, str]:
    """Runs CMake, and returns its exit status and output. A timeout or an interrupt also stops the compilers."""
    with subprocess.Popen(
        [CMAKE, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise EnvironmentFailure(f"CMake did not finish in {_TIMEOUT} s") from None
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)  # Ninja passes it on
    return process.returncode, output.decode(errors="replace")
