"""ATen's matrix products, convolutions, normalisations and dropout."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from crosskern.errors import NotSupported
from crosskern.importers.model import Converter, choice
from crosskern.importers.torch.arithmetic import power
from crosskern.importers.torch.images import per_axis, spatially
from crosskern.importers.torch.promotion import pointwise, tensor
from crosskern.ir.dtypes import BOOL
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops import linear as la
from crosskern.ops import movement as mv
from crosskern.ops import reductions as rd
from crosskern.ops.basic import apply, as_axis, broadcast, constant, reshape, with_rank
from crosskern.ops.einsum import einsum

Ints = Sequence[int]


def refuse_training(is_training: object) -> None:
    if is_training:
        raise NotSupported("it is in training mode; call eval() on the model before exporting it")


def _plus(x: Node, bias: Node | None) -> Node:
    return apply("add", x, bias) if bias else x


def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    return _plus(la.matmul(x, mv.transpose(weight, range(weight.rank)[::-1])), bias)


def _add_product(x: Node, product: Node, beta: float, alpha: float) -> Node:
    """Computes `beta * x + alpha * product`. With a `beta` of 0, not even a NaN in `x` counts."""
    product = apply("multiply", product, alpha)
    return apply("add", product, apply("multiply", x, beta)) if beta else product


def _tensordot(x: Node, other: Node, dims_self: Ints, dims_other: Ints) -> Node:
    first, second = ([chr(ord(start) + axis) for axis in range(y.rank)] for start, y in (("a", x), ("A", other)))
    for own, theirs in zip(dims_self, dims_other, strict=True):
        second[theirs] = first[own]
    kept = [label for label in first + second if (label in first) != (label in second)]
    return einsum("{},{}->{}".format(*map("".join, (first, second, kept))), [x, other])


def _convolution(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Ints = (1,),
    padding: Ints | str = (0,),
    dilation: Ints = (1,),
    transposed: bool = False,
    output_padding: Ints = (0,),
    groups: int = 1,
) -> Node:
    n = weight.rank - 2
    window = la.window(weight.shape[2:], per_axis(stride, n), per_axis(dilation, n))
    if isinstance(padding, str):
        is_same = choice("padding", padding, {"valid": False, "same": True})
        pads = [((span - 1) // 2, span // 2) if is_same else (0, 0) for span in window.span]
    else:
        extras = per_axis(output_padding, n) if transposed else [0] * n
        pads = [(width, width - extra) for width, extra in zip(per_axis(padding, n), extras, strict=True)]
    if transposed:
        by_group = reshape(weight, (groups, -1, *weight.shape[1:]))
        w = reshape(mv.transpose(by_group, (*range(3, n + 3), 1, 0, 2)), (*window.size, by_group.shape[1], -1))
    else:
        w = mv.transpose(weight, (*range(2, n + 2), 1, 0))
    convolve = la.conv_transpose if transposed else la.conv
    return spatially(x, n, lambda image: _plus(convolve(image, w, window, pads, groups), bias))


def _scaled(x: Node, weight: Node | None, bias: Node | None) -> Node:
    return _plus(apply("multiply", x, weight) if weight else x, bias)


def _by_channel(x: Node, weight: Node | None, bias: Node | None) -> Node:
    return _scaled(x, weight and rd.along(weight, 1, x.rank), bias and rd.along(bias, 1, x.rank))


def _batch_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    eps: float,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    training: bool = False,
) -> Node:
    """Batch normalisation. A layer that keeps no statistics takes those of the batch in any mode."""
    if not (running_mean and running_var):
        return _by_channel(rd.standardise(x, (0, *range(2, x.rank)), eps), weight, bias)
    refuse_training(training)
    ones, zeros = (constant(np.full(x.shape[1], value), running_mean.dtype) for value in (1, 0))
    return rd.batch_norm(x, 1, weight or ones, bias or zeros, running_mean, running_var, eps)


def _instance_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_var: Node | None,
    use_input_stats: bool,
    eps: float,
) -> Node:
    if running_mean:
        return _batch_norm(x, weight, bias, eps, running_mean, running_var, use_input_stats)
    return _by_channel(rd.standardise(x, range(2, x.rank), eps), weight, bias)


def _layer_norm(
    x: Node, normalized_shape: Ints, weight: Node | None = None, bias: Node | None = None, eps: float = 1e-5
) -> list[Node]:
    y, *statistics = rd.standardise_with_statistics(x, range(-len(normalized_shape), 0), eps)
    return [_scaled(y, weight, bias), *statistics]


def _group_norm(
    x: Node, num_groups: int, weight: Node | None = None, bias: Node | None = None, eps: float = 1e-5
) -> list[Node]:
    groups = reshape(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    y, *statistics = rd.standardise_with_statistics(groups, [2], eps)
    return [_by_channel(reshape(y, x.shape), weight, bias), *(mv.squeeze(part, [2]) for part in statistics)]


def _rms_norm(x: Node, normalized_shape: Ints, weight: Node | None = None, eps: float | None = None) -> Node:
    least = float(np.finfo("float64" if x.dtype.itemsize == 8 else "float32").eps) if eps is None else eps
    factor = rd.inverse_rms(x, range(-len(normalized_shape), 0), least)
    return _scaled(apply("multiply", x, factor), weight, None)


def _weight_norm(v: Node, g: Node, dim: int = 0) -> Node:
    """Weight normalisation. Here an axis of -1 means none."""
    others = [axis for axis in range(v.rank) if dim == -1 or axis != as_axis(dim, v.rank)]
    return apply(lambda w, gain, total: w * (gain * fn.rsqrt(total)), v, g, rd.reduce("add", power(v, 2), others))


def _dropout(x: Node, p: float, train: bool | None) -> list[Node]:
    refuse_training(p and train is not False)
    return [x, broadcast(tensor(True, BOOL), x.shape)]


CONVERTERS: dict[str, Converter] = {
    "_weight_norm": _weight_norm,
    "addbmm": lambda x, batch1, batch2, beta=1, alpha=1: _add_product(
        x, einsum("bij,bjk->ik", [batch1, batch2]), beta, alpha
    ),
    "addmm": lambda x, mat1, mat2, beta=1, alpha=1: _add_product(x, la.matmul(mat1, mat2), beta, alpha),
    "addmv": lambda x, mat, vec, beta=1, alpha=1: _add_product(x, la.matmul(mat, vec), beta, alpha),
    "baddbmm": lambda x, batch1, batch2, beta=1, alpha=1: _add_product(x, la.matmul(batch1, batch2), beta, alpha),
    "batch_norm native_batch_norm _batch_norm_no_update": _batch_norm,
    "_native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training": _batch_norm,
    "bilinear": lambda input1, input2, weight, bias=None: _plus(
        einsum("...i,oij,...j->...o", [input1, weight, input2]), bias
    ),
    "conv1d conv2d conv3d convolution": _convolution,
    "conv_transpose1d conv_transpose2d conv_transpose3d": partial(_convolution, transposed=True),
    "dot": lambda x, tensor: la.matmul(x, tensor),
    "dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout": _dropout,
    "einsum": lambda equation, tensors, path=None: einsum(equation, tensors),
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm native_layer_norm": _layer_norm,
    "linear": linear,
    "matmul linalg_matmul": lambda x, other: la.matmul(x, other),
    "mm bmm": lambda x, mat2: la.matmul(x, mat2),
    "mv": lambda x, vec: la.matmul(x, vec),
    "native_group_norm": lambda x, weight, bias, N, C, HxW, group, eps: _group_norm(x, group, weight, bias, eps),
    "outer": lambda x, vec2: pointwise("multiply", mv.unsqueeze(x, [1]), with_rank(vec2, 2)),
    "rms_norm": _rms_norm,
    "tensordot": _tensordot,
}
