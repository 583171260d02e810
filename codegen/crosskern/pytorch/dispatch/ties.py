"""Handles operators that have several right answers, where values tie or no order is asked for."""

import math
import re
from typing import Any

import torch

from crosskern.pytorch.dispatch.operators import Arguments, name_of
from crosskern.pytorch.dispatch.records import Tensor
from crosskern.pytorch.dispatch.reference import Outputs

_DISTINCT = {"sort", "argsort", "topk"}  # these name no element twice
_PICKING = {*_DISTINCT, "max", "min", "argmax", "argmin", "kthvalue", "median", "nanmedian", "mode"}
_POOLING = re.compile(r"max_pool(\d)d_with_indices|adaptive_max_pool(\d)d")


def in_order(op: Any, arguments: Arguments, outputs: Outputs) -> Outputs:
    """Sorts the outputs of an unsorted top-k. Any other operator's are returned unchanged."""
    values, indices = outputs.get("output.0"), outputs.get("output.1")
    if name_of(op) != "topk" or arguments["sorted"] or values is None or indices is None:
        return outputs
    if values.shape != indices.shape:
        return outputs
    values, order = values.sort(arguments["dim"])
    return {**outputs, "output.0": values, "output.1": indices.gather(arguments["dim"], order)}


def is_tie(op: Any, arguments: Arguments, name: str, actual: Tensor, expected: Tensor) -> bool:
    """Whether the output holds indices, which are as good as the CPU's. The shapes and types agree."""
    operator, source = name_of(op), arguments.get("self")
    if name != ("output" if operator.startswith("arg") else "output.1") or actual.dtype != torch.int64:
        return False
    if pooling := _POOLING.fullmatch(operator):
        rank = int(pooling[1] or pooling[2])
        flat = (x.flatten(-rank) for x in (arguments["self"], actual, expected))
        return _picks_alike(-1, *flat) and _is_in_windows(op, arguments, rank, actual)
    if operator not in _PICKING or source is None or not source.dim() or arguments.get("stable"):
        return False
    if (axis := arguments["dim"]) is None:
        return _picks_alike(0, source.flatten(), actual.flatten(), expected.flatten())
    if actual.dim() < source.dim():
        actual, expected = actual.unsqueeze(axis), expected.unsqueeze(axis)
    is_distinct = operator not in _DISTINCT or bool(actual.sort(axis).values.diff(dim=axis).all())
    return is_distinct and _picks_alike(axis, source, actual, expected)


def _picks_alike(axis: int, source: Tensor, actual: Tensor, expected: Tensor) -> bool:
    if ((actual < 0) | (actual >= source.shape[axis])).any():
        return False
    got, wanted = source.gather(axis, actual), source.gather(axis, expected)
    return bool(((got == wanted) | (got.isnan() & wanted.isnan())).all())


def _is_in_windows(op: Any, arguments: Arguments, rank: int, indices: Tensor) -> bool:
    """Whether each index lies in its pooling window, since after a ReLU an equal zero is easily found elsewhere.

    Pooling the coordinates themselves gives each window's ends.
    """
    extents = arguments["self"].shape[-rank:]
    settings = [arguments[x.name] for x in op._schema.arguments[1:] if not x.kwarg_only]
    positions = torch.arange(math.prod(extents), device="cpu").view(1, *extents)
    dilations = list(arguments.get("dilation") or [1]) * rank
    for axis, extent in enumerate(extents):
        stride = math.prod(extents[axis + 1 :])
        grid, along = (positions // stride % extent).double(), indices // stride % extent
        first, last = -op.overloadpacket(-grid, *settings)[0], op.overloadpacket(grid, *settings)[0]
        if ((along < first) | (along > last) | ((along - first) % dilations[axis] != 0)).any():
            return False
    return True
