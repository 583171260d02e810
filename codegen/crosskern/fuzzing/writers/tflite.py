"""Writes TFLite files with the schema that comes with LiteRT."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike

from crosskern.ir.dtypes import Array, Shape


@dataclass(eq=False)
class Tensor:
    """A tensor of the model. One with `data` is a constant, unless `is_input`."""

    dtype: str
    shape: Shape = ()
    scale: Any = None
    zero_point: Any = 0
    axis: int = 0
    data: Array | None = None
    is_input: bool = False
    is_variable: bool = False
    name: str = ""
    signature: Shape | None = None
    sparse: bool = False


@dataclass
class Op:
    """An operator. `options` holds the name of its options table, without `Options`, and that table's fields."""

    name: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    options: tuple[Any, ...] = ()
    intermediates: Sequence[Tensor] = ()


def fixed(values: ArrayLike, dtype: str = "int32", **more: Any) -> Tensor:
    data = np.asarray(values, dtype)
    return Tensor(dtype, data.shape, data=data, **more)


def inputs_of(ops: Sequence[Op]) -> list[Tensor]:
    return list(dict.fromkeys(tensor for op in ops for tensor in op.inputs if tensor and tensor.is_input))


def serialise(ops: Sequence[Op], outputs: Sequence[Tensor] | None = None, setup: Sequence[Op] = ()) -> bytes:
    """Encodes a model, by default with the last operator's outputs. `setup` has a second subgraph's operators."""
    model = schema.ModelT()
    model.version, model.buffers, model.operatorCodes = 3, [schema.BufferT()], []
    model.subgraphs = [_subgraph(model, ops, outputs or ops[-1].outputs)]
    if setup:
        model.subgraphs.append(_subgraph(model, setup, []))
    return packed(model)


def packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _subgraph(model: Any, ops: Sequence[Op], outputs: Sequence[Tensor]) -> Any:
    tensors = list(dict.fromkeys(t for op in ops for t in (*op.inputs, *op.outputs, *op.intermediates) if t))

    def numbers(some: Sequence[Tensor | None]) -> list[int]:
        return [tensors.index(tensor) if tensor else -1 for tensor in some]

    graph = schema.SubGraphT()
    graph.tensors = [_tensor(model, tensor) for tensor in tensors]
    graph.inputs, graph.outputs, graph.operators = numbers(inputs_of(ops)), numbers(outputs), []
    for op in ops:
        code, stored = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, op.name, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode, code.customCode = min(code.builtinCode, 127), op.name
        code.version = 2 if op.name == "BROADCAST_TO" else 1
        stored.opcodeIndex = len(model.operatorCodes)
        stored.inputs, stored.outputs, stored.intermediates = map(numbers, (op.inputs, op.outputs, op.intermediates))
        if op.options:
            table, fields = op.options
            stored.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            stored.builtinOptions = getattr(schema, f"{table}OptionsT")()
            assert set(fields) <= set(vars(stored.builtinOptions))
            vars(stored.builtinOptions).update(fields)
        model.operatorCodes.append(code)
        graph.operators.append(stored)
    return graph


def _tensor(model: Any, tensor: Tensor) -> Any:
    stored = schema.TensorT()
    stored.name, stored.type = tensor.name, getattr(schema.TensorType, tensor.dtype.upper())
    stored.shape, stored.shapeSignature, stored.isVariable = list(tensor.shape), tensor.signature, tensor.is_variable
    if tensor.scale is not None:
        stored.quantization = quantization = schema.QuantizationParametersT()
        scales, zero_points = np.broadcast_arrays(np.atleast_1d(tensor.scale), tensor.zero_point)
        quantization.scale, quantization.zeroPoint = scales.tolist(), zero_points.tolist()
        quantization.quantizedDimension = tensor.axis
    if tensor.sparse:
        stored.sparsity = schema.SparsityParametersT()
    if tensor.data is not None and not tensor.is_input:
        stored.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT())
        model.buffers[-1].data = np.frombuffer(tensor.data.tobytes(), np.uint8)
    return stored
