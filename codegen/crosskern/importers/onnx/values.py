"""An ONNX model's tensors and attributes, as Python and NumPy values. The onnx package decodes the rare ones."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.external import is_inside
from crosskern.importers.model import Declared, refuse_setting
from crosskern.ir.dtypes import Array, DType

# By ONNX's DataType: NumPy's type, and the field that lists such values.
_TYPES = {
    1: ("float32", "float_data"),
    2: ("uint8", "int32_data"),
    3: ("int8", "int32_data"),
    4: ("uint16", "int32_data"),
    5: ("int16", "int32_data"),
    6: ("int32", "int32_data"),
    7: ("int64", "int64_data"),
    9: ("bool", "int32_data"),
    11: ("float64", "double_data"),
    12: ("uint32", "uint64_data"),
    13: ("uint64", "uint64_data"),
}
_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 6: "floats", 7: "ints", 8: "strings"}  # by AttributeType


def element_type(code: int) -> DType:
    if code in _TYPES:
        return np.dtype(_TYPES[code][0])
    import onnx

    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise InputError(f"element type {code} is unknown; the model may be damaged") from None


def array(tensor: Any, folder: Path) -> Array:
    """Decodes a tensor. Its external data, if it has any, is in `folder`."""
    if tensor.data_type in _TYPES and not tensor.data_location:
        name, field = _TYPES[tensor.data_type]
        flat = (
            np.frombuffer(tensor.raw_data, name)
            if tensor.HasField("raw_data")
            else np.array(getattr(tensor, field), name)
        )
        return flat.reshape(tuple(tensor.dims))
    import onnx

    proto = onnx.TensorProto.FromString(tensor.SerializeToString())
    for entry in proto.external_data:
        if entry.key == "location" and not is_inside(entry.value, folder):
            raise InputError(f"its data, {entry.value!r}, lies outside the model's folder; copy the file itself there")
    try:
        return onnx.numpy_helper.to_array(proto, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"its data cannot be read ({error}); copy the model with its data files") from None


def check_digests(tensors: Iterable[Any], folder: Path) -> None:
    """Checks the SHA-1 that a tensor may state for its data file. A file that cannot be read is left to `array`."""
    described = ({entry.key: entry.value for entry in tensor.external_data} for tensor in tensors)
    for name, checksum in {(x.get("location", ""), x["checksum"].lower()) for x in described if x.get("checksum")}:
        if is_inside(name, folder) and (folder / name).is_file():
            digest = hashlib.sha1(usedforsecurity=False)
            with (folder / name).open("rb") as file:
                while chunk := file.read(2**20):
                    digest.update(chunk)
            if digest.hexdigest() != checksum:
                raise InputError(f"its data file {name!r} fails its checksum; copy or download it again")


def attribute(proto: Any, folder: Path) -> Any:
    match _ATTRIBUTE_FIELDS.get(proto.type):
        case None:
            refuse_setting(f"its attribute {proto.name!r} is of a kind that is not supported")
            return None
        case "s":
            return proto.s.decode()
        case "strings":
            return [text.decode() for text in proto.strings]
        case "t":
            return array(proto.t, folder)
        case "floats" | "ints" as field:
            return list(getattr(proto, field))
        case field:
            return getattr(proto, field)


def declared_type(proto: Any) -> Declared:
    tensor = proto.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param) or "?"
        for dim in tensor.shape.dim
    )
    dtype = element_type(tensor.elem_type) if tensor.elem_type else None
    return Declared(dtype, shape if tensor.HasField("shape") else None)
