"""Layer and RMS normalisation, alone and fused with a sum or a quantisation, and vector norms."""

import math
from collections.abc import Sequence
from typing import Any

from crosskern.errors import InputError
from crosskern.optables.catalogue.codings import CODINGS, Coding, coding_of
from crosskern.optables.catalogue.entries import Declared, Function, Ints, Tensor, fused, require
from crosskern.optables.catalogue.moments import (
    affine,
    average,
    axes_of,
    masked,
    shaped,
    standardised,
    standardised_grad,
    total,
    with_statistics,
)
from crosskern.optables.tensors import torch

_INFINITE_ORDERS = (2**31 - 1, -(2**31))  # as an attribute that is an integer has them


def _covered(x: Tensor, gamma: Tensor) -> range:
    """The last axes of the input, which the weights cover."""
    if not gamma.ndim or x.shape[-gamma.ndim :] != gamma.shape:
        raise InputError(f"the weights' shape {list(gamma.shape)} must be the end of the input's, {list(x.shape)}")
    return range(x.ndim - gamma.ndim, x.ndim)


def _layer(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> list[Tensor]:
    x_hat, mean, _, rstd = standardised(x, _covered(x, gamma), epsilon)
    return [x_hat * gamma + beta, mean if x.numel() else torch.zeros_like(mean), rstd]


def _layer_norm(default_epsilon: float, gives_variance: bool) -> Function:
    @fused
    def run(
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        *,
        begin_norm_axis: int = 0,
        begin_params_axis: int = 0,
        epsilon: float = default_epsilon,
    ) -> Any:
        (first,), (first_of_weights,) = axes_of(x, begin_norm_axis), axes_of(x, begin_params_axis)
        if not gamma.shape == beta.shape == x.shape[first_of_weights:]:
            raise InputError(f"begin_params_axis asks for gamma and beta of shape {list(x.shape[first_of_weights:])}")
        x_hat, mean, variance, rstd = standardised(x, range(first, x.ndim), epsilon)
        return x_hat * gamma + beta, mean, variance if gives_variance else rstd

    return run


@with_statistics(1, 2)
def _layer_norm_v4(
    x: Tensor, normalized_shape: Ints, gamma: Tensor = None, beta: Tensor = None, *, epsilon: float = 1e-5
) -> Any:
    """Only the length of `normalized_shape` counts. Empty weights are absent ones."""
    if not 1 <= (count := len(normalized_shape)) <= x.ndim:
        raise InputError(f"normalized_shape must have 1 to {x.ndim} elements, not {count}")
    weights = (w if w is not None and w.numel() else None for w in (gamma, beta))
    return torch.native_layer_norm(x, x.shape[-count:], *weights, epsilon)


@with_statistics(1, 2)
def _layer_norm_grad_v3(
    dy: Tensor, x: Tensor, rstd: Tensor, mean: Tensor, gamma: Tensor, *, output_mask: Sequence[bool] = (True,) * 3
) -> Any:
    return masked(_layer_grads(dy, x, rstd, mean, gamma), output_mask)


@with_statistics(1, 2)
def _layer_norm_grad(
    dy: Tensor, x: Tensor, variance: Tensor, mean: Tensor, gamma: Tensor, *, declared: Declared
) -> Any:
    epsilon = 1e-12 if declared.dtypes[1].itemsize >= 4 else 1e-5
    return _layer_grads(dy, x, torch.rsqrt(variance + epsilon), mean, gamma)


def _by_row(statistic: Tensor, x: Tensor, axes: range) -> Tensor:
    return statistic.reshape(*x.shape[: axes.start], *[1] * len(axes))


def _layer_grads(dy: Tensor, x: Tensor, rstd: Tensor, mean: Tensor, gamma: Tensor) -> list[Tensor]:
    axes = _covered(x, gamma)
    rstd = _by_row(rstd, x, axes)
    x_hat = (x - _by_row(mean, x, axes)) * rstd
    sums = (total(part, range(axes.start)).reshape(gamma.shape) for part in (dy * x_hat, dy))
    return [standardised_grad(dy * gamma, x_hat, rstd, axes), *sums]


@with_statistics(1, 2)
def _add_layer_norm(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    bias: Tensor = None,
    *,
    epsilon: float = 1e-5,
    additional_output: bool = False,
) -> Any:
    x = affine(x1 + x2, None, bias)
    return *_layer(x, gamma, beta, epsilon), x if additional_output else None


@with_statistics(0, 1)
def _deep_norm(x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, *, alpha: float = 0.3, epsilon: float = 1e-6) -> Any:
    y, mean, rstd = _layer(x * alpha + gx, gamma, beta, epsilon)
    return mean, rstd, y


def _rms(x: Tensor, gamma: Tensor, *, epsilon: float = 1e-6) -> list[Tensor]:
    rstd = torch.rsqrt(average(x.square(), _covered(x, gamma)) + epsilon)
    return [x * rstd * gamma, rstd]


@with_statistics(1)
def _rms_norm_grad(dy: Tensor, x: Tensor, rstd: Tensor, gamma: Tensor, *, epsilon: float = 0) -> Any:
    """Huawei's table repeats the forward pass's `epsilon`, which the operator lacks: `rstd` has it already."""
    axes = _covered(x, gamma)
    rstd = _by_row(rstd, x, axes)
    x_hat, upstream = x * rstd, dy * gamma
    dx = (upstream - x_hat * average(upstream * x_hat, axes)) * rstd
    return dx, total(dy * x_hat, range(axes.start)).reshape(gamma.shape)


@with_statistics(1)
def _add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, *, epsilon: float = 1e-6) -> Any:
    return *_rms(x := x1 + x2, gamma, epsilon=epsilon), x


