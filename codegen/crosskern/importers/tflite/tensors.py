"""TFLite's operators that make, pick and move elements. Codes pass through them unchanged."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from crosskern.importers.limits import bounded_range
from crosskern.importers.model import Converter, choice, elementwise, require
from crosskern.importers.tflite.encoding import Encoding, Encodings
from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT32, FLOAT64, UINT8
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ir.sizes import is_open
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, broadcast, cast, constant, known, known_ints, reshape
from crosskern.ops.indexing import gather_nd
from crosskern.ops.positional import batch_gather, one_hot
from crosskern.ops.reductions import along
from crosskern.ops.rounding import round_away
from crosskern.ops.subscripts import SliceMasks, spans, strided_slice


def _one(x: Node, role: str) -> int:
    (value,) = known_ints(x, role)
    return value


def _pairs(pads: Node) -> mv.Pads:
    return [(int(before), int(after)) for before, after in known(pads, "padding")]


def _zero(encoding: Encoding) -> int:
    return encoding.zero_point if encoding.is_8_bit and encoding.scales.size else 0


def _reshape(x: Node, shape: Node | None = None, *, new_shape: Sequence[int] = ()) -> Node:
    if shape and shape.rank == 1:
        return reshape(x, known_ints(shape, "shape"))
    return reshape(x, () if list(new_shape) == [0] else new_shape)  # old files write a scalar's shape as [0]


def _concatenation(
    *parts: Node, ins: Encodings, out: Encoding, axis: int = 0, fused_activation_function: str = "NONE"
) -> Node:
    require("fused_activation_function", fused_activation_function, "NONE")
    return mv.concat([_recoded(x, own, out) for x, own in zip(parts, ins, strict=True)], axis)


def _recoded(x: Node, own: Encoding, out: Encoding) -> Node:
    """Requantises a part of a concatenation, in float32. Only uint8 parts may have scales of their own."""
    if not out.is_code or (np.array_equal(own.scales, out.scales) and _zero(own) == _zero(out)):
        return x
    require("the type of parts with different scales", x.dtype.name, UINT8.name)
    ratio = own.scale * (1 / out.scale)
    offset = -own.zero_point * ratio
    return apply(lambda code: out.code(round_away(expr.cast(code, FLOAT32) * float(ratio) + float(offset))), x)


def _pad(x: Node, pads: Node, fill: Node | None = None, *, out: Encoding) -> Node:
    return mv.pad(x, _pairs(pads), known(fill, "fill value").item() if fill else _zero(out))


def _mirror_pad(x: Node, pads: Node, *, mode: str = "REFLECT") -> Node:
    return mv.pad(x, _pairs(pads), mode=choice("mode", mode, {"REFLECT": "reflect", "SYMMETRIC": "symmetric"}))


def _space_to_batch(x: Node, block: Node, pads: Node, *, out: Encoding) -> Node:
    widths = _pairs(pads)
    padded = mv.pad(x, [(0, 0), *widths, *[(0, 0)] * (x.rank - len(widths) - 1)], _zero(out))
    return mv.space_to_batch(padded, known_ints(block, "block"), [(0, 0)] * len(widths))


def section(x: Node, axis: int, start: int, stop: int | None) -> Node:
    """Slices, looking through a concatenation. An unrolled loop would otherwise copy its results at each step."""
    if is_open(
        start, stop, x.shape[axis], *(part.shape[axis] for part in x.operands if isinstance(x.kind, kinds.Concat))
    ):
        return mv.take(x, {axis: slice(start, stop)})
    start, stop, _ = slice(start, stop).indices(x.shape[axis])
    if not (isinstance(x.kind, kinds.Concat) and x.kind.axis == axis and 0 < stop - start < x.shape[axis]):
        return mv.take(x, {axis: slice(start, stop)})
    firsts = accumulate((part.shape[axis] for part in x.operands), initial=0)
    cuts = [
        section(part, axis, max(start - n, 0), max(stop - n, 0)) for part, n in zip(x.operands, firsts, strict=False)
    ]
    return mv.concat([piece for cut in cuts for piece in (cut.operands if cut.kind == x.kind else [cut])], axis)


def _slice(x: Node, begin: Node, size: Node) -> Node:
    for axis, bounds in enumerate(spans(x, begin, size)):
        x = section(x, axis, bounds.start, bounds.stop)
    return x


def _strided_slice(
    x: Node,
    *bounds: Node,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Node:
    require("offset", offset, False)
    masks = SliceMasks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return strided_slice(x, bounds, masks)


def _split(axis: Node, x: Node, *, num_splits: int) -> list[Node]:
    extent = x.shape[_one(axis, "axis")]
    return mv.split(x, _one(axis, "axis"), [extent // num_splits] * min(num_splits, extent))


def _split_v(x: Node, sizes: Node, axis: Node, *, num_splits: int) -> list[Node]:
    parts = known_ints(sizes, "sizes")
    rest = x.shape[_one(axis, "axis")] - sum(part for part in parts if part != -1)
    return mv.split(x, _one(axis, "axis"), [rest if part == -1 else part for part in parts])


def _gather(x: Node, indices: Node, *, axis: int = 0, batch_dims: int = 0) -> Node:
    return batch_gather(x, indices, axis, batch_dims)


def _embedding_lookup(indices: Node, table: Node, *, ins: Encodings, out: Encoding) -> Node:
    rows = mv.gather(table, indices, 0, wraps=False)
    if table.dtype == out.dtype:
        return rows
    require("the type of a quantised table", table.dtype.name, "int8")
    scales, _ = ins[1].per_channel(table.shape, 0)
    scale = constant(scales[0]) if scales.size == 1 else along(mv.pick(constant(scales), indices, 0), 0, rows.rank)
    return apply("multiply", cast(rows, FLOAT32), scale)


def _one_hot(indices: Node, depth: Node, on: Node, off: Node, *, axis: int = 0) -> Node:
    return one_hot(indices, _one(depth, "depth"), on, off, axis)


def _select(condition: Node, a: Node, b: Node) -> Node:
    """Converts SELECT, whose condition, unlike SELECT_V2's, picks along the first axis."""
    return apply(select, reshape(condition, condition.shape + (1,) * (a.rank - condition.rank)), a, b)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("PAD", "PADV2"), _pad),
    "BATCH_TO_SPACE_ND": lambda x, block, crops: mv.batch_to_space(x, known_ints(block, "block"), _pairs(crops)),
    "BROADCAST_TO": lambda x, shape: broadcast(x, known_ints(shape, "shape")),
    "CAST": lambda x, out: cast(x, out.dtype),
    "CONCATENATION": _concatenation,
    "DEPTH_TO_SPACE": lambda x, block_size: mv.depth_to_space(x, block_size),
    "EMBEDDING_LOOKUP": _embedding_lookup,
    "EXPAND_DIMS": lambda x, axis: mv.unsqueeze(x, [_one(axis, "axis")]),
    "FILL": lambda shape, value: broadcast(value, known_ints(shape, "shape")),
    "GATHER": _gather,
    "GATHER_ND": lambda x, indices: gather_nd(x, indices, wraps=False),
    "MAXIMUM": elementwise("max"),
    "MINIMUM": elementwise("min"),
    "MIRROR_PAD": _mirror_pad,
    "PACK": lambda *parts, axis=0: mv.stack(parts, axis),
    "RANK": lambda x, out: constant(x.rank, out.dtype),
    "RESHAPE": _reshape,
    "REVERSE_V2": lambda x, axes: mv.take(x, dict.fromkeys(known_ints(axes, "axes"), slice(None, None, -1))),
    "SELECT": _select,
    "SELECT_V2": elementwise(select),
    "SHAPE": lambda x, out: constant(x.shape, out.dtype),
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": lambda x, block_size: mv.space_to_depth(x, block_size),
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "SQUEEZE": lambda x, squeeze_dims=(): mv.squeeze(x, squeeze_dims or None),
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda x, repeats: mv.tile(x, known_ints(repeats, "multiples")),
    "TRANSPOSE": lambda x, perm: mv.transpose(x, known_ints(perm, "permutation")),
    "UNPACK": lambda x, axis=0: [mv.squeeze(part, [axis]) for part in mv.split(x, axis, [1] * x.shape[axis])],
}

# These take no codes.
PLAIN: dict[str, Converter] = {
    "ONE_HOT": _one_hot,
    "RANGE": lambda start, limit, step: bounded_range(
        start, limit, step, FLOAT32 if start.dtype == FLOAT32 else FLOAT64
    ),
    "ZEROS_LIKE": lambda x: broadcast(constant(0, x.dtype), x.shape),
}
