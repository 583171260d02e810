"""The TFLite reader. Quantised operators give the same bits as LiteRT's reference kernels."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Declared, Layer, Model
from crosskern.importers.tflite.operators import PLAIN, QUANTISED, choose
from crosskern.importers.tflite.schema import Operator, Subgraph, Tensor, parse
from crosskern.importers.tflite.variables import BOOKKEEPING, Variables
from crosskern.ir.dtypes import INT8, DType, describe
from crosskern.ir.graph import Node
from crosskern.ops.basic import broadcast, constant

CONVERTERS = {**PLAIN, **QUANTISED, **dict.fromkeys(BOOKKEEPING)}

# Options that repeat what the tensors say, or that only concern int16 activations.
_NO_EFFECT = re.compile(r"\w+_type|depth_multiplier|num|pot_scale_int16|values_count")


@dataclass(frozen=True, eq=False)
class _TypedLayer(Layer):
    """The file states each result's type, and a converter that disagrees has met a combination it does not know."""

    dtypes: tuple[DType, ...] = ()

    def convert(self, operands: Sequence[Node | None]) -> Sequence[Node]:
        with np.errstate(all="ignore"):
            results = super().convert(operands)
        if tuple(x.dtype for x in results) != self.dtypes:
            given = ", ".join(x.dtype.name for x in operands if x)
            raise InputError(f"it is not supported from {given} to {', '.join(map(str, self.dtypes))}")
        return results


def read(path: Path) -> Model | None:
    subgraphs = parse(path.read_bytes())
    if not subgraphs:
        return None
    main, variables = subgraphs[0], Variables(subgraphs)
    if odd := [tensor for tensor in main.inputs if tensor.obstacle]:
        raise InputError(f"{path}: {odd[0].obstacle} inputs, such as {odd[0].name!r}, are not supported")
    layers = [
        layer
        for op in main.operators
        if (layer := variables.layer(op) if op.name in BOOKKEEPING else _layer(op, variables))
    ]
    return Model(
        path,
        layers=[*(layer for graph in subgraphs for layer in _stored(graph)), *variables.starts, *layers],
        inputs=[tensor.name for tensor in main.inputs],
        outputs=[variables.current(tensor) for tensor in main.outputs],
        declared={tensor.name: _declared(tensor) for tensor in main.tensors},
        states=variables.states,
        positions={tensor.name: position for position, tensor in enumerate(main.tensors)},
    )


def _layer(op: Operator, variables: Variables) -> Layer | None:
    if not op.outputs:
        return None
    name, converter = choose(op)
    inputs = tuple(variables.current(tensor) if tensor else "" for tensor in op.inputs)
    changed = [tensor for tensor in op.inputs if tensor and tensor.is_variable and op.name.endswith("LSTM")]
    facts = {
        "ins": [tensor and tensor.encoding for tensor in op.inputs],
        "out": op.outputs[0].encoding,
        "intermediates": [tensor.encoding for tensor in op.intermediates],
    }
    return _TypedLayer(
        op.outputs[0].name,
        name,
        inputs,
        (*(tensor.name for tensor in op.outputs), *map(variables.advance, changed)),
        converter,
        lambda: {option: value for option, value in op.options.items() if not _NO_EFFECT.fullmatch(option)},
        facts,
        tuple(tensor.encoding.dtype for tensor in (*op.outputs, *changed)),
    )


def _stored(graph: Subgraph) -> list[Layer]:
    """Layers for the constants and for the variable tensors' initial values."""
    computed = {*graph.inputs, *(tensor for op in graph.operators for tensor in op.outputs)}
    stored = [t for t in graph.tensors if t not in computed and (t.data is not None or t.is_variable or 0 in t.shape)]
    return [
        Layer(t.name, f"{t.obstacle} constant".strip(), (), (t.name,), None if t.obstacle else partial(_value, t))
        for t in stored
    ]


def _value(tensor: Tensor) -> Node:
    dtype, shape = tensor.encoding.dtype, tensor.shape
    if tensor.is_variable or tensor.data is None:
        return broadcast(constant(tensor.encoding.zero_point if dtype == INT8 and all(shape) else 0, dtype), shape)
    size = math.prod(shape) * dtype.itemsize
    if tensor.data.size < size:
        raise InputError(f"it has {tensor.data.size} bytes for {describe(dtype, shape)}; export the model again")
    data = tensor.data[:size]
    return constant((data != 0 if dtype.kind == "b" else data.view(dtype).copy()).reshape(shape))


def _declared(tensor: Tensor) -> Declared:
    encoding = tensor.encoding
    shape = tuple("?" if stated < 0 else n for n, stated in zip(tensor.shape, tensor.signature, strict=True))
    is_code = encoding.dtype.kind in "iu" and encoding.scales.size == encoding.zero_points.size == 1
    if is_code and np.isfinite(encoding.scales[0]) and abs(int(encoding.zero_points[0])) < 2**31:
        return Declared(encoding.dtype, shape, tensor.shape, float(encoding.scales[0]), int(encoding.zero_points[0]))
    return Declared(encoding.dtype, shape, tensor.shape)
