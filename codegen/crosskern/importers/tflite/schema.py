"""A TFLite flatbuffer as plain records. All of it is decoded at once, so damage shows here and nowhere else."""

import inspect
import re
import struct
from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from typing import Any

import numpy as np
import tflite
from flatbuffers import flexbuffers, number_types

from crosskern.importers.tflite.encoding import Encoding
from crosskern.importers.tflite.sparse import Level, Sparsity
from crosskern.ir.dtypes import C_TYPES, CARRIERS, FLOAT16, FLOAT32, INT8, INT64, UINT8, Array, DType, Shape


@cache
def _names(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if not name.startswith("_")}


POST_PROCESS = "CUSTOM TFLite_Detection_PostProcess"
TRANSPOSE_BIAS = "CUSTOM Convolution2DTransposeBias"

_BUILTIN_CODE = 10  # where the table of an OperatorCode has that field
_OPERATORS, _TYPES = _names(tflite.BuiltinOperator), _names(tflite.TensorType)
_ENUMERATIONS = {
    "fused_activation_function": _names(tflite.ActivationFunctionType),
    "mode": _names(tflite.MirrorPadMode),
    "padding": _names(tflite.Padding),
    "weights_format": _names(tflite.FullyConnectedOptionsWeightsFormat),
}
_DTYPES = {dtype.name: dtype for dtype in C_TYPES if dtype == FLOAT16 or dtype not in CARRIERS}


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape
    signature: Shape  # the shape, with -1 where it is dynamic
    encoding: Encoding
    data: Array | None  # bytes
    is_variable: bool
    obstacle: str  # what kind of tensor it is, if few operators or none take that
    sparsity: Sparsity | None


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...]
    options: dict[str, Any]
    custom_options: bytes


@dataclass(frozen=True)
class Subgraph:
    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]

    @cached_property
    def readers(self) -> Counter[Tensor | None]:
        """How often each tensor is read, by an operator or as an output."""
        return Counter([*self.outputs, *(tensor for op in self.operators for tensor in op.inputs)])


def parse(content: bytes) -> list[Subgraph]:
    """Returns the subgraphs, the main one first, or none if this is not a valid TFLite file."""
    if content[4:8] != b"TFL3":
        return []
    try:
        model = tflite.Model.GetRootAs(content)
        buffers = [_buffer(buffer, content) for buffer in _tables(model, "Buffers")]
        names = [_operator_name(code) for code in _tables(model, "OperatorCodes")]
        taken: set[str] = set()
        return [_subgraph(graph, buffers, names, taken) for graph in _tables(model, "Subgraphs")]
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error):
        return []


def _tables(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(n) for n in range(getattr(table, f"{field}Length")())]


def _vector(table: Any, field: str, dtype: DType = INT64) -> Array:
    values = getattr(table, f"{field}AsNumpy")() if table else None
    return values.astype(dtype) if isinstance(values, np.ndarray) else np.empty(0, dtype)


def _ints(table: Any, field: str) -> Shape:
    return tuple(_vector(table, field).tolist())


def _buffer(buffer: Any, content: bytes) -> Array | None:
    if buffer.Offset() > 1:  # a large model keeps its weights behind the flatbuffer
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    data: Array | None = buffer.DataAsNumpy() if buffer.DataLength() else None
    return data


def _operator_name(code: Any) -> str:
    """Names an operator.

    LiteRT takes the larger of its old and new code fields; `BuiltinCode` would ignore the new one.
    """
    number = max(code.DeprecatedBuiltinCode(), code._tab.GetSlot(_BUILTIN_CODE, 0, number_types.Int32Flags))
    name = _OPERATORS.get(number, f"builtin operator {number}")
    return f"CUSTOM {_text(code.CustomCode())}" if name == "CUSTOM" else name


