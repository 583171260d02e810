"""Holds a row's input and expected arrays, and generates its seeded random inputs."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from crosskern.ir.dtypes import Array, DType, carrier, convert
from crosskern.optables.cells import grouped
from crosskern.optables.rows import Row, Tensor


@dataclass(frozen=True)
class Data:
    storages: list[Any]  # an array for each of the row's tensors, or None
    scalars: list[Array]
    expected: tuple[Array | None, ...] = ()  # None is not compared
    reference: str = ""  # what gave those, in words
    is_typed: bool = True  # they have the types that the operator must give, and not perhaps wider ones
    warnings: tuple[str, ...] = ()
    read_only: tuple[int, ...] = ()  # the positions of the tensors that the operator is known to leave alone

    def copy(self) -> "Data":
        """Returns a copy that shares no input array with this one."""
        storages = [None if x is None else x.copy() for x in self.storages]
        return replace(self, storages=storages, scalars=[x.copy() for x in self.scalars])

    def views(self, row: Row) -> list[Any]:
        return [tensor and tensor.view(x) for tensor, x in zip(row.tensors, self.storages, strict=True)]

    def numbers(self, row: Row) -> list[Any]:
        """Returns the scalar arguments as Python numbers."""
        return grouped([x.item() for x in self.scalars], row.scalar_layout)


def is_inexact(dtype: DType) -> bool:
    return carrier(dtype).kind in "fc"


def rounded(array: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return array.astype(dtype) if "c" in (array.dtype.kind, dtype.kind) else convert(array, dtype)


def wide(dtype: DType) -> DType:
    return np.result_type(carrier(dtype), np.float64) if is_inexact(dtype) else dtype


def row_seed(row: Row, seed: int) -> int:
    """Derives a 128-bit seed from the row's name, so a row gets the same data alone as in its table."""
    return int.from_bytes(hashlib.sha256(f"{seed} {row.name}".encode()).digest()[:16], "little")


def generate(row: Row, seed: int) -> Data:
    """Fills every storage with random values, outputs and the gaps of views too, so an unwritten value shows."""
    random = np.random.default_rng(row_seed(row, seed))
    return Data([x and _storage(x, random) for x in row.tensors], [_storage(x, random) for x in row.scalars])


def _storage(tensor: Tensor, random: np.random.Generator) -> Array:
    if not is_inexact(tensor.dtype):
        low, high = int(tensor.low), int(tensor.high)
        values = np.asarray(random.integers(low, high, tensor.storage, tensor.dtype, endpoint=True))
    else:
        values = _uniform(tensor, random)
        values = np.asarray(values + 1j * _uniform(tensor, random)) if tensor.dtype.kind == "c" else values
    if tensor.stands_for == "float4_e2m1":
        values = rounded(values, np.dtype(ml_dtypes.float4_e2m1fn))
    elif tensor.stands_for == "float4_e1m2":
        values = np.asarray(np.clip(np.rint(values * 4), -7, 7) / 4)
    if values.dtype != tensor.dtype:
        values = rounded(values, tensor.dtype)
    view = tensor.view(values)
    required = [*tensor.required, *(x for x in (tensor.low, tensor.high) if math.isinf(x))][: view.size]
    if required:
        with np.errstate(over="ignore"):
            view.flat[random.choice(view.size, len(required), replace=False)] = np.array(required, wide(tensor.dtype))
    return values


def _uniform(tensor: Tensor, random: np.random.Generator) -> Array:
    if not tensor.low < tensor.high:
        return np.full(tensor.storage, float(tensor.low))
    most = float(ml_dtypes.finfo(tensor.dtype).max)
    low, high = (min(max(bound, -most), most) for bound in (tensor.low, tensor.high))
    share = random.random(tensor.storage)
    return np.asarray(np.clip(low * (1 - share) + high * share, low, high))  # high - low could overflow
