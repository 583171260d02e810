"""Keeps large arrays in a scratch file. They stay ordinary read-only arrays, and take memory only while in use."""

import mmap
import tempfile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

_SMALL, _CHUNK = 1 << 18, 1 << 28  # bytes


class Shelf:
    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._maps: list[mmap.mmap] = []
        self._start = self._used = 0  # where the last map begins in the file, and its bytes that are taken

    def kept(self, array: NDArray[Any]) -> NDArray[Any]:
        """An array that is small, or already read-only, stays where it is."""
        if array.nbytes < _SMALL or not array.flags.writeable:
            return array
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        if not self._maps or self._used + array.nbytes > len(self._maps[-1]):
            self._start, self._used, size = sum(map(len, self._maps)), 0, -(-array.nbytes // _CHUNK) * _CHUNK
            self._file.truncate(self._start + size)
            self._maps.append(mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=self._start))
        self._file.seek(self._start + (offset := self._used))
        np.ascontiguousarray(array).tofile(self._file)
        self._used += -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self.release()
        return np.frombuffer(self._maps[-1], array.dtype, array.size, offset).reshape(array.shape)

    def release(self) -> None:
        """Gives up the memory of what has been read. It comes back from the file when it is next needed."""
        for one in self._maps:
            one.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        """The arrays outlive it."""
        if self._file:
            self._file.close()
