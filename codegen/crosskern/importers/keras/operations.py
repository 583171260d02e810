"""The operations of `keras.ops` that reduce, multiply or rearrange tensors, and subscripts such as `x[:, 1:]`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from crosskern.importers.keras import arrays
from crosskern.importers.keras.operands import axes_of, for_each_axis, ints, named_type, tensor
from crosskern.importers.keras.promotion import floating, promoted, summable
from crosskern.importers.keras.signatures import with_settings_of
from crosskern.importers.model import Converter, require
from crosskern.ir.dtypes import BOOL, INT32
from crosskern.ir.graph import Node
from crosskern.ops import linear
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, as_axis, broadcast, broadcast_shapes, cast, reshape, with_rank
from crosskern.ops.einsum import einsum
from crosskern.ops.indexing import running
from crosskern.ops.positional import roll, triangle
from crosskern.ops.reductions import arg_reduce
from crosskern.ops.subscripts import subscript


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


def _product(body: Callable[..., Node], *values: Any) -> Node:
    """Keras multiplies integers as floats, and so not exactly."""
    operands = promoted(*map(tensor, values))
    require("the kind of its type", operands[0].dtype.kind, "f")
    return body(*operands)


def _dot(a: Node, b: Node) -> Node:
    return arrays.tensordot(a, b, axes=[[-1], [max(b.rank - 2, 0)]]) if a.rank and b.rank else apply("multiply", a, b)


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


def _slice(inputs: Node, start_indices: Any, shape: Any) -> Node:
    bounds = zip(ints(start_indices, "start"), ints(shape), inputs.shape, strict=True)
    return mv.take(inputs, {axis: mv.span(*bound) for axis, bound in enumerate(bounds)})


def _diff(x: Node, *, n: int = 1, axis: int = -1) -> Node:
    for _ in range(n):
        x = apply("subtract", mv.take(x, {axis: slice(1, None)}), mv.take(x, {axis: slice(-1)}))
    return x


def _full_like(x: Node, fill_value: Any, *, dtype: str | None = None) -> Node:
    return broadcast(tensor(fill_value, named_type(dtype) if dtype else x.dtype), x.shape)


def _top_k(x: Node, *, k: int, sorted: bool = True, is_stable: bool = True) -> list[Node]:
    require("sorted", sorted, True)
    return arrays.ranked(x, -1, k, is_descending=True)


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
    "BroadcastTo": lambda x, shape: broadcast(x, ints(shape)),
    "Concatenate": lambda xs, axis=0: mv.concat(_joined(xs), axis),
    "CountNonzero": lambda x, axis=None: arrays.reduction("add", summable(_TRUTH(x)), axis=axis),
    "Cumprod": partial(_cumulative, "multiply"),
    "Cumsum": partial(_cumulative, "add"),
    "Diff": _diff,
    "Dot": lambda x1, x2: _product(_dot, x1, x2),
    "Einsum": lambda *operands, subscripts: _product(lambda *xs: einsum(subscripts, xs), *operands),
    "ExpandDims": lambda x, axis: mv.unsqueeze(x, ints(axis)),
    "Flip": arrays.flip,
    "FullLike": _full_like,
    "GetItem": lambda x, key: subscript(x, key if isinstance(key, list) else [key]),
    "Hstack": lambda xs: mv.concat(parts := _joined(xs), min(parts[0].rank - 1, 1)),
    "Logsumexp": _typed(floating, arrays.log_sum_exp),
    "Matmul": lambda x1, x2: _product(linear.matmul, x1, x2),
    "Mean": _typed(floating, partial(arrays.reduction, "mean")),
    "Moments": _typed(floating, arrays.moments),
    "Moveaxis": _move_axes,
    "Norm": _norm,
    "OnesLike": lambda x, dtype=None: _full_like(x, 1, dtype=dtype),
    "Outer": lambda x1, x2: apply("multiply", *map(reshape, _joined([x1, x2]), [(-1, 1), (-1,)])),
    "Pad": _pad,
    "Prod": _typed(summable, partial(arrays.reduction, "multiply")),
    "Ravel": lambda x: reshape(x, [-1]),
    "Repeat": arrays.repeat,
    "Reshape": lambda x, newshape: reshape(x, ints(newshape)),
    "Roll": lambda x, shift, axis=None: roll(x, for_each_axis(shift, len(ints(axis)) or 1), ints(axis)),
    "Slice": _slice,
    "Sort": lambda x, axis=-1: arrays.ranked(*arrays.flat_without(x, axis))[0],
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
