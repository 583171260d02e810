"""Reductions, running sums and distances. An empty list in the input `axes` reduces nothing, unless told otherwise."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.optables.catalogue.elementwise import bias_axis, is_whole
from crosskern.optables.catalogue.entries import (
    Declared,
    Function,
    Int,
    Ints,
    Tensor,
    dtype_of,
    fused,
    mended_by,
    require,
)
from crosskern.optables.catalogue.unsigned import ordered, ordering, wrapping
from crosskern.optables.cells import flattened
from crosskern.optables.rows import BLOCKED
from crosskern.optables.tensors import torch


def _axes(x: Tensor, given: Sequence[int] | int | None) -> list[int]:
    """Each axis once, and all of them if none is given. A tensor of rank 0 accepts 0 and -1."""
    rank, axes = max(x.ndim, 1), [] if given is None else flattened(given)
    if not all(axis in range(-rank, rank) for axis in axes):
        raise InputError(f"the axes {axes} are not all among those of a tensor of rank {x.ndim}")
    return sorted({int(axis) % rank for axis in axes or range(rank)})


def _keeps(x: Tensor, keep_dims: bool, declared: Declared) -> bool:
    """A kernel never sees the attribute, so many rows contradict it with their output's shape."""
    shape = next(iter(declared.output_shapes), None)
    return bool(keep_dims) if shape is None else len(shape) == x.ndim


def _reduction(function: Function) -> Function:
    def run(
        x: Tensor,
        axes: Ints | None = None,
        *,
        keep_dims: bool = False,
        noop_with_empty_axes: bool = True,
        declared: Declared,
    ) -> Tensor:
        if axes == [] and noop_with_empty_axes:
            return function(x[None], [0], False)
        return function(x, _axes(x, axes), _keeps(x, keep_dims, declared))

    return run


