"""ATen's reductions, running totals and sorting."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Converter
from crosskern.importers.torch.arithmetic import power, truth
from crosskern.importers.torch.promotion import floating, is_float, pointwise, promoted
from crosskern.ir.dtypes import BOOL, INT32, INT64, UINT8, DType, carrier
from crosskern.ir.expr import call, select
from crosskern.ir.graph import Node
from crosskern.ops import indexing as ix
from crosskern.ops.basic import apply, cast, constant, reshape
from crosskern.ops.movement import gather, squeeze, take, unsqueeze
from crosskern.ops.precision import widened
from crosskern.ops.reductions import arg_reduce, reduce, shifted_log_sum_exp, softmax
from crosskern.ops.sorting import top_k

Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Node, dim: Dims) -> Sequence[int]:
    """Normalises a list of axes, where an empty one means all. A tensor of rank 0 accepts axis 0."""
    if not x.rank or dim is None or dim == []:
        return range(x.rank)
    return [dim] if isinstance(dim, int) else dim


def _summed(x: Node, dtype: DType | None) -> Node:
    """A narrow float that `dtype` asks for rounds the terms, which are then summed in float32."""
    return widened(cast(x, dtype if dtype is not None else x.dtype if is_float(x.dtype) else INT64))


def _ordered(x: Node) -> Node:
    return cast(x, INT32) if x.dtype == BOOL else x


def _total(op: str, x: Node, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Node:
    x = _summed(x, dtype)
    return cast(reduce(op, _ordered(x), _axes(x, dim), keepdim), x.dtype)


def _mean(x: Node, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Node:
    """Unlike its sum, PyTorch's mean does not round the terms to a narrow float."""
    return _total("mean", x, dim, keepdim, None if dtype is None else carrier(dtype))


