"""Arithmetic, comparisons and functions of single elements."""

from crosskern.optables.catalogue.entries import Function, Tensor, fused
from crosskern.optables.tensors import torch


@fused
def _axpy(x1: Tensor, x2: Tensor, *, alpha: float) -> Tensor:
    return x1 + x2 * alpha


OPERATORS: dict[str, Function] = {
    "axpy": _axpy,
    "mod": lambda x1, x2: torch.fmod(x1, x2),
}
