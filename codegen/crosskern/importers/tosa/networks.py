"""TOSA's convolutions, matrix products, pools and Fourier transforms."""

from collections.abc import Callable
from functools import partial

import numpy as np

from crosskern.importers.model import Converter
from crosskern.importers.tosa.arithmetic import centred, extreme_of, saturated
from crosskern.importers.tosa.schema import SUPPORTED, Tensor
from crosskern.importers.tosa.tensors import pairs
from crosskern.ir.dtypes import INT8, INT32, INT64, DType, Shape
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Window
from crosskern.ops import linear, quantised
from crosskern.ops.basic import apply, constant, reshape
from crosskern.ops.fourier import dft_2d
from crosskern.ops.indexing import columns
from crosskern.ops.movement import Pads, stack, transpose
from crosskern.ops.scaling import scale_in_32_bits


def _weights(w: Node, zero_point: Node) -> Node:
    return quantised.centred(w, reshape(zero_point, ())) if w.dtype == INT8 else w


def _convolve(zero_point: Node, dtype: DType) -> Callable[..., Node]:
    """Convolves with zero points, in place of `linear.conv`. Only int8 has one other than 0."""

    def convolve(x: Node, w: Node, window: Window, pads: Pads, groups: int) -> Node:
        if x.dtype == INT8 and zero_point.is_static:
            return quantised.conv(x, static_value(zero_point).item(), w, window, pads, groups)
        return linear.conv(_weights(x, zero_point), w, window, pads, groups, dtype)

    return convolve


def _conv(
    is_depthwise: bool,
    x: Node,
    w: Node,
    bias: Node,
    input_zp: Node,
    weight_zp: Node,
    *,
    pad: Shape,
    stride: Shape,
    dilation: Shape,
    acc_type: str,
) -> Node:
    w = _weights(w, weight_zp)
    w = reshape(w, (*w.shape[:2], 1, -1)) if is_depthwise else transpose(w, (*range(1, w.rank), 0))
    window, groups = linear.window(w.shape[:-2], stride, dilation), x.shape[-1] if is_depthwise else 1
    return apply("add", _convolve(input_zp, SUPPORTED[acc_type])(x, w, window, pairs(pad), groups), bias)


def _transpose_conv(
    x: Node, w: Node, bias: Node, input_zp: Node, weight_zp: Node, *, out_pad: Shape, stride: Shape, acc_type: str
) -> Node:
    w = transpose(_weights(w, weight_zp), (1, 2, 3, 0))
    window, crops = linear.window(w.shape[:2], stride), pairs([-width for width in out_pad])
    return apply("add", linear.conv_transpose(x, w, window, crops, 1, _convolve(input_zp, SUPPORTED[acc_type])), bias)


def _matmul(a: Node, b: Node, a_zp: Node, b_zp: Node, *, out: Tensor) -> Node:
    if a.dtype != INT8:
        return linear.matmul(a, b, SUPPORTED[out.type])
    return quantised.matmul(a, static_value(a_zp).item() if a_zp.is_static else a_zp, _weights(b, b_zp))


def _max_pool(x: Node, *, kernel: Shape, stride: Shape, pad: Shape, nan_mode: str) -> Node:
    window = linear.window(kernel, stride)
    return extreme_of("max", lambda op, values: linear.pool(op, values, window, pairs(pad)), x, nan_mode)


def _average_pool(
    x: Node, input_zp: Node, output_zp: Node, *, kernel: Shape, stride: Shape, pad: Shape, acc_type: str
) -> Node:
    window, pads = linear.window(kernel, stride), pairs(pad)
    if acc_type == "fp32":
        return linear.average_pool(x, window, pads)
    counts = linear.window_counts(x, window, pads).astype(INT64)
    bits = np.frexp(counts - 1)[1].astype(INT64)
    inverse = constant((2**30 + 1 << bits) // counts, INT32), constant(30 + bits, INT32)
    return saturated(scale_in_32_bits(linear.pool("add", centred(x, input_zp), window, pads), *inverse), output_zp)


def _fourier(*parts: Node, inverse: bool = False) -> list[Node]:
    *_, height, width = parts[0].shape
    return columns(dft_2d(stack(parts, -1), height, width, len(parts) == 1, inverse))


CONVERTERS: dict[str, Converter] = {
    "AVG_POOL2D": _average_pool,
    "CONV2D": partial(_conv, False),
    "CONV3D": partial(_conv, False),
    "DEPTHWISE_CONV2D": partial(_conv, True),
    "FFT2D": _fourier,
    "MATMUL": _matmul,
    "MAX_POOL2D": _max_pool,
    "RFFT2D": _fourier,
    "TRANSPOSE_CONV2D": _transpose_conv,
}
