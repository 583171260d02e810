"""A SavedModel's variables: a LevelDB table that says where each lies in the data files."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.protobuf import parse
from crosskern.importers.tensorflow.schema import BundleEntry, BundleHeader
from crosskern.importers.tensorflow.values import element_type
from crosskern.ir.dtypes import Array

_FOOTER = 48  # bytes
_MAGIC = bytes.fromhex("57fb808b247547db")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._index = folder / "variables/variables.index"

    @cached_property
    def _entries(self) -> dict[bytes, bytes]:
        data = self._index.read_bytes()
        if not data.endswith(_MAGIC):
            raise ValueError("its index is cut short")
        (_, _, start, size), _ = _numbers(data, len(data) - _FOOTER, 4)
        places = [_numbers(handle, 0, 2)[0] for _, handle in _block(data, start, size)]
        return dict(entry for place in places for entry in _block(data, *place))

    def read(self, key: bytes) -> Array:
        try:
            return self._read(parse(BundleHeader, self._entries[b""]), parse(BundleEntry, self._entries[key]))
        except (AttributeError, LookupError, OSError, ValueError) as error:
            raise InputError(f"{self._index.parent} is missing or damaged ({error}); copy the whole folder") from None

    def _read(self, header: Any, entry: Any) -> Array:
        dtype, shape = element_type(entry.dtype), [dim.size for dim in entry.shape.dim]
        if header.endianness or entry.slices or dtype.hasobject:
            raise InputError("variables that are big-endian, partitioned or not numbers are not supported")
        path = self._index.with_suffix(f".data-{entry.shard_id:05}-of-{header.num_shards:05}")
        return np.fromfile(path, dtype, entry.size // dtype.itemsize, offset=entry.offset).reshape(shape)


def _numbers(data: bytes, at: int, count: int) -> tuple[list[int], int]:
    """Varints, and where they end."""
    numbers = []
    for _ in range(count):
        length = next((n for n in range(1, 10) if data[at + n - 1] < 0x80), 10)
        numbers.append(sum((byte & 0x7F) << 7 * n for n, byte in enumerate(data[at : at + length])))
        at += length
    return numbers, at


def _block(data: bytes, at: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Each key starts with a part of the one before. A list of 32-bit offsets, and its length, end the block."""
    end, key = at + size, b""
    if data[end]:
        raise ValueError("its index is compressed")
    end -= 4 * (1 + int.from_bytes(data[end - 4 : end], "little"))
    while at < end:
        (shared, own, length), at = _numbers(data, at, 3)
        key, at = key[:shared] + data[at : at + own], at + own + length
        yield key, data[at - length : at]
