"""Runs an `aclnn*` row by making that very call, through the installed CANN. It needs no PyTorch."""

import difflib
import math
from ctypes import c_void_p
from typing import Any

import numpy as np

from crosskern.errors import GeneratedCodeError, NotSupported
from crosskern.ir.dtypes import Array, Shape
from crosskern.optables import cells
from crosskern.optables.data import Data
from crosskern.optables.judging import Outputs
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.prototypes import Arguments, Items, Own
from crosskern.optables.rows import Row, Tensor
from crosskern.runtimes.acl.call import Buffer, Call, new_call
from crosskern.runtimes.acl.interface import FORMATS, TYPES
from crosskern.runtimes.acl.library import Cann, Operator


def find_operator(cann: Cann, row: Row) -> Operator:
    if row.kind != "aclnn":
        raise Unsupported(f"{row.operator} is not an aclnn call; run it on torch:npu")
    if not (operator := cann.operator(row.operator)):
        close = difflib.get_close_matches(row.operator, cann.names(), 1, 0.9)
        advice = f"was {close[0]} meant?" if close else "if it is a custom operator, set ASCEND_CUSTOM_OPP_PATH"
        raise Unsupported(f"no header of the CANN in {cann.home} declares {row.operator}; {advice}")
    return operator


def call_operator(cann: Cann, operator: Operator, arguments: Arguments, row: Row, data: Data) -> Outputs:
    present = {n: x for n, x in enumerate(row.tensors) if x}
    with new_call(cann) as call:
        buffers = {n: call.upload(data.storages[n]) for n in present}
        handles = {n: _describe(call, x, buffers[n]) for n, x in present.items()}
        values = [_made(call, value, handles, data) for value in arguments.values]
        try:
            workspace = call.run(operator, [c_void_p(x) if isinstance(x, int | None) else x for x in values])
        except NotSupported as error:
            raise Unsupported(str(error), error.log) from None
        storages = {n: call.download(buffer.address, data.storages[n]) for n, buffer in buffers.items()}
        results = {n: _result(present[n], storages[n], call.shape(handles[n]), n) for n in row.written}
        guarded = {f"the storage of tensor {n}": buffer for n, buffer in buffers.items()} | {"its workspace": workspace}
        faults = [f"it wrote outside {name}" for name, buffer in guarded.items() if buffer and call.is_overrun(buffer)]
    return Outputs(_in_order(row, results, len(data.expected)), storages, arguments.warnings, faults)


def _describe(call: Call, x: Tensor, buffer: Buffer) -> int:
    dense = tuple(math.prod(max(n, 1) for n in x.shape[axis + 1 :]) for axis in range(len(x.shape)))
    strides = dense if x.strides is None else x.strides
    return call.tensor(buffer, TYPES[x.dtype.name], FORMATS[x.format], x.shape, strides, x.offset, x.storage)


def _made(call: Call, value: Any, handles: dict[int, int], data: Data) -> Any:
    if isinstance(value, Own):
        return handles[value.position] if value.is_tensor else call.scalar(data.scalars[value.position])
    if isinstance(value, Items):
        return call.array(value.kind, [_made(call, item, handles, data) for item in value.items])
    return call.scalar(value) if isinstance(value, np.ndarray) else value


def _result(tensor: Tensor, storage: Array, shape: Shape, position: int) -> Array:
    """If the call has given an output another shape, its values are the first of those that the row made room for."""
    view = tensor.view(storage)
    if min(shape, default=0) < 0 or math.prod(shape) > view.size:
        raise GeneratedCodeError(f"it gave tensor {position} the shape {list(shape)}, beyond its {view.size} values")
    return view.reshape(-1)[: math.prod(shape)].reshape(shape)


def _in_order(row: Row, results: dict[int, Array], expected: int) -> list[Array | None]:
    """The outputs, then the changed inputs. A reference may have None for an absent one, or leave it out."""
    numbers = cells.grouped(range(len(row.tensors)), row.layout)
    arrays = [results.get(n) for n in cells.flattened([numbers[k] for k in (*row.outs, *row.changed)])]
    return arrays if len(arrays) == expected else [x for x in arrays if x is not None]
