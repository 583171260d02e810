"""Just enough of the FlatBuffers encoding to read tables. Damage raises ValueError or struct.error."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from crosskern.ir.dtypes import Array


@dataclass(frozen=True)
class Table:
    """A FlatBuffers table. Fields go by their position in the schema, and an absent one is its default or empty."""

    content: bytes
    start: int

    @staticmethod
    def root(content: bytes) -> Table:
        return Table(content, struct.unpack_from("<I", content)[0])

    def number(self, field: int, code: str, default: int = 0) -> Any:
        """Reads a scalar field. `code` is its type, as `struct` spells it."""
        return self._read(code, place) if (place := self._place(field)) else default

    def table(self, field: int) -> Table | None:
        return Table(self.content, self._follow(place)) if (place := self._place(field)) else None

    def vector(self, field: int, dtype: str) -> Array:
        return self._vector(self._follow(place), dtype) if (place := self._place(field)) else np.empty(0, dtype)

    def text(self, field: int) -> str:
        return self.vector(field, "u1").tobytes().decode(errors="backslashreplace")

    def tables(self, field: int) -> list[Table]:
        return [Table(self.content, start) for start in self._targets(field)]

    def texts(self, field: int) -> tuple[str, ...]:
        return tuple(self._vector(at, "u1").tobytes().decode(errors="backslashreplace") for at in self._targets(field))

    def _targets(self, field: int) -> list[int]:
        if not (place := self._place(field)):
            return []
        head = self._follow(place)
        return [head + 4 * n + offset for n, offset in enumerate(self._vector(head, "<u4").tolist(), 1)]

    def _vector(self, head: int, dtype: str) -> Array:
        return np.frombuffer(self.content, dtype, self._read("I", head), head + 4)

    def _place(self, field: int) -> int:
        layout, entry = self.start - self._read("i", self.start), 4 + 2 * field
        offset = self._read("H", layout + entry) if entry < self._read("H", layout) else 0
        return offset and self.start + offset

    def _follow(self, place: int) -> int:
        return place + int(self._read("I", place))

    def _read(self, code: str, place: int) -> Any:
        if place < 0:
            raise ValueError("an offset leads out of the file")
        return struct.unpack_from(f"<{code}", self.content, place)[0]