@with_statistics(0, 2)
def _add_rms_norm_cast(x1: Tensor, x2: Tensor, gamma: Tensor, *, epsilon: float = 1e-6) -> Any:
    y, rstd = _rms(x := x1 + x2, gamma, epsilon=epsilon)
    return y, y, rstd, x


def _statically_quantised(y: Tensor, scale: Tensor, zero_point: Tensor, divides: bool, coding: Coding) -> Tensor:
    return coding.encode(affine(y / scale if divides else y * scale, None, zero_point), saturates=True)


def _dynamically_quantised(y: Tensor, smooth: Tensor, coding: Coding) -> tuple[Tensor, Tensor]:
    """The quantised rows, and the scale of each. An empty row has none."""
    if not y.shape[-1]:
        return y.to(coding.dtype), None
    y = affine(y, smooth, None)
    scale = y.abs().amax(-1, keepdim=True) / coding.most
    return coding.encode(y / scale, saturates=True), scale.squeeze(-1)


@with_statistics(3, 4)
def _add_layer_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    bias: Tensor = None,
    scales1: Tensor = None,
    scales2: Tensor = None,
    zero_points1: Tensor = None,
    zero_points2: Tensor = None,
    *,
    quant_mode: str = "dynamic",
    epsilon: float = 1e-5,
    additional_output: bool = False,
    div_mode: bool = True,
    declared: Declared,
) -> Any:
    require(quant_mode in ("static", "dynamic"), f"with the quant_mode {quant_mode!r}")
    x = affine(x1 + x2, None, bias)
    y = _layer(x, gamma, beta, epsilon)[0]

    def quantised(scales: Tensor, zero_points: Tensor, output: int) -> list[Tensor]:
        if quant_mode == "static":
            require(scales is not None, "as a static quantisation without scales1")
            return [_statically_quantised(y, scales, zero_points, div_mode, CODINGS["int8"]), None]
        require(gamma.ndim == 1 and y.shape[-1], "as a dynamic quantisation of several axes, or of an empty one")
        q, scale = _dynamically_quantised(y, scales, CODINGS["int8"])
        return [q, shaped(scale, declared, output, (*scale.shape, 1))]

    y1, scale1 = quantised(scales1, zero_points1, 3)
    y2, scale2 = (None, None) if scales2 is None else quantised(scales2, zero_points2, 4)
    return y1, y2, x if additional_output else None, scale1, scale2


@fused
def _add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    scales2: Tensor = None,
    zero_points1: Tensor = None,
    zero_points2: Tensor = None,
    beta: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-6,
    div_mode: bool = True,
    dst_type: int = 2,
    declared: Declared,
) -> Any:
    require(axis in (-1, x1.ndim - 1), "with an axis other than the last")
    x, coding = x1 + x2, coding_of(declared, dst_type)
    y = affine(_rms(x, gamma, epsilon=epsilon)[0], None, beta)
    y1 = _statically_quantised(y, scales1, zero_points1, div_mode, coding)
    if scales2 is None and zero_points2 is None:
        return y1, None, x
    return y1, _statically_quantised(y, 1 if scales2 is None else scales2, zero_points2, div_mode, coding), x


