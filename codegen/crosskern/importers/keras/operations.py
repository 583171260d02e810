"""The operations of `keras.ops` that reduce, multiply or rearrange tensors, and subscripts such as `x[:, 1:]`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from crosskern.importers.keras import arrays
from crosskern.importers.keras.images import either_format, pooled, resized
from crosskern.importers.keras.operands import axes_of, ints, named_type, tensor
from crosskern.importers.keras.promotion import floating, promoted, summable
from crosskern.importers.keras.signatures import with_settings_of
from crosskern.importers.model import Converter, require
from crosskern.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from crosskern.ir.expr import call
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops import linear
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, as_axis, broadcast, broadcast_shapes, cast, constant, reshape, with_rank
from crosskern.ops.einsum import einsum
from crosskern.ops.indexing import running
from crosskern.ops.positional import one_hot, roll, triangle
from crosskern.ops.reductions import arg_reduce, inverse_rms, softmax
from crosskern.ops.subscripts import subscript

_EPSILON = 1e-7  # Keras' default


def _typed(prepare: Callable[[Node], Node], body: Converter) -> Converter:
    """A converter with the settings of `body`, whose operand is cast first."""

    @with_settings_of(body)
    def converter(x: Node, **settings: Any) -> Node | Sequence[Node]:
        return body(prepare(x), **settings)

    return converter


def _extreme(op: str, x: Node, *, axis: Any = None, keepdims: bool = False, initial: Any = None) -> Node:
    result = arrays.reduction(op, x, axis=axis, keepdims=keepdims)
    return result if initial is None else apply(op, result, tensor(initial, x.dtype))


def _position(op: str, x: Node, *, axis: int | None = None, keepdims: bool = False) -> Node:
    values, along = arrays.flat_without(x, axis)
    found = cast(arg_reduce(op, values, along, keepdims, skips_nan=True), INT32)
    return with_rank(found, x.rank) if keepdims else found


def _cumulative(op: str, x: Node, *, axis: int | None = None, dtype: str | None = None) -> Node:
    x = cast(x, named_type(dtype)) if dtype else x
    return running(op, *arrays.flat_without(cast(x, INT32) if x.dtype == BOOL else x, axis), False, False)


def _norm(x: Node, *, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    if len(axes := axes_of(x, axis)) > 1:
        require("the order of the norm of a matrix", ord, None, "fro")
    return arrays.vector_norm(floating(x), 2 if ord in (None, "fro") else ord, axes, keepdims)


def _normalize(x: Node, *, axis: Any = -1, order: int = 2, epsilon: float | None = None) -> Node:
    x, least = floating(x), _EPSILON if epsilon is None else epsilon
    if order == 2:
        return arrays.l2_normalised(x, axes_of(x, axis), least * least)
    return apply(lambda v, size: v / call("max", size, least), x, _norm(x, ord=order, axis=axis, keepdims=True))


def _rms_norm(x: Node, scale: Any = None, *, axis: Any = -1, epsilon: float | None = None) -> Node:
    y = apply("multiply", x, inverse_rms(x, ints(axis), _EPSILON if epsilon is None else epsilon))
    return y if scale is None else apply("multiply", y, tensor(scale, x.dtype))


def _product(body: Callable[..., Node], *values: Any) -> Node:
    """Keras multiplies integers as floats, and so not exactly."""
    operands = promoted(*map(tensor, values))
    require("the kind of its type", operands[0].dtype.kind, "f")
    return body(*operands)


def _dot(a: Node, b: Node) -> Node:
    return arrays.tensordot(a, b, [[-1], [max(b.rank - 2, 0)]]) if a.rank and b.rank else apply("multiply", a, b)


def _joined(parts: Sequence[Any]) -> list[Node]:
    return promoted(*map(tensor, parts))


def _append(x1: Any, x2: Any, *, axis: int | None = None) -> Node:
    return mv.concat([arrays.flat_without(x, axis)[0] for x in _joined([x1, x2])], axis or 0)


def _split(x: Node, *, indices_or_sections: Any, axis: int = 0) -> list[Node]:
    if isinstance(indices_or_sections, int):
        return arrays.equal_parts(x, indices_or_sections, axis)
    return mv.split(x, axis, [b - a for a, b in pairwise([0, *ints(indices_or_sections), x.shape[axis]])])


def _move_axes(x: Node, *, source: Any, destination: Any) -> Node:
    moved = {as_axis(b, x.rank): as_axis(a, x.rank) for a, b in zip(ints(source), ints(destination), strict=True)}
    others = (axis for axis in range(x.rank) if axis not in moved.values())
    return mv.transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.rank)])


def _pad(x: Node, constant_values: Any = None, *, pad_width: Any, mode: str = "constant") -> Node:
    widths = ints(pad_width)
    return arrays.pad(x, widths * (2 * x.rank // len(widths)), mode, constant_values)


def _tile(x: Node, *, repeats: Any) -> Node:
    counts = ints(repeats)
    return mv.tile(with_rank(x, len(counts)), [1] * (x.rank - len(counts)) + counts)


def _take(x: Any, indices: Any, *, axis: int | None = None) -> Node:
    values, along = arrays.flat_without(tensor(x), axis)
    return mv.gather(values, tensor(indices), along)


def _take_along_axis(x: Any, indices: Any, *, axis: int | None = None) -> Node:
    values, along = arrays.flat_without(tensor(x), axis)
    along, picks = as_axis(along, values.rank), tensor(indices)
    common = broadcast_shapes(*((*y.shape[:along], 1, *y.shape[along + 1 :]) for y in (values, picks)))
    return mv.gather_elements(broadcast(values, common), broadcast(picks, common), along)


def _slice(inputs: Node, start_indices: Any, *, shape: Any) -> Node:
    bounds = zip(ints(start_indices, "start"), ints(shape), inputs.shape, strict=True)
    return mv.take(inputs, {axis: mv.span(*bound) for axis, bound in enumerate(bounds)})


def _diff(x: Node, *, n: int = 1, axis: int = -1) -> Node:
    for _ in range(n):
        x = apply("subtract", mv.take(x, {axis: slice(1, None)}), mv.take(x, {axis: slice(-1)}))
    return x


def _full_like(x: Node, fill_value: Any, *, dtype: str | None = None) -> Node:
    return broadcast(tensor(fill_value, named_type(dtype) if dtype else x.dtype), x.shape)


def _one_hot(x: Node, *, num_classes: int, axis: int = -1, dtype: str | None = None) -> Node:
    on, off = (constant(value, named_type(dtype) if dtype else FLOAT32) for value in (1, 0))
    return one_hot(cast(x, INT64), num_classes, on, off, axis)


def _top_k(x: Node, *, k: int, sorted: bool = True, is_stable: bool = True) -> list[Node]:
    require("sorted", sorted, True)
    return arrays.ranked(x, -1, k, is_descending=True)


def _for_each_axis(value: Any, count: int) -> list[int]:
    return ints(value) * count if isinstance(value, int) else ints(value)


def _pool(op: str, x: Node, *, pool_size: Any, strides: Any = None, padding: str = "valid") -> Node:
    size, steps = (_for_each_axis(value, x.rank - 2) for value in (pool_size, strides))
    return pooled(op, x, pool_size=size, strides=steps, padding=padding)


def _resize(
    x: Node,
    *,
    size: Any,
    interpolation: str = "bilinear",
    crop_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
) -> Node:
    require("the type of its input", x.dtype.name, "float32")
    return resized(x, ints(size), interpolation, crop_to_aspect_ratio)


def _patches(x: Node, *, size: Any, strides: Any = None, dilation_rate: Any = 1, padding: str = "valid") -> Node:
    require("the rank of its input", x.rank, 4)
    sizes, steps, rates = (_for_each_axis(value, 2) for value in (size, strides or size, dilation_rate))
    return arrays.patches(x, sizes, steps, rates, padding)


def _blocks(move: Callable[[Node, int], Node], x: Node, block_size: int, data_format: str = "channels_last") -> Node:
    require("data_format", data_format, "channels_last")
    return move(x, block_size)


_TRUTH = partial(cast, dtype=BOOL)
CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Amax", "Max"), partial(_extreme, "max")),
    **dict.fromkeys(("Amin", "Min"), partial(_extreme, "min")),
    "All": _typed(_TRUTH, partial(arrays.reduction, "min")),
    "Any": _typed(_TRUTH, partial(arrays.reduction, "max")),
    "Append": _append,
    "Argmax": partial(_position, "max"),
    "Argmin": partial(_position, "min"),
    "Argsort": lambda x, axis=-1: arrays.ranked(*arrays.flat_without(x, axis))[1],
    "Average": _typed(floating, partial(arrays.reduction, "mean")),
    "AveragePool": either_format(partial(_pool, "mean")),
    "BroadcastTo": lambda x, shape: broadcast(x, ints(shape)),
    "Concatenate": lambda xs, axis=0: mv.concat(_joined(xs), axis),
    "CountNonzero": lambda x, axis=None: arrays.reduction("add", summable(_TRUTH(x)), axis=axis),
    "Cumprod": partial(_cumulative, "multiply"),
    "Cumsum": partial(_cumulative, "add"),
    "DepthToSpace": partial(_blocks, mv.depth_to_space),
    "Diff": _diff,
    "Dot": lambda x1, x2: _product(_dot, x1, x2),
    "Einsum": lambda *operands, subscripts: _product(lambda *xs: einsum(subscripts, xs), *operands),
    "ExpandDims": lambda x, axis: mv.unsqueeze(x, ints(axis)),
    "ExtractPatches": either_format(_patches),
    "Flip": arrays.flip,
    "FullLike": _full_like,
    "GetItem": lambda x, key: subscript(x, key if isinstance(key, list) else [key]),
    "Glu": lambda x, axis=-1: apply(lambda a, b: a * fn.sigmoid(b), *arrays.equal_parts(x, 2, axis)),
    "Hstack": lambda xs: mv.concat(parts := _joined(xs), min(parts[0].rank - 1, 1)),
    "LogSoftmax": lambda x, axis=-1: softmax(floating(x), axes_of(x, axis), log=True),
    "Logsumexp": _typed(floating, arrays.log_sum_exp),
    "Matmul": lambda x1, x2: _product(linear.matmul, x1, x2),
    "MaxPool": either_format(partial(_pool, "max")),
    "Mean": _typed(floating, partial(arrays.reduction, "mean")),
    "Moments": _typed(floating, arrays.moments),
    "Moveaxis": _move_axes,
    "Norm": _norm,
    "Normalize": _normalize,
    "OneHot": _one_hot,
    "OnesLike": lambda x, dtype=None: _full_like(x, 1, dtype=dtype),
    "Outer": lambda x1, x2: apply("multiply", *map(reshape, _joined([x1, x2]), [(-1, 1), (-1,)])),
    "Pad": _pad,
    "Prod": _typed(summable, partial(arrays.reduction, "multiply")),
    "RGBToGrayscale": either_format(arrays.grey),
    "RMSNorm": _rms_norm,
    "Ravel": lambda x: reshape(x, [-1]),
    "Repeat": arrays.repeat,
    "Reshape": lambda x, newshape: reshape(x, ints(newshape)),
    "Resize": either_format(_resize),
    "Roll": lambda x, shift, axis=None: roll(x, _for_each_axis(shift, len(ints(axis)) or 1), ints(axis)),
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: softmax(floating(x), axes_of(x, axis)),
    "Sort": lambda x, axis=-1: arrays.ranked(*arrays.flat_without(x, axis))[0],
    "SpaceToDepth": partial(_blocks, mv.space_to_depth),
    "Split": _split,
    "Squeeze": arrays.squeeze,
    "Stack": lambda xs, axis=0: mv.stack(promoted(*xs), axis),
    "Std": _typed(floating, arrays.deviation),
    "Sum": _typed(summable, partial(arrays.reduction, "add")),
    "Swapaxes": lambda x, axis1, axis2: _move_axes(x, source=[axis1, axis2], destination=[axis2, axis1]),
    "Take": _take,
    "TakeAlongAxis": _take_along_axis,
    "Tensordot": lambda x1, x2, axes=2: _product(partial(arrays.tensordot, axes=axes), x1, x2),
    "Tile": _tile,
    "TopK": _top_k,
    "Transpose": lambda x, axes=None: arrays.transpose(x, axes),
    "Tril": lambda x, k=0: triangle(x, k, is_lower=True),
    "Triu": lambda x, k=0: triangle(x, k, is_lower=False),
    "Unstack": arrays.unstack,
    "Var": _typed(floating, arrays.variance),
    "Vstack": lambda xs: mv.concat([with_rank(x, 2) for x in _joined(xs)], 0),
    "ZerosLike": lambda x, dtype=None: _full_like(x, 0, dtype=dtype),
}
