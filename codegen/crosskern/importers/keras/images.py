"""Keras' spatial layers: convolution, pooling, padding and resizing, in one to three dimensions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from crosskern.importers.keras.activations import Activation, listed
from crosskern.importers.keras.promotion import floating
from crosskern.importers.keras.signatures import with_settings_of
from crosskern.importers.keras.weights import Weights, biased, expect_with_bias
from crosskern.importers.model import Converter, choice, require
from crosskern.ir.dtypes import BOOL, FLOAT32
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Window
from crosskern.ops import linear, resize
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, cast, constant, reshape
from crosskern.ops.reductions import along, reduce

Ints = Sequence[int]


def either_format(body: Callable[..., Node]) -> Converter:
    """Adds `data_format` to a channels-last converter. Keras applies the activation in the layer's own format."""

    @with_settings_of(body)
    def converter(
        x: Node, *, data_format: str | None = None, activation: Activation = lambda y: y, **rest: Any
    ) -> Node:
        if not choice("data_format", data_format, {None: False, "channels_last": False, "channels_first": True}):
            return activation(body(x, **rest))
        return activation(mv.channels_first(body(mv.channels_last(x), **rest)))

    return converter


def _pads(x: Node, window: Window, padding: str) -> mv.Pads:
    require("padding", padding, "valid", "same", "causal")
    if padding == "same":
        return linear.same_pads(x, window)
    return [(span - 1 if padding == "causal" else 0, 0) for span in window.span]