@with_statistics(3, 4)
def _add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    smooth_scale1: Tensor = None,
    smooth_scale2: Tensor = None,
    beta: Tensor = None,
    *,
    epsilon: float = 1e-6,
    output_mask: Sequence[bool] = (),
    dst_type: int = 2,
    declared: Declared,
) -> Any:
    require(gamma.ndim == 1, "with a gamma of several axes")
    x, smooths = x1 + x2, (smooth_scale1, smooth_scale2)
    y = affine(_rms(x, gamma, epsilon=epsilon)[0], None, beta)
    pairs = [_dynamically_quantised(y, smooth, coding_of(declared, dst_type)) for smooth in smooths]
    mask = output_mask or (True, all(smooth is not None for smooth in smooths))
    return *masked([q for q, _ in pairs], mask), x, *masked([scale for _, scale in pairs], mask)


@fused
def _l2_normalize_grad(x: Tensor, y: Tensor, dy: Tensor, *, dim: Sequence[int] = (), eps: float = 1e-4) -> Tensor:
    axes = axes_of(x, dim)
    return (dy - y * total(y * dy, axes)) / total(x.square(), axes).sqrt().clamp(min=eps)


def _at_least(norm: Tensor, epsilon: float, declared: Declared) -> Tensor:
    """For float16 an `epsilon` is raised to one that the type can hold."""
    return norm.clamp(min=max(epsilon, 1e-7) if epsilon and declared.dtypes[0] == torch.float16 else epsilon)


@fused
def _lp_norm_v2(
    x: Tensor,
    *,
    p: float = 2.0,
    axes: Sequence[int] = (),
    keepdim: bool = False,
    epsilon: float = 1e-12,
    declared: Declared,
) -> Tensor:
    order, dims = float(p), axes_of(x, axes) or None
    if math.isinf(order) and not x.numel():  # the largest of nothing is -inf, and the least inf
        return _at_least(x.sum(dims, bool(keepdim)) - order, epsilon, declared)
    return _at_least(torch.linalg.vector_norm(x, order, dims, bool(keepdim)), epsilon, declared)


@fused
def _lp_norm_update(x: Tensor, *, p: int = 2, epsilon: float = 1e-12, declared: Declared) -> Tensor:
    require(p, "with a p of 0")
    return _at_least(x if p in _INFINITE_ORDERS else x.clamp(min=0) ** (1 / p), epsilon, declared)


@fused
def _mvnv2(x: Tensor, *, eps: float = 1e-9, axes: Sequence[int] | None = None) -> Tensor:
    dims = [axis for axis in (0, 2, 3) if axis < x.ndim] if axes is None else axes_of(x, axes)
    require(dims, "with no axes")
    centred = x - average(x, dims)
    return centred / (average(centred.square(), dims).sqrt() + eps)


OPERATORS: dict[str, Function] = {
    "add_layer_norm": _add_layer_norm,
    "add_layer_norm_quant": _add_layer_norm_quant,
    "add_rms_norm": _add_rms_norm,
    "add_rms_norm_cast": _add_rms_norm_cast,
    "add_rms_norm_dynamic_quant": _add_rms_norm_dynamic_quant,
    "add_rms_norm_quant": _add_rms_norm_quant,
    "deep_norm": _deep_norm,
    "inplace_add_rms_norm": _add_rms_norm,
    "l2_normalize_grad": _l2_normalize_grad,
    "layer_norm": _layer_norm(1e-12, gives_variance=True),  # the reference's default; the prototype has 1e-7
    "layer_norm_grad": _layer_norm_grad,
    "layer_norm_grad_v3": _layer_norm_grad_v3,
    "layer_norm_v3": _layer_norm(1e-5, gives_variance=False),
    "layer_norm_v4": _layer_norm_v4,
    "lp_norm_update": _lp_norm_update,
    "lp_norm_v2": _lp_norm_v2,
    "mvnv2": _mvnv2,
    "rms_norm": with_statistics(1)(_rms),
    "rms_norm_grad": _rms_norm_grad,
}
