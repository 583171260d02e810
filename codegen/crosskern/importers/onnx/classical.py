"""The classical models of `ai.onnx.ml`: here the operators that prepare features, and the table of all."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter, choice
from crosskern.importers.onnx import linear_models, trees
from crosskern.importers.onnx.maps import zip_map
from crosskern.importers.onnx.scores import NO_STRINGS, refuse_strings
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array, DType
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, clamp
from crosskern.ops.basic import apply, cast, compute, constant, counting, reshape
from crosskern.ops.checks import reject
from crosskern.ops.functions import is_nan
from crosskern.ops.movement import concat, gather, pad, pick, unsqueeze
from crosskern.ops.reductions import along, reduce


def _per_feature(values: Sequence[float], x: Node, dtype: DType, role: str) -> Node:
    """One value for all, or one for each position on the second axis. A vector is one row."""
    axis = min(x.rank - 1, 1)
    if len(values) == 1:
        return constant(values[0], dtype)
    if len(values) != x.shape[axis]:
        raise InputError(f"it has {len(values)} {role} for {x.shape[axis]} features")
    return along(constant(values, dtype), axis, x.rank)


def _scaler(x: Node, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Node:
    x = x if x.dtype == FLOAT64 else cast(x, FLOAT32)
    terms = _per_feature(offset, x, x.dtype, "offsets"), _per_feature(scale, x, x.dtype, "scales")
    return cast(apply(lambda value, centre, factor: (value - centre) * factor, x, *terms), FLOAT32)


def _normalizer(x: Node, *, norm: str = "MAX") -> Node:
    """MAX divides by the highest value, not by the largest magnitude. A row whose norm is 0 stays as it is."""
    x, axes = cast(x, FLOAT32), [min(x.rank - 1, 1)]
    norms: dict[str, Callable[[], Node]] = {
        "MAX": lambda: reduce("max", apply(lambda v: select(is_nan(v), -math.inf, v), x), axes),
        "L1": lambda: reduce("add", apply("abs", x), axes),
        "L2": lambda: apply("sqrt", reduce("add", apply("multiply", x, x), axes)),
    }
    return apply(lambda value, size: value / select(call("equal", size, 0), 1, size), x, choice("norm", norm, norms)())


def _binarizer(x: Node, *, threshold: float = 0.0) -> Node:
    return cast(apply("less", threshold, x if x.dtype.kind == "f" else cast(x, FLOAT64)), x.dtype)


def _imputer(
    x: Node,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Node:
    is_float = x.dtype.kind == "f"
    values = _per_feature(imputed_value_floats if is_float else imputed_value_int64s, x, x.dtype, "imputed values")
    missing = replaced_value_float if is_float else replaced_value_int64
    is_missing = apply(is_nan, x) if math.isnan(missing) else apply("equal", x, missing)
    return apply(select, is_missing, values, x)


def _position(x: Node, keys: Array) -> Node:
    """Finds by bisection the last key that equals each element, or `len(keys)` if none does. A NaN equals a NaN."""
    distinct, backwards = np.unique(keys[::-1], return_index=True)
    positions, count = len(keys) - 1 - backwards, int((distinct == distinct).sum())  # a NaN comes last
    table, found_at = constant(distinct), constant(positions, INT32)

    def position(*index: Index) -> Expr:
        value, below = x.at(*index), expr.const(0, INT32)
        for bit in reversed(range(max(count - 1, 0).bit_length())):
            below = select(table.at(clamp(below + (2**bit - 1), count)) < value, below + 2**bit, below)
        place = clamp(below, max(count, 1))
        found = select(call("equal", table.at(place), value), found_at.at(place), len(keys))
        return select(is_nan(value), int(positions[-1]), found) if count < len(distinct) else found

    return compute(x.shape, position)


def _one_hot_encoder(
    x: Node, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Node:
    refuse_strings(cats_strings)
    count, positions = len(cats_int64s), _position(cast(x, INT64), np.array(cats_int64s, INT64))
    if x.dtype.kind == "f":
        positions = apply(lambda value, n: select(is_nan(value), count, n), x, positions)
    if not zeros:
        reject(apply("equal", positions, count), "a value is in none of its categories")
    return cast(apply("equal", unsqueeze(positions, [x.rank]), counting(count, INT32)), FLOAT32)


def _label_encoder(
    x: Node,
    *,
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    keys_tensor: Array | None = None,
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    values_tensor: Array | None = None,
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Array | None = None,
    keys_strings: Sequence[str] = (),
    values_strings: Sequence[str] = (),
    classes_strings: Sequence[str] = (),
    default_string: str = "",
) -> Node:
    refuse_strings(keys_strings, values_strings, classes_strings)
    keys, values = _listed(keys_int64s, keys_floats, keys_tensor), _listed(values_int64s, values_floats, values_tensor)
    if keys.dtype.hasobject or values.dtype.hasobject:
        raise NotSupported(NO_STRINGS)
    if len(keys) != len(values):
        raise InputError(f"it has {len(keys)} keys and {len(values)} values")
    default = default_float if values.dtype.kind == "f" else default_int64
    table = np.append(values, np.asarray(default if default_tensor is None else default_tensor).astype(values.dtype))
    return pick(constant(table), _position(x, keys), 0)


def _listed(ints: Sequence[int], floats: Sequence[float], tensor: Array | None) -> Array:
    return np.array(floats or ints, FLOAT32 if floats else INT64) if tensor is None else tensor


def _array_feature_extractor(x: Node, indices: Node) -> Node:
    """A vector is one row."""
    if x.dtype.hasobject:
        raise NotSupported(NO_STRINGS)
    return gather(x if x.rank > 1 else reshape(x, (1, x.size)), reshape(indices, (indices.size,)), -1, wraps=False)


def _feature_vectorizer(*parts: Node, inputdimensions: Sequence[int]) -> Node:
    """Each part is cut or padded to its width."""
    rows = [reshape(x, (x.shape[0], math.prod(x.shape[1:])) if x.rank > 1 else (1, x.size)) for x in parts]
    widths = zip(rows, inputdimensions, strict=True)
    return concat([pad(cast(x, FLOAT32), [(0, 0), (0, width - x.shape[1])]) for x, width in widths], 1)


CONVERTERS: dict[str, Converter] = {
    "ai.onnx.ml.ArrayFeatureExtractor": _array_feature_extractor,
    "ai.onnx.ml.Binarizer": _binarizer,
    "ai.onnx.ml.FeatureVectorizer": _feature_vectorizer,
    "ai.onnx.ml.Imputer": _imputer,
    "ai.onnx.ml.LabelEncoder": _label_encoder,
    "ai.onnx.ml.Normalizer": _normalizer,
    "ai.onnx.ml.OneHotEncoder": _one_hot_encoder,
    "ai.onnx.ml.Scaler": _scaler,
    "ai.onnx.ml.ZipMap": zip_map,
    **linear_models.CONVERTERS,
    **trees.CONVERTERS,
}
