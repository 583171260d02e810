"""A GraphDef's attributes, as Python and NumPy values."""

import math
from typing import Any

import numpy as np

from crosskern.errors import NotSupported
from crosskern.importers.limits import check_size
from crosskern.ir.dtypes import Array, DType

# By TensorFlow's DataType: NumPy's type, and the field that lists such values.
_TYPES = {
    1: ("float32", "float_val"),
    2: ("float64", "double_val"),
    3: ("int32", "int_val"),
    4: ("uint8", "int_val"),
    5: ("int16", "int_val"),
    6: ("int8", "int_val"),
    9: ("int64", "int64_val"),
    10: ("bool", "bool_val"),
    17: ("uint16", "int_val"),
    19: ("float16", "half_val"),
    22: ("uint32", "uint32_val"),
    23: ("uint64", "uint64_val"),
}


def element_type(code: int) -> DType:
    """Returns NumPy's type.

    Strings, resources and the like come out as `object`, which is refused wherever it is used.
    """
    return np.dtype(_TYPES[code][0] if code in _TYPES else object)


def dimensions(shape: Any) -> tuple[int | str, ...] | None:
    return None if shape.unknown_rank else tuple(dim.size if dim.size >= 0 else "?" for dim in shape.dim)


def attribute(value: Any) -> Any:
    for field, content in value.ListFields():
        match field.name:
            case "list":
                return [*content.i, *content.f, *content.s, *map(dimensions, content.shape)]
            case "s":
                return content.decode(errors="replace")
            case "func":
                return content.name
            case "type":
                return element_type(content)
            case "shape":
                return dimensions(content)
            case "tensor":
                return _array(content)
        return content
    return None


def _array(tensor: Any) -> Array:
    if tensor.dtype not in _TYPES:
        raise NotSupported(f"constants of TensorFlow's type {tensor.dtype} are not supported")
    name, field = _TYPES[tensor.dtype]
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    if tensor.tensor_content:
        return np.frombuffer(tensor.tensor_content, name).reshape(shape)
    # A short list stands for a tensor that goes on with the list's last value, and an empty one for zeros.
    listed = list(getattr(tensor, field)) or [0]
    values = np.array(listed, np.uint16).view(name) if field == "half_val" else np.array(listed, name)
    check_size(shape)
    size = math.prod(shape)
    return np.pad(values, (0, max(size - len(values), 0)), "edge")[:size].reshape(shape)
