"""What the families that move values share: types that PyTorch cannot index, and writes at given positions."""

import math
from collections.abc import Sequence
from functools import wraps
from typing import Any

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import Function, Tensor
from crosskern.optables.cells import flattened
from crosskern.optables.tensors import torch

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def any_type(function: Function, compares: bool = False) -> Function:
    """Computes wide unsigned integers in int64 and 8-bit floats in float32, since most CPU kernels lack them.

    The first result gets that type back. If the entry `compares` values, the top bit of a uint64 is flipped meanwhile.
    """

    def is_lacking(x: Any) -> bool:
        return torch.is_tensor(x) and (x.dtype in _UNSIGNED or (x.is_floating_point() and x.element_size() == 1))

    def flipped(x: Tensor, dtype: Any) -> Tensor:
        return x ^ -(2**63) if compares and dtype == torch.uint64 else x

    def widened(x: Any) -> Any:
        return flipped(x.long() if x.dtype in _UNSIGNED else x.float(), x.dtype) if is_lacking(x) else x

    @wraps(function)
    def run(*inputs: Any, **attributes: Any) -> Any:
        if not (dtype := next((x.dtype for x in inputs if is_lacking(x)), None)):
            return function(*inputs, **attributes)
        first, *others = flattened(function(*map(widened, inputs), **attributes))
        return [flipped(first, dtype).to(dtype), *others]

    return run


def insist(holds: Any, fault: str) -> None:
    """Refuses inputs that the operator does not define. `holds` may be a tensor, which the reference then checks."""
    if not torch.is_tensor(holds):
        if not holds:
            raise InputError(fault)
    elif holds.device.type == "cpu":
        torch._assert_async(holds.all(), fault)


def from_first(axis: int, rank: int) -> int:
    """Converts an axis that counts from the last."""
    insist(-rank <= axis < rank, f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def from_start(indices: Tensor, extent: int) -> Tensor:
    """Converts the indices that count from the end."""
    return torch.where(indices < 0, indices + extent, indices).long()


def flat_positions(columns: Sequence[Tensor], extents: Sequence[int], checks: bool = True) -> Tensor:
    """The positions in row-major order that an index for each axis gives."""
    flat: Any = 0
    for column, extent in zip(columns, extents, strict=True):
        if checks:
            insist((column >= 0) & (column < extent), f"an index is not within 0 to {extent - 1}")
        flat = flat * extent + column.long()
    return flat


def scattered(x: Tensor, rows: Tensor, updates: Tensor, reduction: str = "", depth: int = 1) -> Tensor:
    """Replaces rows of `x`, whose first `depth` axes count as one, or joins them by `sum`, `amax` or `amin`."""
    table, rows = x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:])), rows.reshape(-1).long()
    shape = (len(rows), table.shape[1])
    updates = updates.reshape(shape) if updates.numel() != 1 else updates.reshape(()).expand(shape)
    if not reduction:
        table = table.index_copy(0, rows, updates)
    elif reduction == "sum":
        table = table.index_add(0, rows, updates)
    else:
        table = table.scatter_reduce(0, rows[:, None].expand(shape), updates, reduction)
    return table.reshape(x.shape)


def scattered_within(x: Tensor, rows: Tensor, updates: Tensor, reduction: str, depth: int = 1) -> Tensor:
    """`scattered`, where an update is left out if its row does not exist."""
    table = x.flatten(0, depth - 1)
    spare = torch.cat([table, table.new_zeros(1, *table.shape[1:])])
    rows = torch.where((rows >= 0) & (rows < len(table)), rows, len(table))
    return scattered(spare, rows, updates, reduction)[:-1].reshape(x.shape)
