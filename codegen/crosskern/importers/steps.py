"""The quantisation step of a tensor: 1 for codes, and the scale for a float that a model has dequantised."""

import re
from contextlib import suppress

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.convert import try_convert
from crosskern.importers.model import Layer, Model
from crosskern.importers.selection import select
from crosskern.ir.dtypes import carrier
from crosskern.ops.basic import known

# They only move their first operand's values.
_MOVES = {"identity", "reshape", "flatten", "transpose", "squeeze", "unsqueeze", "expand_dims", "slice"}
_GIVES_CODES = re.compile(r"(com\.microsoft\.)?(QuantizeLinear|DynamicQuantizeLinear|QLinear\w+)|RESCALE")


def _gives_codes(layer: Layer) -> bool:
    """QGemm gives floats, unless it has a scale and a zero point for its result."""
    return any(layer.inputs[7:]) if layer.op == "com.microsoft.QGemm" else bool(_GIVES_CODES.fullmatch(layer.op))


def quantisation_step(model: Model, name: str) -> float:
    """Returns 0 if the tensor has no step, or not the same for every value. Other layers need not be supported."""
    declared = model.declared.get(name)
    is_integer = declared is None or declared.dtype is None or carrier(declared.dtype).kind in "iu"
    if is_integer and declared and declared.scale:
        return 1.0
    layer = model.producers.get(name)
    while layer and layer.op.lower() in _MOVES:
        layer = model.producers.get(name := layer.inputs[0])
    if is_integer and layer and _gives_codes(layer) and name == layer.outputs[0]:
        return 1.0
    if layer and layer.op == "DEQUANTIZE":
        return model.declared[layer.inputs[0]].scale
    if layer and layer.op.removeprefix("com.microsoft.") == "DequantizeLinear":
        with suppress(InputError):
            graph = try_convert(select(model, outputs=layer.inputs[1:2]), {})
            if graph and len(scales := np.unique(known(graph.outputs[0].node, "scale"))) == 1:
                return abs(float(scales[0]))
    return 0.0
