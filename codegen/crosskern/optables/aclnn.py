"""Maps CANN's aclnn calls, and their attributes, to PyTorch functions."""

import re
from contextlib import suppress
from functools import cache
from typing import Any

from crosskern.optables.binding import signature_of
from crosskern.optables.functions import Function, find
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.rows import Row
from crosskern.optables.sheet import key
from crosskern.optables.tensors import torch

# Most calls have the name of their function, with a suffix for the overload. These do not.
_RENAMED = {
    **{f"{name}s": name.lower() for name in ("Add", "Sub", "Mul", "Div", "Rsub")},
    "DivMod": "div",
    "DivMods": "div",
    "FloorDivides": "floor_divide",
    "Lerps": "lerp",
    "SWhere": "where",
    "BatchMatMul": "bmm",
    "MatMul": "matmul",
    "ReduceSum": "sum",
    "ReduceNansum": "nansum",
    "ProdDim": "prod",
    "MaxDim": "max",
    "MinDim": "min",
    "MaxV2": "amax",
    "ArgMax": "argmax",
    "ArgMin": "argmin",
    "IsClose": "isclose",
    "IsFinite": "isfinite",
    "IsInf": "isinf",
    "IsPosInf": "isposinf",
    "IsNegInf": "isneginf",
    "LogSumExp": "logsumexp",
    "LogAddExp": "logaddexp",
    "XLogYTensor": "xlogy",
    "SplitWithSize": "split_with_sizes",
    "LayerNorm": "native_layer_norm",
    "SoftmaxBackward": "_softmax_backward_data",
    "Cast": "clone",
    "LogSoftmaxBackward": "_log_softmax_backward_data",
}
# These share a name with a function that computes something else.
_DIFFERENT_IN_PYTORCH = {"GatherV2", "GatherV3", "NonzeroV2", "RmsNorm", "GroupNorm", "BatchNorm", "InstanceNorm"}
_ATTRIBUTES = {"splitsections": "split_size_or_sections", "splitsize": "split_sizes"}
_ATTRIBUTES |= {"clipvaluemin": "min", "clipvaluemax": "max", "betaoptional": "beta"}
_SETTINGS = {"cubemathtype", "deterministic"}  # they choose a kernel, and not a result
_TANH_GELU = ("aclnnGelu", "aclnnGeluBackward")  # PyTorch's default is the exact one
_ROUNDING = {0: None, 1: "trunc", 2: "floor"}
SIZED_BY_DATA = ("aclnnMaskedSelect", "aclnnNonzero")  # their output tensors only make room


def _convolution(
    x: Any,
    weight: Any,
    bias: Any,
    *,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Any:
    """Accepts aclnn's lists, which may be longer than the spatial rank or give the padding of both ends."""
    axes = weight.dim() - 2
    if len(padding) == 2 * axes:
        if padding[::2] != padding[1::2]:
            raise Unsupported("torch.convolution cannot pad the two ends of an axis differently; add a golden hook")
        padding = padding[::2]
    lists = stride[-axes:], padding, dilation[-axes:]
    return torch.convolution(x, weight, bias, *lists, transposed, output_padding[-axes:], groups)


def _swish(x: Any, beta: float | None = None) -> Any:
    """PyTorch's silu has no beta, and would take that scalar for its `inplace`."""
    return torch.nn.functional.silu(x) if beta is None else x * torch.sigmoid(beta * x)


@cache
def corresponding(api: str) -> Function | None:
    name = api.removeprefix("aclnn").removeprefix("Inplace")
    if name == "Convolution":
        return Function("torch.convolution", _convolution, (signature_of(_convolution),))
    if api == "aclnnSwish":
        return Function("x * torch.sigmoid(beta * x)", _swish, (signature_of(_swish),))
    if name in _DIFFERENT_IN_PYTORCH:
        return None
    stem = re.sub(r"(Tensor|Scalar|Value|V\d)+$", "", name)
    word = _RENAMED.get(name) or re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", stem).lower()
    places = ("torch.Tensor.{}_",) if api.startswith("aclnnInplace") else ("torch.{}", "torch.nn.functional.{}")
    for place in (*places, "torch.ops.aten.{}_" if "Inplace" in api else "torch.ops.aten.{}"):
        with suppress(Unsupported):
            return find(place.format(word))
    return None


def keywords(row: Row) -> dict[str, Any]:
    """Translates a row's attributes for PyTorch. `dtype` may be a CANN code, so the output tensor's is used."""
    kept = {name: value for name, value in row.attributes.items() if key(name) not in (*_SETTINGS, "dtype")}
    outs = [row.tensors[n] for n in row.positions(row.outs)]
    if "dtype" in row.attributes and row.operator != "aclnnCast" and outs and outs[0]:
        kept["dtype"] = outs[0].dtype.name
    if row.operator in _TANH_GELU:
        kept.setdefault("approximate", "tanh")
    if "DivMod" in row.operator and "mode" in kept:
        kept["rounding_mode"] = _ROUNDING.get(mode := kept.pop("mode"), mode)
    return {_ATTRIBUTES.get(key(name), name): value for name, value in kept.items()}
