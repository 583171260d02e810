"""Makes one aclnn call: its memory and descriptors, its two phases, and the release of all of them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, byref, c_int, c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from crosskern.errors import CrosskernError, EnvironmentFailure, GeneratedCodeError, NotSupported
from crosskern.ir.dtypes import Array, Shape
from crosskern.runtimes.acl import interface
from crosskern.runtimes.acl.library import Cann, Operator

_GUARD = 512  # bytes on each side of a buffer, which also keep it aligned
_BLOCK = 32  # aclrtMalloc rounds a size up to whole blocks and adds one, and a kernel may write all of that


class DeviceFault(GeneratedCodeError):
    """A launched operator failed. The device may refuse this process all further work."""


@dataclass(frozen=True)
class Buffer:
    """Memory on the device, between two guards of known bytes."""

    address: int
    size: int
    guards: dict[int, Array]  # by address


class Call:
    """Whatever it makes lasts until the end of its `with` block."""

    def __init__(self, cann: Cann, cleanup: ExitStack) -> None:
        self._cann, self._cleanup = cann, cleanup
        self._descriptors: dict[int, str] = {}  # the kind of each that no list owns
        self._random = np.random.default_rng(0)
        self._stream = c_void_p()
        cann.take_error_text()  # or an earlier error's would be taken for this call's
        cann.call("aclrtCreateStream", byref(self._stream))
        cleanup.callback(cann.functions["aclrtDestroyStream"], self._stream)
        cleanup.callback(self._destroy_descriptors)

    def allocate(self, size: int) -> Buffer:
        """Its bytes are all ones, which is NaN in most float types, so that a use of unset memory shows."""
        block, room = c_void_p(), -(-size // _BLOCK) * _BLOCK + _BLOCK
        total = min(room + 2 * _GUARD, 2**64 - 1)
        if status := self._cann.functions["aclrtMalloc"](byref(block), total, interface.HUGE_PAGES_FIRST):
            raise self._cann.error(f"aclrtMalloc of {size} bytes", status, EnvironmentFailure)
        self._cleanup.callback(self._cann.functions["aclrtFree"], block)
        self._cann.call("aclrtMemset", block, total, 0xFF, total)
        start = block.value or 0
        # Guards differ, or a kernel that copies too much would write one with the same bytes from another.
        guards = {at: self._random.integers(0, 256, _GUARD, np.uint8) for at in (start, start + _GUARD + room)}
        for at, guard in guards.items():
            self._write(at, guard)
        return Buffer(start + _GUARD, size, guards)

    def upload(self, array: Array) -> Buffer:
        buffer = self.allocate(array.nbytes)
        self._write(buffer.address, np.ascontiguousarray(array))
        return buffer

    def download(self, address: int, like: Array) -> Array:
        array = np.empty(like.shape, like.dtype)
        if size := array.nbytes:
            self._cann.call("aclrtMemcpy", array.ctypes.data, size, address, size, interface.DEVICE_TO_HOST)
        return array

    def is_overrun(self, buffer: Buffer) -> bool:
        return any(not np.array_equal(self.download(at, guard), guard) for at, guard in buffer.guards.items())

    def _write(self, address: int, array: Array) -> None:
        if size := array.nbytes:
            self._cann.call("aclrtMemcpy", address, size, array.ctypes.data, size, interface.HOST_TO_DEVICE)

    def tensor(
        self, buffer: Buffer, dtype: int, format: int, shape: Shape, strides: Shape, offset: int, storage: Shape
    ) -> int:
        """Describes a view. Its strides and its offset count elements."""
        view = _sizes(shape), len(shape), dtype, _sizes(strides), offset, format
        return self._create("Tensor", *view, _sizes(storage), len(storage), buffer.address)

    def scalar(self, value: Array) -> int:
        return self._create("Scalar", value.ctypes.data, interface.TYPES[value.dtype.name])

    def array(self, kind: str, items: Sequence[Any]) -> int:
        """Makes one of `interface.ARRAYS`. A list takes its tensors or scalars over, and destroys them with itself."""
        made = self._create(kind, (interface.ARRAYS[kind] * len(items))(*items), len(items))
        for item in items if kind.endswith("List") else ():
            self._descriptors.pop(item, None)
        return made

    def _create(self, kind: str, *arguments: Any) -> int:
        if not (handle := self._cann.functions[f"aclCreate{kind}"](*arguments)):
            raise self._cann.error(f"aclCreate{kind}", None, GeneratedCodeError)
        self._descriptors[handle] = kind
        return int(handle)

    def _destroy_descriptors(self) -> None:
        for handle, kind in self._descriptors.items():
            self._cann.functions[f"aclDestroy{kind}"](handle)

    def shape(self, tensor: int) -> Shape:
        """An operator may have changed it, if the data decides it."""
        sizes, rank = POINTER(c_int64)(), c_uint64()
        self._cann.call("aclGetViewShape", tensor, byref(sizes), byref(rank), kind=GeneratedCodeError)
        shape = tuple(sizes[: rank.value])
        self._cann.delete_array(sizes)
        return shape

    def run(self, operator: Operator, arguments: Sequence[Any]) -> Buffer | None:
        """Runs both phases, and waits for the device. The arguments are ctypes' values. Returns the workspace."""
        cann, name = self._cann, operator.prototype.name
        first, size, executor = f"{name}GetWorkspaceSize", c_uint64(), c_void_p()
        phases = interface.declared(operator.library, {name: interface.LAUNCH})
        prepare = operator.library[first]
        prepare.restype = c_int
        if status := prepare(*arguments, byref(size), byref(executor)):
            raise cann.error(first, status, _blamed(status, GeneratedCodeError))
        if not executor:
            raise GeneratedCodeError(f"{first} succeeded, but returned no executor")
        try:
            workspace = self.allocate(size.value) if size.value else None
        except CrosskernError:
            # A launch frees an executor. Only one that has been made repeatable may be destroyed without that.
            if not cann.functions["aclSetAclOpExecutorRepeatable"](executor):
                cann.functions["aclDestroyAclOpExecutor"](executor)
            raise
        if status := phases[name](workspace and workspace.address, size, executor, self._stream):
            error = cann.error(name, status, _blamed(status, DeviceFault))
            cann.functions["aclrtSynchronizeStream"](self._stream)  # some of its kernels may be using the memory
            raise error
        if status := cann.functions["aclrtSynchronizeStream"](self._stream):
            raise cann.error(f"aclrtSynchronizeStream after {name}", status, DeviceFault)
        return workspace


@contextmanager
def new_call(cann: Cann) -> Iterator[Call]:
    with ExitStack() as cleanup:
        yield Call(cann, cleanup)


def _sizes(values: Shape) -> Any:
    return (c_int64 * len(values))(*values)


def _blamed(status: int, usual: type[CrosskernError]) -> type[CrosskernError]:
    if status in interface.NOT_INSTALLED:
        return EnvironmentFailure
    return NotSupported if status == interface.NO_KERNEL else usual
