"""The build cache. An entry is named by all that went into it, appears whole or not at all, and is checked on use."""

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

import platformdirs

from crosskern.build import upkeep
from crosskern.build.cmake import CMAKE, Products, build_project
from crosskern.build.host import compiler, compiler_variable, fingerprint, version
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
_LAYOUT = 2  # of an entry
_MAX_LEASES = 256  # each takes a file descriptor, so the oldest gives way
_LEASES: deque[Callable[[], object]] = deque()  # calling one ends it


def cache_folder() -> Path:
    return Path(os.environ.get("CROSSKERN_CACHE") or platformdirs.user_cache_dir("crosskern")).absolute()


def builds_folder() -> Path:
    return cache_folder() / "builds"


def cached_build(name: str, files: dict[str, bytes], target: Target) -> Products:
    """Build a project's files, unless that has been done. If processes ask at once, only one builds.

    The entry stays in the cache for as long as the result is referred to.
    """
    builds, bound = builds_folder(), upkeep.bound()
    products = Products(builds / _key(files, target), name)
    try:
        if not _lease(products):
            builds.mkdir(parents=True, exist_ok=True)
            upkeep.sweep(builds)
            with upkeep.holding(products.folder):
                if not _lease(products):
                    _build(products, files, target)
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


def _key(files: dict[str, bytes], target: Target) -> str:
    causes = [
        __version__,
        _LAYOUT,
        target.name,
        {path: _digest(data) for path, data in files.items()},
        fingerprint(compiler(target).required(target)),
        version((CMAKE,)),
        {name: value for name, value in os.environ.items() if _BUILD_VARIABLES.fullmatch(name)},
    ]
    return _digest(json.dumps(causes, sort_keys=True).encode())[:40]


def _checksums(products: Products) -> bytes:
    return json.dumps({path.name: _digest(path.read_bytes()) for path in _kept(products)}).encode()


def _kept(products: Products) -> list[Path]:
    """The loader's project has no library, and Hexagon has no shared one."""
    return [path for path in (products.runner, products.shared_library, products.code_size) if path.exists()]


def _lease(products: Products) -> bool:
    """Whether the entry is whole. If so it is marked as used, and held."""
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


def _build(products: Products, files: dict[str, bytes], target: Target) -> None:
    prefix = f"{products.folder.name}.work-"  # a new one, since the compilers of a killed build may still be writing
    with tempfile.TemporaryDirectory(prefix=prefix, dir=products.folder.parent, ignore_cleanup_errors=True) as work:
        source, built, entry = Path(work, "source"), Products(Path(work, "build"), products.name), Path(work, "entry")
        for path, data in files.items():
            (source / path).parent.mkdir(parents=True, exist_ok=True)
            (source / path).write_bytes(data)
        build_project(source, built, target)
        if not built.runner.exists():
            raise EnvironmentFailure(
                f"{compiler(target).command[0]} builds a static library for {target.name}, but no program to run; "
                f"use it with `crosskern build`, and unset {compiler_variable(target)} to run a model"
            )
        if built.static_library.exists():
            built.code_size.write_text(str(measure_code(built)))
        entry.mkdir()
        (entry / CHECKSUMS).write_bytes(_checksums(built))
        for product in _kept(built):
            product.rename(entry / product.name)
        shutil.rmtree(products.folder, ignore_errors=True)
        entry.rename(products.folder)
