"""ONNX's operators that make and move tensors. Some inputs were attributes in older opsets."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from crosskern.importers.limits import bounded_range
from crosskern.importers.model import Converter, choice, require
from crosskern.importers.onnx.values import element_type
from crosskern.ir.dtypes import FLOAT32, INT64, Array
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ir.sizes import maximum
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, as_axis, broadcast, constant, known, known_ints, reshape
from crosskern.ops.indexing import positions
from crosskern.ops.precision import narrowed, widened


def _ints(operand: Node | None, attribute: Sequence[int] | None, role: str) -> Any:
    return known_ints(operand, role) if operand else attribute


def _constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Node:
    forms = (value, None), (value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64)
    (given,) = (constant(data, dtype) for data, dtype in forms if data is not None)
    return given


def _constant_of_shape(shape: Node, *, value: Array | None = None) -> Node:
    fill = constant(0, FLOAT32) if value is None else constant(value.reshape(()))
    return broadcast(fill, known_ints(shape, "shape"))


def _reshape(x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    extents = known_ints(shape, "shape")
    return reshape(x, [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(extents)])


def _slice(
    x: Node, *operands: Node | None, starts: Sequence[int] = (), ends: Sequence[int] = (), axes: Sequence[int] = ()
) -> Node:
    given = [known_ints(operand, "bounds") if operand else [] for operand in operands]
    steps: Sequence[int]
    starts, ends, axes, steps = [*(given or (starts, ends, axes)), [], []][:4]
    slices = {}
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        # Unlike Python, ONNX starts a backward slice that begins before the first element at that element.
        slices[axis] = slice(maximum(start, -maximum(x.shape[axis], 1)) if step < 0 else start, end, step)
    return mv.take(x, slices)


def _split(
    x: Node,
    sizes: Node | None = None,
    *,
    output_count: int,
    axis: int = 0,
    split: Sequence[int] | None = None,
    num_outputs: int | None = None,
) -> list[Node]:
    extent, count = x.shape[as_axis(axis, x.rank)], num_outputs or output_count
    part = -(-extent // count)
    return mv.split(x, axis, _ints(sizes, split, "sizes") or [*[part] * (count - 1), extent - part * (count - 1)])


def _pad(
    x: Node,
    widths: Node | None = None,
    fill: Node | None = None,
    axes: Node | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] = (),
    value: float = 0.0,
) -> Node:
    flat, padded = _ints(widths, pads, "pads"), _ints(axes, range(x.rank), "axes")
    pairs = zip(padded, flat[: len(padded)], flat[len(padded) :], strict=True)
    by_axis = {as_axis(axis, x.rank): (before, after) for axis, before, after in pairs}
    mode = choice("mode", mode, {name: name for name in ("constant", "edge", "reflect", "wrap")})
    every = [by_axis.get(axis, (0, 0)) for axis in range(x.rank)]
    if not (fill and fill.size and mode == "constant"):
        return mv.pad(x, every, value, mode)
    if fill.is_static:
        return mv.pad(x, every, known(fill, "constant_value").reshape(()))
    is_inside = mv.pad(broadcast(constant(True), x.shape), every, False)
    return apply(select, is_inside, mv.pad(x, every), reshape(fill, ()))


def _trilu(x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    diagonals = apply("subtract", positions(x, x.rank - 1), positions(x, x.rank - 2))
    keep = apply(lambda d, bound: d >= bound if upper else d <= bound, diagonals, reshape(k, ()) if k else 0)
    return apply(lambda kept, value: select(kept, value, 0), keep, x)


def _range(start: Node, limit: Node, step: Node, *, stash_type: int = 1) -> Node:
    require("stash_type", stash_type, 1)
    return narrowed(bounded_range(widened(start), widened(limit), widened(step)), start.dtype)


def _eye_like(x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    rows, columns = x.shape
    return constant(np.eye(rows, columns, k), x.dtype if dtype is None else element_type(dtype))


def _depth_to_space(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    channel_major = choice("mode", mode, {"DCR": False, "CRD": True})
    return mv.channels_first(mv.depth_to_space(mv.channels_last(x), blocksize, channel_major))


def _space_to_depth(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    y = mv.space_to_depth(mv.channels_last(x), blocksize)
    if choice("mode", mode, {"DCR": False, "CRD": True}):
        y = reshape(mv.matrix_transpose(reshape(y, (*y.shape[:-1], -1, x.shape[1]))), y.shape)
    return mv.channels_first(y)


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda *parts, axis: mv.concat(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "EyeLike": _eye_like,
    "Expand": lambda x, shape: broadcast(x, known_ints(shape, "shape")),
    "Flatten": lambda x, axis=1: reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))),
    "Gather": lambda x, indices, axis=0: mv.gather(x, indices, axis),
    "GatherElements": lambda x, indices, axis=0: mv.gather_elements(x, indices, axis),
    "Identity": lambda x: x,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: constant(x.shape[start:end], INT64),
    "Size": lambda x: constant(x.size, INT64),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": lambda x, given=None, axes=None: mv.squeeze(x, _ints(given, axes, "axes") or None),
    "Tile": lambda x, repeats: mv.tile(x, known_ints(repeats, "repeats")),
    "Transpose": lambda x, perm=None: mv.transpose(x, perm or range(x.rank)[::-1]),
    "Trilu": _trilu,
    "Unsqueeze": lambda x, given=None, axes=None: mv.unsqueeze(x, _ints(given, axes, "axes")),
}
