"""TFLite models for tests, and LiteRT's reference kernels to run them."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


@dataclass(eq=False)
class Tensor:
    """With `data` it is a constant, unless `is_input`."""

    dtype: str
    shape: tuple = ()
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    data: np.ndarray | None = None
    is_input: bool = False
    is_variable: bool = False
    name: str = ""
    signature: tuple | None = None
    sparse: bool = False


@dataclass
class Op:
    """`options` is the name of their table without `Options`, and its fields."""

    name: str
    inputs: list
    outputs: list
    options: tuple = ()
    intermediates: tuple = ()


def fixed(values, dtype="int32", **more):
    data = np.asarray(values, dtype)
    return Tensor(dtype, data.shape, data=data, **more)


def given(values, dtype=None, **more):
    return fixed(values, dtype or values.dtype.name, is_input=True, **more)


def inputs_of(ops):
    return list(dict.fromkeys(tensor for op in ops for tensor in op.inputs if tensor and tensor.is_input))


def serialise(ops, outputs=None, setup=()):
    """By default the last operator's outputs are the model's. `setup` has the operators of a second subgraph."""
    model = schema.ModelT()
    model.version, model.buffers, model.operatorCodes = 3, [schema.BufferT()], []
    model.subgraphs = [_subgraph(model, ops, outputs or ops[-1].outputs)]
    if setup:
        model.subgraphs.append(_subgraph(model, setup, []))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _subgraph(model, ops, outputs):
    tensors = list(dict.fromkeys(t for op in ops for t in (*op.inputs, *op.outputs, *op.intermediates) if t))

    def numbers(some):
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


def _tensor(model, tensor):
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


def run_reference(content, *runs):
    """The outputs of each run, for its inputs, of one fresh interpreter."""
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    for port, array in zip(interpreter.get_input_details(), runs[0], strict=True):
        interpreter.resize_tensor_input(port["index"], array.shape)
    interpreter.allocate_tensors()
    results = []
    for arrays in runs:
        for port, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        results.append([interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()])
    return results
