"""The build cache. An entry is named by all that went into it, appears whole or not at all, and is checked on use."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import filelock
import platformdirs

from crosskern.build.cmake import CMAKE, Products, build_project
from crosskern.build.host import compiler, compiler_variable, fingerprint, version
from crosskern.build.sizes import measure_code
from crosskern.errors import EnvironmentFailure
from crosskern.targets import Target
from crosskern.version import __version__

# The environment variables that CMake, GCC, Clang, Zig and the linker act on.
_BUILD_VARIABLES = re.compile(
    r"CMAKE_.*|ASM|(CXX|ASM|LD)FLAGS|CPATH|.*_INCLUDE_PATH|(LIBRARY|COMPILER|LD_RUN)_PATH|GCC_.*|CCC_.*"
    r"|ZIG_LIB.*"
)
_CHECKSUMS = "checksums.json"
_LAYOUT = 2  # of an entry


def cache_folder() -> Path:
    return Path(os.environ.get("CROSSKERN_CACHE") or platformdirs.user_cache_dir("crosskern")).absolute()


def cached_build(name: str, files: dict[str, bytes], target: Target) -> Products:
    """Build a project's files, unless that has been done. If processes ask at once, only one builds."""
    products = Products(cache_folder() / "builds" / _key(files, target), name)
    try:
        if not _is_whole(products):
            products.folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(products.folder.with_suffix(".lock")):
                if not _is_whole(products):
                    _build(products, files, target)
    except OSError as error:
        raise EnvironmentFailure(
            f"cannot use the build cache: {error}; set CROSSKERN_CACHE to another folder"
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


def _is_whole(products: Products) -> bool:
    try:
        return (products.folder / _CHECKSUMS).read_bytes() == _checksums(products)
    except FileNotFoundError:
        return False


def _build(products: Products, files: dict[str, bytes], target: Target) -> None:
    with tempfile.TemporaryDirectory(prefix="work-", dir=products.folder.parent, ignore_cleanup_errors=True) as work:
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
        (entry / _CHECKSUMS).write_bytes(_checksums(built))
        for product in _kept(built):
            product.rename(entry / product.name)
        shutil.rmtree(products.folder, ignore_errors=True)
        entry.rename(products.folder)
