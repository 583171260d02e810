"""Gives the calls of aclnn and torch_npu that PyTorch lacks a reference: the catalogue's entry for their kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from crosskern.errors import InputError
from crosskern.optables import cann, cells
from crosskern.optables.aclnn import SETTINGS
from crosskern.optables.binding import Signature
from crosskern.optables.catalogue.entries import dtype_of
from crosskern.optables.functions import Function
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.rows import BLOCKED, Output, Row, Tensor
from crosskern.optables.sheet import key
from crosskern.optables.tensors import torch

_TORCH_TYPES = {0: "uint8", 1: "int8", 3: "int32", 4: "int64", 5: "float16", 6: "float32", 15: "bfloat16"}
_TORCH_TYPES |= {23: "float8_e5m2", 24: "float8_e4m3fn"}
_FIRST_OWN_TYPE = 256  # torch_npu adds this to CANN's code of a type


@dataclass(frozen=True)
class _Kernel:
    operator: str
    inputs: str = ""  # the kernel's names for the call's tensors, if the call has them in another order
    ignored: tuple[str, ...] = ()  # attributes that tables have, and the call does not
    output: str = ""  # the type of a torch_npu call's result by default, if that is not the kernel's


_TRANSPOSES = ("transposex", "transposeweight")  # a call sees them in the strides of its views
_KERNELS = {
    "aclnnFusedCrossEntropyLossWithMaxSum": _Kernel("fused_cross_entropy_loss_with_max_sum"),
    "aclnnFusedMatmul": _Kernel("fused_mat_mul"),
    "aclnnQuantMatmulV3": _Kernel("quant_batch_matmul_v3"),
    "aclnnQuantMatmulV4": _Kernel("quant_batch_matmul_v3", "x1 x2 scale offset pertoken_scale bias"),
    "aclnnQuantMatmulV5": _Kernel(
        "quant_batch_matmul_v4", "x1 x2 x1_scale x2_scale y_scale x1_offset x2_offset y_offset bias"
    ),
    "aclnnSwigluGroup": _Kernel("swiglu_group"),
    "aclnnSwigluGroupQuant": _Kernel("swiglu_group_quant"),
    **{
        f"aclnnWeightQuantBatchMatmul{end}": _Kernel("weight_quant_batch_matmul_v2", ignored=_TRANSPOSES)
        for end in ("V2", "V3", "Nz")
    },
    "torch_npu.npu_fused_matmul": _Kernel("fused_mat_mul"),
    "torch_npu.npu_quant_matmul": _Kernel(
        "quant_batch_matmul_v3", "x1 x2 scale offset pertoken_scale bias", output="int8"
    ),
    "torch_npu.npu_weight_quant_batchmatmul": _Kernel("weight_quant_batch_matmul_v2"),
}


@dataclass(frozen=True)
class _AsKernel:
    entry: cann.Entry
    row: Row  # as the kernel's own table would have it
    sources: list[int | None]  # for each of the kernel's inputs, its position among the call's


def names() -> list[str]:
    return list(_KERNELS)


def function_for(row: Row) -> Function | None:
    """The reference of this one row. It takes the row's inputs, and has its attributes already."""
    if row.operator not in _KERNELS:
        return None
    kernel, takes_all = _as_kernel(row), Signature((), takes_more=True, takes_keywords=True)
    return Function(kernel.entry.name, partial(_call, kernel), (takes_all,))


def _as_kernel(row: Row) -> _AsKernel:
    kernel = _KERNELS[row.operator]
    entry, inputs = cann.find(kernel.operator), row.inputs(cells.grouped(row.tensors, row.layout))
    own = [parameter.name for parameter in entry.inputs]
    order = kernel.inputs.split() or own
    if len(inputs) > len(order) or any(length is not None for length in row.layout):
        raise InputError(f"the inputs of {row.operator} are {', '.join(order)}; set output_tensor_indexes for the rest")
    positions = dict(zip(order, range(len(inputs)), strict=False))
    sources = [positions.get(name) for name in own]
    tensors = [None if n is None else _stored(inputs[n]) for n in sources]
    attributes = {name: x for name, x in row.attributes.items() if key(name) not in (*SETTINGS, *kernel.ignored)}
    if row.kind == "aclnn":
        outputs = [Output(x.shape, x.dtype) if (x := row.tensors[n]) else Output(None, None) for n in row.outs]
    else:
        outputs = [_torch_output(kernel, attributes, dict(zip(own, tensors, strict=True)))]
    parts: dict[str, Any] = {"tensors": tuple(tensors), "layout": (None,) * len(own), "outputs": tuple(outputs)}
    return _AsKernel(entry, Row(row.name, kernel.operator, "cann", row.fields, attributes=attributes, **parts), sources)


def _stored(x: Tensor | None) -> Tensor | None:
    """A call describes a tensor in a blocked format by its logical shape, and a kernel by that of its storage."""
    if not x or x.format not in BLOCKED:
        return x
    is_dense = x.strides in (None, tuple(math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))))
    if math.prod(x.shape) != math.prod(x.storage) or x.offset or not is_dense:
        raise Unsupported(f"a tensor in {x.format} has a reference only if its view is dense and fills its storage")
    return replace(x, shape=x.storage, strides=None)


def _torch_output(kernel: _Kernel, attributes: dict[str, Any], inputs: dict[str, Tensor | None]) -> Output:
    """Takes torch_npu's attributes for types out. Those of inputs would give a tensor's bytes another meaning."""
    for name, x in inputs.items():
        if (code := attributes.pop(f"{name}_dtype", None)) is not None and x and _torch_type(code) != x.dtype.name:
            raise Unsupported(f"there is no reference for a {name}_dtype other than that tensor's own type")
    code = attributes.pop("output_dtype", None)
    name = kernel.output if code is None else _torch_type(code)
    return Output(None, cells.dtype(name) if name else None)


def _torch_type(code: int | str) -> str:
    if isinstance(code, int) and code < _FIRST_OWN_TYPE:
        code = _TORCH_TYPES.get(code, str(code))
    return str(dtype_of(code - _FIRST_OWN_TYPE if isinstance(code, int) else code)).removeprefix("torch.")


def _arguments(kernel: _AsKernel, inputs: Sequence[Any]) -> list[Any]:
    pairs = zip(kernel.sources, kernel.row.tensors, strict=True)
    return [None if n is None or x is None else inputs[n].reshape(x.shape) for n, x in pairs]


def _call(kernel: _AsKernel, /, *inputs: Any, **_: Any) -> list[Any]:
    arguments, widens = _arguments(kernel, inputs), torch.get_default_dtype() == torch.float64
    return kernel.entry.call(kernel.row, arguments, arguments, inputs[0].device, widens)
