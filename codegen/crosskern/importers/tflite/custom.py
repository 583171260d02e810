"""Layers for the custom codes that a plug-in supplies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from flatbuffers import flexbuffers

from crosskern.errors import InputError
from crosskern.importers import custom
from crosskern.importers.model import Declared, Layer
from crosskern.importers.tflite import operators
from crosskern.importers.tflite.schema import Operator, Tensor

_PREFIX = "CUSTOM "
_RAW = "custom_options"  # the parameter by which a function asks for the bytes themselves
_MAX_VALUES = 100_000  # in the options. Their parts can be shared, so a few bytes could stand for any number.


def layer(op: Operator, inputs: Sequence[str], declared: Callable[[Tensor], Declared]) -> Layer | None:
    code, is_built_in = op.name.removeprefix(_PREFIX), op.name in operators.CONVERTERS
    if not (operator := custom.find("tflite", code, is_built_in)):
        return None
    if not op.name.startswith(_PREFIX):
        raise InputError(f"{operator.place} registers {code}, which is one of TFLite's own, and no custom code")
    if obstacles := {tensor.obstacle for tensor in (*op.inputs, *op.outputs) if tensor} - {"", "sparse"}:
        return Layer(op.outputs[0].name, f"{op.name} on {min(obstacles)} tensors", (*inputs,), _names(op), None)
    own = {name: declared(x) for name, x in zip(inputs, op.inputs, strict=True) if x}
    for y in op.outputs:  # the converter leaves out a shape that it does not know, which looks like a scalar's
        own[y.name] = declared(y) if y.shape else replace(declared(y), shape=None)
    is_raw = _RAW in custom.parameters(operator)
    attributes = partial(dict, {_RAW: op.custom_options}) if is_raw else partial(_attributes, op.custom_options)
    return custom.layer(operator, op.outputs[0].name, op.name, inputs, _names(op), attributes, own)


def _names(op: Operator) -> tuple[str, ...]:
    return tuple(tensor.name for tensor in op.outputs)


def _attributes(options: bytes) -> dict[str, Any]:
    """Decodes a FlexBuffers map. Names that start with `_` are the converter's notes."""
    budget = iter(range(_MAX_VALUES))

    def decoded(value: Any) -> Any:
        next(budget)
        if value.IsMap:
            return {key.AsKey: decoded(item) for key, item in zip(value.AsMap.Keys, value.AsMap.Values, strict=True)}
        if value.IsVector or value.IsTypedVector:
            return list(map(decoded, value.AsVector if value.IsVector else value.AsTypedVector))
        return value.Value

    try:
        found = decoded(flexbuffers.GetRoot(options)) if options else {}
        return {name: value for name, value in found.items() if not name.startswith("_")}
    except Exception:  # flatbuffers has no error of its own for other bytes
        raise InputError(f"its options are no FlexBuffers map; take their bytes in a parameter {_RAW}") from None
