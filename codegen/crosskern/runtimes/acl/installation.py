"""Finds the installed CANN, and the packages of operators that it has been given."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from crosskern.errors import EnvironmentFailure

RUNTIME, DESCRIPTORS = "lib64/libascendcl.so", "lib64/libnnopbase.so"
_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")
_ROOTS = ("~/Ascend", "/usr/local/Ascend")  # where the installer puts it for a user, and for root
_EDITIONS = ("cann", "ascend-toolkit/latest", "nnae/latest", "nnrt/latest")


@dataclass(frozen=True)
class Package:
    """Operators with their headers: CANN's own, or a custom package."""

    root: Path
    headers: tuple[Path, ...]
    libraries: tuple[Path, ...]


def find_cann() -> Path:
    """Returns CANN's folder. One that a variable names is never passed over for another."""
    for variable in filter(os.environ.get, _VARIABLES):
        if not ((home := Path(os.environ[variable])) / RUNTIME).is_file():
            raise EnvironmentFailure(f"{variable} is {home}, which has no {RUNTIME}; source the set_env.sh of CANN")
        return home
    usual = (Path(root, edition).expanduser() for root in _ROOTS for edition in _EDITIONS)
    if found := next((home for home in usual if os.access(home / RUNTIME, os.R_OK)), None):
        return found
    raise EnvironmentFailure(
        f"aclnn needs CANN, which is not in {' or '.join(_ROOTS)}; install its toolkit and the operator package for "
        "your chip, then source its set_env.sh, which sets ASCEND_HOME_PATH"
    )


def operators_folder(home: Path) -> Path:
    return Path(os.environ.get("ASCEND_OPP_PATH") or home / "opp")


def packages(home: Path) -> list[Package]:
    """In the order in which torch_npu searches them, so a custom operator replaces a built-in one of its name."""
    named = [Path(path) for path in os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":") if path]
    custom = [
        Package(root, _headers(root / "op_api/include"), (root / "op_api/lib/libcust_opapi.so",))
        for root in (*named, *_vendors(operators_folder(home) / "vendors"))
    ]
    libraries = (*home.glob("lib64/libopapi.so"), *sorted(home.glob("lib64/libopapi_*.so")))
    if not (libraries or custom):
        raise EnvironmentFailure(f"{home} has no lib64/libopapi.so; install CANN's operator package for your chip")
    return [*custom, Package(home, _headers(home / "include/aclnnop"), libraries)]


def _vendors(folder: Path) -> list[Path]:
    text = config.read_text("utf-8-sig", "replace") if (config := folder / "config.ini").is_file() else ""
    listed = re.search(r"^load_priority=(.*)", text, re.MULTILINE)
    return [folder / name for name in map(str.strip, listed[1].split(",") if listed else ()) if name]


def _headers(folder: Path) -> tuple[Path, ...]:
    """A custom package may keep them one folder down, in aclnnop."""
    return tuple(path for pattern in ("*.h", "*/*.h") for path in sorted(folder.glob(pattern)) if path.is_file())
