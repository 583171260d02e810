"""Group normalisation and its gradient."""

import math
from typing import Any

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import Declared, Function, Tensor, fused, require
from crosskern.optables.catalogue.moments import (
    affine,
    channels_of,
    masked,
    shaped,
    standardised,
    standardised_grad,
)
from crosskern.optables.rows import PLAIN
from crosskern.optables.tensors import torch


def _grouped(x: Tensor, count: int) -> Tensor:
    if count < 1 or x.shape[1] % count:
        raise InputError(f"num_groups is {count}, which does not divide the {x.shape[1]} channels")
    return x.reshape(x.shape[0], count, math.prod(x.shape[1:]) // count)


def _groups(x: Tensor, gamma: Tensor, beta: Tensor, count: int, eps: float, declared: Declared) -> list[Tensor]:
    """The result, then the mean, the variance and the inverse deviation of each group."""
    require(declared.formats[0] in PLAIN, f"with the format {declared.formats[0]}")
    channels = channels_of(x, "ND")
    x_hat, *statistics = standardised(_grouped(x, count), [2], eps)
    mean, *spreads = (shaped(part.squeeze(2), declared, 1, [x.shape[0] * count]) for part in statistics)
    y = affine(x_hat.reshape(x.shape), channels.each(gamma), channels.each(beta))
    return [y, mean if x.numel() else None, *spreads]  # the mean of an empty group is not specified


def _group_norm(default_eps: float, gives_variance: bool) -> Function:
    @fused
    def run(
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        *,
        num_groups: int,
        data_format: str = "NCHW",
        eps: float = default_eps,
        is_training: bool = True,
        declared: Declared,
    ) -> Any:
        """`data_format` and `is_training` are reserved, and have no effect."""
        y, mean, variance, rstd = _groups(x, gamma, beta, num_groups, eps, declared)
        return y, mean, variance if gives_variance else rstd

    return run


@fused
def _group_norm_silu(
    x: Tensor,
    gamma: Tensor = None,
    beta: Tensor = None,
    *,
    num_groups: int,
    eps: float = 1e-5,
    activate_silu: bool = True,
    declared: Declared,
) -> Any:
    y, mean, _, rstd = _groups(x, gamma, beta, num_groups, eps, declared)
    return torch.nn.functional.silu(y) if activate_silu else y, mean, rstd


@fused
def _group_norm_grad(
    dy: Tensor,
    mean: Tensor,
    rstd: Tensor,
    x: Tensor,
    gamma: Tensor,
    *,
    num_groups: int,
    data_format: str = "NCHW",
    dx_is_require: bool = True,
    dgamma_is_require: bool = True,
    dbeta_is_require: bool = True,
) -> Any:
    require(data_format in PLAIN, f"with the format {data_format}")
    channels, groups = channels_of(x, data_format), _grouped(x, num_groups)
    mean, rstd = (part.reshape(*groups.shape[:2], 1) for part in (mean, rstd))
    x_hat = (groups - mean) * rstd
    dx = standardised_grad(_grouped(dy * channels.each(gamma), num_groups), x_hat, rstd, [2])
    grads = [dx.reshape(x.shape), *channels.sums(dy * x_hat.reshape(x.shape), dy)]
    return masked(grads, (dx_is_require, dgamma_is_require, dbeta_is_require))


OPERATORS: dict[str, Function] = {
    "group_norm": _group_norm(1e-4, gives_variance=True),
    "group_norm_grad": _group_norm_grad,
    "group_norm_silu": _group_norm_silu,
    "group_norm_v2": _group_norm(1e-5, gives_variance=False),
}
