"""Gives the calls of aclnn and torch_npu that PyTorch lacks a reference: the catalogue's entry for their kernel."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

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
Attributes: TypeAlias = dict[str, Any]
Inputs: TypeAlias = Mapping[str, Tensor | None]


@dataclass(frozen=True)
class _Kernel:
    operator: str
    inputs: str = ""  # the kernel's names for the call's tensors, if the call has them in another order
    attributes: Callable[[Attributes, Inputs], Attributes] = lambda attributes, _: attributes  # from the call's
    output: str = ""  # the type of a torch_npu call's result by default, if that is not the kernel's


def _without_transposes(attributes: Attributes, _: Inputs) -> Attributes:
    """Huawei's tables have them, but the call does not. It sees a transpose in the strides of a view."""
    return {name: x for name, x in attributes.items() if key(name) not in ("transposex", "transposeweight")}


def _of_convolution(attributes: Attributes, inputs: Inputs) -> Attributes:
    """A call has numbers for the spatial axes alone, and may give one padding for both ends."""
    if inputs["bias"]:
        raise Unsupported("CANN's sources differ on whether a quantised convolution scales its bias; add a golden hook")
    own, axes = {key(name): x for name, x in attributes.items()}, len(x.shape) - 2 if (x := inputs["x"]) else 0
    if own.pop("transposed", False):
        raise Unsupported("a transposed quantised convolution has no reference")
    own.pop("outputpadding", None)

    def spatial(name: str, other: str, default: int) -> list[int]:
        values = cells.flattened(own.pop(name, None) or own.pop(other, None) or default)
        return values * axes if len(values) == 1 else values

    pads = spatial("padding", "pads", 0)
    own["pads"] = pads if len(pads) == 2 * axes else [n for n in pads for _ in range(2)]
    own["strides"] = [1, 1, *spatial("stride", "strides", 1)]
    own["dilations"] = [1, 1, *spatial("dilation", "dilations", 1)]
    return own | {"roundmode": own.get("roundmode") or None, "data_format": "NCHW" if axes == 2 else "NCDHW"}


_BY_TOKEN = "x1 x2 scale offset pertoken_scale bias"
_WEIGHT_QUANT = _Kernel("weight_quant_batch_matmul_v2", attributes=_without_transposes)
KERNELS = {
    "aclnnFusedCrossEntropyLossWithMaxSum": _Kernel("fused_cross_entropy_loss_with_max_sum"),
    "aclnnFusedMatmul": _Kernel("fused_mat_mul"),
    "aclnnQuantConvolution": _Kernel("quant_conv3d", "x filter bias scale offset", _of_convolution),
    "aclnnQuantMatmulV3": _Kernel("quant_batch_matmul_v3"),
    "aclnnQuantMatmulV4": _Kernel("quant_batch_matmul_v3", _BY_TOKEN),
    "aclnnQuantMatmulV5": _Kernel(
        "quant_batch_matmul_v4", "x1 x2 x1_scale x2_scale y_scale x1_offset x2_offset y_offset bias"
    ),
    "aclnnSwigluGroup": _Kernel("swiglu_group"),
    "aclnnSwigluGroupQuant": _Kernel("swiglu_group_quant"),
    "aclnnWeightQuantBatchMatmulNz": _WEIGHT_QUANT,
    "aclnnWeightQuantBatchMatmulV2": _WEIGHT_QUANT,
    "aclnnWeightQuantBatchMatmulV3": _WEIGHT_QUANT,
    "torch_npu.npu_fused_matmul": _Kernel("fused_mat_mul"),
    "torch_npu.npu_quant_conv2d": _Kernel("quant_conv3d", attributes=_of_convolution),
    "torch_npu.npu_quant_matmul": _Kernel("quant_batch_matmul_v3", _BY_TOKEN, output="int8"),
    "torch_npu.npu_weight_quant_batchmatmul": _WEIGHT_QUANT,
}


@dataclass(frozen=True)
class _AsKernel:
    entry: cann.Entry
    row: Row  # as the kernel's own table would have it
    sources: list[int | None]  # for each of the kernel's inputs, its position among the call's


def function_for(row: Row) -> Function | None:
    """The reference of this one row. It takes the row's inputs, and has its attributes already."""
    if row.operator not in KERNELS:
        return None
    kernel, takes_all = _as_kernel(row), Signature((), takes_more=True, takes_keywords=True)
    return Function(kernel.entry.name, partial(_call, kernel), (takes_all,))


def mend(row: Row, arrays: Sequence[Any], random: np.random.Generator) -> None:
    """Makes the random values of the row's arguments valid for its kernel, if it has one."""
    if row.operator not in KERNELS:
        return
    kernel = _as_kernel(row)
    inputs = _arguments(kernel, row.inputs(arrays))
    kernel.entry.mend(kernel.row, inputs, random)
    if any(p.name == "group_index" and x is not None for p, x in zip(kernel.entry.inputs, inputs, strict=True)):
        for out in (arrays[n] for n in row.outs if arrays[n] is not None):
            out[...] = np.zeros((), out.dtype)  # rows beyond the groups are not written, and the reference has zeros


def _as_kernel(row: Row) -> _AsKernel:
    kernel = KERNELS[row.operator]
    entry, inputs = cann.find(kernel.operator), row.inputs(cells.grouped(row.tensors, row.layout))
    own = [parameter.name for parameter in entry.inputs]
    order = kernel.inputs.split() or own
    if len(inputs) > len(order) or any(length is not None for length in row.layout):
        raise InputError(f"the inputs of {row.operator} are {', '.join(order)}; set output_tensor_indexes for the rest")
    positions = dict(zip(order, range(len(inputs)), strict=False))
    sources = [positions.get(name) for name in own]
    tensors = [None if n is None else _stored(inputs[n]) for n in sources]
    named = dict(zip(own, tensors, strict=True))
    attributes = {name: x for name, x in row.attributes.items() if key(name) not in SETTINGS}
    if row.kind == "aclnn":
        outputs = [Output(x.shape, x.dtype) if (x := row.tensors[n]) else Output(None, None) for n in row.outs]
    else:
        outputs = [_torch_output(kernel, attributes, named)]
    attributes = kernel.attributes(attributes, named)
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


def _torch_output(kernel: _Kernel, attributes: Attributes, inputs: Inputs) -> Output:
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
