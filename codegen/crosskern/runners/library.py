"""Runs generated code in this process, through its C interface."""

import ctypes
import math
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from crosskern.arrays import TensorInfo, as_inputs
from crosskern.errors import EnvironmentFailure, GeneratedCodeError, InputError, RejectedInput
from crosskern.ir.dtypes import Array
from crosskern.runners.base import Runner
from crosskern.runners.channel import CLOSED, wrong_processor
from crosskern.runners.dims import Dims

_ERROR_PROCESSOR, _ERROR_CHECK = 5, 256  # as in the C interface
_MAX_STAGED = 32 * 1024  # bytes of tensors: copying so few to a known place is quicker than finding their addresses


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


def _pointers(arrays: Sequence[Array]) -> bytes:
    return struct.pack(f"{len(arrays)}P", *[array.ctypes.data for array in arrays])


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
        self._seed = getattr(library, f"{name}_seed", None)
        self._error = library[f"{name}_error"]
        self._error.restype = ctypes.c_char_p
        describe.restype = ctypes.POINTER(_Info)
        info = describe().contents
        self._memory = [_aligned(size, info.alignment) for size in (info.arena_size, info.state_size)]
        self._context = ctypes.byref(_Context(ctypes.sizeof(_Context), *(part.ctypes.data for part in self._memory)))
        self._dims = Dims(inputs, outputs)
        self._values: Any = (ctypes.c_int64 * len(self._dims.sizes))()
        self._run_dims = library[f"{name}_run_dims"] if self._dims.sizes else None
        size = sum(math.prod(t.shape) * t.dtype.itemsize for t in (*inputs, *outputs))
        is_small = not self._run_dims and size <= _MAX_STAGED
        staged = [[np.empty(t.shape, t.dtype) for t in side if is_small] for side in (inputs, outputs)]
        self._staged_inputs, self._staged_outputs = [*enumerate(staged[0])], staged[1]
        self._run_staged = partial(self._run, *map(_pointers, staged), self._context) if is_small else None
        self._lock = threading.Lock()
        self.reset()

    def run(self, *arrays: ArrayLike) -> list[Array]:
        """A small network takes about as long as this function. So it has plain loops, and converts only if it must."""
        if self._run_dims:
            return self._run_open(self._run_dims, arrays)
        inputs: Sequence[Any] = arrays
        if not self._run_staged or self._bound or len(inputs) != len(self.inputs):
            inputs = as_inputs(self.inputs, inputs, self._bound)
        with self._lock:
            if not self._memory:
                raise InputError(CLOSED)
            if self._run_staged:
                for n, place in self._staged_inputs:
                    if type(x := inputs[n]) is not np.ndarray or x.dtype != place.dtype or x.shape != place.shape:
                        inputs = as_inputs(self.inputs, inputs, self._bound)
                    place[...] = inputs[n]
                status, outputs = self._run_staged(), []
                for place in self._staged_outputs:
                    outputs.append(place.copy())
            else:
                outputs = [np.empty(info.shape, info.dtype) for info in self.outputs]
                status = self._run(_pointers(inputs), _pointers(outputs), self._context)
        if status:
            raise self._failure(status)
        return outputs

    def _run_open(self, run: Callable[..., int], arrays: Sequence[ArrayLike]) -> list[Array]:
        inputs, call = self._dims.fitted(arrays, self._bound)
        room = [np.empty(shape, x.dtype) for shape, x in zip(call.room, self.outputs, strict=True)]
        with self._lock:
            if not self._memory:
                raise InputError(CLOSED)
            self._values[:] = call.dims
            if status := run(_pointers(inputs), _pointers(room), self._values, self._context):
                raise self._failure(status)
            if call.dims[-1] >= 0:
                return room
            pairs = zip(room, self._dims.shapes(self._values[:]), strict=True)
        return [x if x.shape == shape else x.ravel()[: math.prod(shape)].reshape(shape).copy() for x, shape in pairs]

    def reset(self) -> None:
        self._set_state(self._reset)

    def seed(self, seed: int) -> None:
        if not self._seed:
            raise InputError("the model draws no random numbers, so it takes no seed")
        self._set_state(self._seed, ctypes.c_uint64(int(seed)))

    def _set_state(self, function: Callable[..., int], *arguments: object) -> None:
        with self._lock:
            if not self._memory:
                raise InputError(CLOSED)
            if status := function(self._context, *arguments):
                raise self._failure(status)

    def close(self) -> None:
        with self._lock:
            self._memory = []

    def _failure(self, status: int) -> Exception:
        reason = self._error(status).decode()
        if status == _ERROR_PROCESSOR:
            return wrong_processor(reason)
        if status >= _ERROR_CHECK:
            return RejectedInput(reason)
        return GeneratedCodeError(f"the generated code refused its arguments: {reason}")
