"""TensorFlow's layers: convolution, pooling, products, normalisation and resizing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from crosskern.importers.model import Converter, choice, require
from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Window
from crosskern.ops import linear, resize
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, cast, known_ints, placeholder, reshape
from crosskern.ops.reductions import along, batch_norm, standardise

Ints = Sequence[int]


@dataclass(frozen=True)
class _Format:
    """Where a `data_format` keeps its channels."""

    channel_axis: int

    def inward(self, x: Node) -> Node:
        return mv.channels_last(x) if self.channel_axis == 1 else x

    def outward(self, x: Node) -> Node:
        return mv.channels_first(x) if self.channel_axis == 1 else x

    def spatial(self, name: str, values: Ints, neutral: Ints = (1,)) -> Ints:
        """The spatial part of an attribute that also has entries, which must do nothing, for batch and channels."""
        n = len(neutral)
        space = values[2 * n :] if self.channel_axis == 1 else values[n:-n]
        others = values[: 2 * n] if self.channel_axis == 1 else [*values[:n], *values[-n:]]
        require(f"{name} of batch and channels", tuple(others), (), (*neutral, *neutral))
        return space

    def window(self, size: Ints, strides: Ints, dilations: Ints = ()) -> Window:
        return linear.window(size, self.spatial("strides", strides), self.spatial("dilations", dilations))

    def pads(self, x: Node, window: Window, padding: str, explicit: Ints) -> mv.Pads:
        require("padding", padding, "SAME", "VALID", "EXPLICIT")
        if padding == "SAME":
            return linear.same_pads(x, window)
        flat = self.spatial("padding", explicit, (0, 0)) if padding == "EXPLICIT" else [0, 0] * len(window.size)
        return list(zip(flat[::2], flat[1::2], strict=True))


def _format(name: str) -> _Format:
    return _Format(choice("data_format", name, {"NHWC": -1, "NDHWC": -1, "NCHW": 1, "NCDHW": 1}))


def _conv(
    depthwise: bool,
    x: Node,
    w: Node,
    *,
    strides: Ints,
    padding: str,
    data_format: str = "NHWC",
    dilations: Ints = (),
    explicit_paddings: Ints = (),
) -> Node:
    layout = _format(data_format)
    x, window = layout.inward(x), layout.window(w.shape[:-2], strides, dilations)
    w = reshape(w, (*window.size, 1, -1)) if depthwise else w
    pads = layout.pads(x, window, padding, explicit_paddings)
    return layout.outward(linear.conv(x, w, window, pads, x.shape[-1] // w.shape[-2]))


def _conv_transpose(
    sizes: Node,
    w: Node,
    x: Node,
    *,
    strides: Ints,
    padding: str,
    data_format: str = "NHWC",
    dilations: Ints = (),
    explicit_paddings: Ints = (),
) -> Node:
    layout = _format(data_format)
    x, window = layout.inward(x), layout.window(w.shape[:-2], strides, dilations)
    result = layout.inward(placeholder(known_ints(sizes, "output shape"), x.dtype))
    require("output channels", result.shape[-1], w.shape[-2])
    forward = layout.pads(result, window, padding, explicit_paddings)
    sides = zip(x.shape[1:-1], window.strides, window.span, result.shape[1:-1], forward, strict=True)
    crops = [(before, (n - 1) * stride + span - before - size) for n, stride, span, size, (before, _) in sides]
    return layout.outward(linear.conv_transpose(x, mv.matrix_transpose(w), window, crops))


def _pool(
    pool: Callable[[Node, Window, mv.Pads], Node],
    x: Node,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str = "NHWC",
    explicit_paddings: Ints = (),
) -> Node:
    layout = _format(data_format)
    x, window = layout.inward(x), layout.window(layout.spatial("ksize", ksize), strides)
    return layout.outward(pool(x, window, layout.pads(x, window, padding, explicit_paddings)))


def _bias_add(x: Node, bias: Node, *, data_format: str = "NHWC") -> Node:
    return apply("add", x, along(bias, _format(data_format).channel_axis, x.rank))


def _batch_norm(
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    data_format: str = "NHWC",
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,  # for the running statistics, which are refused
    is_training: bool = True,
) -> Node:
    axis = _format(data_format).channel_axis % x.rank
    if not is_training:
        return batch_norm(x, axis, scale, bias, mean, variance, epsilon)
    unit = standardise(x, [a for a in range(x.rank) if a != axis], epsilon)
    return apply(lambda v, s, b: v * s + b, unit, along(scale, axis, x.rank), along(bias, axis, x.rank))


def _matmul(a: Node, b: Node, transpose_a: bool = False, transpose_b: bool = False) -> Node:
    return linear.matmul(mv.matrix_transpose(a) if transpose_a else a, mv.matrix_transpose(b) if transpose_b else b)


def _blocks(move: Callable[[Node, int], Node], x: Node, *, block_size: int, data_format: str = "NHWC") -> Node:
    layout = _format(data_format)
    return layout.outward(move(layout.inward(x), block_size))


def _resize(
    bilinear: bool, x: Node, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Node:
    return resize.image(
        cast(x, FLOAT32) if bilinear else x, known_ints(size, "size"), bilinear, align_corners, half_pixel_centers
    )


def _lrn(x: Node, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5) -> Node:
    return linear.local_response_norm(x, (depth_radius, depth_radius), bias, alpha, beta)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("AvgPool", "AvgPool3D"), partial(_pool, linear.average_pool)),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2"), lambda a, b, adj_x=0, adj_y=0: _matmul(a, b, adj_x, adj_y)),
    **dict.fromkeys(("Conv2D", "Conv3D"), partial(_conv, False)),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm),
    **dict.fromkeys(("MaxPool", "MaxPool3D"), partial(_pool, partial(linear.pool, "max"))),
    "BiasAdd": _bias_add,
    "Conv2DBackpropInput": _conv_transpose,
    "DepthToSpace": partial(_blocks, mv.depth_to_space),
    "DepthwiseConv2dNative": partial(_conv, True),
    "LRN": _lrn,
    "MatMul": _matmul,
    "ResizeBilinear": partial(_resize, True),
    "ResizeNearestNeighbor": partial(_resize, False),
    "SpaceToDepth": partial(_blocks, mv.space_to_depth),
}
