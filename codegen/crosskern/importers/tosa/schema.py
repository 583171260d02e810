"""A TOSA flatbuffer as plain records. All of it is decoded at once, so damage shows here and nowhere else."""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from crosskern.errors import InputError
from crosskern.importers.tosa.flatbuffer import Table
from crosskern.ir.dtypes import BOOL, FLOAT32, INT8, INT16, INT32, INT64, Array, DType, Shape


class InvalidGraph(InputError):
    """The graph breaks a rule of TOSA, as opposed to using a part of it that crosskern lacks."""


def _numbered(names: str) -> dict[int, str]:
    return dict(enumerate(names.split(), 1))


OPERATORS = _numbered(
    """ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D CLAMP ERF
    SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV LOGICAL_AND LOGICAL_LEFT_SHIFT
    LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT CEIL CLZ COS EXP FLOOR
    LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX
    REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER SCATTER RESIZE CAST
    RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE VARIABLE_READ CONST_SHAPE"""
)
_TYPES = _numbered("bool int4 int8 int16 int32 int48 fp32 fp16 bf16 shape fp8e4m3 fp8e5m2")
_TYPES |= {17: "int64"}  # of a later version

# How each type that crosskern computes with is held.
SUPPORTED: dict[str, DType] = {
    "bool": BOOL,
    "int4": INT8,
    "int8": INT8,
    "int16": INT16,
    "int32": INT32,
    "int48": INT64,
    "fp32": FLOAT32,
    "shape": INT64,
}
DTYPES = SUPPORTED | {
    "fp16": np.dtype("float16"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp8e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp8e5m2": np.dtype(ml_dtypes.float8_e5m2),
}


def _enumeration(names: Mapping[int, str]) -> Callable[[Table, int], str]:
    return lambda table, field: names.get(table.number(field, "I"), "unknown")


def _ints(table: Table, field: int) -> Shape:
    return tuple(table.vector(field, "<i4").tolist())


_FLAGS = "local_bound inverse round scale32 per_channel input_unsigned output_unsigned"
_READERS: dict[str, Callable[[Table, int], Any]] = {
    "axis": lambda table, field: table.number(field, "i"),
    "acc_type": _enumeration(_TYPES),
    "mode": _enumeration(_numbered("NEAREST BILINEAR")),
    "nan_mode": _enumeration(_numbered("PROPAGATE IGNORE")),
    "rounding_mode": _enumeration(_numbered("SINGLE_ROUND INEXACT_ROUND DOUBLE_ROUND")),
    **dict.fromkeys(("kernel", "stride", "pad", "dilation", "out_pad", "perms"), _ints),
    **dict.fromkeys(_FLAGS.split(), lambda table, field: bool(table.number(field, "B"))),
    **dict.fromkeys(("min_val", "max_val"), lambda table, field: table.vector(field, "u1")),
    **dict.fromkeys(("operator_name", "then_graph", "else_graph", "cond_graph", "body_graph"), Table.text),
}
# The fields of each operator's table of attributes, in order.
_ATTRIBUTES = {
    **dict.fromkeys(("ARGMAX", "REDUCE_MAX", "REDUCE_MIN"), "axis nan_mode"),
    **dict.fromkeys(("REDUCE_ALL", "REDUCE_ANY", "REDUCE_PRODUCT", "REDUCE_SUM", "CONCAT", "REVERSE"), "axis"),
    **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D"), "pad stride dilation local_bound acc_type"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "nan_mode"),
    "ARITHMETIC_RIGHT_SHIFT": "round",
    "AVG_POOL2D": "kernel stride pad acc_type",
    "CAST": "input_unsigned",
    "CLAMP": "min_val max_val nan_mode",
    "COND_IF": "then_graph else_graph",
    "CUSTOM": "operator_name",
    "FFT2D": "inverse",
    "MAX_POOL2D": "kernel stride pad nan_mode",
    "RESCALE": "scale32 rounding_mode per_channel input_unsigned output_unsigned",
    "RESIZE": "mode",
    "TRANSPOSE": "perms",
    "TRANSPOSE_CONV2D": "out_pad stride local_bound acc_type",
    "WHILE_LOOP": "cond_graph body_graph",
}


@dataclass(frozen=True, eq=False)
class Tensor:
    """A declared tensor. A value of type `shape` is held as a vector."""

    name: str
    type: str
    shape: Shape
    data: Array  # bytes
    is_variable: bool = False
    is_unranked: bool = False

    def __str__(self) -> str:
        return f"{self.type}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored(self) -> Array:
        return decode(self.data, self.type, self.size).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def title(self) -> str:
        return f"node {next(iter(self.outputs), '')!r} ({self.name})"

    @property
    def blocks(self) -> list[str]:
        """The names of the blocks that the operator runs."""
        return [value for name, value in self.attributes.items() if name.endswith("_graph")]


@dataclass(frozen=True, eq=False)
class Block:
    name: str
    operators: tuple[Operator, ...]
    tensors: Mapping[str, Tensor]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class File:
    version: tuple[int, int, int]
    main: Block
    blocks: Mapping[str, Block]


def decode(data: Array, kind: str, count: int) -> Array:
    """The first `count` values of a type in some bytes, which writers may pad."""
    dtype = DTYPES[kind]
    size = -(-count * {"int4": 4, "int48": 48}.get(kind, 8 * dtype.itemsize) // 8)
    if data.size < size:
        raise InvalidGraph(f"it has {data.size} bytes for {count} value(s) of {kind}")
    data = data[:size]
    if kind == "int4":
        return np.asarray(np.stack([data << 4, data], -1).view(INT8).ravel()[:count] >> 4)
    if kind == "int48":
        return np.asarray(np.pad(data.reshape(count, 6), [(0, 0), (2, 0)]).view(INT64).ravel() >> 16)
    return data != 0 if dtype == BOOL else data.view(dtype).copy()


def parse(content: bytes) -> File | None:
    """Returns None if this is not a valid TOSA file. Of another version, only the number is read."""
    if content[4:8] != b"TOSA":
        return None
    try:
        root = Table.root(content)
        if not (stated := root.table(0)):
            return None
        major, minor, patch = (stated.number(field, "i", -1) for field in range(3))
        if (major, minor) != (1, 0):
            return File((major, minor, patch), Block("", (), {}, (), ()), {})
        found = [(region.text(0), _block(block)) for region in root.tables(1) for block in region.tables(1)]
        # A branch or a loop names a block, or a region for its first block.
        named = dict(reversed(found)) | {block.name: block for _, block in found}
        return File((major, minor, patch), named.get("main", found[0][1]), named)
    except (IndexError, OverflowError, ValueError, struct.error):
        return None


def _block(table: Table) -> Block:
    shapes = [Tensor(x.text(0), "shape", (x.number(1, "I"),), x.vector(2, "u1")) for x in table.tables(5)]
    tensors = {tensor.name: tensor for tensor in (*map(_tensor, table.tables(2)), *shapes)}
    return Block(table.text(0), tuple(map(_operator, table.tables(1))), tensors, table.texts(3), table.texts(4))


def _tensor(table: Table) -> Tensor:
    code, shape, data = table.number(2, "I"), _ints(table, 1), table.vector(3, "u1")
    kind = _TYPES.get(code, f"type {code}")
    if (offset := table.number(7, "Q")) > 1:  # a large graph keeps its weights behind the flatbuffer
        data = np.frombuffer(table.content, np.uint8, table.number(8, "Q"), offset)
    flags = (bool(table.number(field, "B")) for field in (4, 5))
    if kind == "shape" and not shape:  # a scalar's shape is an empty vector
        shape = (0,)
    return Tensor(table.text(0), kind, shape, data, *flags)


def _operator(table: Table) -> Operator:
    code, stored = table.number(0, "I"), table.table(2)
    name = OPERATORS.get(code, f"operator {code}, which is newer than TOSA 1.0")
    fields = _ATTRIBUTES.get(name, "").split()
    if not stored or table.number(1, "B") != code:  # the kinds of attribute are numbered as the operators are
        stored = Table(struct.pack("<HHi", 4, 4, 4), 4)  # it has no fields
    attributes = {field: _READERS[field](stored, position) for position, field in enumerate(fields)}
    attributes.pop("local_bound", None)  # it chooses between error bounds, and plain sums meet the tighter one
    return Operator(name, table.texts(3), table.texts(4), attributes)
