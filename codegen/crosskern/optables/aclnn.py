"""Maps CANN's aclnn calls, and their attributes, to PyTorch functions."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from crosskern.optables.binding import signature_of
from crosskern.optables.functions import Function, find
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.rows import PLAIN, Row
from crosskern.optables.sheet import key
from crosskern.optables.tensors import torch

# Most calls have the name of their function, with a suffix for the overload. These do not.
_RENAMED = {
    **{f"{name}s": name.lower() for name in ("Add", "Sub", "Mul", "Div", "Rsub")},
    **{f"RepeatInterleave{form}": "repeat_interleave" for form in ("Int", "IntWithDim", "WithDim")},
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
_DIFFERENT_IN_PYTORCH = {"GatherV2", "GatherV3", "RmsNorm", "GroupNorm", "BatchNorm", "InstanceNorm"}
_DIFFERENT_IN_PYTORCH |= {"MaxV2", "UniqueConsecutive"}
_ATTRIBUTES = {"splitsections": "split_size_or_sections", "splitsize": "split_sizes"}
_ATTRIBUTES |= {"clipvaluemin": "min", "clipvaluemax": "max", "betaoptional": "beta"}
SETTINGS = {"cubemathtype", "deterministic", "enablehf32"}  # they choose a kernel, and not a result
_TANH_GELU = ("aclnnGelu", "aclnnGeluBackward")  # PyTorch's default is the exact one
_ROUNDING = {0: None, 1: "trunc", 2: "floor"}
_SCATTER_REDUCTIONS = {1: "add", 2: "multiply"}  # 0 replaces
# Their output tensors only make room.
SIZED_BY_DATA = ("aclnnMaskedSelect", "aclnnNonzero", "aclnnNonzeroV2", "aclnnUniqueConsecutive")


def _padded(x: Any, padding: list[int], axes: int, is_transposed: bool = False) -> tuple[Any, list[int]]:
    """aclnn's padding may have both ends of each axis. If those differ, it is applied to `x` here."""
    if len(padding) != 2 * axes:
        return x, padding
    if padding[::2] == padding[1::2]:
        return x, padding[::2]
    if is_transposed:
        raise Unsupported("a transposed convolution with unequal padding at two ends needs a golden hook")
    ends = [n for axis in reversed(range(axes)) for n in padding[2 * axis : 2 * axis + 2]]
    return torch.nn.functional.pad(x, ends), [0] * axes


def _convolution(
    x: Any,
    weight: Any,
    bias: Any,
    *,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int] | None,
    groups: int,
) -> Any:
    """Accepts aclnn's lists, which may be longer than the spatial rank."""
    axes = weight.dim() - 2
    x, padding = _padded(x, padding, axes, transposed)
    extra = (output_padding or [0])[-axes:]
    return torch.convolution(x, weight, bias, stride[-axes:], padding, dilation[-axes:], transposed, extra, groups)


def _depthwise(
    x: Any,
    weight: Any,
    bias: Any,
    *,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Any:
    x, padding = _padded(x, padding, 2)
    return torch.nn.functional.conv2d(x, weight, bias, stride, padding, dilation, x.shape[1])


def _convolution_backward(
    dy: Any,
    x: Any,
    weight: Any,
    *,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int] | None,
    groups: int,
    output_mask: list[bool],
) -> list[Any]:
    """A gradient that the mask leaves out is not written, though PyTorch may compute it."""
    axes, mask = weight.dim() - 2, [*map(bool, output_mask)]
    padded, own = _padded(x, padding, axes, transposed)
    geometry = stride[-axes:], own, dilation[-axes:], transposed, (output_padding or [0])[-axes:], groups
    dx, *others = torch.ops.aten.convolution_backward(dy, padded, weight, bias_sizes, *geometry, mask)
    for axis in range(axes) if mask[0] and padded is not x else ():
        dx = dx.narrow(2 + axis, padding[2 * axis], x.shape[2 + axis])
    return [y if is_wanted else None for y, is_wanted in zip((dx, *others), mask, strict=True)]


def _swish(x: Any, beta: float | None = None) -> Any:
    """PyTorch's silu has no beta, and would take that scalar for its `inplace`."""
    return torch.nn.functional.silu(x) if beta is None else x * torch.sigmoid(beta * x)


