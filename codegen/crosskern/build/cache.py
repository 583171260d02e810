"""The build cache. An entry is keyed by a hash of its inputs, written atomically, and checksummed on every use."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import cmake
import platformdirs

from crosskern.build import upkeep
from crosskern.build.cmake import Products, build_project, configuration_files
from crosskern.build.host import compiler, compiler_variable, fingerprint, warn_of_unused_toolchain_file
from crosskern.build.sizes import measure_code
from crosskern.build.upkeep import CHECKSUMS
from crosskern.errors import EnvironmentFailure
from crosskern.targets import Target
from crosskern.version import __version__

# The environment variables that CMake, GCC, Clang, Zig and the linker act on.
_BUILD_VARIABLES = re.compile(
    r"CMAKE_.*|ASM|(CXX|ASM|LD)FLAGS|CPATH|.*_INCLUDE_PATH|(LIBRARY|COMPILER|LD_RUN)_PATH|GCC_.*|CCC_.*"
    r"|ZIG_LIB.*"
)
_ENTRY_FORMAT = 3  # raise it when the files of an entry change
_MAX_LEASES = 256  # each holds a file descriptor, so beyond this the oldest is released
_LEASES: deque[Callable[[], object]] = deque()  # each releases a lease when called
# Detecting the toolchain is a fifth of a small build, so a process does it once for each. This has the name of the
# work folder that it was done in, and CMake's files from there.
_CONFIGURATIONS: dict[str, tuple[str, dict[Path, bytes]]] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("CROSSKERN_CACHE") or platformdirs.user_cache_dir("crosskern")).absolute()


def builds_folder() -> Path:
    return cache_folder() / "builds"


def cached_build(name: str, files: dict[str, bytes], target: Target) -> Products:
    """Builds a project, or finds it in the cache. If several processes ask at once, only one builds.

    The entry cannot be evicted while the returned object is alive.
    """
    builds, bound = builds_folder(), upkeep.bound()
    warn_of_unused_toolchain_file()
    # The build does not read the manifest. Without it, switches that give the same code share an entry.
    files = {path: data for path, data in files.items() if path != "manifest.json"}
    toolchain = _toolchain_inputs(target)
    products = Products(builds / _key(toolchain, files), name)
    try:
        if not _lease(products):
            builds.mkdir(parents=True, exist_ok=True)
            upkeep.sweep(builds)
            with upkeep.holding(products.folder):
                if not _lease(products):
                    _build(products, files, target, toolchain)
                    if not _lease(products):
                        raise OSError(f"{products.folder} is not as it was written")
            upkeep.trim(builds, bound)
    except OSError as error:
        raise EnvironmentFailure(
            f"cannot use the build cache: {error}; free some space, or set CROSSKERN_CACHE to another folder"
        ) from None
    return products


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _toolchain_inputs(target: Target) -> list[object]:
    """Everything that a build depends on, apart from the project's files."""
    return [
        __version__,
        _ENTRY_FORMAT,
        target.name,
        fingerprint(target),
        cmake.__version__,
        {name: value for name, value in os.environ.items() if _BUILD_VARIABLES.fullmatch(name)},
    ]


def _key(inputs: list[object], files: dict[str, bytes]) -> str:
    digests = {path: _digest(data) for path, data in files.items()}
    return _digest(json.dumps([inputs, digests], sort_keys=True).encode())[:40]


def _checksums(products: Products) -> bytes:
    return json.dumps({path.name: _digest(path.read_bytes()) for path in _cached_files(products)}).encode()


def _cached_files(products: Products) -> list[Path]:
    """The products that an entry stores. The loader's project has no library, and Hexagon has no shared one."""
    return [path for path in (products.runner, products.shared_library, products.code_size) if path.exists()]


def _lease(products: Products) -> bool:
    """Returns whether the entry is intact. If so, marks it as recently used and locks it against eviction."""
    path = products.folder / CHECKSUMS
    with suppress(FileNotFoundError), ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        fcntl.flock(file, fcntl.LOCK_SH)
        if file.read() == _checksums(products) and upkeep.is_still(path, file.fileno()):
            with suppress(OSError):  # a cache may be read-only
                os.utime(path)
            _LEASES.append(weakref.finalize(products, stack.pop_all().close))
            if len(_LEASES) > _MAX_LEASES:
                _LEASES.popleft()()
            return True
    return False


def _build(products: Products, files: dict[str, bytes], target: Target, toolchain: list[object]) -> None:
    """Builds in a new work folder, since a killed build's compilers may still be writing to the last one."""
    prefix = f"{products.folder.name}.work-"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=products.folder.parent, ignore_cleanup_errors=True) as work:
        source, built, entry = Path(work, "source"), Products(Path(work, "build"), products.name), Path(work, "entry")
        for path, data in files.items():
            _write(source / path, data)
        cmake_files = {path: data for path, data in files.items() if path.endswith((".cmake", "CMakeLists.txt"))}
        key = _key([*toolchain, str(products.folder.parent), os.environ.get("PATH")], cmake_files)
        _build_reusing_configuration(key, source, built, target)
        if not built.runner.exists():
            raise EnvironmentFailure(
                f"{compiler(target).command[0]} builds a static library for {target.name}, but no program to run; "
                f"use it with `crosskern build`, and unset {compiler_variable(target)} to run a model"
            )
        if built.static_library.exists():
            built.code_size.write_text(json.dumps(measure_code(built, target)))
        entry.mkdir()
        (entry / CHECKSUMS).write_bytes(_checksums(built))
        for product in _cached_files(built):
            product.rename(entry / product.name)
        shutil.rmtree(products.folder, ignore_errors=True)
        entry.rename(products.folder)


def _build_reusing_configuration(key: str, source: Path, built: Products, target: Target) -> None:
    """Builds with the same key may differ only in their C++, their weights and the name of their work folder."""
    work_name = source.parent.name
    if key in _CONFIGURATIONS:
        old_name, files = _CONFIGURATIONS[key]
        for path, data in files.items():
            _write(built.folder / path, data.replace(old_name.encode(), work_name.encode()))
        build_project(source, built, target, is_configured=True)
    else:
        build_project(source, built, target)
        files = {path.relative_to(built.folder): path.read_bytes() for path in configuration_files(built.folder)}
        _CONFIGURATIONS[key] = work_name, files


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
