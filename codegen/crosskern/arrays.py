"""Reads and encodes users' arrays, and converts them to a model's inputs."""

import io
import math
import mmap
import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crosskern.errors import CrosskernError, EnvironmentFailure, InputError
from crosskern.system.files import LFS_POINTER, MACOS_FOLDER

MAX_UNPACKED = 64 << 30  # bytes of a .npz file, which go to disk
_NPY_MAGIC = b"\x93NUMPY"
# By leading bytes.
_NO_ARRAYS = {
    b"": "empty, so it is not a .npy file; save or copy it again",
    LFS_POINTER: "a Git LFS pointer, not the array itself; fetch it with `git lfs pull`",
    b"PK\3\4": "a zip archive, not a .npy file; write it with numpy.save, not with savez or torch.save",
}
_SMALL = 1 << 16  # bytes; a larger file is mapped


class TensorInfo(NamedTuple):
    """An input or output of a network."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype}{list(self.shape)}"


def read_array(path: Path, as_stored: bool = False) -> NDArray[Any]:
    """Reads a .npy file or an ONNX TensorProto (.pb). Nothing in a file is ever executed.

    The result has this machine's byte order, unless `as_stored` is set to save copying a large file.
    """
    try:
        with path.open("rb") as file:
            data = file.read(_SMALL)
            if path.suffix.lower() == ".pb" and data and not data.startswith((_NPY_MAGIC, LFS_POINTER)):
                return _numbers(_tensor_proto(data + file.read(), path), path)
            return parse_array(data if len(data) < _SMALL else _mapped(file), path, as_stored)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def parse_array(data: bytes | mmap.mmap, origin: object, as_stored: bool = False) -> NDArray[Any]:
    """Parses the content of a .npy file. It caches headers, on which np.load spends most of its time."""
    if data[:6] != _NPY_MAGIC:
        what = next((what for start, what in _NO_ARRAYS.items() if data[: len(start) or 1] == start), None)
        raise InputError(f"{origin} is {what or 'not a .npy file; write it with numpy.save'}")
    try:
        width = {1: 2, 2: 4, 3: 4}[data[6]]
        start = 8 + width + int.from_bytes(data[8 : 8 + width], "little")
        shape, is_fortran, dtype = _header(width, data[8 : min(start, _SMALL)])
        if dtype.hasobject:
            raise InputError(f"{origin} holds Python objects, which are never loaded; save a numeric array")
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
        size = math.prod(shape) * dtype.itemsize
        if len(data) - start != size:
            # A text-mode copy makes the header's newline two bytes, which would shift every value.
            what = "is truncated" if len(data) - start < size else "holds several arrays, or was copied as text"
            found = f"it has {len(data) - start} bytes for {dtype}{list(shape)}, not {size}"
            raise InputError(f"{origin} {what}: {found}; save or copy it again")
        array = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape, order="F" if is_fortran else "C")
    except InputError:
        raise
    except Exception as error:  # NumPy's parser raises many kinds of error on damaged bytes
        raise InputError(f"{origin} has a truncated or damaged header ({error!r}); save it again") from None
    return _numbers(array, origin, as_stored)


def encode_array(array: NDArray[Any]) -> bytes:
    """Encodes an array as a .npy file. Given a path instead, numpy.save may not notice that the disk is full."""
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def read_archive(path: Path) -> dict[str, NDArray[Any]]:
    """Reads a .npz file. Large arrays are mapped from temporary files in their own byte order."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.infolist() if not (m.is_dir() or m.filename.startswith(f"{MACOS_FOLDER}/"))]
            mapped = {member for member in members if member.file_size >= _SMALL}
            _check_room(sum(member.file_size for member in mapped), path)
            arrays = {m.filename.removesuffix(".npy"): _read_member(archive, m, path, m in mapped) for m in members}
    except CrosskernError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # each way of packing has its own errors
        raise InputError(f"{path} is damaged, or is not a .npz file ({error}); write it with numpy.savez") from None
    if len(arrays) < len(members):
        raise InputError(f"{path} holds two arrays of one name; write it with numpy.savez")
    return arrays


