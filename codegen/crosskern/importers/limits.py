"""Bounds on what a model may ask for, so that a small file cannot take all the memory or time."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from pathlib import Path

from crosskern.errors import InputError
from crosskern.ir.dtypes import FLOAT64, DType
from crosskern.ir.graph import Node
from crosskern.ir.sizes import bounds, is_open
from crosskern.ops.basic import arange, known

MAX_ELEMENTS = 2**31 - 1  # generated code indexes with `int`
MAX_LAYERS = 200_000
MAX_DEPTH = 32
TOO_DEEP = f"its functions, loops or inner models are nested more than {MAX_DEPTH} deep; export it with them inlined"
# Weights hardly compress, and their writers do not try.
_ALLOWANCE, _MAX_RATIO = 64 << 20, 100

_counted: ContextVar[Iterator[int] | None] = ContextVar("counted", default=None)
_depth = ContextVar("depth", default=0)


class TooManyLayers(InputError):
    """The model has more than MAX_LAYERS layers, so no further one is read or converted."""


def check_size(shape: Sequence[int]) -> None:
    if math.prod(bounds(shape)) > MAX_ELEMENTS:
        raise InputError(f"a tensor of shape {list(shape)} has more than {MAX_ELEMENTS} elements")


def bounded_range(start: Node, limit: Node, step: Node, counted_in: DType = FLOAT64) -> Node:
    """Computes a range after checking its size, which cannot wait for the check of the layer's results."""
    first, last, delta = (known(x, "range").item() for x in (start, limit, step))
    if not is_open(first, last):  # a size is within the limit already
        check_size([math.ceil((last - first) / delta) if delta else 0])
    return arange(start, limit, step, counted_in)


@contextmanager
def counting_layers() -> Iterator[None]:
    """Counts layers towards MAX_LAYERS while one model is read or converted."""
    token = _counted.set(count(1))
    try:
        yield
    finally:
        _counted.reset(token)


def count_layer() -> None:
    if (counted := _counted.get()) and next(counted) > MAX_LAYERS:
        raise TooManyLayers(f"the model has more than {MAX_LAYERS} layers, with each call written out; split it")


@contextmanager
def nested() -> Iterator[None]:
    if _depth.get() > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    token = _depth.set(_depth.get() + 1)
    try:
        yield
    finally:
        _depth.reset(token)


def check_unpacked(size: int, path: Path) -> None:
    """Refuses a file whose contents, of `size` bytes, are out of all proportion to it."""
    if size > _ALLOWANCE + _MAX_RATIO * path.stat().st_size:
        raise InputError(
            f"it would unpack to {size} bytes, more than {_MAX_RATIO} times its size; save it without compression"
        )


class Zip(zipfile.ZipFile):
    """A zip file that is refused if it would unpack to too much, and never gives more bytes than a member states."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            check_unpacked(sum(member.file_size for member in self.filelist), path)
            # zipfile does not bound the output of the other methods.
            if {member.compress_type for member in self.filelist} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
                raise InputError("it is packed by a method other than deflate; save it again")
        except BaseException:
            self.close()
            raise

    def read(self, name: str | zipfile.ZipInfo, pwd: bytes | None = None) -> bytes:
        member = self.getinfo(name) if isinstance(name, str) else name
        with self.open(member) as file:
            return file.read(member.file_size + 1)
