"""Translates the CANN operators that a single ONNX node can compute.

A like spelling proves nothing: CANN's `mod` truncates where ONNX's `Mod` floors, and its `slice` takes sizes where
`Slice` takes ends. So a name is listed here only if CANN's specification, or its own reference code, bears it out.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from crosskern.errors import InputError
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.rows import Row, Tensor

# The codes of `dst_type`. ONNX's Cast saturates to the 8-bit floats and CANN's does not, so those are left out.
_TYPES = {0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16", 8: "uint32"}
_TYPES |= {9: "int64", 10: "uint64", 11: "float64", 12: "bool", 27: "bfloat16"}


@dataclass(frozen=True)
class _Operator:
    onnx: str
    inputs: int = 1  # how many of CANN's the node takes
    renamed: Mapping[str, str] = field(default_factory=dict)  # ONNX's names for CANN's attributes
    defaults: Mapping[str, Any] = field(default_factory=dict)  # those that are not ONNX's, by ONNX's names
    neutral: Mapping[str, Any] = field(default_factory=dict)  # attributes that ONNX lacks, with their no-op values
    adapt: Callable[[Row, dict[str, Any]], None] = lambda row, attributes: None  # it completes them, or refuses the row


def translate(row: Row) -> tuple[str, dict[str, Any]] | None:
    """Returns the equivalent ONNX operator and attributes, or None if the row's operator is not listed.

    An attribute with one of ONNX's own names is passed on as it is.
    """
    if not (operator := OPERATORS.get(row.operator)):
        return None
    if any(row.tensors[operator.inputs :]):
        raise _unsupported(row, f"with more than {operator.inputs} tensor(s)")
    given: dict[str, Any] = {}
    for name, value in row.attributes.items():
        if name in operator.neutral:
            if value != operator.neutral[name]:
                raise _unsupported(row, f"with {name} = {value!r:.60}")
        elif given.setdefault(own := operator.renamed.get(name, name), value) != value:
            raise InputError(f"{row.operator} has two attributes that set {own}; remove one")
    attributes = {**operator.defaults, **given}
    operator.adapt(row, attributes)
    return operator.onnx, attributes


def _unsupported(row: Row, case: str) -> Unsupported:
    return Unsupported(
        f"CANN's {row.operator} is not supported {case}; write the row with an api_name, "
        f"or name {OPERATORS[row.operator].onnx} if you mean ONNX's operator"
    )


def _tensors(row: Row) -> list[Tensor]:
    return [tensor for tensor in row.tensors if tensor]


def _refuse_signed_integers(row: Row, attributes: dict[str, Any]) -> None:
    """CANN does not specify how their quotients round, and its reference for `div` floors where ONNX truncates."""
    if any(tensor.dtype.kind == "i" for tensor in _tensors(row)):
        raise _unsupported(row, "for signed integers")


def _refuse_mixed_types(row: Row, attributes: dict[str, Any]) -> None:
    """CANN promotes them, and ONNX keeps the first."""
    if len({tensor.dtype for tensor in _tensors(row)}) > 1:
        raise _unsupported(row, "for tensors of different types")


def _refuse_nan(row: Row, attributes: dict[str, Any]) -> None:
    """CANN's reference gives 0 for it, and ONNX's gives NaN."""
    if any(math.isnan(value) for tensor in _tensors(row) for value in (tensor.low, *tensor.required)):
        raise _unsupported(row, "for NaN")


def _prelu(row: Row, attributes: dict[str, Any]) -> None:
    """CANN has a weight for each index of axis 1, and ONNX broadcasts from the last axis."""
    if len(tensors := _tensors(row)) < 2:
        raise _unsupported(row, "without a tensor of weights")
    x, weights = tensors
    aligned = (1,) * (len(x.shape) - len(weights.shape)) + weights.shape
    if math.prod(aligned) != math.prod(aligned[1:2]):
        raise _unsupported(row, f"for weights of shape {list(weights.shape)} on an input of rank {len(x.shape)}")


def _cast(row: Row, attributes: dict[str, Any]) -> None:
    if (code := attributes.pop("dst_type", None)) is not None:
        if not isinstance(code, int) or code not in _TYPES:
            raise _unsupported(row, f"with dst_type = {code!r:.60}")
        attributes["to"] = _TYPES[code]


def _global_lp_pool(row: Row, attributes: dict[str, Any]) -> None:
    """CANN's exponent is a float, and ONNX's an integer."""
    if isinstance(p := attributes.get("p"), float):
        if not p.is_integer():
            raise _unsupported(row, f"with p = {p}")
        attributes["p"] = int(p)


def _has_empty_axes(row: Row, attributes: dict[str, Any]) -> bool:
    return attributes.get("axes") in ([], ()) or any(0 in axes.shape for axes in _tensors(row)[1:])


def _reduce(row: Row, attributes: dict[str, Any]) -> None:
    """CANN drops the reduced axes, unless the row's output has them. It takes an empty list of axes for none."""
    declared = row.outputs[0].shape if row.outputs else None
    is_kept = declared is not None and any(len(x.shape) == len(declared) for x in _tensors(row)[:1])
    attributes.setdefault("keepdims", is_kept)
    if _has_empty_axes(row, attributes):
        attributes.setdefault("noop_with_empty_axes", True)