def _peak(op: str, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    return reduce(op, x, _axes(x, dim), keepdim)


def _arg(op: str, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    if dim is None or not x.rank:
        return reshape(arg_reduce(op, reshape(_ordered(x), [-1]), 0, False), [1] * x.rank if keepdim else [])
    return arg_reduce(op, _ordered(x), dim, keepdim)


def _extreme(op: str, x: Node, dim: int | None = None, keepdim: bool = False, other: Node | None = None) -> list[Node]:
    if other:
        return [pointwise(op, x, other)]
    return [_peak(op, x)] if dim is None else [_peak(op, x, dim, keepdim), _arg(op, x, dim, keepdim)]


def _quantifier(op: str, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    """Converts `any` or `all`, for which an empty list means no axes."""
    found = reduce(op, truth(x), [] if dim == [] else _axes(x, dim), keepdim)
    return cast(found, UINT8) if x.dtype == UINT8 else found


def _spread(
    is_root: bool,
    x: Node,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> list[Node]:
    """Returns the variance or the standard deviation, and the mean."""
    axes = _axes(x, dim)
    mean = reduce("mean", x, axes)
    freedom = max(math.prod(x.shape[axis] for axis in axes) - (unbiased if correction is None else correction), 0)
    if not is_root:
        squares = reduce("add", apply(lambda v, m: (v - m) * (v - m), x, mean), axes, keepdim)
        return [apply("divide", squares, freedom), reshape(mean, squares.shape)]
    # PyTorch sums in float64. In units of the largest deviation, float32 squares neither overflow nor vanish either.
    largest = reduce("max", apply(lambda v, m: call("abs", v - m), x, mean), axes)
    unit = apply(lambda d: select(d > 0, d, 1), largest)
    squares = reduce("add", apply(lambda v, m, u: (v - m) / u * ((v - m) / u), x, mean, unit), axes, keepdim)
    root = apply(lambda total, u: call("sqrt", total / freedom) * u, squares, reshape(unit, squares.shape))
    return [root, reshape(mean, root.shape)]


def vector_norm(x: Node, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Node:
    sizes, axes = apply("abs", _summed(x, dtype)), _axes(x, dim)
    if math.isinf(ord):
        return reduce("max" if ord > 0 else "min", sizes, axes, keepdim)
    if ord == 0:
        return reduce("add", cast(truth(sizes), sizes.dtype), axes, keepdim)
    return power(reduce("add", power(sizes, ord), axes, keepdim), 1 / ord)


def _norm(x: Node, p: float | None = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Node:
    return vector_norm(x, 2 if p is None else p, dim, keepdim, dtype)


def _log_sum_exp(x: Node, dim: Dims, keepdim: bool = False) -> Node:
    x, axes = cast(x, floating(x.dtype)), _axes(x, dim)
    result = shifted_log_sum_exp(x, axes)
    return result if keepdim else squeeze(result, axes)


def _softmax(log: bool, x: Node, dim: int, dtype: DType | None = None, half_to_float: bool = False) -> Node:
    x = cast(x, np.dtype("float32")) if half_to_float else x
    return softmax(x if dtype is None else widened(cast(x, dtype)), _axes(x, dim), log)


def _safe_softmax(x: Node, dim: int, dtype: DType | None = None) -> Node:
    """Computes a softmax in which a row that is all masked gives zeros."""
    peak = reduce("max", x, _axes(x, dim))
    return apply(lambda p, m: select(call("equal", m, -math.inf), 0, p), _softmax(False, x, dim, dtype), peak)


def _running(op: str, x: Node, dim: int, dtype: DType | None = None) -> Node:
    x = _summed(x, dtype)
    return cast(ix.running(op, _ordered(x), dim, False, False), x.dtype) if x.rank else x


def _top_k(x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Node]:
    if not x.size or not x.rank:
        shape = [k if axis == dim % x.rank else extent for axis, extent in enumerate(x.shape)]
        return [reshape(x, shape), constant(np.zeros(shape, INT64))]
    values, indices = top_k(_ordered(x), k, dim, largest)
    return [cast(values, x.dtype), indices]


def _sort(x: Node, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Node]:
    return _top_k(x, x.shape[dim] if x.rank else 1, dim, descending)


def _kth(x: Node, k: int, dim: int = -1, keepdim: bool = False) -> list[Node]:
    if k < 1:
        raise InputError(f"there is no value number {k}")
    if not x.rank:
        return _top_k(x, 1)
    parts = (take(y, {dim: slice(k - 1, k)}) for y in _top_k(x, k, dim, largest=False))
    return [y if keepdim else squeeze(y, [dim]) for y in parts]


def _median(x: Node, dim: int | None = None, keepdim: bool = False) -> Node | list[Node]:
    if dim is None:
        return _median_along(reshape(x, [-1]), 0, False)[0]
    return _median_along(x, dim, keepdim) if x.rank else _top_k(x, 1)


def _median_along(x: Node, dim: int, keepdim: bool) -> list[Node]:
    """The lower of two middle values, or else the first NaN."""
    middle, top = _kth(x, (x.shape[dim] + 1) // 2, dim, True), _top_k(x, 1, dim)
    is_number = apply(lambda v: call("equal", v, v), top[0])
    parts = (apply(select, is_number, *pair) for pair in zip(middle, top, strict=True))
    return [y if keepdim else squeeze(y, [dim]) for y in parts]


def _distances(x1: Node, x2: Node, p: float = 2, compute_mode: int | None = None) -> Node:
    return vector_norm(apply("subtract", unsqueeze(x1, [-2]), unsqueeze(x2, [-3])), p, -1)


def _pair_distances(x: Node, p: float = 2) -> Node:
    first, second = (gather(x, constant(rows), 0) for rows in np.triu_indices(x.shape[0], 1))
    return vector_norm(apply("subtract", first, second), p, -1)


def _cosine_similarity(x1: Node, x2: Node, dim: int = 1, eps: float = 1e-8) -> Node:
    shape, dtype = np.broadcast_shapes(x1.shape, x2.shape), promoted(x1.dtype, x2.dtype)
    whole = (apply(lambda v: v, cast(x, dtype), shape=shape) for x in (x1, x2))
    units = (apply(lambda v, n: v / call("max", n, eps), x, vector_norm(x, 2, dim, True)) for x in whole)
    return _total("add", apply("multiply", *units), dim)


CONVERTERS: dict[str, Converter] = {
    **{op: partial(_extreme, op) for op in ("max", "min")},
    **{f"a{op}": partial(_peak, op) for op in ("max", "min")},
    **{f"arg{op}": partial(_arg, op) for op in ("max", "min")},
    "_safe_softmax": _safe_softmax,
    "all": partial(_quantifier, "min"),
    "any": partial(_quantifier, "max"),
    "argsort": lambda x, dim=-1, descending=False, stable=None: _sort(x, dim, descending)[1],
    "cdist _cdist_forward": _distances,
    "cosine_similarity": _cosine_similarity,
    "count_nonzero": lambda x, dim=None: _total("add", truth(x), dim),
    "cumprod": partial(_running, "multiply"),
    "cumsum": partial(_running, "add"),
    "kthvalue": _kth,
    "linalg_vector_norm": vector_norm,
    "log_softmax _log_softmax": partial(_softmax, True),
    "logsumexp": _log_sum_exp,
    "mean": _mean,
    "median": _median,
    "norm": _norm,
    "pdist _pdist_forward": _pair_distances,
    "prod": partial(_total, "multiply"),
    "softmax _softmax": partial(_softmax, False),
    "sort": _sort,
    "std std_mean": partial(_spread, True),
    "sum": partial(_total, "add"),
    "topk": _top_k,
    "var var_mean": partial(_spread, False),
}
