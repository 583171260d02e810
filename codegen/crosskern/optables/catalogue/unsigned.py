"""Computes on uint16, uint32 and uint64, for most of which PyTorch has no kernels, by way of int64."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from crosskern.optables.catalogue.entries import Function, Tensor
from crosskern.optables.tensors import torch

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_LOWEST = -(2**63)


def signed(x: Tensor) -> Tensor:
    """The same bits, in a type that PyTorch computes on."""
    return x.long() if x.dtype in _UNSIGNED else x


def ordered(x: Tensor) -> Tensor:
    """Values in the same order, in a type that PyTorch compares."""
    return x.long() ^ _LOWEST if x.dtype in _UNSIGNED else x


def wrapping(function: Function) -> Function:
    """For a function whose result's low bits depend only on its operands' low bits, such as a sum."""
    return _by_way_of(signed, lambda y: y, function)


def ordering(function: Function) -> Function:
    """For a function that compares its operands, and gives booleans or some of their values."""
    return _by_way_of(ordered, lambda y: y ^ _LOWEST, function)


def _by_way_of(there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor], function: Function) -> Function:
    @wraps(function)
    def run(*inputs: Any, **attributes: Any) -> Any:
        dtypes = {x.dtype for x in inputs if isinstance(x, torch.Tensor)}
        if len(dtypes) > 1 or dtypes.isdisjoint(_UNSIGNED):
            return function(*inputs, **attributes)
        y = function(*(there(x) if isinstance(x, torch.Tensor) else x for x in inputs), **attributes)
        return back(y).to(*dtypes) if y.dtype == torch.int64 else y

    return run
