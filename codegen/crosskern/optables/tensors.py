"""Converts between NumPy arrays and PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

from crosskern.ir.dtypes import Array, DType
from crosskern.optables.cells import grouped
from crosskern.optables.rows import Row
from crosskern.runtimes.torch import to_array, to_tensor

# Only after the module above, which keeps PyTorch from loading a torch_npu that may have no CANN.
import torch  # isort: skip

__all__ = ["arguments_of", "as_array", "as_tensor", "torch", "torch_dtype"]


def as_tensor(array: Array | None) -> Any:
    """Copies an array into a tensor. None stays None."""
    return None if array is None else to_tensor(array)


def as_array(value: Any) -> Any:
    """Copies a tensor into an array on the CPU. None stays None."""
    return None if value is None else to_array(value)


def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


def arguments_of(row: Row, storages: Sequence[Any]) -> list[Any]:
    """Makes a row's arguments as views of storages on the device, since a copy to it would make a view dense."""
    views = [
        storage
        if not tensor or tensor.strides is None
        else storage.as_strided(tensor.shape, tensor.strides, tensor.offset)
        for tensor, storage in zip(row.tensors, storages, strict=True)
    ]
    return grouped(views, row.layout)
