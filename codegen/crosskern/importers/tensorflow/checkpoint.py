"""A SavedModel's variables: a LevelDB table that says where each lies in the data files."""

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.protobuf import parse
from crosskern.importers.tensorflow.schema import BundleEntry, BundleHeader
from crosskern.importers.tensorflow.values import element_type
from crosskern.ir.dtypes import Array

_FOOTER = 48  # bytes
_MAGIC = bytes.fromhex("57fb808b247547db")
_STRING, _VARIANT = 7, 21  # among TensorFlow's types


class Checkpoint:
    """Reads variables by key. As in TensorFlow, nothing is read from a checkpoint in which any checksum fails."""

    def __init__(self, folder: Path) -> None:
        self._index = folder / "variables/variables.index"

    @cached_property
    def _table(self) -> dict[bytes, bytes]:
        data = self._index.read_bytes()
        if not data.endswith(_MAGIC):
            raise ValueError("its index is cut short")
        (_, _, start, size), _ = _numbers(data, len(data) - _FOOTER, 4)
        places = [_numbers(handle, 0, 2)[0] for _, handle in _block(data, start, size)]
        return dict(entry for place in places for entry in _block(data, *place))

    @cached_property
    def _header(self) -> Any:
        return parse(BundleHeader, self._table[b""])

    @cached_property
    def _entries(self) -> dict[bytes, Any]:
        if self._header.endianness:
            raise NotSupported("variables that are big-endian are not supported")
        entries = {key: parse(BundleEntry, value) for key, value in self._table.items() if key}
        for key, entry in entries.items():
            # The data of a partitioned variable are in the entries of its parts.
            if entry.dtype != _VARIANT and not entry.slices and _checksum(self._summed(entry)) != entry.crc32c:
                raise ValueError(f"{key.decode(errors='replace')!r} fails its checksum")
        return entries

    def read(self, key: bytes) -> Array:
        try:
            entry = self._entries[key]
            dtype, shape = element_type(entry.dtype), [dim.size for dim in entry.shape.dim]
            if entry.slices or dtype.hasobject:
                raise NotSupported("variables that are partitioned or not numbers are not supported")
            return np.frombuffer(self._data(entry), dtype).reshape(shape)
        except (AttributeError, LookupError, OSError, ValueError) as error:
            raise InputError(f"{self._index.parent} is missing or damaged ({error}); copy the whole folder") from None

    def _data(self, entry: Any) -> bytes:
        path = self._index.with_suffix(f".data-{entry.shard_id:05}-of-{self._header.num_shards:05}")
        if entry.offset + entry.size > path.stat().st_size:
            raise ValueError(f"{path.name} is cut short")
        with path.open("rb") as file:
            file.seek(entry.offset)
            return file.read(entry.size)

    def _summed(self, entry: Any) -> bytes:
        """Returns the bytes that a tensor's checksum covers. The lengths of strings are summed as 32-bit numbers."""
        data = self._data(entry)
        if entry.dtype != _STRING:
            return data
        lengths, end = _numbers(data, 0, math.prod(dim.size for dim in entry.shape.dim))
        return b"".join((length % 2**32).to_bytes(4, "little") for length in lengths) + data[end:]


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as LevelDB stores it."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def _numbers(data: bytes, at: int, count: int) -> tuple[list[int], int]:
    """Decodes varints, and also returns the position after them."""
    numbers = []
    for _ in range(count):
        length = next((n for n in range(1, 10) if data[at + n - 1] < 0x80), 10)
        numbers.append(sum((byte & 0x7F) << 7 * n for n, byte in enumerate(data[at : at + length])))
        at += length
    return numbers, at


def _block(data: bytes, at: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Decodes a block of the table. Keys share prefixes, and a list of 32-bit offsets and its length end the block.

    After it come a byte that names its compression, and the checksum of both.
    """
    end, key = at + size, b""
    if _checksum(data[at : end + 1]) != int.from_bytes(data[end + 1 : end + 5], "little"):
        raise ValueError("its index fails its checksum")
    if data[end]:
        raise ValueError("its index is compressed")
    end -= 4 * (1 + int.from_bytes(data[end - 4 : end], "little"))
    while at < end:
        (shared, own, length), at = _numbers(data, at, 3)
        key, at = key[:shared] + data[at : at + own], at + own + length
        yield key, data[at - length : at]
