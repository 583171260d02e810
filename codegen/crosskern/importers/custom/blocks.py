"""The building blocks of custom operators: some of NumPy's functions, on nodes.

Each has the parameters of NumPy's that it supports. Where NumPy would compute in float64 or float16, they use float32,
unless a tensor is float64 already.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.custom.scalars import OF_TRUTHS, UFUNCS
from crosskern.ir import expr
from crosskern.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from crosskern.ir.graph import Node
from crosskern.ir.sizes import Size
from crosskern.ops import basic, indexing, linear, reductions
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, as_axis, cast, constant
from crosskern.ops.einsum import einsum
from crosskern.ops.sorting import top_k
from crosskern.ops.subscripts import sized


def as_node(value: Any, dtype: DType | None = None) -> Node:
    """A tensor, a number, an extent or an array as a node."""
    node = value if isinstance(value, Node) else constant(value, dtype)
    return cast(node, _computed_in(node.dtype, [value]) if dtype is None else dtype)


def _weak(value: Any) -> Any:
    """What NumPy's promotion is to see of a value. Python's numbers and extents yield to the tensors."""
    if isinstance(value, Size):
        return 0
    return value.dtype if isinstance(value, Node) else value if type(value) in (int, float) else np.asarray(value).dtype


def _computed_in(dtype: DType, values: Sequence[Any]) -> DType:
    is_wide = any(isinstance(x, Node) and x.dtype == FLOAT64 for x in values)
    return FLOAT32 if dtype.kind == "f" and not is_wide else dtype


def _promoted(*values: Any) -> list[Node]:
    dtype = _computed_in(np.result_type(*map(_weak, values)), values)
    return [as_node(value, dtype) for value in values]


def ufunc(function: np.ufunc, *values: Any) -> Node:
    name = function.__name__
    if name not in (*UFUNCS, *_WHOLE):
        raise no_block(name)
    weak = (x if isinstance(x, np.dtype) else type(x) for x in map(_weak, values))
    types = [_computed_in(dtype, values) for dtype in function.resolve_dtypes((*weak, None))]
    name = OF_TRUTHS.get(name, name) if types[0] == BOOL else name
    nodes = [as_node(value, dtype) for value, dtype in zip(values, types, strict=False)]
    if name in _WHOLE:
        return _WHOLE[name](*nodes)
    numbers = [np.isscalar(value) for value in values]  # they go into the expression, where they can simplify it

    def body(*tensors: expr.Expr) -> expr.Expr:
        others, rows = iter(tensors), zip(values, types, numbers, strict=False)
        return UFUNCS[name](*(expr.const(x, dtype) if is_number else next(others) for x, dtype, is_number in rows))

    return apply(body, *(x for x, is_number in zip(nodes, numbers, strict=True) if not is_number))


def no_block(name: str) -> InputError:
    return InputError(f"{name} is not among the building blocks; compose it of those, or write it in C")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence | np.ndarray) else [value]


def _axes(x: Node, axis: Any) -> list[int]:
    return list(range(x.rank)) if axis is None else [as_axis(a, x.rank) for a in _listed(axis)]


def _along(x: Any, axis: int | None) -> tuple[Node, int]:
    """Without an axis, NumPy works on the flattened tensor."""
    x = as_node(x)
    return (basic.reshape(x, [x.size]), 0) if axis is None else (x, as_axis(axis, x.rank))


def _summable(x: Node) -> Node:
    return cast(x, np.zeros(1, x.dtype).sum().dtype)


def _reduction(op: str, prepare: Callable[[Node], Node] = lambda x: x) -> Callable[..., Node]:
    return lambda a, axis=None, *, keepdims=False: reductions.reduce(op, prepare(a), _axes(a, axis), keepdims)


def _position(op: str, a: Node, axis: int | None = None, *, keepdims: bool = False) -> Node:
    x, along = _along(a, axis)
    found = reductions.arg_reduce(op, x, along, keepdims)
    return basic.with_rank(found, a.rank) if keepdims else found


def _cumsum(a: Node, axis: int | None = None) -> Node:
    return indexing.running("add", *_along(_summable(a), axis), exclusive=False, reverse=False)


def _sorted(part: int, a: Node, axis: int | None = -1, kind: str | None = None, *, stable: bool = True) -> Node:
    x, along = _along(a, axis)
    return top_k(x, x.shape[along], along, largest=False)[part]


def _where(condition: Any, x: Any, y: Any) -> Node:
    return apply(expr.select, as_node(condition, BOOL), *_promoted(x, y))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Node:
    for function, bound in (np.maximum, a_min), (np.maximum, min), (np.minimum, a_max), (np.minimum, max):
        a = a if bound is None else ufunc(function, a, bound)
    return as_node(a)


def _concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Node:
    return mv.concat([_along(x, axis)[0] for x in _promoted(*arrays)], axis or 0)


def _split(ary: Node, indices_or_sections: Any, axis: int = 0) -> list[Node]:
    if isinstance(count := indices_or_sections, int | np.integer):
        return mv.split(ary, axis, [ary.shape[axis] // int(count)] * count)
    return [mv.take(ary, {axis: slice(*ends)}) for ends in pairwise([None, *indices_or_sections, None])]


def _swapaxes(a: Node, axis1: int, axis2: int) -> Node:
    order = list(range(a.rank))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return mv.transpose(a, order)


def _pad(array: Node, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Node:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise no_block(f"pad with the mode {mode!r}")
    if np.ndim(constant_values):
        raise no_block("pad with several constants")
    if (np.asarray(pad_width) < 0).any():
        raise InputError("pad takes no negative width")
    return mv.pad(array, np.broadcast_to(pad_width, (array.rank, 2)).tolist(), constant_values, mode)


def _take(a: Any, indices: Any, axis: int | None = None) -> Node:
    x, along = _along(a, axis)
    return mv.gather(x, as_node(indices), along)


def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Node:
    (x, along), chosen = _along(arr, axis), as_node(indices)
    if x.rank != chosen.rank:
        raise InputError("take_along_axis needs indices with as many axes as the tensor")
    across = basic.broadcast_shapes(*((*y.shape[:along], 1, *y.shape[along + 1 :]) for y in (x, chosen)))
    return mv.gather_elements(basic.broadcast(x, across), basic.broadcast(chosen, across), along)


def _windows(x: Node, window_shape: Any, axis: Any = None) -> Node:
    windows, shape = list(zip(_axes(x, axis), map(int, _listed(window_shape)), strict=True)), list(x.shape)
    for a, size in windows:
        shape[a] -= size - 1
        if shape[a] < 1:
            raise InputError(f"a window of {size} does not fit an axis of {x.shape[a]}")

    def element(*index: Any) -> expr.Expr:
        position = list(index[: x.rank])
        for (a, _), tap in zip(windows, index[x.rank :], strict=True):
            position[a] += tap
        return x.at(*position)

    return basic.compute([*shape, *(size for _, size in windows)], element)


def layout_like(x: Any, dtype: Any = None, *, shape: Any = None) -> tuple[tuple[int, ...], DType]:
    """The shape and the type that `empty_like` and its relatives give."""
    return x.shape if shape is None else basic.as_shape(_listed(shape)), np.dtype(x.dtype if dtype is None else dtype)


def _full_like(a: Node, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Node:
    extents, own = layout_like(a, dtype, shape=shape)
    return basic.broadcast(as_node(fill_value, own), extents)


def _broadcast_to(array: Node, shape: Any) -> Node:
    if (spread := basic.broadcast(array, _listed(shape))).shape != tuple(_listed(shape)):
        raise InputError(f"cannot broadcast {list(array.shape)} to {_listed(shape)}")
    return spread


def subscript(x: Node, key: Any) -> Node:
    """`x[key]`, with numbers, slices, None and an ellipsis, or with one array of indices in place of the numbers."""
    parts = list(key) if isinstance(key, tuple) else [key]
    numbers = [part for part in parts if isinstance(part, int | np.integer | Size)]
    arrays = [part for part in parts if isinstance(part, Node | np.ndarray | list)]
    if (arrays and len(arrays) + len(numbers) > 1) or any(isinstance(part, bool) for part in parts):
        raise no_block("indexing by a truth value, or by an array beside other arrays or numbers,")
    unnamed, axis = x.rank - sum(part is not None and part is not ... for part in parts), 0
    if unnamed < 0 or sum(part is ... for part in parts) > 1:
        raise InputError(f"there are too many indices for a tensor of rank {x.rank}")
    for part in parts:
        rank = x.rank
        if part is ...:
            axis += unnamed
            continue
        if part is None:
            x, rank = mv.unsqueeze(x, [axis]), rank + 1
        elif isinstance(part, slice):
            x = mv.take(x, {axis: sized(part, x.shape[axis])})
        else:
            x = mv.gather(x, as_node(part), axis)
        axis += 1 + x.rank - rank
    return x


_WHOLE: dict[str, Callable[..., Node]] = {"matmul": linear.matmul, "power": basic.power}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    np.round: lambda a: apply("rint", a) if a.dtype.kind == "f" else a,
    np.astype: lambda x, dtype: cast(x, np.dtype(dtype)),
    np.asarray: lambda a, dtype=None: as_node(a, None if dtype is None else np.dtype(dtype)),
    np.sum: _reduction("add", _summable),
    np.prod: _reduction("multiply", _summable),
    np.mean: _reduction("mean", lambda x: x if x.dtype.kind == "f" else cast(x, FLOAT32)),
    np.max: _reduction("max"),
    np.min: _reduction("min"),
    np.argmax: partial(_position, "max"),
    np.argmin: partial(_position, "min"),
    np.cumsum: _cumsum,
    np.sort: partial(_sorted, 0),
    np.argsort: partial(_sorted, 1),
    np.einsum: lambda equation, *operands: einsum(equation, _promoted(*operands)),
    np.reshape: lambda a, shape: basic.reshape(a, _listed(shape)),
    np.ravel: lambda a: _along(a, None)[0],
    np.copy: lambda a: a,
    np.transpose: lambda a, axes=None: mv.transpose(a, reversed(range(a.rank)) if axes is None else axes),
    np.swapaxes: _swapaxes,
    np.expand_dims: lambda a, axis: mv.unsqueeze(a, _listed(axis)),
    np.squeeze: lambda a, axis=None: mv.squeeze(a, None if axis is None else _listed(axis)),
    np.broadcast_to: _broadcast_to,
    np.concatenate: _concatenate,
    np.stack: lambda arrays, axis=0: mv.stack(_promoted(*arrays), axis),
    np.split: _split,
    np.pad: _pad,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.lib.stride_tricks.sliding_window_view: _windows,
    np.full_like: _full_like,
    np.zeros_like: lambda a, dtype=None, *, shape=None: _full_like(a, 0, dtype, shape=shape),
    np.ones_like: lambda a, dtype=None, *, shape=None: _full_like(a, 1, dtype, shape=shape),
}
