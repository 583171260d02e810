"""Reads and writes one tensor's values over the steps of a sequence, a step at a time.

They are a .npy file that stacks the steps along its first axis or, if their shapes differ, a .npz file with an array
for each step.
"""

import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np

from crosskern.arrays import copied, encode_array, parse_array, read_array, storable
from crosskern.errors import InputError
from crosskern.ir.dtypes import Array, DType, Shape
from crosskern.system.files import MACOS_FOLDER
from crosskern.system.text import natural_key


class StepFile:
    def __init__(self, path: Path) -> None:
        self.path, self._is_archive = path, path.suffix.lower() == ".npz"
        if self._is_archive:
            with self._archive() as archive:
                self.count = len(_members(archive))
        else:
            self.count = (read_array(path, as_stored=True).shape or [0])[0]
        if not self.count:
            raise InputError(f"{path} is part of a sequence, but holds no steps; stack them along its first axis")

    def steps(self, first: int = 0, stride: int = 1) -> Iterator[Array]:
        return self._from_archive(first, stride) if self._is_archive else self._from_stack(first, stride)

    def _from_stack(self, first: int, stride: int) -> Iterator[Array]:
        stack = read_array(self.path, as_stored=True)
        return (copied(stack, (step, ...)) for step in range(first, self.count, stride))

    def _from_archive(self, first: int, stride: int) -> Iterator[Array]:
        with self._archive() as archive:
            for name in islice(_members(archive), first, None, stride):
                try:
                    data = archive.read(name)
                except Exception as error:  # each way of packing has its own errors
                    raise self._damage(error) from None
                yield parse_array(data, f"{name} in {self.path}")

    def _archive(self) -> zipfile.ZipFile:
        try:
            return zipfile.ZipFile(self.path)
        except (OSError, zipfile.BadZipFile) as error:
            raise self._damage(error) from None

    def _damage(self, error: Exception) -> InputError:
        return InputError(f"{self.path} is damaged, or is not a .npz file ({error}); write it with numpy.savez")


def _members(archive: zipfile.ZipFile) -> list[str]:
    names = (name for name in archive.namelist() if not (name.endswith("/") or name.startswith(f"{MACOS_FOLDER}/")))
    return sorted(names, key=natural_key)


@dataclass
class _Run:
    """Consecutive steps of one shape."""

    shape: Shape
    count: int = 0


class StepWriter:
    """Appends steps to `path`, a .npy file. It keeps no file open, since a model may have thousands of layers."""

    def __init__(self, path: Path) -> None:
        self._path, self._runs = path, list[_Run]()
        self._dtype: DType | None = None

    def add(self, array: Array) -> None:
        array, is_first = storable(array), not self._runs
        if is_first or self._runs[-1].shape != array.shape:
            self._runs.append(_Run(array.shape))
        if is_first:
            self._dtype = array.dtype
            self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            if is_first:
                self._write_header(file)
            file.write(array.tobytes())
        self._runs[-1].count += 1

    def finish(self) -> Path:
        """Returns the file, which has become a .npz file if the shapes differ."""
        with self._path.open("r+b") as file:
            self._write_header(file)
            if len(self._runs) == 1:
                return self._path
            with zipfile.ZipFile(path := self._path.with_suffix(".npz"), "w") as archive:
                for step, array in enumerate(self._read_back(file)):
                    archive.writestr(zipfile.ZipInfo(f"arr_{step}.npy"), encode_array(array))
        self._path.unlink()
        return path

    def _write_header(self, file: IO[bytes]) -> None:
        """NumPy pads a header so that its first extent can grow in place."""
        assert self._dtype is not None
        shape, description = (self._runs[0].count, *self._runs[0].shape), np.lib.format.dtype_to_descr(self._dtype)
        np.lib.format.write_array_header_1_0(file, {"descr": description, "fortran_order": False, "shape": shape})

    def _read_back(self, file: IO[bytes]) -> Iterator[Array]:
        assert self._dtype is not None
        for run in self._runs:
            for _ in range(run.count):
                data = file.read(math.prod(run.shape) * self._dtype.itemsize)
                yield np.frombuffer(data, self._dtype).reshape(run.shape)