def _text(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")


def _subgraph(graph: Any, buffers: list[Array | None], names: list[str], taken: set[str]) -> Subgraph:
    tensors = {n: _tensor(tensor, n, buffers, taken) for n, tensor in enumerate(_tables(graph, "Tensors"))}

    def listed(table: Any, field: str) -> tuple[Tensor, ...]:
        return tuple(tensors[n] for n in _ints(table, field))

    operators = tuple(
        Operator(
            names[op.OpcodeIndex()],
            tuple(None if n == -1 else tensors[n] for n in _ints(op, "Inputs")),
            listed(op, "Outputs"),
            listed(op, "Intermediates"),
            _CUSTOM_OPTIONS.get(names[op.OpcodeIndex()], _options)(op),
            _vector(op, "CustomOptions", UINT8).tobytes(),
        )
        for op in _tables(graph, "Operators")
    )
    return Subgraph(tuple(tensors.values()), listed(graph, "Inputs"), listed(graph, "Outputs"), operators)


def _tensor(tensor: Any, position: int, buffers: list[Array | None], taken: set[str]) -> Tensor:
    name = _text(tensor.Name())
    while not name or name in taken:
        name += f"#{position}"
    taken.add(name)
    shape, signature = _ints(tensor, "Shape"), _ints(tensor, "ShapeSignature")
    if min(shape, default=0) < 0:
        raise ValueError("a negative extent")
    kind, stated = _TYPES.get(tensor.Type(), f"type {tensor.Type()}").lower(), tensor.Quantization()
    encoding = Encoding(
        _DTYPES.get(kind, INT8 if kind == "int4" else FLOAT32),
        _vector(stated, "Scale", FLOAT32),
        _vector(stated, "ZeroPoint"),
        stated.QuantizedDimension() if stated else 0,
    )
    obstacles = {
        kind: kind not in _DTYPES,
        "sparse": tensor.Sparsity(),
        "block-quantised": stated and stated.DetailsType(),
    }
    return Tensor(
        name,
        shape,
        signature if len(signature) == len(shape) else shape,
        encoding,
        buffers[tensor.Buffer()] if tensor.Buffer() else None,
        tensor.IsVariable(),
        next((what for what, applies in obstacles.items() if applies), ""),
        _sparsity(tensor.Sparsity()) if tensor.Sparsity() else None,
    )


def _sparsity(stated: Any) -> Sparsity:
    def vector(level: Any, field: str) -> Array | None:
        table = _member(level, field, tflite.SparseIndexVector)
        return _vector(table, "Values") if level.Format() == tflite.DimensionType.SPARSE_CSR else None

    levels = _tables(stated, "DimMetadata")
    return Sparsity(
        _ints(stated, "TraversalOrder"),
        _ints(stated, "BlockMap"),
        tuple(Level(x.DenseSize(), vector(x, "ArraySegments"), vector(x, "ArrayIndices")) for x in levels),
    )


def _member(table: Any, field: str, union: type) -> Any:
    """Returns the table in a union field, or None."""
    stored, kind = (
        getattr(table, field)(),
        getattr(tflite, _names(union).get(getattr(table, f"{field}Type")(), ""), None),
    )
    if not (stored and kind):
        return None
    member = kind()
    member.Init(stored.Bytes, stored.Pos)
    return member


def _options(op: Any) -> dict[str, Any]:
    table = _member(op, "BuiltinOptions", tflite.BuiltinOptions) or _member(
        op, "BuiltinOptions2", tflite.BuiltinOptions2
    )
    if not table:
        return {}
    kind: type = type(table)
    options = {}
    for field, name in _fields(kind).items():
        value = _ints(table, field) if hasattr(kind, f"{field}AsNumpy") else getattr(table, field)()
        options[name] = _ENUMERATIONS[name].get(value, value) if name in _ENUMERATIONS else value  # type: ignore[arg-type]
    return options


def _mapped_options(op: Any) -> dict[str, Any]:
    """Returns the numbers in a FlexBuffers map. Names that start with `_` are the converter's notes."""
    stored = flexbuffers.GetRoot(_vector(op, "CustomOptions", UINT8).tobytes()).AsMap
    named = {key.AsKey: stored[key.AsKey] for key in islice(stored.Keys, 100)}
    return {name: x.AsFloat if x.IsFloat else x.AsInt for name, x in named.items() if not name.startswith("_")}


def _transpose_options(op: Any) -> dict[str, Any]:
    """Decodes the first three fields of the C struct of TRANSPOSE_CONV's options, which MediaPipe stores."""
    padding, stride_w, stride_h = struct.unpack_from("<3i", _vector(op, "CustomOptions", UINT8).tobytes())
    return {"padding": {1: "SAME", 2: "VALID"}.get(padding, padding), "stride_h": stride_h, "stride_w": stride_w}


_CUSTOM_OPTIONS = {POST_PROCESS: _mapped_options, TRANSPOSE_BIAS: _transpose_options}


@cache
def _fields(kind: type) -> dict[str, str]:
    """The accessors of a table of options, each with its name in the schema."""
    methods = [name for name, value in vars(kind).items() if inspect.isfunction(value) and name != "Init"]
    fields = [name for name in methods if not name.endswith(("AsNumpy", "Length", "IsNone"))]
    return {field: re.sub(r"(?<!^)(?=[A-Z])", "_", field).lower() for field in fields}