def _reduce_mean(row: Row, attributes: dict[str, Any]) -> None:
    if any(x.dtype.kind in "iu" for x in _tensors(row)[:1]):  # CANN does not specify how it rounds
        raise _unsupported(row, "for integers")
    _reduce(row, attributes)


def _reduce_log_sum_exp(row: Row, attributes: dict[str, Any]) -> None:
    if _has_empty_axes(row, attributes):
        raise _unsupported(row, "with an empty list of axes")
    _reduce(row, attributes)


_UNARY = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Expm1 Floor Log1p Mish Neg Reciprocal Relu Selu "
_UNARY += "Sigmoid Sin Sinh Softplus Softsign Sqrt Tan Tanh"
_BINARY = "Add CumSum Equal Expand Greater Less Mul Sub"
_NATURAL = {"base": -1, "scale": 1, "shift": 0}
_KEEP_DIMS = {"keep_dims": "keepdims"}

OPERATORS: Mapping[str, _Operator] = {
    **{name.lower(): _Operator(name) for name in _UNARY.split()},
    **{name.lower(): _Operator(name, 2) for name in _BINARY.split()},
    **{f"bitwise_{name.lower()}": _Operator(f"Bitwise{name}", 2) for name in ("And", "Or", "Xor")},
    **{
        f"reduce_{name.lower()}": _Operator(f"Reduce{name}", 2, _KEEP_DIMS, adapt=_reduce)
        for name in ("Max", "Min", "Prod", "Sum")
    },
    "reduce_mean": _Operator("ReduceMean", 2, _KEEP_DIMS, adapt=_reduce_mean),
    "reduce_log_sum_exp": _Operator("ReduceLogSumExp", 2, _KEEP_DIMS, adapt=_reduce_log_sum_exp),
    "cast": _Operator("Cast", adapt=_cast),
    "div": _Operator("Div", 2, adapt=_refuse_signed_integers),
    "elu": _Operator("Elu", neutral={"scale": 1, "input_scale": 1}),
    "exp": _Operator("Exp", neutral=_NATURAL),
    "gather_elements": _Operator("GatherElements", 2, {"dim": "axis"}),
    "gather_nd": _Operator("GatherND", 2),
    "gelu": _Operator("Gelu", defaults={"approximate": "tanh"}),
    "global_lp_pool": _Operator("GlobalLpPool", adapt=_global_lp_pool),
    "hard_sigmoid": _Operator("HardSigmoid", defaults={"alpha": 1 / 6}),
    "is_inf": _Operator("IsInf"),
    "is_nan": _Operator("IsNaN"),
    "leaky_relu": _Operator("LeakyRelu", renamed={"negative_slope": "alpha"}, defaults={"alpha": 0}),
    "log": _Operator("Log", neutral=_NATURAL),
    "mat_mul": _Operator("MatMul", 2, neutral={"transpose_x1": False, "transpose_x2": False}),
    "mod": _Operator("Mod", 2, defaults={"fmod": 1}),
    "pow": _Operator("Pow", 2, adapt=_refuse_mixed_types),
    "prelu": _Operator("PRelu", 2, adapt=_prelu),
    "range": _Operator("Range", 3, neutral={"is_closed": False}),
    "round": _Operator("Round", neutral={"decimals": 0}),
    "scatter_elements": _Operator("ScatterElements", 3),
    "sign": _Operator("Sign", adapt=_refuse_nan),
    "swish": _Operator("Swish", renamed={"scale": "alpha"}),
    "tile": _Operator("Tile", 2, {"multiples": "repeats"}),
    "transpose": _Operator("Transpose"),
}
