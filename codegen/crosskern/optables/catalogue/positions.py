"""What the families that move values share: types that PyTorch cannot index, and writes at given positions."""

import math
from collections.abc import Sequence
from functools import wraps
from typing import Any

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import Function, Tensor
from crosskern.optables.catalogue.unsigned import ordered, signed
from crosskern.optables.cells import flattened
from crosskern.optables.tensors import torch


def any_type(function: Function, compares: bool = False) -> Function:
    """Computes wide unsigned integers in int64 and 8-bit floats in float32, since most CPU kernels lack them.

    The first result gets that type back. Unless the entry `compares` values, a uint64 may look negative to it.
    """

    def widened(x: Any) -> Any:
        if not torch.is_tensor(x):
            return x
        return x.float() if x.is_floating_point() and x.element_size() == 1 else ordered(x) if compares else signed(x)

    @wraps(function)
    def run(*inputs: Any, **attributes: Any) -> Any:
        wide = list(map(widened, inputs))
        if not (dtype := next((x.dtype for x, y in zip(inputs, wide, strict=True) if x is not y), None)):
            return function(*inputs, **attributes)
        first, *others = flattened(function(*wide, **attributes))
        if compares and not dtype.is_floating_point:
            first = first ^ torch.iinfo(torch.int64).min
        return [first.to(dtype), *others]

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
