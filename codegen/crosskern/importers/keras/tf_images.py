"""The TensorFlow functions of images that Keras 2 saves calls of. tf_calls.py has the others."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from crosskern.importers.keras import arrays
from crosskern.importers.keras.images import convolved, pooled, resized
from crosskern.importers.keras.operands import ints, tensor
from crosskern.importers.model import Converter, require
from crosskern.importers.tensorflow import CONVERTERS as RAW
from crosskern.ir.dtypes import FLOAT32, limits
from crosskern.ir.expr import call
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, cast


def _spatial(value: Any, x: Node, data_format: str | None = None) -> list[int]:
    """A setting for each axis of space. It may be one number, or also have ones for the batch and the channels."""
    require("data_format", data_format, None, "NWC", "NHWC", "NDHWC")
    if len(values := ints(value) or [1]) == x.rank:
        require("its window in the batch and the channels", (values[0], values[-1]), (1, 1))
        return values[1:-1]
    return values * (x.rank - 2) if len(values) == 1 else values


def _padding(padding: Any) -> str:
    return str(padding).lower()


def _pool(op: str, x: Node, *, ksize: Any, strides: Any, padding: Any, data_format: str | None = None) -> Node:
    size, steps = (_spatial(value, x, data_format) for value in (ksize, strides))
    return pooled(op, x, pool_size=size, strides=steps, padding=_padding(padding))


def _conv(
    is_depthwise: bool,
    x: Node,
    *,
    filter: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    dilations: Any = None,
    rate: Any = None,
    use_cudnn_on_gpu: bool = True,
) -> Node:
    steps, rates = (_spatial(value, x, data_format) for value in (strides, rate or dilations))
    return convolved(x, tensor(filter, x.dtype), _padding(padding), steps, rates, is_depthwise)


def _blocks(op: str, x: Node, *, block_size: int, data_format: str = "NHWC") -> Node | Sequence[Node]:
    return RAW[op](x, block_size=block_size, data_format=data_format)


def _resize(x: Node, *, size: Any, method: str = "bilinear") -> Node:
    return resized(x if method == "nearest" else cast(x, FLOAT32), ints(size, "size"), method)


def _old_resize(
    op: str, x: Node, *, size: Any, align_corners: bool = False, half_pixel_centers: bool = False
) -> Node | Sequence[Node]:
    return RAW[op](x, tensor(size), align_corners=align_corners, half_pixel_centers=half_pixel_centers)


def _patches(x: Node, *, sizes: Any, strides: Any, rates: Any, padding: str) -> Node:
    return arrays.patches(x, _spatial(sizes, x), _spatial(strides, x), _spatial(rates, x), padding)


def _crop(x: Node, *, offset_height: Any, offset_width: Any, target_height: Any, target_width: Any) -> Node:
    top, left, height, width = ints([offset_height, offset_width, target_height, target_width], "box")
    return mv.take(x, {-3: mv.span(top, height, x.shape[-3]), -2: mv.span(left, width, x.shape[-2])})


def _central_crop(x: Node, *, central_fraction: float) -> Node:
    margins = {axis: int((x.shape[axis] - x.shape[axis] * central_fraction) / 2) for axis in (-3, -2)}
    return mv.take(x, {axis: slice(margin, x.shape[axis] - margin) for axis, margin in margins.items()})


def _to_floats(x: Node, *, dtype: str, saturate: bool = False) -> Node:
    require("dtype", dtype, "float32")
    return apply("multiply", cast(x, FLOAT32), 1 if x.dtype.kind == "f" else 1 / int(limits(x.dtype)[1]))


def _standardised(x: Node) -> Node:
    x, least = cast(x, FLOAT32), 1 / math.sqrt(math.prod(x.shape[-3:]))
    mean, variance = arrays.moments(x, axes=[-3, -2, -1], keepdims=True)
    return apply(lambda v, m, s: (v - m) / call("max", call("sqrt", s), least), x, mean, variance)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("nn.avg_pool", "nn.avg_pool2d"), partial(_pool, "mean")),
    **dict.fromkeys(("compat.v1.nn.max_pool", "nn.max_pool2d"), partial(_pool, "max")),
    "compat.v1.image.resize_bilinear": partial(_old_resize, "ResizeBilinear"),
    "compat.v1.image.resize_nearest_neighbor": partial(_old_resize, "ResizeNearestNeighbor"),
    "compat.v1.nn.conv2d": partial(_conv, False),
    "compat.v1.nn.depthwise_conv2d": partial(_conv, True),
    "image.central_crop": _central_crop,
    "image.convert_image_dtype": _to_floats,
    "image.crop_to_bounding_box": _crop,
    "image.extract_patches": _patches,
    "image.flip_left_right": partial(arrays.flip, axis=-2),
    "image.flip_up_down": partial(arrays.flip, axis=-3),
    "image.grayscale_to_rgb": lambda x: mv.concat([x] * 3, -1),
    "image.per_image_standardization": _standardised,
    "image.resize": _resize,
    "image.rgb_to_grayscale": arrays.grey,
    "nn.depth_to_space": partial(_blocks, "DepthToSpace"),
    "nn.local_response_normalization": RAW["LRN"],
    "nn.space_to_depth": partial(_blocks, "SpaceToDepth"),
}
