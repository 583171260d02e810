"""Users' arrays: reading them, and fitting them to a model's inputs."""

import io
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crosskern.errors import InputError

_NPY_MAGIC = b"\x93NUMPY"
_SMALL = 1 << 16  # bytes; a larger file is mapped


class TensorInfo(NamedTuple):
    """An input or output of a network."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype}{list(self.shape)}"


def read_array(path: Path, as_stored: bool = False) -> NDArray[Any]:
    """A .npy file or an ONNX TensorProto (.pb). Nothing in a file is ever run.

    It comes in this machine's byte order, unless `as_stored` spares a large file that copy.
    """
    try:
        with path.open("rb") as file:
            head = file.read(_SMALL)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the array itself; fetch it with `git lfs pull`")
    if head.startswith(_NPY_MAGIC + b"\1\0") and len(head) < _SMALL:
        return _numbers(lambda: _parse_small(head), path)
    if head.startswith(_NPY_MAGIC):
        return _numbers(lambda: np.load(path, mmap_mode="r", allow_pickle=False), path, as_stored)
    if path.suffix.lower() == ".pb":
        return _numbers(lambda: _read_tensor_proto(path), path)
    raise InputError(f"{path} is not a .npy file; write it with numpy.save")


def parse_array(data: bytes, origin: str) -> NDArray[Any]:
    """The same, from the content of a .npy file."""
    if not data.startswith(_NPY_MAGIC):
        raise InputError(f"{origin} is not a .npy file; write it with numpy.save")
    return _numbers(lambda: np.load(io.BytesIO(data), allow_pickle=False), origin)


def read_archive(path: Path) -> dict[str, NDArray[Any]]:
    """The arrays of a .npz file by name, as they are stored."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            arrays = {
                m.filename.removesuffix(".npy"): _read_member(archive, m, f"{m.filename} in {path}") for m in members
            }
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # each way of packing has its own errors
        raise InputError(f"{path} is damaged, or is not a .npz file ({error}); write it with numpy.savez") from None
    if len(arrays) < len(members):
        raise InputError(f"{path} holds two arrays of one name; write it with numpy.savez")
    return arrays


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, origin: str) -> NDArray[Any]:
    if member.file_size < _SMALL:
        return parse_array(archive.read(member), origin)
    with archive.open(member) as packed, tempfile.NamedTemporaryFile(prefix="crosskern-") as file:
        shutil.copyfileobj(packed, file)
        file.flush()  # the mapping outlives the file's name
        return _numbers(lambda: np.lib.format.open_memmap(file.name, "r"), origin, as_stored=True)


def holds_numbers(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "biuf" or array.dtype.type.__module__ == "ml_dtypes"


def storable(array: NDArray[Any]) -> NDArray[Any]:
    """The .npy format cannot name ml_dtypes' one-byte types, so they are kept and compared as wider ones."""
    if array.itemsize > 1 or array.dtype.type.__module__ != "ml_dtypes":
        return array
    return array.astype({"f": np.float32, "i": np.int8, "u": np.uint8}[array.dtype.name[0]])


def _numbers(load: Callable[[], NDArray[Any]], origin: object, as_stored: bool = False) -> NDArray[Any]:
    try:
        array = load()
    except OSError as error:
        raise InputError(f"cannot read {origin}: {error.strerror}") from None
    except Exception as error:  # both parsers raise many kinds of error on damaged bytes
        raise InputError(f"{origin} is truncated, damaged or holds Python objects ({error}); save it again") from None
    if array.dtype == np.dtype("V2"):  # the format has no name for bfloat16, so numpy.save calls it this
        import ml_dtypes

        array = array.view(ml_dtypes.bfloat16)
    if array.dtype == np.dtype("V1"):
        raise InputError(f"{origin} does not say what its bytes are; save narrow floats as float32, and int4 as int8")
    if not holds_numbers(array := storable(array)):
        raise InputError(f"{origin} holds {array.dtype}, not real numbers; save a numeric array")
    return np.asarray(array, None if as_stored or array.dtype.isnative else array.dtype.newbyteorder("="))


def _parse_small(data: bytes) -> NDArray[Any]:
    """Version 1.0. Most of np.load's time goes on the header, which a suite's thousands of cases share."""
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, is_fortran, dtype = _header(data[8:start])
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    return np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape, order="F" if is_fortran else "C")


@lru_cache(maxsize=256)
def _header(data: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(data))


def _read_tensor_proto(path: Path) -> NDArray[Any]:
    import onnx

    return onnx.numpy_helper.to_array(onnx.TensorProto.FromString(path.read_bytes()), str(path.parent))


def check_count(role: str, names: Sequence[object], given: int) -> None:
    if given != len(names):
        raise InputError(f"the model has {len(names)} {role}(s) ({', '.join(map(str, names))}), but got {given}")


def with_bound(count: int, arrays: Sequence[Any], bound: Mapping[int, Any]) -> Sequence[Any]:
    """The arrays of all `count` inputs, if just the bound ones were left out."""
    if not bound or len(arrays) + len(bound) != count:
        return arrays
    free = iter(arrays)
    return [bound[n] if n in bound else next(free) for n in range(count)]


def as_inputs(
    inputs: Sequence[TensorInfo], arrays: Sequence[ArrayLike], bound: Mapping[int, NDArray[Any]] | None = None
) -> list[NDArray[Any]]:
    """Dense, aligned arrays of the inputs' own types. Another type is converted only if no value changes."""
    if len(arrays) != len(inputs):
        arrays = with_bound(len(inputs), arrays, bound or {})
        check_count("input", inputs, len(arrays))
    fitted = []
    for n, info in enumerate(inputs):
        array = np.asarray(arrays[n])
        if array.shape != info.shape:
            raise InputError(f"input {info} got an array of shape {list(array.shape)}; reshape it to match")
        if array.dtype != info.dtype:
            array = _converted(info, array)
        fitted.append(array if (flags := array.flags).c_contiguous and flags.aligned else array.copy())
    for n, value in bound.items() if bound else ():
        if fitted[n].tobytes() != value.tobytes():
            was, now = (np.array2string(x, separator=", ", threshold=16) for x in (value, fitted[n]))
            raise InputError(f"input {inputs[n]} is bound to {was}, but got {now}; generate the code for that value")
    return fitted


def _converted(info: TensorInfo, array: NDArray[Any]) -> NDArray[Any]:
    if holds_numbers(array):
        with np.errstate(all="ignore"):
            array = storable(array)
            converted = array.astype(info.dtype)
            forms = storable(converted), storable(converted).astype(array.dtype)
            if all(np.array_equal(same, array, equal_nan=True) for same in forms):
                return converted
    raise InputError(
        f"input {info} got {array.dtype} values that it cannot hold; convert them with .astype('{info.dtype}')"
    )
