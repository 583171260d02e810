"""Loads CANN into this process, opens its devices, and looks its operators up."""

import os
from collections.abc import Callable
from ctypes import CDLL, RTLD_GLOBAL, RTLD_LOCAL, byref, c_uint32, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from crosskern.errors import CrosskernError, EnvironmentFailure
from crosskern.runtimes.acl import installation, interface
from crosskern.runtimes.acl.headers import Prototype, read_prototypes


@dataclass(frozen=True)
class Operator:
    prototype: Prototype
    library: CDLL
    path: Path  # of that library


@dataclass(frozen=True)
class Device:
    cann: "Cann"
    index: int
    chip: str
    type = "npu"  # as PyTorch names it, so that both take the same lock


class Cann:
    def __init__(self, home: Path) -> None:
        self.home, self._opened = home, set[int]()
        self._packages = [(x, read_prototypes(x.headers)) for x in installation.packages(home)]
        runtime = self._load(home / installation.RUNTIME, RTLD_GLOBAL)
        descriptors = self._load(home / installation.DESCRIPTORS, RTLD_GLOBAL)
        self.functions = interface.declared(runtime, interface.RUNTIME)
        self.functions |= interface.declared(descriptors, interface.DESCRIPTORS)
        # aclGetViewShape returns an array for `delete[]`, which only the C++ library has.
        self.delete_array = getattr(descriptors, "_ZdaPv", None) or runtime.free
        self.delete_array.argtypes = [c_void_p]
        if (status := self.functions["aclInit"](None)) not in (0, interface.ALREADY_INITIALISED):
            raise self.error("aclInit", status, EnvironmentFailure)

    def _load(self, path: Path, mode: int = RTLD_LOCAL) -> CDLL:
        try:
            return CDLL(str(path), mode)
        except OSError as error:
            raise EnvironmentFailure(
                f"cannot load {path.name} ({error}); check that the driver is installed, and source the set_env.sh of "
                f"the CANN in {self.home}"
            ) from None

    def call(self, name: str, *arguments: Any, kind: type[CrosskernError] = EnvironmentFailure) -> None:
        if status := self.functions[name](*arguments):
            raise self.error(name, status, kind)

    def error(self, name: str, status: int | None, kind: Callable[[str, str], CrosskernError]) -> CrosskernError:
        """The error of a call that has just failed. It has the first line of CANN's own text, and the rest as a log."""
        text = self.take_error_text()
        first = next((line.strip() for line in text.splitlines() if line.strip()), "")
        returned = "a null pointer" if status is None else interface.describe_status(status)
        return kind(f"{name} returned {returned}" + (f": {first}" if first else ""), "" if text == first else text)

    def take_error_text(self) -> str:
        """CANN collects the texts of errors until they are read."""
        return bytes(self.functions["aclGetRecentErrMsg"]() or b"").decode(errors="replace").strip()

    def count_devices(self) -> int:
        count = c_uint32()
        self.call("aclrtGetDeviceCount", byref(count))
        return count.value

    def open(self, index: int) -> Device:
        """Makes a device the current one. It stays open, since opening takes seconds."""
        if index >= (count := self.count_devices()):
            raise EnvironmentFailure(
                f"CANN finds {count} device(s), so there is no aclnn:{index}; check npu-smi info and "
                "ASCEND_RT_VISIBLE_DEVICES"
            )
        self.call("aclrtSetDevice", index)
        self._opened.add(index)
        return Device(self, index, bytes(self.functions["aclrtGetSocName"]() or b"Ascend").decode(errors="replace"))

    def close(self) -> None:
        for index in self._opened:
            self.functions["aclrtResetDevice"](index)
        self.functions["aclFinalize"]()

    def operator(self, name: str) -> Operator | None:
        """The first package that declares a call must also define it, or another's code would be tested."""
        for package, prototypes in self._packages:
            if name not in prototypes:
                continue
            failures = []
            for path in package.libraries:
                try:
                    library = self._load(path)
                except EnvironmentFailure as error:
                    failures.append(error)
                    continue
                if hasattr(library, name) and hasattr(library, f"{name}GetWorkspaceSize"):
                    return Operator(prototypes[name], library, path.resolve())
            lack = f"{package.root} has a header for {name}, but no library with it; install that operator package"
            raise failures[0] if failures else EnvironmentFailure(lack)
        return None

    def names(self) -> set[str]:
        return {name for _, prototypes in self._packages for name in prototypes}


@cache
def load_cann() -> Cann:
    """CANN is initialised once in a process."""
    home = installation.find_cann()
    os.environ.setdefault("ASCEND_HOME_PATH", str(home))
    os.environ.setdefault("ASCEND_OPP_PATH", str(installation.operators_folder(home)))  # where it finds its kernels
    return Cann(home)


def open_device(name: str) -> Device:
    """Opens `npu` or `npu:N`."""
    return load_cann().open(int(name.partition(":")[2] or 0))


def unload_cann() -> None:
    """Releases the devices, as CANN asks of a process before it ends."""
    if load_cann.cache_info().currsize:
        load_cann().close()
