"""TensorFlowOpLayer, in which Keras saved a single node of a graph until TensorFlow 2.3."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from crosskern.importers.keras.operands import parts_of, tensor
from crosskern.importers.model import Converter, Layer, refuse_setting
from crosskern.importers.tensorflow import CONVERTERS as RAW
from crosskern.importers.tensorflow.layers import has_effect
from crosskern.ir.graph import Node

_TYPES = {"double": "float64", "float": "float32", "half": "float16"}  # the others have NumPy's names


def _attribute(described: Any) -> Any:
    """Decodes an AttrValue from the JSON form of Protocol Buffers."""
    match described:
        case {"list": lists}:
            return [_attribute({field: x}) for field, values in lists.items() for x in values]
        case {"i": number}:
            return int(number)
        case {"f": number}:
            return float(number)
        case {"b": truth}:
            return truth
        case {"s": text}:
            return base64.b64decode(text).decode()
        case {"type": name}:
            own = name.removeprefix("DT_").lower()
            return np.dtype(_TYPES.get(own, own))
        case {"shape": {"dim": dimensions}}:
            return [n if (n := int(dim.get("size", 0))) >= 0 else "?" for dim in dimensions]
    return None


def _node(given: Node | Sequence[Node], *, node_def: Any, constants: dict[str, Any]) -> Sequence[Node]:
    operands, op = list(parts_of(given)), node_def["op"]
    if op not in RAW:
        refuse_setting(f"its operator {op} is not supported")
        return operands
    for position in sorted(constants, key=int):
        operands.insert(int(position), tensor(constants[position]))
    stated = {name: _attribute(x) for name, x in node_def.get("attr", {}).items()}
    attributes = {name: x for name, x in stated.items() if has_effect(name)}
    return Layer(node_def.get("name", op), op, (), (), RAW[op], attributes.copy, stated).convert(operands)


CONVERTERS: dict[str, Converter] = {"TensorFlowOpLayer": _node}
