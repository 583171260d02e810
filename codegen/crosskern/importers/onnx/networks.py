"""ONNX's layers: convolution, products and normalisation. Their channels come first, and ours last."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from crosskern.errors import NotSupported
from crosskern.importers.model import Converter, require
from crosskern.importers.onnx.attention import convert_attention, flex_attention
from crosskern.importers.onnx.mel import mel_weight_matrix
from crosskern.importers.onnx.resize import resize, upsample
from crosskern.importers.onnx.sampling import grid_sample
from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Window
from crosskern.ops import linear
from crosskern.ops.basic import apply, as_axis, cast, reshape
from crosskern.ops.determinant import determinant
from crosskern.ops.movement import Pads, channels_first, channels_last, matrix_transpose, transpose
from crosskern.ops.precision import widened
from crosskern.ops.reductions import along, batch_norm, reduce, standardise, standardise_with_statistics

Ints = Sequence[int]


def _pairs(pads: Ints, window: Window) -> Pads:
    count = len(window.size)
    return list(zip(pads[:count], pads[count:], strict=True)) if pads else [(0, 0)] * count


def padding(x: Node, window: Window, auto_pad: str, pads: Ints) -> Pads:
    require("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad.startswith("SAME"):
        return linear.same_pads(x, window, extra_first=auto_pad == "SAME_LOWER")
    return _pairs(() if auto_pad == "VALID" else pads, window)


def biased(x: Node, bias: Node | None) -> Node:
    return apply("add", x, bias) if bias else x


class Geometry(NamedTuple):
    window: Window
    pads: Pads
    groups: int


def convolution(layer: Callable[..., Node], weights_at: int) -> Callable[..., Node]:
    """Gives `layer` the geometry and then the operands, with data and weights in our layout."""

    def convert(
        *operands: Node,
        auto_pad: str = "NOTSET",
        dilations: Ints = (),
        group: int = 1,
        kernel_shape: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
    ) -> Node:
        x, w = channels_last(operands[0]), operands[weights_at]
        window = linear.window(kernel_shape or w.shape[2:], strides, dilations)
        ours = [x, *operands[1:weights_at], transpose(w, (*range(2, w.rank), 1, 0)), *operands[weights_at + 1 :]]
        return channels_first(layer(Geometry(window, padding(x, window, auto_pad, pads), group), *ours))

    return convert


def _conv(geometry: Geometry, x: Node, w: Node, bias: Node | None = None) -> Node:
    return biased(linear.conv(x, w, *geometry), bias)


conv = convolution(_conv, weights_at=1)


def _conv_transpose(
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    x, window = channels_last(x), linear.window(kernel_shape or w.shape[2:], strides, dilations)
    space, extra = x.shape[1:-1], output_padding or [0] * len(window.size)
    crops = padding(x, window, auto_pad, pads)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(space) :] or [n * stride for n, stride in zip(space, window.strides, strict=True)]
        sides = zip(space, window.strides, window.span, extra, wanted, strict=True)
        totals = [(n - 1) * stride + span + more - size for n, stride, span, more, size in sides]
        odd_cell = 0 if auto_pad == "SAME_UPPER" else 1
        firsts = [max(total + odd_cell, 0) // 2 for total in totals]
        crops = [(first, total - first) for first, total in zip(firsts, totals, strict=True)]
    crops = [(before, after - more) for (before, after), more in zip(crops, extra, strict=True)]
    by_group = transpose(reshape(w, (group, -1, *w.shape[1:])), (*range(3, w.rank + 1), 1, 0, 2))
    weights = reshape(by_group, (*by_group.shape[:-2], -1))
    return channels_first(biased(linear.conv_transpose(x, weights, window, crops, group), bias))


def gemm(
    a: Node, b: Node, c: Node | None = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Node:
    def scaled(x: Node, factor: float) -> Node:
        if factor != 1 and x.dtype.kind != "f":
            raise NotSupported(f"scaling {x.dtype} by {factor} is not supported")
        return x if factor == 1 else apply("multiply", x, factor)

    product = linear.matmul(matrix_transpose(a) if transA else a, matrix_transpose(b) if transB else b)
    return biased(scaled(product, alpha), scaled(c, beta) if c and beta else None)


def _batch_normalization(
    x: Node,
    *statistics: Node,
    output_count: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Node]:
    require("spatial", spatial, 1)
    if output_count > 1 and not training_mode:
        raise NotSupported("the training mode of opsets before 14 is not supported; export the model for inference")
    wide = widened(x)
    scale, bias, *kept = (cast(values, wide.dtype) for values in statistics)
    used, axes = kept, [0, *range(2, x.rank)]
    if training_mode:
        mean = reduce("mean", wide, axes)
        variance = reduce("mean", apply(lambda v, m: (v - m) * (v - m), wide, mean), axes)
        used = [reshape(mean, [-1]), reshape(variance, [-1])]
    running = (apply(lambda a, b: a * momentum + b * (1 - momentum), *pair) for pair in zip(kept, used, strict=True))
    y = batch_norm(wide, 1, scale, bias, used[0], used[1], epsilon)
    return [cast(y, x.dtype), *(cast(values, statistics[2].dtype) for values in running)]


def _scaled(x: Node, scale: Node, bias: Node | None) -> Node:
    return biased(apply("multiply", x, scale), bias)


def _instance_normalization(x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    return _scaled(standardise(x, range(2, x.rank), epsilon), along(scale, 1, x.rank), along(bias, 1, x.rank))


def layer_normalization(
    x: Node, scale: Node, bias: Node | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Node]:
    require("stash_type", stash_type, 1)
    y, *statistics = standardise_with_statistics(widened(x), range(as_axis(axis, x.rank), x.rank), epsilon)
    return [
        cast(_scaled(y, widened(scale), bias and widened(bias)), x.dtype),
        *(cast(values, FLOAT32) for values in statistics),
    ]


def group_normalization(
    x: Node, scale: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    require("stash_type", stash_type, 1)
    groups = standardise(reshape(x, (x.shape[0], num_groups, -1)), [2], epsilon)
    # The scale has a value per group before opset 21, and per channel from then on.
    y = _scaled(reshape(groups, (x.shape[0], scale.size, -1)), along(scale, 1, 3), along(bias, 1, 3))
    return reshape(y, x.shape)


def _lrn(x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Node:
    reach = (size - 1) // 2, size // 2
    return channels_first(linear.local_response_norm(channels_last(x), reach, bias, alpha / size, beta))


CONVERTERS: dict[str, Converter] = {
    "Conv": conv,
    "ConvTranspose": _conv_transpose,
    "Det": determinant,
    "Gemm": gemm,
    "GridSample": grid_sample,
    "GroupNormalization": group_normalization,
    "InstanceNormalization": _instance_normalization,
    "LRN": _lrn,
    "MatMul": lambda a, b: linear.matmul(a, b),
    "Resize": resize,
    "Upsample": upsample,
}
# Their results differ in type, so they see to the narrow floats themselves.
MIXED: dict[str, Converter] = {
    "Attention": convert_attention,
    "BatchNormalization": _batch_normalization,
    "LayerNormalization": layer_normalization,
    "MelWeightMatrix": mel_weight_matrix,
    "ai.onnx.preview.FlexAttention": flex_attention,
}
