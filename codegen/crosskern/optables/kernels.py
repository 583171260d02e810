"""Gives the calls of aclnn and torch_npu that PyTorch lacks a reference: the catalogue's entry for their kernel."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from crosskern.errors import InputError
from crosskern.optables import cann, catalogue, cells
from crosskern.optables.aclnn import SETTINGS, snake_case
from crosskern.optables.binding import Parameter, Signature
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


def _renamed(**names: str) -> Callable[[Attributes, Inputs], Attributes]:
    return lambda attributes, _: {names.get(key(name), name): x for name, x in attributes.items()}


def _of_quant_scatter(attributes: Attributes, _: Inputs) -> Attributes:
    own = {key(name): x for name, x in attributes.items()}
    reduction = own.pop("reduction", 1)
    return own | {"reduce": "update" if reduction == 1 else reduction}


_QUANT_SCATTER = _Kernel("quant_update_scatter", attributes=_of_quant_scatter)
_BY_TOKEN = "x1 x2 scale offset pertoken_scale bias"
_WEIGHT_QUANT = _Kernel("weight_quant_batch_matmul_v2", attributes=_without_transposes)
KERNELS = {
    "aclnnBucketize": _Kernel("bucketize_v2"),
    "aclnnFusedCrossEntropyLossWithMaxSum": _Kernel("fused_cross_entropy_loss_with_max_sum"),
    "aclnnFusedMatmul": _Kernel("fused_mat_mul"),
    "aclnnGatherNd": _Kernel("gather_nd"),
    "aclnnGatherV2": _Kernel("gather_v2"),
    "aclnnInplaceQuantScatter": _QUANT_SCATTER,
    "aclnnInplaceQuantScatterV2": _QUANT_SCATTER,
    "aclnnInplaceScatterUpdate": _Kernel("scatter"),
    "aclnnMaxV2": _Kernel("reduce_max", attributes=_renamed(noopwithemptydims="noop_with_empty_axes")),
    "aclnnQuantConvolution": _Kernel("quant_conv3d", "x filter bias scale offset", _of_convolution),
    "aclnnQuantMatmulV3": _Kernel("quant_batch_matmul_v3"),
    "aclnnQuantMatmulV4": _Kernel("quant_batch_matmul_v3", _BY_TOKEN),
    "aclnnQuantMatmulV5": _Kernel(
        "quant_batch_matmul_v4", "x1 x2 x1_scale x2_scale y_scale x1_offset x2_offset y_offset bias"
    ),
    "aclnnSwigluGroup": _Kernel("swiglu_group"),
    "aclnnSwigluGroupQuant": _Kernel("swiglu_group_quant"),
    "aclnnUniqueConsecutive": _Kernel("unique_consecutive", attributes=_renamed(returninverse="return_idx")),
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
    scalars: list[str]  # the kernel's inputs that the call's scalars give


def function_for(row: Row) -> Function | None:
    """The reference of this one row. It takes the row's inputs, and has its attributes already."""
    if not (kernel := _as_kernel(row)):
        return None
    tensors = sorted((n, p.name) for n, p in zip(kernel.sources, kernel.entry.inputs, strict=True) if n is not None)
    parameters = [Parameter(name, True, False, True) for _, name in tensors]
    parameters += [Parameter(name, False, True, True, is_keyword=True) for name in kernel.scalars]
    signature = Signature(parameters, takes_keywords=True)
    return Function(kernel.entry.name, partial(_call, kernel), (signature,), reads_values=True)


def mend(row: Row, arrays: Sequence[Any], random: np.random.Generator) -> None:
    """Makes the random values of the row's arguments valid for its kernel, if it has one."""
    if not (kernel := _as_kernel(row)):
        return
    inputs = _arguments(kernel, row.inputs(arrays))
    kernel.entry.mend(kernel.row, inputs, random)
    if any(p.name == "group_index" and x is not None for p, x in zip(kernel.entry.inputs, inputs, strict=True)):
        for out in (arrays[n] for n in row.outs if arrays[n] is not None):
            out[...] = np.zeros((), out.dtype)  # rows beyond the groups are not written, and the reference has zeros


def _kernel_of(call: str) -> _Kernel | None:
    """A call on lists has its kernel's name. Its second version takes a scalar in place of a tensor of one value."""
    if match := re.fullmatch(r"aclnn(Foreach\w+?)(V2)?", call):
        return _Kernel(name) if (name := snake_case(match[1])) in catalogue.operators() else None
    return KERNELS.get(call)


def _as_kernel(row: Row) -> _AsKernel | None:
    if not (kernel := _kernel_of(row.operator)):
        return None
    entry, arguments = cann.find(kernel.operator), cells.grouped(row.tensors, row.layout)
    own, inputs = [parameter.name for parameter in entry.inputs], row.inputs(arguments)
    order = kernel.inputs.split() or own
    if len(inputs) > len(order):
        raise InputError(f"the inputs of {row.operator} are {', '.join(order)}; set output_tensor_indexes for the rest")
    positions = dict(zip(order, range(len(inputs)), strict=False))
    sources = [positions.get(name) for name in own]
    scalars = [name for name in entry.number_inputs if name not in positions][: len(row.scalar_layout)]
    if len(scalars) < len(row.scalar_layout):
        raise InputError(f"with these tensors, {row.operator} takes {len(scalars)} scalar(s); check scalar_dtypes")
    tensors = [None if n is None else _stored(inputs[n]) for n in sources]
    named = dict(zip(own, tensors, strict=True))
    attributes = {name: x for name, x in row.attributes.items() if key(name) not in (*SETTINGS, *map(key, scalars))}
    if row.kind == "aclnn":
        written = cells.flattened([arguments[n] for n in row.outs or row.changed])
        outputs = [Output(x.shape, x.dtype) if x else Output(None, None) for x in written]
    else:
        outputs = [_torch_output(kernel, attributes, named)]
    attributes = kernel.attributes(attributes, named)
    layout = tuple(len(x) if isinstance(x, list) else None for x in tensors)
    parts: dict[str, Any] = {"tensors": tuple(cells.flattened(tensors)), "layout": layout, "outputs": tuple(outputs)}
    own_row = Row(row.name, kernel.operator, "cann", row.fields, attributes=attributes, **parts)
    return _AsKernel(entry, own_row, sources, scalars)


def _stored(x: Any) -> Any:
    """A call describes a tensor in a blocked format by its logical shape, and a kernel by that of its storage."""
    if isinstance(x, list):
        return list(map(_stored, x))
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
    values = cells.flattened([None if n is None else inputs[n] for n in kernel.sources])
    stored = [x and value.reshape(x.shape) for value, x in zip(values, kernel.row.tensors, strict=True)]
    return cells.grouped(stored, kernel.row.layout)


def _call(kernel: _AsKernel, /, *inputs: Any, on_host: Sequence[Any], **keywords: Any) -> list[Any]:
    arguments, widens = _arguments(kernel, inputs), torch.get_default_dtype() == torch.float64
    row = replace(kernel.row, attributes={**kernel.row.attributes, **{name: keywords[name] for name in kernel.scalars}})
    return kernel.entry.call(row, arguments, _arguments(kernel, on_host), cells.flattened(inputs)[0].device, widens)
