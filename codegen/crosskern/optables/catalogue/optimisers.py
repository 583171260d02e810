"""One step of an optimiser. The outputs are the new values of what CANN updates in place."""

from functools import wraps
from typing import Any

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import Function, Tensor, fused
from crosskern.optables.tensors import torch


def _scalars(*coefficients: Tensor) -> list[Tensor]:
    """A row may give a coefficient any rank, which must not become the result's."""
    if shapes := [list(x.shape) for x in coefficients if x.numel() != 1]:
        raise InputError(f"a coefficient of this optimiser is one number, and not of shape {shapes[0]}")
    return [x.reshape(()) for x in coefficients]


def _only_var(step: Function) -> Function:
    """For an operator that has no outputs for the rest of its state."""

    @wraps(step)
    def run(*inputs: Any, **attributes: Any) -> Tensor:
        return step(*inputs, **attributes)[0]

    return run


def _gradient_descent(var: Tensor, alpha: Tensor, delta: Tensor, *, use_locking: bool = False) -> Tensor:
    return var - _scalars(alpha)[0] * delta


def _momentum(
    var: Tensor,
    accum: Tensor,
    lr: Tensor,
    grad: Tensor,
    momentum: Tensor,
    *,
    use_nesterov: bool = False,
    use_locking: bool = False,
) -> tuple[Tensor, Tensor]:
    lr, momentum = _scalars(lr, momentum)
    accum = accum * momentum + grad
    return var - lr * (grad + accum * momentum if use_nesterov else accum), accum


def _keras_momentum(
    var: Tensor,
    accum: Tensor,
    lr: Tensor,
    grad: Tensor,
    momentum: Tensor,
    *,
    use_nesterov: bool = False,
    use_locking: bool = False,
) -> tuple[Tensor, Tensor]:
    lr, momentum = _scalars(lr, momentum)
    accum = accum * momentum - lr * grad
    return var + (accum * momentum - lr * grad if use_nesterov else accum), accum


def _adagrad(
    var: Tensor, accum: Tensor, lr: Tensor, grad: Tensor, *, update_slots: bool = True, use_locking: bool = False
) -> tuple[Tensor, Tensor]:
    accum = accum + grad * grad if update_slots else accum
    return var - _scalars(lr)[0] * grad / accum.sqrt(), accum


def _ftrl(
    var: Tensor,
    accum: Tensor,
    linear: Tensor,
    grad: Tensor,
    lr: Tensor,
    l1: Tensor,
    l2: Tensor,
    lr_power: Tensor,
    *,
    use_locking: bool = False,
) -> Tensor:
    lr, l1, l2, lr_power = _scalars(lr, l1, l2, lr_power)
    before, after = accum**-lr_power, (accum + grad * grad) ** -lr_power
    linear = linear + grad - (after - before) / lr * var
    return torch.where(linear.abs() > l1, (linear.sign() * l1 - linear) / (after / lr + 2 * l2), 0)


def _moments(m: Tensor, v: Tensor, grad: Tensor, beta1: Tensor | float, beta2: Tensor | float) -> tuple[Tensor, Tensor]:
    return beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad * grad


def _adam(
    var: Tensor,
    m: Tensor,
    v: Tensor,
    beta1_power: Tensor,
    beta2_power: Tensor,
    lr: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    *,
    use_locking: bool = False,
    use_nesterov: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    power1, power2, lr, beta1, beta2, epsilon = _scalars(beta1_power, beta2_power, lr, beta1, beta2, epsilon)
    m, v = _moments(m, v, grad, beta1, beta2)
    direction = beta1 * m + (1 - beta1) * grad if use_nesterov else m
    return var - lr * (1 - power2).sqrt() / (1 - power1) * direction / (v.sqrt() + epsilon), m, v


def _adam_w(
    var: Tensor,
    m: Tensor,
    v: Tensor,
    beta1_power: Tensor,
    beta2_power: Tensor,
    lr: Tensor,
    weight_decay: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    max_grad_norm: Tensor = None,
    *,
    amsgrad: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The powers are those of the step before, where `apply_adam` takes this step's."""
    lr, decay, beta1, beta2, epsilon = _scalars(lr, weight_decay, beta1, beta2, epsilon)
    power1, power2 = _scalars(beta1_power, beta2_power)
    m, v = _moments(m, v, -grad if maximize else grad, beta1, beta2)
    largest = torch.maximum(max_grad_norm, v) if amsgrad and max_grad_norm is not None else v
    divisor = (largest / (1 - power2 * beta2)).sqrt() + epsilon
    return var * (1 - lr * decay) - lr / (1 - power1 * beta1) * m / divisor, m, v


def _adam_w_v2(
    var: Tensor,
    m: Tensor,
    v: Tensor,
    grad: Tensor,
    step: Tensor,
    max_grad_norm: Tensor = None,
    *,
    lr: float = 0.1,
    beta1: float = 0.1,
    beta2: float = 0.1,
    weight_decay: float = 0.1,
    eps: float = 1e-8,
    amsgrad: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, ...]:
    """`step` counts the steps before this one."""
    step = _scalars(step)[0].to(var.dtype) + 1
    m, v = _moments(m, v, -grad if maximize else grad, beta1, beta2)
    largest = v
    if amsgrad and max_grad_norm is not None:
        largest = max_grad_norm = torch.maximum(max_grad_norm, v)
    divisor = largest.sqrt() / (1 - beta2**step).sqrt() + eps
    return var * (1 - lr * weight_decay) - lr / (1 - beta1**step) * m / divisor, m, v, max_grad_norm


def _adam_one_with_decay(
    input0: Tensor,
    input1: Tensor,
    input2: Tensor,
    input3: Tensor,
    input4: Tensor,
    mul0_x: Tensor,
    mul1_x: Tensor,
    mul2_x: Tensor,
    mul3_x: Tensor,
    mul4_x: Tensor,
    add2_y: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """A fused subgraph, whose inputs are named after its nodes. All of them broadcast."""
    grad, v, m, var, lr = input0, input1, input2, input3, input4
    v, m = grad * grad * mul3_x + v * mul2_x, m * mul0_x + grad * mul1_x
    update = m / (v.sqrt() + add2_y)
    return v, m, var - (update if mul4_x is None else update + var * mul4_x) * lr


def _adam_one(
    input0: Tensor,
    input1: Tensor,
    input2: Tensor,
    input3: Tensor,
    input4: Tensor,
    mul0_x: Tensor,
    mul1_x: Tensor,
    mul2_x: Tensor,
    mul3_x: Tensor,
    add2_y: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    return _adam_one_with_decay(input0, input1, input2, input3, input4, mul0_x, mul1_x, mul2_x, mul3_x, None, add2_y)


OPERATORS: dict[str, Function] = {
    "adam_apply_one": fused(_adam_one),
    "adam_apply_one_with_decay": fused(_adam_one_with_decay),
    "adam_apply_one_with_decay_assign": fused(_adam_one_with_decay),
    "apply_adagrad_d": fused(_adagrad),
    "apply_adam": fused(_only_var(_adam)),
    "apply_adam_d": fused(_adam),
    "apply_adam_w": fused(_adam_w),
    "apply_adam_w_v2": fused(_adam_w_v2),
    "apply_ftrl": fused(_ftrl),
    "apply_gradient_descent": fused(_gradient_descent),
    "apply_keras_momentum": fused(_keras_momentum),
    "apply_momentum": fused(_momentum),
    "inplace_apply_keras_momentum": fused(_keras_momentum),
}