def convolved(
    x: Node, w: Node, padding: str, strides: Ints = (), dilations: Ints = (), is_depthwise: bool = False
) -> Node:
    """Convolves in as many groups as the kernel calls for. A depthwise one is `[*window, channels, multiplier]`."""
    w = reshape(w, (*w.shape[:-2], 1, -1)) if is_depthwise else w
    window = linear.window(w.shape[:-2], strides, dilations)
    return linear.conv(x, w, window, _pads(x, window, padding), x.shape[-1] // w.shape[-2])


def _conv(
    x: Node,
    *,
    weights: Weights,
    filters: int,
    kernel_size: Ints,
    strides: Ints,
    padding: str,
    dilation_rate: Ints,
    use_bias: bool,
    groups: int = 1,
) -> Node:
    w, *bias = expect_with_bias(
        weights, (*kernel_size, x.shape[-1] // groups, filters), channels=filters, use_bias=use_bias
    )
    return biased(convolved(x, w, padding, strides, dilation_rate), bias)


def _depthwise(
    x: Node,
    *,
    weights: Weights,
    kernel_size: Ints,
    strides: Ints,
    padding: str,
    dilation_rate: Ints,
    use_bias: bool,
    depth_multiplier: int,
    filters: int | None = None,
    groups: int = 1,
) -> Node:
    """Converts a depthwise convolution, or with `filters` a separable one, in which a pointwise convolution follows."""
    require("groups", groups, 1)
    depth, ones = x.shape[-1] * depth_multiplier, [1] * len(kernel_size)
    pointwise = [(*ones, depth, filters)] if filters else []
    shapes = [(*kernel_size, x.shape[-1], depth_multiplier), *pointwise]
    w, *rest = expect_with_bias(weights, *shapes, channels=filters or depth, use_bias=use_bias)
    y = convolved(x, w, padding, strides, dilation_rate, is_depthwise=True)
    if filters:
        y = convolved(y, rest.pop(0), "valid")
    return biased(y, rest)


def _conv_transpose(
    x: Node,
    *,
    weights: Weights,
    filters: int,
    kernel_size: Ints,
    strides: Ints,
    padding: str,
    use_bias: bool,
    dilation_rate: Ints = (),
    output_padding: int | Ints | None = None,
    groups: int = 1,
) -> Node:
    require("groups", groups, 1)
    is_same = choice("padding", padding, {"valid": False, "same": True})
    w, *bias = expect_with_bias(weights, (*kernel_size, filters, x.shape[-1]), channels=filters, use_bias=use_bias)
    window, crops = linear.window(kernel_size, strides, dilation_rate), []
    extras = [output_padding] * len(strides) if isinstance(output_padding, int | None) else list(output_padding)
    for n, stride, span, extra in zip(x.shape[1:-1], window.strides, window.span, extras, strict=True):
        full = (n - 1) * stride + span
        if extra is None:
            size = n * stride if is_same else max(full, n * stride)
        else:
            size = (full - span // 2 * 2 if is_same else full) + extra
        before = max(full - size, 0) // 2
        crops.append((before, full - before - size))
    return biased(linear.conv_transpose(x, mv.matrix_transpose(w), window, crops), bias)


def pooled(op: str, x: Node, *, pool_size: Ints, strides: Ints | None, padding: str) -> Node:
    """Takes the `max` or the `mean` of each window."""
    window = linear.window(listed(pool_size), listed(strides or pool_size))
    if op == "max":
        return linear.pool(op, x, window, _pads(x, window, padding))
    require("the type of its input", x.dtype.name, "float32")
    return linear.average_pool(x, window, _pads(x, window, padding))


def _global_pool(op: str, x: Node, *, major: int, keepdims: bool = False, mask: Node | None = None) -> Node:
    """Converts global pooling. In Keras 2, the mean of integers is an integer."""
    if mask:
        real = mv.unsqueeze(cast(mask, BOOL), [-1])
        sums = (reduce("add", y, [1], keepdims) for y in (apply(select, real, x, 0), cast(real, x.dtype)))
        return apply("divide", *sums)
    if op == "mean" and (major == 3 or x.dtype == BOOL):
        x = floating(x, major)
    return reduce(op, x, range(1, x.rank - 1), keepdims)


def _pad(x: Node, widths: Any, sign: int) -> Node:
    pairs = [widths] if x.rank == 3 else widths
    return mv.pad(x, [(0, 0), *((sign * before, sign * after) for before, after in pairs), (0, 0)])


def _zero_padding(x: Node, *, padding: Any) -> Node:
    return _pad(x, padding, 1)


def _cropping(x: Node, *, cropping: Any) -> Node:
    return _pad(x, cropping, -1)


def _up_sampling(x: Node, *, major: int, size: int | Ints, interpolation: str = "nearest") -> Node:
    if interpolation != "nearest":
        height, width = (n * factor for n, factor in zip(x.shape[1:3], listed(size), strict=True))
        return _resizing(x, major=major, height=height, width=width, interpolation=interpolation)
    for axis, factor in enumerate(listed(size), 1):
        x = mv.repeat(x, axis, factor)
    return x


def aspect_crop(x: Node, size: Ints) -> tuple[slice, slice]:
    """The rows and columns of the largest central part of the images that has the proportions of `size`."""
    (height, width), (new_height, new_width) = x.shape[1:3], size
    parts = ((height, width * new_height // new_width), (width, height * new_width // new_height))
    rows, columns = (_central(extent, max(min(extent, part), 1)) for extent, part in parts)
    return rows, columns


def _central(extent: int, part: int) -> slice:
    return slice((extent - part) // 2, (extent - part) // 2 + part)


def _cropped(x: Node, rows: slice, columns: slice) -> Node:
    return mv.take(x, {1: rows, 2: columns})


def resized(x: Node, size: Ints, interpolation: str, keeps_aspect: bool = False) -> Node:
    """Resizes a batch of images. With `keeps_aspect`, it crops them first so that they are not distorted."""
    is_bilinear = choice("interpolation", interpolation, {"nearest": False, "bilinear": True})
    require("the rank of its input", x.rank, 4)
    x = _cropped(x, *aspect_crop(x, size)) if keeps_aspect else x
    if is_bilinear and x.dtype != FLOAT32:
        return _resized_integers(x, *size)
    return resize.image(x, size, is_bilinear, align_corners=False, half_pixel=True)


def _resizing(
    x: Node,
    *,
    major: int,
    height: int,
    width: int,
    interpolation: str,
    crop_to_aspect_ratio: bool = False,
    fill_mode: str = "",
    fill_value: float = 0.0,
) -> Node:
    """Converts Resizing. The fill settings only matter with `pad_to_aspect_ratio`, which is refused."""
    return resized(cast(x, FLOAT32) if major == 2 else x, (height, width), interpolation, crop_to_aspect_ratio)


def _center_crop(x: Node, *, height: int, width: int) -> Node:
    """Converts CenterCrop, which enlarges an image that is too small."""
    x = cast(x, FLOAT32)
    if x.rank != 4 or x.shape[1] < height or x.shape[2] < width:
        return resized(x, (height, width), "bilinear", keeps_aspect=True)
    return _cropped(x, _central(x.shape[1], height), _central(x.shape[2], width))


def _resized_integers(x: Node, height: int, width: int) -> Node:
    """Resizes integers with TensorFlow's own arithmetic: Keras 3 rounds the result, so the last bit matters."""
    y = cast(x, FLOAT32)
    for axis, new in ((2, width), (1, height)):
        positions = (np.arange(new, dtype=FLOAT32) + 0.5) * (np.float32(x.shape[axis]) / np.float32(new)) - 0.5
        low, high = (resize.nearest(y, axis, cells) for cells in (np.floor(positions), np.ceil(positions)))
        fractions = along(constant(positions - np.floor(positions)), axis, x.rank)
        y = apply(lambda a, b, fraction: a + (b - a) * fraction, low, high, fractions)
    return cast(apply("rint", y), x.dtype)


_BY_RANK: dict[str, Callable[..., Node]] = {
    "AveragePooling{}D": partial(pooled, "mean"),
    "Conv{}D": _conv,
    "Conv{}DTranspose": _conv_transpose,
    "Cropping{}D": _cropping,
    "GlobalAveragePooling{}D": partial(_global_pool, "mean"),
    "GlobalMaxPooling{}D": partial(_global_pool, "max"),
    "MaxPooling{}D": partial(pooled, "max"),
    "UpSampling{}D": _up_sampling,
    "ZeroPadding{}D": _zero_padding,
}
CONVERTERS: dict[str, Converter] = {
    **{name.format(n): either_format(body) for name, body in _BY_RANK.items() for n in (1, 2, 3)},
    **{f"{kind}Conv{n}D": either_format(_depthwise) for kind in ("Depthwise", "Separable") for n in (1, 2)},
    "CenterCrop": either_format(_center_crop),
    "Resizing": either_format(_resizing),
}
