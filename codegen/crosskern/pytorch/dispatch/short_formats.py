"""Which calls may round the factors of their products: under TF32 or HF32, and in attention of 16 bits."""

from typing import Any

import torch

from crosskern.pytorch.dispatch import attention
from crosskern.pytorch.dispatch.operators import Arguments, name_of
from crosskern.pytorch.dispatch.records import ShortFormat
from crosskern.pytorch.dispatch.tensors import dtype_name, tensors

_SUMS = ("addmm", "addbmm", "baddbmm", "addmv", "_addmm_activation")  # their `self` is added, and not multiplied
# By the switch that affects them. Composite operators are seen whole in inference mode, or where a device has them.
_OPERATORS = {
    "matmul": {
        *(*_SUMS, "mm", "bmm", "mv", "matmul", "matmul_backward", "linear", "linear_backward", "linalg_matmul"),
        *("einsum", "tensordot", "inner", "bilinear", "_trilinear", "linalg_multi_dot", "cdist", "_euclidean_dist"),
        *("scaled_dot_product_attention", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"),
    },
    "conv": {
        *("convolution", "_convolution", "convolution_backward", "conv1d", "conv2d", "conv3d"),
        *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    },
    "rnn": {"lstm", "gru", "rnn_tanh", "rnn_relu"},
}
_NEVER_FACTORS = ("bias", "mask", "norm_weight")  # parts of arguments' names
_USE_HF32 = 3  # of torch_npu's CubeMathType


def short_format(op: Any, arguments: Arguments, device: Any) -> ShortFormat | None:
    """The reduced precision that the device's current switches allow for this call, if any."""
    name = name_of(op).removesuffix("_")
    if attention.has_formula(op) and (dtype := arguments["query"].dtype) in (torch.float16, torch.bfloat16):
        # The kernels round the weights and their gradient. That costs as much as rounding what those multiply.
        factors = frozenset({"value", *attention.GRADIENTS})
        return ShortFormat(f"{dtype_name(dtype)} attention", torch.finfo(dtype).eps / 2, factors)
    unit = next((unit for unit, names in _OPERATORS.items() if name in names), None)
    types = {x.dtype for x in tensors(arguments).values() if x.is_floating_point() or x.is_complex()}
    if not (unit and types and types <= {torch.float32, torch.complex64}):
        return None
    addends = {"out", "self"} if name in _SUMS else {"out"}
    factors = frozenset(x for x in arguments.keys() - addends if not any(part in x for part in _NEVER_FACTORS))
    if device.type == "cuda" and _has_tf32(unit, device):
        return ShortFormat("TF32", 2.0**-11, factors, fraction_bits=(10,))
    if device.type == "npu" and _has_hf32(unit):
        return ShortFormat("HF32", 2.0**-11, factors, fraction_bits=(10, 11))
    return None


def _has_tf32(unit: str, device: Any) -> bool:
    """`fp32_precision` also shows what `allow_tf32` and `set_float32_matmul_precision` have set."""
    if unit != "matmul" and not torch.backends.cudnn.enabled:
        unit = "matmul"  # PyTorch's own kernels are then made of matrix products
    switch = torch.backends.cuda.matmul if unit == "matmul" else getattr(torch.backends.cudnn, unit)
    return bool(switch.fp32_precision == "tf32" and torch.cuda.get_device_capability(device) >= (8, 0))


def _has_hf32(unit: str) -> bool:
    switch = getattr(torch.npu, "conv" if unit == "conv" else "matmul", None)  # another back end may lack it
    return bool(getattr(switch, "allow_hf32", False) or getattr(switch, "cube_math_type", None) == _USE_HF32)
