"""Values so near a rounding boundary that correct code may have them on either side. See docs/tolerances.md."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np

from crosskern.arrays import read_archive
from crosskern.errors import InputError
from crosskern.ir.dtypes import Array, DType
from crosskern.system.validation import check_version

TIES = "crosskern-ties.npz"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Ties:
    """The ties of one tensor."""

    positions: Array  # in the flattened tensor
    values: Array  # three rows: the reference's values, and the lowest and the highest that are right too


def is_label(dtype: DType) -> bool:
    """Whether values of this type are indices, classes or truth values, so that a nearby value is not nearly right.

    Integers of up to 16 bits are taken for quantised values.
    """
    return dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize > 2)


def encode_ties(tensors: Mapping[str, Ties]) -> bytes:
    arrays = {"format_version": np.array(FORMAT_VERSION)}
    for name, ties in tensors.items():
        key = quote(name, safe="")
        arrays |= {f"{key}/gaps": np.diff(ties.positions, prepend=0).astype(np.int64), f"{key}/values": ties.values}
    np.savez_compressed(file := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def read_ties(path: Path) -> dict[str, Ties]:
    arrays = read_archive(path)
    damaged = InputError(f"{path} is damaged; restore it, or record again")
    if (version := arrays.pop("format_version", None)) is None or version.shape:
        raise damaged
    check_version(version.item(), FORMAT_VERSION, path)
    tensors = {}
    for key in dict.fromkeys(name.partition("/")[0] for name in arrays):
        gaps, values = arrays.get(f"{key}/gaps"), arrays.get(f"{key}/values")
        if gaps is None or values is None or gaps.dtype.kind != "i" or values.shape != (3, *gaps.shape[:1]):
            raise damaged
        tensors[unquote(key)] = Ties(np.cumsum(gaps), values)
    return tensors
