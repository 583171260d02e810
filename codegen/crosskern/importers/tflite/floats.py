"""TFLite's layers and functions that have no quantised form."""

from functools import partial

from crosskern.errors import InputError
from crosskern.importers.model import Converter, elementwise
from crosskern.importers.tflite.clamps import activate
from crosskern.importers.tflite.images import pads_for, pool
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Window
from crosskern.ops import functions as fn
from crosskern.ops import linear
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, known_ints, placeholder


def _conv_3d(
    is_transposed: bool,
    *operands: Node,
    padding: str,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: str,
) -> Node:
    w, bias = operands[1], [x for x in operands[3 if is_transposed else 2 :] if x]
    dilations = dilation_d_factor, dilation_h_factor, dilation_w_factor
    window = linear.window(w.shape[:3], (stride_d, stride_h, stride_w), dilations)
    if is_transposed:
        x = operands[2]
        result = placeholder(known_ints(operands[0], "output shape"), x.dtype)
        if result.shape[0] != x.shape[0]:
            raise InputError(f"its result is for a batch of {result.shape[0]}, not {x.shape[0]}")
        sizes = zip(x.shape[1:4], window.strides, window.span, result.shape[1:4], strict=True)
        spares = [(extent - 1) * stride + span - wanted for extent, stride, span, wanted in sizes]
        crops = [(pad[0], spare - pad[0]) for pad, spare in zip(pads_for(padding, result, window), spares, strict=True)]
        sums = linear.conv_transpose(x, mv.matrix_transpose(w), window, crops)
    else:
        sums = linear.conv(operands[0], w, window, pads_for(padding, operands[0], window))
    return activate(apply("add", sums, *bias) if bias else sums, fused_activation_function)


def _root_mean_square(x: Node, window: Window, pads: mv.Pads) -> Node:
    return apply("sqrt", linear.average_pool(apply("multiply", x, x), window, pads))


def _local_response(x: Node, *, radius: int, bias: float, alpha: float, beta: float) -> Node:
    return linear.local_response_norm(x, (min(radius, x.shape[-1]),) * 2, bias, alpha, beta)


CONVERTERS: dict[str, Converter] = {
    "ATAN2": elementwise(fn.atan2),
    "CONV_3D": partial(_conv_3d, False),
    "CONV_3D_TRANSPOSE": partial(_conv_3d, True),
    "L2_POOL_2D": partial(pool, _root_mean_square),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
}
