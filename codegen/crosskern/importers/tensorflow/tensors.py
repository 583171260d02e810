"""TensorFlow's operators that make, convert and move tensors."""

import math
from collections.abc import Sequence
from typing import Any

from crosskern.errors import InputError
from crosskern.importers.limits import bounded_range
from crosskern.importers.model import Converter, choice, require
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT32, DType
from crosskern.ir.expr import call
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, broadcast, cast, constant, known, known_ints, reshape
from crosskern.ops.checks import reject
from crosskern.ops.indexing import gather_nd
from crosskern.ops.positional import batch_gather, one_hot, roll, triangle
from crosskern.ops.precision import widened
from crosskern.ops.sorting import top_k
from crosskern.ops.subscripts import SliceMasks, spans, strided_slice


def _axis(axis: Node) -> int:
    (value,) = known_ints(axis, "axis")
    return value


def pairs(pads: Node) -> mv.Pads:
    return [(int(before), int(after)) for before, after in known(pads, "padding")]


def _cast(x: Node, *, DstT: DType, Truncate: bool = False) -> Node:
    require("Truncate", Truncate, False)
    return cast(x, DstT)


def _slice(x: Node, begin: Node, size: Node) -> Node:
    return mv.take(x, dict(enumerate(spans(x, begin, size))))


def _strided_slice(
    x: Node,
    *bounds: Node,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Node:
    masks = SliceMasks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return strided_slice(x, bounds, masks)


def _split(axis: Node, x: Node, *, num_split: int) -> list[Node]:
    return mv.split(x, _axis(axis), [x.shape[_axis(axis)] // num_split] * num_split)


def _split_v(x: Node, sizes: Node, axis: Node, *, num_split: int) -> list[Node]:
    parts = known_ints(sizes, "sizes")
    rest = x.shape[_axis(axis)] - sum(part for part in parts if part != -1)
    return mv.split(x, _axis(axis), [rest if part == -1 else part for part in parts])


def _gather(
    x: Node, indices: Node, axis: Node | None = None, *, batch_dims: int = 0, validate_indices: Any = 0
) -> Node:
    return batch_gather(x, indices, _axis(axis) if axis else 0, batch_dims)


def _gather_nd(x: Node, indices: Node, *, bad_indices_policy: str = "") -> Node:
    require("bad_indices_policy", bad_indices_policy, "", "DEFAULT", "ERROR")
    return gather_nd(x, indices, wraps=False)


def _one_hot(indices: Node, depth: Node, on: Node, off: Node, *, axis: int = -1) -> Node:
    return one_hot(indices, known_ints(depth, "depth")[0], on, off, axis)


def _band_part(x: Node, num_lower: Node, num_upper: Node) -> Node:
    """Converts MatrixBandPart. A negative count of diagonals keeps all those on its side."""
    (below,), (above,) = known_ints(num_lower, "num_lower"), known_ints(num_upper, "num_upper")
    x = x if below < 0 else triangle(x, -below, is_lower=False)
    return x if above < 0 else triangle(x, above, is_lower=True)


def _top_k(x: Node, k: Node, *, sorted: bool = True, index_type: DType = INT32, is_stable: bool = False) -> list[Node]:
    require("sorted", sorted, True)  # otherwise TensorFlow leaves them in the order of its heap
    values, indices = top_k(x, known_ints(k, "k")[0], -1, largest=True)
    return [values, cast(indices, index_type)]


def _mirror_pad(x: Node, pads: Node, *, mode: str) -> Node:
    return mv.pad(x, pairs(pads), mode=choice("mode", mode, {"REFLECT": "reflect", "SYMMETRIC": "symmetric"}))


def _squeeze(x: Node, *, squeeze_dims: Sequence[int] = ()) -> Node:
    return mv.squeeze(x, squeeze_dims or None)


def _assert(condition: Node, *, summarize: int = 3) -> list[Node]:
    reject(apply(lambda holds: ~holds, condition), "its condition is false")
    return []


def _check_numerics(x: Node, *, message: str = "") -> Node:
    reject(apply(lambda v: ~(call("abs", v) < math.inf), widened(x)), f"a value is NaN or infinite: {message}")
    return x


def _ensure_shape(x: Node, *, shape: Sequence[int | str] | None = None) -> Node:
    if shape is not None and (
        len(shape) != x.rank or any(n not in ("?", extent) for n, extent in zip(shape, x.shape, strict=True))
    ):
        raise InputError(f"it requires the shape {list(shape)}, but gets {list(x.shape)}")
    return x


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Identity", "Snapshot", "StopGradient"), lambda x: x),
    "Assert": _assert,
    "BatchToSpaceND": lambda x, block, crops: mv.batch_to_space(x, known_ints(block, "block"), pairs(crops)),
    "BroadcastTo": lambda x, shape: broadcast(x, known_ints(shape, "shape")),
    "Cast": _cast,
    "CheckNumerics": _check_numerics,
    "Concat": lambda axis, *parts: mv.concat(parts, _axis(axis)),
    "ConcatV2": lambda *operands: mv.concat(operands[:-1], _axis(operands[-1])),
    "Const": lambda value: constant(value),
    "EnsureShape": _ensure_shape,
    "ExpandDims": lambda x, axis: mv.unsqueeze(x, [_axis(axis)]),
    "Fill": lambda shape, value: broadcast(value, known_ints(shape, "shape")),
    "Gather": _gather,
    "GatherNd": _gather_nd,
    "GatherV2": _gather,
    "IdentityN": lambda *operands: operands,
    "MatrixBandPart": _band_part,
    "MirrorPad": _mirror_pad,
    "OneHot": _one_hot,
    "OnesLike": lambda x: broadcast(constant(1, x.dtype), x.shape),
    "Pack": lambda *parts, axis=0: mv.stack(parts, axis),
    "Pad": lambda x, pads: mv.pad(x, pairs(pads)),
    "PadV2": lambda x, pads, fill: mv.pad(x, pairs(pads), known(fill, "constant_values")),
    "PlaceholderWithDefault": lambda x, shape=None: x,
    "PreventGradient": lambda x, message="": x,
    "Range": lambda start, end, step: bounded_range(start, end, step, FLOAT32 if start.dtype == FLOAT32 else FLOAT64),
    "Rank": lambda x: constant(x.rank, INT32),
    "Reshape": lambda x, shape: reshape(x, known_ints(shape, "shape")),
    "ReverseV2": lambda x, axes: mv.take(x, dict.fromkeys(known_ints(axes, "axes"), slice(None, None, -1))),
    "Roll": lambda x, shifts, axes: roll(x, known_ints(shifts, "shift"), known_ints(axes, "axis")),
    "Shape": lambda x, out_type=INT32: constant(x.shape, out_type),
    "Size": lambda x, out_type=INT32: constant(x.size, out_type),
    "Slice": _slice,
    "SpaceToBatchND": lambda x, block, pads: mv.space_to_batch(x, known_ints(block, "block"), pairs(pads)),
    "Split": _split,
    "SplitV": _split_v,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Tile": lambda x, repeats: mv.tile(x, known_ints(repeats, "multiples")),
    "TopKV2": _top_k,
    "Transpose": lambda x, perm: mv.transpose(x, known_ints(perm, "permutation")),
    "Unpack": lambda x, num, axis=0: [mv.squeeze(part, [axis]) for part in mv.split(x, axis, [1] * num)],
    "ZerosLike": lambda x: broadcast(constant(0, x.dtype), x.shape),
}
