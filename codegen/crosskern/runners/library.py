"""Generated code in this process, through its C interface."""

import ctypes
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from crosskern.arrays import TensorInfo, as_inputs
from crosskern.errors import EnvironmentFailure, GeneratedCodeError, InputError
from crosskern.ir.dtypes import Array
from crosskern.runners.base import Runner


class _Info(ctypes.Structure):
    _fields_ = (
        ("abi_version", ctypes.c_int32),
        ("names", ctypes.c_char_p * 2),
        ("counts", ctypes.c_int32 * 2),
        ("tensors", ctypes.c_void_p * 2),
        ("arena_size", ctypes.c_size_t),
        ("state_size", ctypes.c_size_t),
        ("alignment", ctypes.c_size_t),
    )


class _Context(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        *((name, ctypes.c_void_p) for name in ("arena", "state", "parallel_for", "pool")),
    )


def _aligned(size: int, alignment: int) -> Array:
    memory = np.empty(size + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :]


def _address(array: Array) -> int:
    """The first way takes a quarter of the time, which counts for a small network, but not every array allows it."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


class LibraryRunner(Runner):
    def __init__(
        self,
        path: Path,
        name: str,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        bound: Mapping[int, Array],
    ) -> None:
        self.inputs, self.outputs, self._bound = tuple(inputs), tuple(outputs), bound
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise EnvironmentFailure(f"cannot load the library: {error}") from None
        describe, self._run, self._reset = (library[f"{name}_{function}"] for function in ("info", "run", "reset"))
        describe.restype = ctypes.POINTER(_Info)
        info = describe().contents
        self._memory = [_aligned(size, info.alignment) for size in (info.arena_size, info.state_size)]
        self._context = ctypes.byref(_Context(ctypes.sizeof(_Context), *(part.ctypes.data for part in self._memory)))
        self._pack_inputs, self._pack_outputs = (struct.Struct(f"{len(side)}P").pack for side in (inputs, outputs))
        self._forms, self._turn = [(info.shape, info.dtype) for info in outputs], threading.Lock()
        self.reset()

    def run(self, *arrays: ArrayLike) -> list[Array]:
        inputs = as_inputs(self.inputs, arrays, self._bound)
        outputs = [np.empty(*form) for form in self._forms]
        self._call(self._run, self._pack_inputs(*map(_address, inputs)), self._pack_outputs(*map(_address, outputs)))
        return outputs

    def reset(self) -> None:
        self._call(self._reset)

    def close(self) -> None:
        with self._turn:
            self._memory = []

    def _call(self, function: Callable[..., int], *arguments: bytes) -> None:
        with self._turn:
            if not self._memory:
                raise InputError("this network is closed; compile it again")
            if status := function(*arguments, self._context):
                raise GeneratedCodeError(f"the generated code refused its arguments with status {status}")
