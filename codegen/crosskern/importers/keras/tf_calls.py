"""The TensorFlow functions whose calls Keras 2 saves as TFOpLambda and SlicingOpLambda layers.

The first argument comes by position, and the others by TensorFlow's names for them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from crosskern.importers.keras import arrays
from crosskern.importers.keras.operands import alike, axes_of, ints, named_type, parts_of, tensor
from crosskern.importers.model import Converter, choice, require
from crosskern.importers.tensorflow import CONVERTERS as RAW
from crosskern.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops import linear
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, broadcast, cast, constant, counting, reshape
from crosskern.ops.indexing import coordinates, gather_nd, running, true_positions
from crosskern.ops.positional import batch_gather, one_hot, roll
from crosskern.ops.reductions import softmax
from crosskern.ops.subscripts import SliceMasks, strided_slice, subscript


def _raw_names(module: str, names: str) -> dict[str, str]:
    return {f"{module}.{name}": name.title().replace("_", "") for name in names.split()}


# By a function's name, the operator that computes it.
_UNARY = {
    **_raw_names(
        "math", "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp expm1 floor is_finite is_inf"
    ),
    **_raw_names("math", "is_nan log logical_not reciprocal rint round rsqrt sigmoid sign sin sinh softplus sqrt"),
    **_raw_names("math", "square tan tanh"),
    **_raw_names("nn", "elu relu relu6 selu softsign"),
    "identity": "Identity",
    "math.log1p": "Log1p",
    "math.negative": "Neg",
    "rank": "Rank",
    "stop_gradient": "Identity",
}
_BINARY = {
    **_raw_names("math", "add equal greater greater_equal less less_equal logical_and logical_or maximum minimum"),
    **_raw_names("math", "not_equal pow squared_difference"),
    **_raw_names("bitwise", "bitwise_and bitwise_or bitwise_xor"),
    "__operators__.add": "Add",
    "compat.v1.floor_div": "FloorDiv",
    "math.divide_no_nan": "DivNoNan",
    "math.floormod": "FloorMod",
    "math.multiply": "Mul",
    "math.subtract": "Sub",
    "realdiv": "RealDiv",
}
_REDUCTIONS = {"all": "min", "any": "max", "max": "max", "mean": "mean", "min": "min", "prod": "multiply", "sum": "add"}


def _unary(converter: Converter) -> Converter:
    return lambda x: converter(x)


def _binary(converter: Converter) -> Converter:
    return lambda x, y: converter(*alike(x, y))


def _divide(a: Node, b: Node) -> Node:
    dtype = a.dtype if a.dtype.kind == "f" else FLOAT32 if a.dtype.itemsize < 4 else FLOAT64
    return apply("divide", cast(a, dtype), cast(b, dtype))


def _boolean_mask(x: Node, *, mask: Any, axis: int = 0) -> Node:
    flags = tensor(mask)
    return mv.pick(reshape(x, (*x.shape[:axis], -1, *x.shape[axis + flags.rank :])), true_positions(flags), axis)


def _subscript(x: Any, slice_spec: Any = None) -> Node:
    """Converts `x[slice_spec]`, in which a dictionary stands for a slice."""
    x = tensor(x)
    if isinstance(slice_spec, Node) and slice_spec.dtype == BOOL:
        return _boolean_mask(x, mask=slice_spec)
    key = slice_spec if isinstance(slice_spec, list) else [slice_spec]
    return subscript(x, [slice(k["start"], k["stop"], k["step"]) if isinstance(k, dict) else k for k in key])


def _converted(x: Any, dtype: str | None = None, dtype_hint: str | None = None) -> Node:
    return tensor(x, named_type(dtype) if dtype else None)


def _position(op: str, x: Node, *, axis: Any = 0, output_type: str = "int64") -> Node | Sequence[Node]:
    return RAW[op](x, tensor(axis), output_type=named_type(output_type))


def _cumulative(op: str, x: Node, *, axis: Any = 0, exclusive: bool = False, reverse: bool = False) -> Node:
    return running(op, x, ints(axis, "axis")[0], exclusive, reverse)


def _count(x: Node, *, axis: Any = None, keepdims: bool = False, dtype: str = "int64") -> Node:
    return arrays.reduction("add", cast(cast(x, BOOL), named_type(dtype)), axis=axis, keepdims=keepdims)


def _norm(x: Node, *, ord: Any = "euclidean", axis: Any = None, keepdims: bool = False) -> Node:
    if len(ints(axis)) > 1:
        require("the order of the norm of a matrix", ord, "euclidean", "fro")
    return arrays.vector_norm(x, 2 if ord in ("euclidean", "fro") else ord, axes_of(x, axis), keepdims)


def _l2_normalize(x: Node, *, axis: Any = None, epsilon: float = 1e-12, dim: Any = None) -> Node:
    return arrays.l2_normalised(x, axes_of(x, axis if dim is None else dim), epsilon)


def _matmul(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Node:
    operands = zip(alike(a, b), (transpose_a or adjoint_a, transpose_b or adjoint_b), strict=True)
    left, right = (mv.matrix_transpose(x) if is_transposed else x for x, is_transposed in operands)
    return linear.matmul(left, right)


def _where(condition: Any, x: Any = None, y: Any = None) -> Node:
    return coordinates(cast(condition, BOOL)) if x is None else apply(select, tensor(condition), *alike(x, y))


def _split(x: Node, *, num_or_size_splits: Any, axis: Any = 0, num: int | None = None) -> Node | Sequence[Node]:
    if isinstance(num_or_size_splits, int):
        return arrays.equal_parts(x, num_or_size_splits, ints(axis, "axis")[0])
    return RAW["SplitV"](x, tensor(num_or_size_splits), tensor(axis), num_split=num)


def _strided_slice(
    x: Node,
    *,
    begin: Any,
    end: Any,
    strides: Any = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Node:
    bounds = [tensor(begin), tensor(end), tensor(strides or [1] * tensor(begin).size)]
    return strided_slice(x, bounds, SliceMasks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask))


def _gather(x: Any, indices: Any, *, axis: Any = None, batch_dims: int = 0, validate_indices: bool = False) -> Node:
    return batch_gather(tensor(x), tensor(indices), batch_dims if axis is None else ints(axis, "axis")[0], batch_dims)


def _gather_nd(x: Any, indices: Any, *, batch_dims: int = 0, bad_indices_policy: str = "") -> Node:
    require("bad_indices_policy", bad_indices_policy, "", "DEFAULT", "ERROR")
    return gather_nd(tensor(x), tensor(indices), batch_dims, wraps=False)


def _filled(value: int, shape: Any, *, dtype: str = "float32") -> Node:
    return broadcast(constant(value, named_type(dtype)), ints(shape, "shape"))


def _filled_like(value: int, x: Node, *, dtype: str | None = None, optimize: bool = True) -> Node:
    return broadcast(constant(value, named_type(dtype) if dtype else x.dtype), x.shape)


def _range(start: Any, limit: Any = None, delta: Any = 1, dtype: str | None = None) -> Node | Sequence[Node]:
    bounds = [tensor(x) for x in ((0, start, delta) if limit is None else (start, limit, delta))]
    widest = max((x.dtype for x in bounds), key=lambda own: (own.kind == "f", own.itemsize))
    return RAW["Range"](*(cast(x, named_type(dtype) if dtype else widest) for x in bounds))


def _one_hot(
    indices: Node, *, depth: Any, on_value: Any = None, off_value: Any = None, axis: int = -1, dtype: str | None = None
) -> Node:
    given = [tensor(x).dtype for x in (on_value, off_value) if x is not None]
    common = named_type(dtype) if dtype else next(iter(given), FLOAT32)
    on, off = (tensor(default if x is None else x, common) for x, default in ((on_value, 1), (off_value, 0)))
    return one_hot(indices, ints(depth, "depth")[0], on, off, axis)


def _sequence_mask(lengths: Node, *, maxlen: Any, dtype: str = "bool") -> Node:
    places = counting(ints(maxlen, "maxlen")[0], INT32)
    return cast(apply("less", places, cast(mv.unsqueeze(lengths, [-1]), INT32)), named_type(dtype))


def _sorted(part: int, x: Node, *, axis: int = -1, direction: str = "ASCENDING", stable: bool = False) -> Node:
    is_descending = choice("direction", direction, {"ASCENDING": False, "DESCENDING": True})
    return arrays.ranked(x, axis, is_descending=is_descending)[part]


def _top_k(x: Node, *, k: Any = 1, sorted: bool = True, index_type: str = "int32") -> Node | Sequence[Node]:
    return RAW["TopKV2"](x, tensor(k), sorted=sorted, index_type=named_type(index_type))


def _bias_add(x: Node, *, bias: Any, data_format: str = "NHWC") -> Node | Sequence[Node]:
    return RAW["BiasAdd"](*alike(x, bias), data_format="NCHW" if data_format.startswith("NC") else "NHWC")


CONVERTERS: dict[str, Converter] = {
    **{name: _unary(RAW[op]) for name, op in _UNARY.items()},
    **{name: _binary(RAW[op]) for name, op in _BINARY.items()},
    **{f"math.reduce_{name}": partial(arrays.reduction, op) for name, op in _REDUCTIONS.items()},
    **dict.fromkeys(("math.divide", "math.truediv"), _binary(_divide)),
    **dict.fromkeys(("cast", "convert_to_tensor"), _converted),
    "__operators__.getitem": _subscript,
    "argsort": partial(_sorted, 1),
    "broadcast_to": lambda x, shape: broadcast(tensor(x), ints(shape, "shape")),
    "clip_by_value": lambda x, clip_value_min, clip_value_max: RAW["ClipByValue"](
        *alike(x, clip_value_min, clip_value_max)
    ),
    # A function that TensorFlow 2 only wraps is saved under its name in TensorFlow 1.
    "compat.v1.boolean_mask": _boolean_mask,
    "compat.v1.gather": _gather,
    "compat.v1.gather_nd": _gather_nd,
    "compat.v1.math.scalar_mul": lambda scalar, x: apply("multiply", *alike(scalar, x)),
    "compat.v1.norm": _norm,
    "compat.v1.pad": lambda x, paddings, mode="constant", constant_values=0: arrays.pad(
        x, paddings, mode, constant_values
    ),
    "compat.v1.shape": lambda x, out_type="int32": constant(x.shape, named_type(out_type)),
    "compat.v1.size": lambda x, out_type="int32": constant(x.size, named_type(out_type)),
    "compat.v1.squeeze": arrays.squeeze,
    "compat.v1.transpose": lambda x, perm=None: arrays.transpose(x, perm),
    "concat": lambda values, axis: mv.concat(alike(*parts_of(values)), ints(axis, "axis")[0]),
    "ensure_shape": lambda x, shape: RAW["EnsureShape"](x, shape=["?" if n is None else n for n in shape]),
    "expand_dims": lambda x, axis: mv.unsqueeze(x, ints(axis, "axis")),
    "fill": lambda dims, value: broadcast(tensor(value), ints(dims, "shape")),
    "keras.backend.batch_flatten": lambda x: reshape(x, (x.shape[0], -1)),
    "linalg.band_part": lambda x, num_lower, num_upper: RAW["MatrixBandPart"](*map(tensor, (x, num_lower, num_upper))),
    "linalg.matmul": _matmul,
    "linalg.matrix_transpose": _unary(mv.matrix_transpose),
    "math.add_n": lambda inputs: RAW["AddN"](*alike(*parts_of(inputs))),
    "math.argmax": partial(_position, "ArgMax"),
    "math.argmin": partial(_position, "ArgMin"),
    "math.atan2": lambda y, x: RAW["Atan2"](*alike(y, x)),
    "math.count_nonzero": _count,
    "math.cumprod": partial(_cumulative, "multiply"),
    "math.cumsum": partial(_cumulative, "add"),
    "math.l2_normalize": _l2_normalize,
    "math.log_sigmoid": lambda x: apply(lambda v: -fn.softplus(-v), x),
    "math.reduce_logsumexp": arrays.log_sum_exp,
    "math.reduce_std": arrays.deviation,
    "math.reduce_variance": arrays.variance,
    "math.top_k": _top_k,
    "nn.bias_add": _bias_add,
    "nn.gelu": lambda x, approximate=False: apply(lambda v: fn.gelu(v, approximate), x),
    "nn.leaky_relu": lambda x, alpha=0.2: apply(fn.leaky_relu, x if x.dtype.kind == "f" else cast(x, FLOAT32), alpha),
    "nn.log_softmax": lambda x, axis=-1: softmax(x, [axis], log=True),
    "nn.silu": lambda x, beta=1.0: apply(lambda v: v * fn.sigmoid(v * beta), x),
    "nn.softmax": lambda x, axis=-1: softmax(x, [axis]),
    "one_hot": _one_hot,
    "ones": partial(_filled, 1),
    "ones_like": partial(_filled_like, 1),
    "range": _range,
    "repeat": lambda x, repeats, axis=None: arrays.repeat(tensor(x), repeats=repeats, axis=axis),
    "reshape": lambda x, shape: reshape(tensor(x), ints(shape, "shape")),
    "reverse": arrays.flip,
    "roll": lambda x, shift, axis: roll(x, ints(shift, "shift"), ints(axis, "axis")),
    "sequence_mask": _sequence_mask,
    "slice": lambda x, begin, size: RAW["Slice"](*map(tensor, (x, begin, size))),
    "sort": partial(_sorted, 0),
    "split": _split,
    "stack": lambda values, axis=0: mv.stack(alike(*parts_of(values)), axis),
    "strided_slice": _strided_slice,
    "tensordot": lambda a, b, axes: arrays.tensordot(*alike(a, b), axes=axes),
    "tile": lambda x, multiples: mv.tile(tensor(x), ints(multiples, "multiples")),
    "unstack": arrays.unstack,
    "where": _where,
    "zeros": partial(_filled, 0),
    "zeros_like": partial(_filled_like, 0),
}
