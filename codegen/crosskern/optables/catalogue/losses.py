"""Losses, with their gradients."""

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.optables.catalogue.entries import Function, Ints, Tensor, fused, mended_by, require
from crosskern.optables.catalogue.scales import real
from crosskern.optables.tensors import torch

_aten, _functional = torch.ops.aten, torch.nn.functional
_REDUCTIONS = ("none", "mean", "sum")  # in the order of ATen's codes
_POINTS_AT_ONCE = 256  # which keeps the memory for their distances linear in the number of points


def _code(reduction: str) -> int:
    if reduction not in _REDUCTIONS:
        raise InputError(f"there is no reduction {reduction!r}; choose from {', '.join(_REDUCTIONS)}")
    return _REDUCTIONS.index(reduction)


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if _code(reduction) == 0:
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _shared(gradient: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    """The part of a reduced loss's gradient that goes to each of its terms."""
    return gradient / count if _code(reduction) == 1 else gradient


@fused
def _binary_cross_entropy(x: Tensor, y: Tensor, weight: Tensor = None, *, reduction: str = "mean") -> Tensor:
    losses = (y - 1) * (-x).log1p().clamp(min=-100) - y * x.log().clamp(min=-100)
    return _reduced(losses if weight is None else losses * weight, reduction)


@fused
def _binary_cross_entropy_grad(
    x: Tensor, y: Tensor, grad_output: Tensor, weight: Tensor = None, *, reduction: str = "mean"
) -> Tensor:
    gradient = grad_output * (x - y) / (x * (1 - x)).clamp(min=1e-12)
    return _shared(gradient if weight is None else gradient * weight, reduction, gradient.numel())


@fused
def _kl_div_loss_grad(
    grad: Tensor, input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    gradient, _ = torch.broadcast_tensors(-grad * (target.exp() if log_target else target), input)
    return gradient / len(input) if reduction == "batchmean" else _shared(gradient, reduction, input.numel())


@fused
def _lp_loss(predict: Tensor, label: Tensor, *, p: int = 1, reduction: str = "mean") -> Tensor:
    require(p == 1, f"with p = {p}")
    return _reduced((predict - label).abs(), reduction)


@fused
def _l1_loss_grad(grads: Tensor, predict: Tensor, label: Tensor, *, reduction: str = "mean") -> Tensor:
    sign = (predict > label).to(grads.dtype) - (predict < label).to(grads.dtype)
    return sign * _shared(grads, reduction, label.numel())


@fused
def _mse_loss(predict: Tensor, label: Tensor, *, reduction: str = "mean") -> Tensor:
    return _aten.mse_loss(predict, label, _code(reduction))


@fused
def _mse_loss_grad(predict: Tensor, label: Tensor, dout: Tensor, *, reduction: str = "mean") -> Tensor:
    return (predict - label) * _shared(2 * dout, reduction, predict.numel())


@fused
def _smooth_l1_loss_v2(predict: Tensor, label: Tensor, *, sigma: float = 1.0, reduction: str = "mean") -> Tensor:
    return _aten.smooth_l1_loss(predict, label, _code(reduction), sigma)


@fused
def _smooth_l1_loss_grad_v2(
    predict: Tensor, label: Tensor, dout: Tensor, *, sigma: float = 1.0, reduction: str = "mean"
) -> Tensor:
    return _aten.smooth_l1_loss_backward(*torch.broadcast_tensors(dout, predict, label), _code(reduction), sigma)


def _is_class(target: Tensor, classes: int) -> Tensor:
    return target.long()[..., None] == torch.arange(classes)


def _mend_classes(target: Array, classes: int, ignore_index: int | None = None) -> None:
    is_stray = ((target < 0) | (target >= classes)) & (target != ignore_index)
    target[is_stray] = target[is_stray].astype(int) % max(classes, 1)


@mended_by(lambda x, target, ignore_index: _mend_classes(target, x.shape[min(x.ndim - 1, 1)], ignore_index))
@fused
def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor = None, *, reduction: str = "mean", ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    forward = _aten.nll_loss2d_forward if x.ndim == 4 else _aten.nll_loss_forward
    loss, total_weight = forward(
        torch.atleast_2d(x), torch.atleast_1d(target).long(), weight, _code(reduction), ignore_index
    )
    return loss, None if reduction == "none" else total_weight


@fused
def _nll_loss_grad(
    x: Tensor,
    y_grad: Tensor,
    target: Tensor,
    weight: Tensor,
    total_weight: Tensor,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """A target that is no class has no gradient."""
    axis = min(x.ndim - 1, 1)
    chosen = _is_class(target, x.shape[axis]) & (target.long()[..., None] != ignore_index)
    gradient = torch.where(chosen, -weight * _shared(y_grad, reduction, total_weight)[..., None], 0)
    return gradient.movedim(-1, axis).reshape(x.shape)


@mended_by(lambda input, target, ignore_index: _mend_classes(target, input.shape[1], ignore_index))
@fused
def _cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor = None,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> tuple[Tensor, Tensor, None, None]:
    """CANN reserves the last two outputs for a z-loss, and leaves them unset."""
    require(lse_square_scale_for_zloss == 0, "with a z-loss")
    loss = _aten.cross_entropy_loss(input, target.long(), weight, _code(reduction), ignore_index, label_smoothing)
    return loss.reshape(-1), input.log_softmax(-1), None, None


@mended_by(lambda log_prob, target, ignore_index: _mend_classes(target, log_prob.shape[1], ignore_index))
@fused
def _cross_entropy_loss_grad(
    grad_loss: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor = None,
    grad_zloss: Tensor = None,
    lse_for_zloss: Tensor = None,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
) -> Tensor:
    require(lse_square_scale_for_zloss == 0, "with a z-loss")
    classes, counts = log_prob.shape[1], target != ignore_index
    weight = log_prob.new_ones(classes) if weight is None else weight
    total_weight = (weight.gather(0, (target * counts).long()) * counts).sum()
    smoothed = _is_class(target, classes).to(weight.dtype) * (1 - label_smoothing) + label_smoothing / classes
    upstream = (_shared(grad_loss, reduction, total_weight) * counts)[:, None] * weight * smoothed
    return log_prob.exp() * upstream.sum(1, keepdim=True) - upstream


@fused
def _softmax_cross_entropy_with_logits(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    features, labels = torch.broadcast_tensors(features, labels)
    return -(labels * features.log_softmax(-1)).sum(-1), features.softmax(-1) - labels


@mended_by(lambda features, labels: _mend_classes(labels, features.shape[-1]))
@fused
def _sparse_softmax_cross_entropy_with_logits(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    loss = -features.log_softmax(-1).gather(-1, labels.long()[..., None]).squeeze(-1)
    return loss, features.softmax(-1) - _is_class(labels, features.shape[-1]).to(features.dtype)


def _cross_entropy_sum_exp_and_index_logit(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    global_logits_max: Tensor,
    *,
    vocab_start_index: int = 0,
    vocab_end_index: int = 0,
) -> tuple[Tensor, ...]:
    """One device's part of a cross-entropy whose classes are spread over several."""
    shifted = real(vocab_parallel_logits) - global_logits_max.reshape(*target.shape, 1)
    is_elsewhere = (target < vocab_start_index) | (target >= (vocab_end_index or shifted.shape[-1]))
    offset = torch.where(is_elsewhere, 0, target - vocab_start_index)
    predicted = shifted.gather(-1, offset.long()[..., None]).squeeze(-1) * ~is_elsewhere
    exponentials = shifted.exp()
    return predicted, exponentials.sum(-1), exponentials, offset.int(), is_elsewhere.int()


@fused
def _fused_cross_entropy_loss_with_max_sum(
    logits_max: Tensor,
    sum_exp_logits: Tensor,
    predicted_logits: Tensor,
    input: Tensor = None,
    weight: Tensor = None,
    vocab_parallel_logits: Tensor = None,
    *,
    label_smoothing: float = 0.0,
) -> tuple[Tensor, Tensor]:
    require(label_smoothing == 0, "with label smoothing")
    loss = sum_exp_logits.log() - predicted_logits
    if vocab_parallel_logits is None:
        return loss, None
    return loss, (vocab_parallel_logits - logits_max.reshape(-1, 1)).exp() / sum_exp_logits.reshape(-1, 1)


@mended_by(lambda log_probs, targets: _mend_classes(targets, log_probs.shape[-1]))
@fused
def _ctc_loss_v2(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Ints,
    target_lengths: Ints,
    *,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> tuple[Tensor, None]:
    """Each sample's loss: CANN leaves `reduction` and `zero_infinity` to the caller, and part of log_alpha unset."""
    used = (
        targets
        if targets.ndim == 1
        else targets[torch.arange(targets.shape[1]) < torch.tensor(target_lengths)[:, None]]
    )
    if ((used < 0) | (used >= log_probs.shape[-1])).any():  # PyTorch would read beyond its input
        raise InputError(
            f"ctc_loss_v2 takes targets from 0 to {log_probs.shape[-1] - 1}, one for each class of log_probs"
        )
    return _aten._ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, zero_infinity)[0], None


def _nearest(points: Tensor, others: Tensor) -> list[Tensor]:
    parts = [(x[..., None] - others[..., None, :]).square().sum(0).min(-1) for x in points.split(_POINTS_AT_ONCE, -1)]
    return [torch.cat(results, -1) for results in zip(*parts, strict=True)]


@fused
def _chamfer_distance(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, ...]:
    require(xyz1.ndim == 3 and len(xyz1) == len(xyz2) == 2, "unless its inputs have the shape (2, batch, points)")
    (dist1, idx1), (dist2, idx2) = _nearest(xyz1, xyz2), _nearest(xyz2, xyz1)
    return dist1, dist2, idx1.int(), idx2.int()


OPERATORS: dict[str, Function] = {
    "binary_cross_entropy": _binary_cross_entropy,
    "binary_cross_entropy_grad": _binary_cross_entropy_grad,
    "chamfer_distance": _chamfer_distance,
    "cross_entropy_loss": _cross_entropy_loss,
    "cross_entropy_loss_grad": _cross_entropy_loss_grad,
    "cross_entropy_sum_exp_and_index_logit": _cross_entropy_sum_exp_and_index_logit,
    "ctc_loss_v2": _ctc_loss_v2,
    "fused_cross_entropy_loss_with_max_sum": _fused_cross_entropy_loss_with_max_sum,
    "kl_div_loss_grad": _kl_div_loss_grad,
    "l1_loss_grad": _l1_loss_grad,
    "l2_loss": fused(lambda x: (x * x).sum() / 2),
    "lp_loss": _lp_loss,
    "mse_loss": _mse_loss,
    "mse_loss_grad": _mse_loss_grad,
    "nll_loss": _nll_loss,
    "nll_loss_grad": _nll_loss_grad,
    "smooth_l1_loss_grad_v2": _smooth_l1_loss_grad_v2,
    "smooth_l1_loss_v2": _smooth_l1_loss_v2,
    "softmax_cross_entropy_with_logits": _softmax_cross_entropy_with_logits,
    "sparse_softmax_cross_entropy_with_logits": _sparse_softmax_cross_entropy_with_logits,
}
