"""Implements Blueoil's `NNLib`, which loads a library with the `network_*` interface into this process."""

import ctypes
import os
import platform
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crosskern.build.elf import BLUEOIL_PREFIX, read_library
from crosskern.errors import EnvironmentFailure, InputError

_POINTER = ctypes.c_void_p
# By function: its result, then its arguments.
_SIGNATURES = {
    "create": (_POINTER, []),
    "init": (ctypes.c_bool, [_POINTER]),
    "delete": (None, [_POINTER]),
    "get_input_rank": (ctypes.c_int, [_POINTER]),
    "get_output_rank": (ctypes.c_int, [_POINTER]),
    "get_input_shape": (None, [_POINTER] * 2),
    "get_output_shape": (None, [_POINTER] * 2),
    "run": (None, [_POINTER] * 3),
}
_loaded_inodes: dict[Path, list[int]] = defaultdict(list)


def _open(path: Path) -> ctypes.CDLL:
    found = read_library(path, BLUEOIL_PREFIX)
    if not found.is_blueoils:
        raise InputError(f"{path} has crosskern's interface, not Blueoil's; generate it with crosskern.compat.dlk")
    if platform.machine() not in found.architecture.machines:
        raise InputError(
            f"{path} is built for {found.architecture.machines[0]}, and this machine is {platform.machine()}; "
            "load it on the board, or check it here with `crosskern verify --library`"
        )
    # Asked for a name that it knows, the dynamic linker returns the old code even if the file has been built again.
    # So each file that has stood at a path gets its own spelling of it.
    inodes, inode = _loaded_inodes[found.path], path.stat().st_ino
    if inode not in inodes:
        inodes.append(inode)
    try:
        library = ctypes.CDLL(f"{found.path.parent}/{'./' * inodes.index(inode)}{path.name}")
    except OSError as error:
        raise EnvironmentFailure(f"cannot load {path}: {error}") from None
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, f"network_{name}")
        function.restype, function.argtypes = result, arguments
    return library


class NNLib:
    """A loaded network. Call `load`, `init`, and then `run` at will. Calls from several threads are serialised."""

    def __init__(self) -> None:
        self._library: ctypes.CDLL | None = None
        self._network: int | None = None
        self._is_ready = False
        self._lock = threading.RLock()

    def load(self, path: str | os.PathLike[str]) -> bool:
        library = _open(Path(path))
        with self._lock:
            self.delete()
            if not (network := library.network_create()):
                raise EnvironmentFailure(f"{path} could not create its network; memory may have run out")
            self._library, self._network = library, network
        return True

    def init(self) -> bool:
        with self._lock:
            self._is_ready = bool(self._call("init"))
            return self._is_ready

    def get_input_rank(self) -> int:
        return self._call("get_input_rank")

    def get_output_rank(self) -> int:
        return self._call("get_output_rank")

    def get_input_shape(self) -> tuple[int, ...]:
        return self._shape("input")

    def get_output_shape(self) -> tuple[int, ...]:
        return self._shape("output")

    def run(self, tensor: ArrayLike) -> NDArray[np.float32]:
        """Runs the network. The input is converted to float32, and may lack its batch axis or be flat."""
        with self._lock:
            given, shape = np.asarray(tensor), self.get_input_shape()
            if not self._is_ready:
                raise InputError("the network is not initialised; call init() first")
            if given.dtype.kind not in "biuf":
                raise InputError(f"the network takes real numbers, but got {given.dtype}")
            if given.squeeze().shape not in (tuple(n for n in shape if n != 1), (np.prod(shape),)):
                raise InputError(f"the network takes the shape {list(shape)}, but got {list(given.shape)}; reshape it")
            array = np.require(given, np.float32, ["C_CONTIGUOUS", "ALIGNED"])
            output = np.full(self.get_output_shape(), np.nan, np.float32)
            self._call("run", array.ctypes.data, output.ctypes.data)
            return output

    def delete(self) -> None:
        with self._lock:
            if self._library:
                self._call("delete")
            self._library, self._network, self._is_ready = None, None, False

    def __del__(self) -> None:
        self.delete()

    def _shape(self, role: str) -> tuple[int, ...]:
        with self._lock:
            shape = np.zeros(self._call(f"get_{role}_rank"), np.int32)
            self._call(f"get_{role}_shape", shape.ctypes.data)
        return tuple(shape.tolist())

    def _call(self, name: str, *addresses: int) -> int:
        with self._lock:
            if not self._library:
                raise InputError("no library is loaded; call load(path) first")
            result: int = getattr(self._library, f"network_{name}")(self._network, *addresses)
            return result