def _sum(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return x.sum(axes, keepdim).to(x.dtype)


def _mean(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    require(not is_whole(x), "for integers")  # CANN does not specify how it rounds
    return x.mean(axes, keepdim)


def _product(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keepdim).to(x.dtype)
    return x


def _extreme(is_max: bool) -> Function:
    """As in TensorFlow, the largest of no values is the lowest that the type has."""

    def run(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
        if x.numel():
            return x.amax(axes, keepdim) if is_max else x.amin(axes, keepdim)
        low, high = (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max) if is_whole(x) else (-math.inf, math.inf)
        return torch.full_like(_sum(x, axes, keepdim), low if is_max else high)

    return ordering(_reduction(run))


@fused
def _log_sum_exp(x: Tensor, axes: Ints | None = None, *, keep_dims: bool = False, declared: Declared) -> Tensor:
    require(axes != [], "with an empty list of axes")
    return x.logsumexp(_axes(x, axes), _keeps(x, keep_dims, declared))


def _spread(function: Function) -> Function:
    def run(
        x: Tensor,
        *,
        dim: Sequence[int] = (),
        correction: int = 1,
        keepdim: bool = False,
        is_mean_out: bool = True,
        declared: Declared,
    ) -> tuple[Tensor, Tensor | None]:
        spread, mean = function(x, _axes(x, dim), correction=correction, keepdim=_keeps(x, keepdim, declared))
        return spread, mean if is_mean_out else None

    return run


def _position(function: Function) -> Function:
    def run(x: Tensor, dimension: Int, *, dtype: int | str = "int64", declared: Declared) -> Tensor:
        return function(ordered(x), dimension, _keeps(x, False, declared)).to(dtype_of(dtype))

    return run


def _position_and_value(function: Function) -> Function:
    def run(
        x: Tensor, *, dimension: int, keep_dims: bool = False, indice_dtype: int | str = "int32", declared: Declared
    ) -> tuple[Tensor, Tensor]:
        values, indices = function(x, dimension, _keeps(x, keep_dims, declared))
        return indices.to(dtype_of(indice_dtype)), values

    return run


@wrapping
def _cumsum(x: Tensor, axis: Int = 0, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    terms = torch.atleast_1d(x.flip(axis) if reverse else x)
    if exclusive and x.numel():
        first = torch.zeros_like(terms.narrow(axis, 0, 1))
        terms = torch.cat([first, terms.narrow(axis, 0, terms.shape[axis] - 1)], axis)
    sums = terms.cumsum(axis).to(x.dtype)
    return (sums.flip(axis) if reverse else sums).reshape(x.shape)


@fused
def _square_sum_v1(x: Tensor, *, axis: Sequence[int], keep_dims: bool = False, declared: Declared) -> Tensor:
    require(declared.formats[0] not in BLOCKED, f"in the format {declared.formats[0]}")
    return (x * x).sum(_axes(x, axis), _keeps(x, keep_dims, declared))


@wrapping
def _bias_add_grad(x: Tensor, *, data_format: str = "NHWC", declared: Declared) -> Tensor:
    channels = bias_axis(x, data_format, declared)
    return _sum(x, [axis for axis in range(x.ndim) if axis != channels], False)


def _order_groups(grad_y: Array, group_idx: Array | None, group_idx_type: int) -> None:
    if group_idx is not None:
        ends = np.cumsum(group_idx.clip(0)) if group_idx_type else np.sort(group_idx)
        ends = ends.clip(0, len(grad_y))
        group_idx[...] = np.diff(ends, prepend=0) if group_idx_type else ends


@mended_by(_order_groups)
def _grouped_bias_add_grad(grad_y: Tensor, group_idx: Ints | None = None, *, group_idx_type: int = 0) -> Tensor:
    """`group_idx` has the groups' ends, or for type 1 their sizes. Without it, the first axis counts the groups."""
    if group_idx is None:
        return grad_y.sum(1)
    require(group_idx_type in (0, 1), f"with group_idx_type = {group_idx_type}")
    bounds = [0, *(accumulate(group_idx) if group_idx_type else group_idx)]
    if bounds != sorted(bounds) or bounds[-1] > len(grad_y):
        raise InputError(f"group_idx must divide the {len(grad_y)} rows in order")
    return torch.stack([grad_y[start:end].sum(0) for start, end in pairwise(bounds)])


def _dot(input_x: Tensor, input_y: Tensor) -> Tensor:
    if input_x.element_size() == 1:
        input_x, input_y = input_x.int(), input_y.int()
    return torch.dot(input_x, input_y)


@fused
def _cdist(x1: Tensor, x2: Tensor, *, p: float = 2.0) -> Tensor:
    return torch.cdist(x1, x2, p, "donot_use_mm_for_euclid_dist")


@fused
def _kl_div_v2(x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    require(reduction in ("none", "sum", "mean", "batchmean"), f"with reduction = {reduction!r}")
    terms = target.exp() * (target - x) if log_target else target * (torch.where(target == 0, 0, target.log()) - x)
    if reduction == "none":
        return terms
    return terms.sum() / {"sum": 1, "mean": terms.numel(), "batchmean": len(torch.atleast_1d(x))}[reduction]


OPERATORS: dict[str, Function] = {
    "arg_max_v2": _position(torch.argmax),
    "arg_max_with_value": _position_and_value(torch.max),
    "arg_min": _position(torch.argmin),
    "arg_min_with_value": _position_and_value(torch.min),
    "bias_add_grad": _bias_add_grad,
    "cdist": _cdist,
    "cumsum": _cumsum,
    "dot": _dot,
    "ger": lambda x1, x2: torch.outer(x1, x2),
    "grouped_bias_add_grad": _grouped_bias_add_grad,
    "kl_div_v2": _kl_div_v2,
    "reduce_all": _reduction(lambda x, axes, keepdim: x.bool().all(axes, keepdim)),
    "reduce_any": _reduction(lambda x, axes, keepdim: x.bool().any(axes, keepdim)),
    "reduce_log_sum_exp": _log_sum_exp,
    "reduce_max": _extreme(is_max=True),
    "reduce_mean": _reduction(_mean),
    "reduce_min": _extreme(is_max=False),
    "reduce_prod": fused(wrapping(_reduction(_product))),
    "reduce_std_v2": _spread(torch.std_mean),
    "reduce_sum": wrapping(_reduction(_sum)),
    "reduce_var": _spread(torch.var_mean),
    "square_sum_all": fused(lambda x1, x2: [(x * x).sum().reshape(1) for x in (x1, x2)]),
    "square_sum_v1": _square_sum_v1,
}
