"""The TFLite reader. Quantised operators give the same bits as LiteRT's reference kernels."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.bodies import Body, all_supported, layers_of
from crosskern.importers.model import Declared, Layer, Model
from crosskern.importers.tflite import control, custom, operators
from crosskern.importers.tflite.schema import Operator, Subgraph, Tensor, parse
from crosskern.importers.tflite.variables import BOOKKEEPING, Variables
from crosskern.ir.dtypes import INT8, DType, describe
from crosskern.ir.graph import Node
from crosskern.ops.basic import broadcast, constant

CONVERTERS = dict.fromkeys([*operators.CONVERTERS, *control.OPERATORS, *BOOKKEEPING])

# Options that repeat what the tensors say, or that `operators.choose` and `wide` make sure of.
_NO_EFFECT = re.compile(r"\w+_type|depth_multiplier|num|pot_scale_int16|values_count")
_STATEFUL = ("LSTM", "RNN", "SVDF")  # how the names of the operators that write variable tensors end
_MAX_DEPTH = 32  # of subgraphs within subgraphs


@dataclass(frozen=True, eq=False)
class _TypedLayer(Layer):
    """A layer whose results must have the types that the file states; otherwise its converter lacks that case."""

    dtypes: tuple[DType, ...] = ()

    def convert(self, operands: Sequence[Node | None]) -> Sequence[Node]:
        with np.errstate(all="ignore"):
            results = super().convert(operands)
        if tuple(x.dtype for x in results) != self.dtypes:
            given = ", ".join(x.dtype.name for x in operands if x)
            raise NotSupported(f"it is not supported from {given} to {', '.join(map(str, self.dtypes))}")
        return results


def read(path: Path) -> Model | None:
    subgraphs = parse(path.read_bytes())
    if not subgraphs:
        return None
    main, variables = subgraphs[0], Variables(subgraphs)
    declared = {tensor.name: _declared(tensor) for tensor in main.tensors}
    declared |= {
        x.name: Declared(np.dtype(object), None, obstacle=f"a {x.obstacle} tensor") for x in main.inputs if x.obstacle
    }
    layers = [
        layer
        for op in main.operators
        if (layer := variables.layer(op) if op.name in BOOKKEEPING else _layer(op, variables, subgraphs))
    ]
    return Model(
        path,
        layers=[*(layer for graph in subgraphs for layer in _stored(graph)), *variables.starts, *layers],
        inputs=[tensor.name for tensor in main.inputs],
        outputs=[variables.current(tensor) for tensor in main.outputs],
        declared=declared,
        states=variables.states,
        positions={tensor.name: position for position, tensor in enumerate(main.tensors)},
    )


def _layer(
    op: Operator, variables: Variables, subgraphs: Sequence[Subgraph], within: tuple[int, ...] = (0,)
) -> Layer | None:
    """Makes an operator's layer, or None if it has no results. `within` has the numbers of the subgraphs around it."""
    if not op.outputs:
        return None
    if op.name in control.OPERATORS:
        return _control(op, variables, subgraphs, within)
    name, converter = operators.choose(op)
    inputs = tuple(variables.current(tensor) if tensor else "" for tensor in op.inputs)
    if supplied := custom.layer(op, inputs, _declared):
        return supplied
    changed = [tensor for tensor in op.inputs if tensor and tensor.is_variable and op.name.endswith(_STATEFUL)]
    if changed and len(within) > 1:
        name, converter = f"{name} with a state, inside a subgraph", None
    readers = subgraphs[within[-1]].readers
    facts = {
        "ins": [tensor and tensor.encoding for tensor in op.inputs],
        "out": op.outputs[0].encoding,
        "outs": [tensor.encoding for tensor in op.outputs],
        "is_sole_reader": all(readers[x] == 1 for x in op.inputs if x and x.data is None),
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


def _control(op: Operator, variables: Variables, subgraphs: Sequence[Subgraph], within: tuple[int, ...]) -> Layer:
    run, options = control.OPERATORS[op.name]
    inputs, outputs = tuple(variables.current(x) if x else "" for x in op.inputs), tuple(x.name for x in op.outputs)
    bodies = []
    for number in (op.options.get(option, 0) for option in options):
        if number in within or not 0 < number < len(subgraphs) or len(within) > _MAX_DEPTH:
            return Layer(outputs[0], f"{op.name} of a missing or recursive subgraph", inputs, outputs, None)
        graph = subgraphs[number]
        layers = [
            layer for inner in graph.operators if (layer := _layer(inner, variables, subgraphs, (*within, number)))
        ]
        ends = ([tensor.name for tensor in end] for end in (graph.inputs, graph.outputs))
        bodies.append(Body([*_stored(graph), *layers], *ends))
    converter = partial(run, *bodies) if all_supported(*bodies) else None
    dtypes = tuple(x.encoding.dtype for x in op.outputs)
    return _TypedLayer(
        outputs[0], op.name, inputs, outputs, converter, dtypes=dtypes, inner=partial(layers_of, *bodies)
    )


def _stored(graph: Subgraph) -> list[Layer]:
    """Layers for the constants and for the variable tensors' initial values."""
    computed = {*graph.inputs, *(tensor for op in graph.operators for tensor in op.outputs)}
    stored = [t for t in graph.tensors if t not in computed and (t.data is not None or t.is_variable or 0 in t.shape)]
    return [
        Layer(
            t.name,
            f"{t.obstacle} constant".strip(),
            (),
            (t.name,),
            partial(_value, t) if t.obstacle in ("", "sparse", "int4") else None,
        )
        for t in stored
    ]


def _value(tensor: Tensor) -> Node:
    dtype, shape = tensor.encoding.dtype, tensor.shape
    if tensor.is_variable or tensor.data is None:
        return broadcast(constant(tensor.encoding.zero_point if dtype == INT8 and all(shape) else 0, dtype), shape)
    if tensor.sparsity:
        return constant(tensor.sparsity.dense(tensor.data, shape, dtype))
    count = math.prod(shape)
    size = -(-count // 2) if tensor.obstacle == "int4" else count * dtype.itemsize
    if tensor.data.size < size:
        raise InputError(f"it has {tensor.data.size} bytes for {describe(dtype, shape)}; export the model again")
    data = tensor.data[:size]
    if tensor.obstacle == "int4":  # two to a byte, the lower first
        data = (np.stack([data << 4, data], -1).view(INT8) >> 4).ravel()[:count]
    return constant((data != 0 if dtype.kind == "b" else data.view(dtype).copy()).reshape(shape))


def _declared(tensor: Tensor) -> Declared:
    encoding = tensor.encoding
    shape = tuple("?" if stated < 0 else n for n, stated in zip(tensor.shape, tensor.signature, strict=True))
    is_code = encoding.dtype.kind in "iu" and encoding.scales.size == encoding.zero_points.size == 1
    if is_code and np.isfinite(encoding.scales[0]) and abs(int(encoding.zero_points[0])) < 2**31:
        return Declared(encoding.dtype, shape, tensor.shape, float(encoding.scales[0]), int(encoding.zero_points[0]))
    return Declared(encoding.dtype, shape, tensor.shape)
