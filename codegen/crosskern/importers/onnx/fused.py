"""The fused operators that ONNX Runtime's optimisers write."""

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from crosskern.importers.model import Converter, choice, parameter_names, require
from crosskern.importers.onnx import arithmetic, transformers
from crosskern.importers.onnx.networks import Ints, biased, conv, gemm, group_normalization
from crosskern.ir.expr import call
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops import linear
from crosskern.ops.basic import apply, as_axis, reshape
from crosskern.ops.movement import channels_first, channels_last, matrix_transpose, move_axis, split, unsqueeze
from crosskern.ops.precision import in_float32
from crosskern.ops.reductions import softmax

_STANDARD_ACTIVATIONS = (
    *("Celu", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu"),
    *("Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
)
# FusedConv gives them their parameters by position, and FusedGemm by name.
_ACTIVATIONS: dict[str, Converter] = {
    "": lambda x: x,
    "Clip": lambda x, low, high: apply(fn.clip, x, low, high),
    "ParametricSoftplus": lambda x, alpha, beta: apply(lambda v: alpha * fn.softplus(beta * v), x),
    "ScaledTanh": lambda x, alpha, beta: apply(lambda v: alpha * call("tanh", beta * v), x),
    **{name: arithmetic.CONVERTERS[name] for name in _STANDARD_ACTIVATIONS},
}


def _fused_conv(
    x: Node,
    w: Node,
    bias: Node | None = None,
    summand: Node | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    activate: Callable[..., Node] = choice("activation", activation, _ACTIVATIONS)
    y = conv(
        x,
        w,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return activate(biased(y, summand), *activation_params)


@wraps(conv)
def _nhwc_conv(x: Node, w: Node, bias: Node | None = None, **geometry: Any) -> Node:
    return channels_last(conv(channels_first(x), channels_first(w), bias, **geometry))


def _fused_gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    activate: Callable[..., Node] = choice("activation", activation, _ACTIVATIONS)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: x for name, x in given.items() if x is not None and name in parameter_names(activate)}
    return activate(gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB), **parameters)


def _fused_matmul(
    a: Node,
    b: Node,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def arranged(x: Node, has_rows_first: int, is_transposed: int) -> Node:
        x = move_axis(x, 0, -2) if has_rows_first else x
        return matrix_transpose(x) if is_transposed and x.rank > 1 else x

    return apply("multiply", linear.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)), alpha)


def _gelu(x: Node, bias: Node | None = None) -> Node:
    return apply(fn.gelu, biased(x, bias))


def _fast_gelu(x: Node, bias: Node | None = None) -> Node:
    return apply(partial(fn.gelu, approximate=True), biased(x, bias))


def _bias_split_gelu(x: Node, bias: Node) -> Node:
    return apply(lambda value, gate: value * fn.gelu(gate), *split(biased(x, bias), -1, [x.shape[-1] // 2] * 2))


def _bias_softmax(x: Node, bias: Node, *, is_inner_broadcast: int, axis: int = 1) -> Node:
    """A row is all the axes from `axis` on. Each row of the bias serves neighbouring rows, or else they take turns."""
    width = math.prod(x.shape[as_axis(axis, x.rank) :])
    rows = reshape(bias, (-1, 1, width) if is_inner_broadcast else (1, -1, width))
    grouped = reshape(x, (rows.shape[0], -1, width) if is_inner_broadcast else (-1, rows.shape[1], width))
    return reshape(softmax(biased(grouped, rows), [-1]), x.shape)


def _group_norm(
    x: Node,
    gamma: Node,
    beta: Node,
    skip: Node | None = None,
    bias: Node | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Node]:
    """GroupNorm and SkipGroupNorm. The second result is the sum that was normalised."""
    activate = choice("activation", activation, {0: lambda v: v, 1: lambda v: v * fn.sigmoid(v)})
    if skip:
        require("channels_last", channels_last, 1)
        x = biased(biased(x, unsqueeze(skip, [1, 2]) if skip.rank == 2 else skip), bias)
    axis = -1 if channels_last else 1
    y = group_normalization(move_axis(x, axis, 1), gamma, beta, num_groups=groups, epsilon=epsilon)
    return [apply(activate, move_axis(y, 1, axis)), x]


_CONVERTERS: dict[str, Converter] = {
    "BiasAdd": lambda x, bias, skip: biased(biased(x, bias), skip),
    "BiasGelu": _gelu,
    "BiasSoftmax": _bias_softmax,
    "BiasSplitGelu": _bias_split_gelu,
    "FastGelu": _fast_gelu,
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": _gelu,
    "GemmFastGelu": lambda x, w, bias=None: _fast_gelu(linear.matmul(x, w), bias),
    "GroupNorm": _group_norm,
    "NhwcConv": _nhwc_conv,
    "QuickGelu": lambda x, alpha=1.702: apply(lambda v: v * fn.sigmoid(v * alpha), x),
    "SkipGroupNorm": _group_norm,
    "TransposeMatMul": _fused_matmul,
}
CONVERTERS: dict[str, Converter] = {
    f"com.microsoft.{op}": in_float32(x) for op, x in _CONVERTERS.items()
} | transformers.CONVERTERS
