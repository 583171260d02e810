"""Batch and instance normalisation, and their gradients."""

from collections.abc import Sequence
from typing import Any

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import Declared, Function, Tensor, fused, require
from crosskern.optables.catalogue.moments import (
    CHANNELS_LAST,
    Channels,
    affine,
    channels_of,
    masked,
    standardised,
    standardised_grad,
    total,
    with_statistics,
)
from crosskern.optables.tensors import torch

_INSTANCE_EPSILON = 1e-6  # the gradients have no attribute for it


def _inferred(
    x: Tensor, channels: Channels, operands: Sequence[Tensor], epsilon: float, per_sample: bool = False
) -> Tensor:
    gamma, beta, mean, variance = (channels.each(operand, per_sample) for operand in operands)
    if mean is None or variance is None:
        raise InputError("inference needs the inputs mean and variance")
    return affine((x - mean) * torch.rsqrt(variance + epsilon), gamma, beta)


def _trained(x: Tensor, channels: Channels, gamma: Tensor, beta: Tensor, epsilon: float) -> list[Tensor]:
    x_hat, *statistics = standardised(x, channels.others, epsilon)
    return [x_hat * channels.each(gamma) + channels.each(beta), *(part.flatten() for part in statistics)]


def _moved(running: Tensor, latest: Tensor, momentum: float) -> Tensor:
    """An absent running variance counts as 0, as in the kernel, though the prototype says 1."""
    return latest * momentum if running is None else running * (1 - momentum) + latest * momentum


@with_statistics(1, 2, 3, 4)
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor = None,
    variance: Tensor = None,
    *,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
    exponential_avg_factor: float = 1.0,
) -> Any:
    channels = channels_of(x, data_format)
    if not is_training:
        return _inferred(x, channels, (scale, offset, mean, variance), epsilon), mean, variance, mean, variance, None
    y, batch_mean, batch_variance, rstd = _trained(x, channels, scale, offset, epsilon)
    unbiased = batch_variance * (channels.count / max(channels.count - 1, 1))
    running = (_moved(*pair, exponential_avg_factor) for pair in ((mean, batch_mean), (variance, unbiased)))
    return y, *running, batch_mean, rstd, None


@with_statistics(1, 2, 3, 4)
def _batch_norm_v3(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.1,
    is_training: bool = True,
    declared: Declared,
) -> Any:
    """The last output is that of Ascend 950. The 910B gives the variance there."""
    channels = channels_of(x, declared.formats[0])
    if not is_training:
        y = _inferred(x, channels, (weight, bias, running_mean, running_var), epsilon)
        return y, running_mean, running_var, torch.zeros_like(running_mean), torch.zeros_like(running_var)
    y, mean, variance, rstd = _trained(x, channels, weight, bias, epsilon)
    unbiased = variance * channels.count / (channels.count - 1)
    return y, _moved(running_mean, mean, momentum), _moved(running_var, unbiased, momentum), mean, rstd


def _batch_grads(
    dy: Tensor, x: Tensor, channels: Channels, operands: Sequence[Tensor], is_training: bool
) -> list[Tensor]:
    gamma, mean, rstd = map(channels.each, operands)
    x_hat = (x - mean) * rstd
    dx = gamma * (standardised_grad(dy, x_hat, rstd, channels.others) if is_training else dy * rstd)
    return [dx, *channels.sums(dy * x_hat, dy)]


@with_statistics(1, 2)
def _batch_norm_grad(
    y_backprop: Tensor,
    x: Tensor,
    scale: Tensor,
    reserve_space_1: Tensor,
    reserve_space_2: Tensor,
    reserve_space_3: Tensor = None,
    *,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
    output_mask: Sequence[bool] = (True, False, False),
) -> Any:
    """In training the mask has no effect and, unlike TensorFlow's, `reserve_space_2` is the inverse deviation."""
    rstd = reserve_space_2 if is_training else torch.rsqrt(reserve_space_2 + epsilon)
    grads = _batch_grads(y_backprop, x, channels_of(x, data_format), (scale, reserve_space_1, rstd), is_training)
    return *(grads if is_training else masked(grads, output_mask)), None, None


@fused
def _batch_norm_grad_v3(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    save_mean: Tensor,
    save_rstd: Tensor,
    *,
    is_training: bool = True,
    epsilon: float = 1e-5,
    output_mask: Sequence[bool] = (True,) * 3,
    declared: Declared,
) -> Any:
    """In inference the gradients of the weights are left unset."""
    statistics = (save_mean, save_rstd) if is_training else (running_mean, torch.rsqrt(running_var + epsilon))
    dx, *others = _batch_grads(dy, x, channels_of(x, declared.formats[0]), (weight, *statistics), is_training)
    return masked([dx, *(others if is_training else [None, None])], output_mask)