def _index_copy(x: Any, dim: int, index: Any, source: Any) -> Any:
    return x.index_copy(dim, index.long(), source)


def _index_fill(x: Any, dim: int, index: list[int], value: float) -> Any:
    return x.index_fill(dim, torch.tensor(index, dtype=torch.int64, device=x.device), value)


def _embedding_backward(grad: Any, indices: Any, num_weights: int, padding_idx: int, scale_grad_by_freq: bool) -> Any:
    """aclnn takes indices of any shape, if there is one for each of the gradient's rows."""
    rows, indices = grad.flatten(0, -2), indices.flatten()
    return torch.ops.aten.embedding_dense_backward(rows, indices, num_weights, padding_idx, scale_grad_by_freq)


# Those that are no single call of PyTorch with the same arguments, each with what to call it in a result.
_ADAPTED: dict[str, tuple[str, Callable[..., Any]]] = {
    "aclnnConvolution": ("torch.convolution", _convolution),
    "aclnnConvDepthwise2d": ("torch.nn.functional.conv2d", _depthwise),
    "aclnnConvolutionBackward": ("torch.ops.aten.convolution_backward", _convolution_backward),
    "aclnnEmbeddingDenseBackward": ("torch.ops.aten.embedding_dense_backward", _embedding_backward),
    **dict.fromkeys(("aclnnIndexCopy", "aclnnInplaceIndexCopy"), ("torch.index_copy", _index_copy)),
    **dict.fromkeys(("aclnnIndexFillTensor", "aclnnInplaceIndexFillTensor"), ("torch.index_fill", _index_fill)),
    "aclnnNonzeroV2": ("torch.nonzero(x).T", lambda x: torch.nonzero(x).T),
    "aclnnSwish": ("x * torch.sigmoid(beta * x)", _swish),
}


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name).lower()


@cache
def corresponding(api: str) -> Function | None:
    if api in _ADAPTED:
        return Function(*_ADAPTED[api], (signature_of(_ADAPTED[api][1]),))
    name = api.removeprefix("aclnn").removeprefix("Inplace")
    if name in _DIFFERENT_IN_PYTORCH:
        return None
    word = _RENAMED.get(name) or snake_case(re.sub(r"(Tensor|Scalar|Value|Out|V\d)+$", "", name))
    places = ("torch.Tensor.{}_",) if api.startswith("aclnnInplace") else ("torch.{}", "torch.nn.functional.{}")
    for place in (*places, "torch.ops.aten.{}_" if "Inplace" in api else "torch.ops.aten.{}"):
        with suppress(Unsupported):
            return find(place.format(word))
    return None


def check_formats(row: Row, function: Function) -> None:
    """PyTorch knows one order of axes. Another makes no difference only to elementwise work, if all tensors have it."""
    formats = {x.format for x in row.tensors if x}
    if others := sorted(formats - {*PLAIN}):
        packet: Any = getattr(torch.ops.aten, function.name.rpartition(".")[2], None)
        overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
        if len(formats) > 1 or not any(torch.Tag.pointwise in x.tags for x in overloads):
            raise Unsupported(f"{function.name} is no reference for tensors in {others[0]}; add a golden hook")


def keywords(row: Row) -> dict[str, Any]:
    """Translates a row's attributes for PyTorch. `dtype` may be a CANN code, so the output tensor's is used."""
    kept = {name: value for name, value in row.attributes.items() if key(name) not in (*SETTINGS, "dtype")}
    outs = [row.tensors[n] for n in row.positions(row.outs)]
    if "dtype" in row.attributes and row.operator != "aclnnCast" and outs and outs[0]:
        kept["dtype"] = outs[0].dtype.name
    if row.operator in _TANH_GELU:
        kept.setdefault("approximate", "tanh")
    if "DivMod" in row.operator and "mode" in kept:
        kept["rounding_mode"] = _ROUNDING.get(mode := kept.pop("mode"), mode)
    if re.fullmatch("aclnn(Inplace)?Scatter(Value)?", row.operator) and (code := kept.pop("reduce", 0)):
        kept["reduce"] = _SCATTER_REDUCTIONS.get(code, code)
    return {_ATTRIBUTES.get(key(name), name): value for name, value in kept.items()}
