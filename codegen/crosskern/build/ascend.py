"""Finds the programs that build the kernels of `ascend-910b`, and says where they will run."""

import importlib.util
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

_INSTALL = "install it with: pip install 'crosskern[ascend-910b]'"


@dataclass(frozen=True)
class Program:
    name: str
    path: str | None
    mend: str  # what to do if it has no path


def cann() -> str:
    """CANN's folder. Without one, the kernels are lowered to the CPU."""
    return os.environ.get("ASCEND_HOME_PATH", "")


def programs() -> dict[str, Program]:
    """Returns those that a build needs, by their variables in CMake."""
    package = importlib.util.find_spec("ascendnpuir")
    wheel = Path(package.origin).with_name("bin") if package and package.origin else None
    found = {"CROSSKERN_BISHENGIR_COMPILE": _find("bishengir-compile", _INSTALL, wheel)}
    if cann():
        mend = "run CANN's set_env.sh, or unset ASCEND_HOME_PATH to run the kernels on the CPU"
        return found | {"CROSSKERN_HIVMC": _find("hivmc", mend, Path(cann(), "bin"))}
    return found | {
        "CROSSKERN_BISHENGIR_OPT": _find("bishengir-opt", _INSTALL, wheel),
        "CROSSKERN_MLIR_TRANSLATE": _find("mlir-translate-19", "install it with: sudo apt-get install mlir-19-tools"),
        "CROSSKERN_LLC": _find("llc-19", "install it with: sudo apt-get install llvm-19"),
    }


def _find(name: str, mend: str, folder: Path | None = None) -> Program:
    path = (folder and shutil.which(name, path=folder)) or shutil.which(name)
    return Program(name, str(Path(path).absolute()) if path else None, mend)


def cmake_settings() -> dict[str, str]:
    return {"CROSSKERN_CANN": cann()} | {variable: x.path for variable, x in programs().items() if x.path}


def fingerprint() -> list[object]:
    stats = [Path(x.path).stat() for x in programs().values() if x.path]
    return [cmake_settings(), [(stat.st_size, stat.st_mtime_ns) for stat in stats]]