def _from_sums(sums: Tensor, square_sums: Tensor, count: Any) -> tuple[Tensor, Tensor]:
    mean = sums / count
    return mean, square_sums / count - mean.square()


def _bn_training_update(gives_unbiased: bool) -> Function:
    @with_statistics(1, 2, 3, 4)
    def run(
        x: Tensor,
        sum: Tensor,
        square_sum: Tensor,
        scale: Tensor,
        offset: Tensor,
        *,
        epsilon: float = 1e-5,
        declared: Declared,
    ) -> Any:
        channels = channels_of(x, declared.formats[0])
        mean, variance = _from_sums(sum, square_sum, count := channels.count)
        y = _inferred(x, channels, (scale, offset, mean, variance), epsilon)
        if not gives_unbiased:
            return y, mean, variance
        return y, mean, variance * (count / (count - 1) if count > 1 else 0), mean, variance

    return run


@fused
def _sync_batch_norm_gather_stats(
    total_sum: Tensor,
    total_square_sum: Tensor,
    sample_count: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    count = sample_count.sum().to(total_sum.dtype)
    batch_mean, batch_variance = _from_sums(total_sum.sum(0), total_square_sum.sum(0), count)
    running = _moved(mean, batch_mean, momentum), _moved(variance, batch_variance * count / (count - 1), momentum)
    return batch_mean, torch.rsqrt(batch_variance + eps), *running


@fused
def _sync_batch_norm_backward_reduce(sum_dy: Tensor, sum_dy_dx_pad: Tensor, mean: Tensor, invert_std: Tensor) -> Any:
    centred = sum_dy_dx_pad - mean * sum_dy
    return centred, centred * invert_std


@fused
def _sync_batch_norm_backward_elemt(
    grad_output: Tensor,
    save_input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor,
    mean_dy: Tensor,
    mean_dy_xmu: Tensor,
) -> Tensor:
    return (grad_output - mean_dy - (save_input - mean) * (mean_dy_xmu * invstd.square())) * (invstd * weight)


@fused
def _instance_norm(x: Tensor, gamma: Tensor, beta: Tensor, *, data_format: str = "NDHWC", epsilon: float = 1e-6) -> Any:
    channels = channels_of(x, data_format)
    x_hat, mean, variance, _ = standardised(x, channels.spatial, epsilon)
    return x_hat * channels.each(gamma) + channels.each(beta), mean, variance


@with_statistics(1, 2)
def _in_infer_v2(
    x: Tensor,
    gamma: Tensor = None,
    beta: Tensor = None,
    mean: Tensor = None,
    variance: Tensor = None,
    *,
    epsilon: float = 1e-5,
    declared: Declared,
) -> Any:
    require((gamma is None) == (beta is None), "with only one of gamma and beta")
    channels = channels_of(x, declared.formats[0])
    return _inferred(x, channels, (gamma, beta, mean, variance), epsilon, per_sample=True), mean, variance


@fused
def _instance_norm_grad(
    dy: Tensor, x: Tensor, variance: Tensor, mean: Tensor, gamma: Tensor, *, declared: Declared
) -> Any:
    require(declared.formats[0] in ("ND", *CHANNELS_LAST), f"with the format {declared.formats[0]}")
    channels = channels_of(x, "NDHWC")
    rstd = torch.rsqrt(channels.each(variance, per_sample=True) + _INSTANCE_EPSILON)
    x_hat = (x - channels.each(mean, per_sample=True)) * rstd
    return standardised_grad(dy, x_hat, rstd, channels.spatial) * channels.each(gamma), *channels.sums(dy * x_hat, dy)


@with_statistics(0, 1)
def _in_training_update_grad(dy: Tensor, x: Tensor, variance: Tensor, mean: Tensor) -> Any:
    require(x.ndim == 6, "with a format other than NDC1HWC0")
    x_hat = (x - mean) * torch.rsqrt(variance + _INSTANCE_EPSILON)
    return [total(part, (1, 3, 4)) for part in (dy * x_hat, dy)]


OPERATORS: dict[str, Function] = {
    "batch_norm": _batch_norm,
    "batch_norm_grad": _batch_norm_grad,
    "batch_norm_grad_v3": _batch_norm_grad_v3,
    "batch_norm_v3": _batch_norm_v3,
    "bn_training_update_v2": _bn_training_update(gives_unbiased=False),
    "bn_training_update_v3": _bn_training_update(gives_unbiased=True),
    "in_infer_v2": _in_infer_v2,
    "in_training_update_grad": _in_training_update_grad,
    "instance_norm": _instance_norm,
    "instance_norm_grad": _instance_norm_grad,
    "sync_batch_norm_backward_elemt": _sync_batch_norm_backward_elemt,
    "sync_batch_norm_backward_reduce": _sync_batch_norm_backward_reduce,
    "sync_batch_norm_gather_stats": _sync_batch_norm_gather_stats,
}
