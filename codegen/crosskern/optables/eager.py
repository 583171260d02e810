"""Implements ONNX operators in PyTorch, so that a row with an `op_name` can run on a device.

A function's keywords are the attributes that it supports.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import onnx

from crosskern.optables.cells import flattened
from crosskern.optables.nodes import Node
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.tensors import as_tensor, torch

F = torch.nn.functional
Ints = Sequence[int]


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = [] if axes is None else axes.tolist()
        if noop_with_empty_axes and chosen == []:
            return function(x[None], dim=0).to(x.dtype)
        return function(x, dim=list(range(x.dim())) if chosen == [] else chosen, keepdim=bool(keepdims)).to(x.dtype)

    return run


def _search(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *, axis=0, keepdims=1: function(x, axis, bool(keepdims))


def _padding(pads: Ints, axes: int) -> Ints:
    if pads[:axes] != pads[axes:]:
        raise Unsupported("PyTorch cannot pad the two ends of an axis differently; choose a generated target")
    return pads[:axes] or [0] * axes


def _conv(
    x: Any,
    w: Any,
    b: Any = None,
    *,
    strides: Any = 1,
    pads: Ints = (),
    dilations: Any = 1,
    group: int = 1,
    kernel_shape: Ints = (),
) -> Any:
    return getattr(F, f"conv{x.dim() - 2}d")(x, w, b, strides, _padding(pads, x.dim() - 2), dilations, group)


def _max_pool(x: Any, *, kernel_shape: Ints, strides: Any = 1, pads: Ints = (), dilations: Any = 1) -> Any:
    axes = len(kernel_shape)
    return getattr(F, f"max_pool{axes}d")(x, kernel_shape, strides, _padding(pads, axes), dilations)


def _average_pool(x: Any, *, kernel_shape: Ints, strides: Any = 1, pads: Ints = (), count_include_pad: int = 0) -> Any:
    axes = len(kernel_shape)
    return getattr(F, f"avg_pool{axes}d")(x, kernel_shape, strides, _padding(pads, axes), False, count_include_pad > 0)


def _gemm(a: Any, b: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0) -> Any:
    a, b = a.T if transA else a, b.T if transB else b
    return alpha * torch.mm(a, b) if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)


def _gather(x: Any, indices: Any, *, axis: int = 0) -> Any:
    axis %= x.dim()
    taken = x.index_select(axis, indices.flatten() % x.shape[axis])
    return taken.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def _split(x: Any, split: Any = None, *, axis: int = 0, num_outputs: int = 0) -> Any:
    return x.split(math.ceil(x.shape[axis] / num_outputs) if split is None else split.tolist(), axis)


def _unsqueeze(x: Any, axes: Any) -> Any:
    return reduce(torch.unsqueeze, sorted(axis % (x.dim() + axes.numel()) for axis in axes.tolist()), x)


_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid "
_SAME_NAME += "Sign Sin Sinh Sqrt Tan Tanh Add Sub Mul MatMul Where IsNaN IsInf Greater Less"
_PLAIN = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": getattr(torch, f"bitwise_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    **{name: getattr(F, name.lower()) for name in ("Softplus", "Softsign", "HardSwish", "Mish", "Selu")},
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Identity": torch.clone,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(lambda function, /, *x: function(*x), function) for name, function in _PLAIN.items()},
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Mod": lambda a, b, *, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Pow": lambda a, b: torch.pow(a, b).to(a.dtype),
    "Max": lambda *x: reduce(torch.maximum, x),
    "Min": lambda *x: reduce(torch.minimum, x),
    "Sum": lambda *x: reduce(torch.add, x),
    "Mean": lambda *x: reduce(torch.add, x) / len(x),
    "Clip": lambda x, low=None, high=None: x.clone() if low is None and high is None else x.clamp(low, high),
    "Cast": lambda x, *, to: x.to(getattr(torch, onnx.helper.tensor_dtype_to_np_dtype(to).name)),
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "Gelu": lambda x, *, approximate="none": F.gelu(x, approximate=approximate),
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "LayerNormalization": lambda x, w, b=None, *, axis=-1, epsilon=1e-5: F.layer_norm(x, x.shape[axis:], w, b, epsilon),
    "BatchNormalization": lambda x, w, b, mean, var, *, epsilon=1e-5: F.batch_norm(x, mean, var, w, b, eps=epsilon),
    "InstanceNormalization": lambda x, w, b, *, epsilon=1e-5: F.instance_norm(x, weight=w, bias=b, eps=epsilon),
    **{f"Reduce{name}": _reduction(getattr(torch, name.lower())) for name in ("Sum", "Mean", "LogSumExp")},
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ArgMax": _search(torch.argmax),
    "ArgMin": _search(torch.argmin),
    "CumSum": lambda x, axis: x.cumsum(int(axis), dtype=x.dtype),
    "TopK": lambda x, k, *, axis=-1, largest=1: x.topk(int(k), axis, bool(largest)),
    "Conv": _conv,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.dim())), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.dim())), keepdim=True),
    "Einsum": lambda *x, equation: torch.einsum(equation, *x),
    "Gather": _gather,
    "Split": _split,
    "Unsqueeze": _unsqueeze,
    "GatherElements": lambda x, indices, *, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "Concat": lambda *x, axis: torch.cat(x, axis),
    "Transpose": lambda x, *, perm=(): x.permute(perm or list(reversed(range(x.dim())))),
    "Reshape": lambda x, shape: x.reshape([n or x.shape[axis] for axis, n in enumerate(shape.tolist())]),
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Trilu": lambda x, k=None, *, upper=1: (torch.triu if upper else torch.tril)(x, 0 if k is None else int(k)),
}


def run(node: Node, tensors: Sequence[Any], device: Any) -> list[Any]:
    """Runs a node on a device. `tensors` has a tensor, or None, for each of the row's."""
    op, advice = node.schema.name, "choose a generated target, or write the row with an api_name"
    if not (function := _FUNCTIONS.get(op)):
        raise Unsupported(f"the ONNX operator {op} has no counterpart on a PyTorch device; {advice}")
    taken = {p.name for p in inspect.signature(function).parameters.values() if p.kind == p.KEYWORD_ONLY}
    if others := [name for name in node.attributes if name not in taken and not node.is_default(name)]:
        raise Unsupported(f"{op} with the attribute {others[0]} has no counterpart on a PyTorch device; {advice}")
    values = {name: as_tensor(x).to(device) for name, x in node.constants.items()} | node.feeds(tensors)
    attributes = {name: value for name, value in node.attributes.items() if name in taken}
    results = flattened(function(*(values.get(name) for name in node.inputs), **attributes))
    if any(node.outputs[len(results) :]):
        raise Unsupported(f"{op} has only {len(results)} output(s) on a PyTorch device; {advice}")
    return [x if name else None for name, x in zip(node.outputs, results, strict=False)]