def _check_room(size: int, path: Path) -> None:
    if size > MAX_UNPACKED:
        raise InputError(f"{path} unpacks to more than {MAX_UNPACKED} bytes; save its arrays as .npy files")
    if size > shutil.disk_usage(folder := tempfile.gettempdir()).free:
        raise EnvironmentFailure(f"{path} unpacks to {size} bytes, and {folder} has less room; set TMPDIR")


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path, is_mapped: bool) -> NDArray[Any]:
    origin = f"{member.filename} in {path}"
    with archive.open(member) as packed:
        if not is_mapped:
            return parse_array(packed.read(member.file_size), origin)
        with tempfile.TemporaryFile() as file:
            shutil.copyfileobj(packed, file)
            file.flush()
            return parse_array(_mapped(file), origin, as_stored=True)


def _mapped(file: IO[bytes]) -> mmap.mmap:
    """Maps a file read-only. The mapping stays valid after the file is closed."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def copied(array: NDArray[Any], index: Any) -> NDArray[Any]:
    """Copies a part of an array. A mapped file's pages are given back, or they would count as this process's memory."""
    part: NDArray[Any] = array[index].astype(array.dtype.newbyteorder("="), order="C")
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview) and isinstance(owner.obj, mmap.mmap) and owner.readonly:
        owner.obj.madvise(mmap.MADV_DONTNEED)
    return part


def holds_numbers(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "biuf" or array.dtype.type.__module__ == "ml_dtypes"


def storable(array: NDArray[Any]) -> NDArray[Any]:
    """Widens ml_dtypes' one-byte types, which the .npy format cannot name. They are stored and compared so."""
    if array.itemsize > 1 or array.dtype.type.__module__ != "ml_dtypes":
        return array
    return array.astype({"f": np.float32, "i": np.int8, "u": np.uint8}[array.dtype.name[0]])


def _numbers(array: NDArray[Any], origin: object, as_stored: bool = False) -> NDArray[Any]:
    if array.dtype == np.dtype("V2"):  # the format has no name for bfloat16, so numpy.save calls it this
        import ml_dtypes

        array = array.view(ml_dtypes.bfloat16)
    if array.dtype == np.dtype("V1"):
        raise InputError(f"{origin} does not say what its bytes are; save narrow floats as float32, and int4 as int8")
    if not holds_numbers(array := storable(array)):
        raise InputError(f"{origin} holds {array.dtype}, not real numbers; save a numeric array")
    return np.asarray(array, None if as_stored or array.dtype.isnative else array.dtype.newbyteorder("="))


@lru_cache(maxsize=256)
def _header(width: int, data: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Parses a .npy header whose length field has `width` bytes. Version 3 differs from 2 only in field names."""
    read = np.lib.format.read_array_header_1_0 if width == 2 else np.lib.format.read_array_header_2_0
    return read(io.BytesIO(data))


def _tensor_proto(data: bytes, path: Path) -> NDArray[Any]:
    import onnx

    try:
        return onnx.numpy_helper.to_array(onnx.TensorProto.FromString(data), str(path.parent))
    except Exception as error:  # both parsers raise many kinds of error on damaged bytes
        raise InputError(f"{path} is truncated, damaged or not an ONNX tensor ({error}); save it again") from None


def check_count(role: str, names: Sequence[object], given: int) -> None:
    if given != len(names):
        raise InputError(f"the model has {len(names)} {role}(s) ({', '.join(map(str, names))}), but got {given}")


def with_bound(count: int, arrays: Sequence[Any], bound: Mapping[int, Any]) -> Sequence[Any]:
    """Inserts the bound arrays if exactly those were left out, so that there is one for each of `count` inputs."""
    if not bound or len(arrays) + len(bound) != count:
        return arrays
    free = iter(arrays)
    return [bound[n] if n in bound else next(free) for n in range(count)]


def as_inputs(
    inputs: Sequence[TensorInfo], arrays: Sequence[ArrayLike], bound: Mapping[int, NDArray[Any]] | None = None
) -> list[NDArray[Any]]:
    """Returns contiguous, aligned arrays of the inputs' types. Another type is converted only if no value changes."""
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
