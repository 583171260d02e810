"""Matrix products of floats, dense and sparse."""

from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.optables.catalogue.entries import Declared, Function, Ints, Tensor, fused, mended_by, require
from crosskern.optables.catalogue.scales import real, require_absent, require_unblocked, rounded_to
from crosskern.optables.tensors import torch

_ACTIVATIONS: dict[str, Function] = {
    "": lambda y: y,
    "16cast32": lambda y: y,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "gelu_erf": torch.nn.functional.gelu,
    "gelu_tanh": lambda y: torch.nn.functional.gelu(y, approximate="tanh"),
}
_WITH_THIRD: dict[str, Function] = {"add": torch.add, "mul": torch.mul}


def operands(x1: Tensor, x2: Tensor, transposes: tuple[bool, bool], declared: Declared) -> tuple[Tensor, Tensor]:
    """As (..., m, k) and (..., k, n). The second may be stored in FRACTAL_NZ, padded to whole tiles."""
    is_tiled = declared.formats[1] == "FRACTAL_NZ"
    require_unblocked(x for n, x in enumerate([*declared.formats, *declared.output_formats]) if n != 1 or not is_tiled)
    if is_tiled:  # (..., tile columns, tile rows, rows of a tile, columns of a tile)
        x2 = x2.movedim(-4, -2).flatten(-2).flatten(-3, -2)
    x1, x2 = x1.mT if transposes[0] else x1, x2.mT if transposes[1] else x2
    return x1, x2[..., : x1.shape[-1], : (declared.shape() or x2.shape)[-1]] if is_tiled else x2


def _product(x1: Tensor, x2: Tensor, bias: Tensor | None, dtype: Any) -> Tensor:
    """One of PyTorch's calls where there is one, and else in float32, so that the result is rounded once."""
    if x1.dtype == x2.dtype == dtype:
        if bias is None:
            return torch.matmul(x1, x2)
        if bias.dtype == dtype and x1.ndim == x2.ndim == 2:
            return torch.addmm(bias, x1, x2)
    widened = real if x1.is_floating_point() else torch.Tensor.int
    y = widened(x1) @ widened(x2)
    return (y if bias is None else y + widened(bias)).to(dtype)


# HF32, which enable_hf32 and opImplMode ask for, lets a device drop bits, and chips differ in how many. So the
# reference keeps them all, and the row's tolerance has to allow for the loss. enable_pad only chooses a kernel.
def _mat_mul(
    x1: Tensor,
    x2: Tensor,
    bias: Tensor | None = None,
    offset_w: Tensor | None = None,
    *,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    offset_x: int = 0,
    opImplMode: int = 1,
    enable_hf32: bool = False,
    enable_pad: int = 0,
    declared: Declared,
) -> Tensor:
    require_absent(offset_w=offset_w)
    require(not offset_x, "with an offset_x")
    return _product(*operands(x1, x2, (transpose_x1, transpose_x2), declared), bias, declared.dtype(0, x1.dtype))


def _batch_mat_mul(
    x1: Tensor,
    x2: Tensor,
    bias: Tensor | None = None,
    offset_w: Tensor | None = None,
    *,
    adj_x1: bool = False,
    adj_x2: bool = False,
    offset_x: int = 0,
    opImplMode: int = 1,
    enable_hf32: bool = False,
    enable_pad: int = 0,
    declared: Declared,
) -> Tensor:
    return _mat_mul(
        x1, x2, bias, offset_w, transpose_x1=adj_x1, transpose_x2=adj_x2, offset_x=offset_x, declared=declared
    )


def _fused_mat_mul(
    x1: Tensor,
    x2: Tensor,
    bias: Tensor | None = None,
    x3: Tensor | None = None,
    *,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    enable_hf32: bool = False,
    fused_op_type: str = "",
    opImplMode: int = 1,
    declared: Declared,
) -> Tensor:
    require(fused_op_type in _ACTIVATIONS | _WITH_THIRD, f"with the fused_op_type {fused_op_type!r}")
    if (x3 is not None) != (fused_op_type in _WITH_THIRD):
        raise InputError("fused_mat_mul takes x3 if its fused_op_type is 'add' or 'mul', and only then")
    dtype = declared.dtype(0, torch.float32 if fused_op_type == "16cast32" else declared.dtypes[0])
    x1, x2 = operands(real(x1), real(x2), (transpose_x1, transpose_x2), declared)
    require(bias is None or x1.shape[-1], "with a bias on a sum of no terms")  # CANN's reference drops it
    y = _product(x1, x2, bias, x1.dtype)
    if x3 is None:
        return _ACTIVATIONS[fused_op_type](y).to(dtype)
    return _WITH_THIRD[fused_op_type](rounded_to(y, dtype), real(x3)).to(dtype)


def _indices_inside(x1_indices: Array, x1_shape: Array) -> None:
    """One range cannot bound both the rows and the columns."""
    x1_indices %= np.maximum(x1_shape, 1)


@mended_by(_indices_inside)
@fused
def _sparse_tensor_dense_mat_mul(
    x1_indices: Tensor,
    x1_values: Tensor,
    x1_shape: Ints,
    x2: Tensor,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Tensor:
    (rows, inner), at = x1_shape[::-1] if adjoint_a else x1_shape, x1_indices.long().unbind(1)
    x2, values = x2.mH if adjoint_b else x2, x1_values.conj() if adjoint_a else x1_values
    if inner != x2.shape[0]:
        raise InputError(f"x1_shape {x1_shape} does not fit the shape of x2; give it as an attribute")
    row, column = at[::-1] if adjoint_a else at
    return x2.new_zeros(rows, x2.shape[1]).index_add(0, row, values[:, None] * x2.index_select(0, column))


OPERATORS: dict[str, Function] = {
    "batch_mat_mul_v3": _batch_mat_mul,
    "fused_mat_mul": _fused_mat_mul,
    "mat_mul": _mat_mul,
    "mat_mul_v3": _mat_mul,
    "sparse_tensor_dense_mat_mul": _sparse_tensor_dense_mat_mul,
}
