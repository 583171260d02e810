"""What an entry of the catalogue is: a function of PyTorch tensors, with CANN's inputs and attributes.

Its positional parameters are the operator's inputs, in CANN's order. Its keyword parameters are the attributes, with
CANN's names and defaults. It returns the outputs in order, with None for one that it cannot tell, and changes no input.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any, TypeAlias, TypeVar

from crosskern.ir.dtypes import Shape
from crosskern.optables.cells import flattened
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.tensors import torch

Function: TypeAlias = Callable[..., Any]
_F = TypeVar("_F", bound=Function)

Tensor: TypeAlias = Any
Tensors: TypeAlias = Annotated[list[Any], "tensors"]  # an input that is a list
# Inputs whose values decide what is computed. They arrive as Python's own, on every target.
Int: TypeAlias = Annotated[int, "one"]
Number: TypeAlias = Annotated[float, "one"]
Ints: TypeAlias = Annotated[list[int], "flat"]
Numbers: TypeAlias = Annotated[list[float], "flat"]

# The codes of attributes such as `dst_type`.
_TYPES = {0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16", 8: "uint32"}
_TYPES |= {9: "int64", 10: "uint64", 11: "float64", 12: "bool", 16: "complex64", 17: "complex128", 27: "bfloat16"}
_TYPES |= {35: "float8_e5m2", 36: "float8_e4m3fn", 37: "float8_e8m0fnu"}


@dataclass(frozen=True)
class Declared:
    """What a row says beside its tensors and attributes. An entry gets it if it has the keyword `declared`."""

    formats: Sequence[str]  # of each input, or of a list's first tensor, such as ND or NHWC
    dtypes: Sequence[Any]  # likewise, as the row has them, even where the reference computes in float64
    output_shapes: Sequence[Shape | None]
    output_dtypes: Sequence[Any]
    output_formats: Sequence[str]
    narrow_outputs: Sequence[str]  # such as int4, where the type of that output only stands in for it
    narrow_inputs: Sequence[str] = ()

    def shape(self, output: int = 0) -> Shape | None:
        shape = self.output_shapes[output] if output < len(self.output_shapes) else None
        return shape if shape is not None and min(shape, default=0) >= 0 else None

    def dtype(self, output: int = 0, default: Any = None) -> Any:
        return (self.output_dtypes[output] if output < len(self.output_dtypes) else None) or default


def dtype_of(code: int | str) -> Any:
    """The type that one of CANN's codes, or a name, stands for."""
    name = _TYPES.get(code, "") if isinstance(code, int) else code.lower().removeprefix("torch.").removeprefix("dt_")
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise Unsupported(f"the type {code!r} is not supported")
    return dtype


def require(condition: object, case: str) -> None:
    """Refuses a row for which the entry has no reference. `case` ends the sentence "... is not supported"."""
    if not condition:
        raise Unsupported(f"it is not supported {case}")


def fused(function: _F, statistics: Sequence[int] = ()) -> _F:
    """For an entry of several operations: as CANN's kernels do, it computes 16-bit floats in float32.

    Its float results get the types that the row declares, or else that of its first float input.
    Those at the positions `statistics` stay in float32 instead.
    """

    @wraps(function)
    def run(*inputs: Any, **attributes: Any) -> Any:
        floats = [x.dtype for x in flattened(inputs) if _is_float(x)]
        wide = _mapped(lambda x: x.float() if _is_float(x) and x.element_size() < 4 else x, inputs)
        return _Unrounded(function(*wide, **attributes), floats[0] if floats else None, statistics)

    return run  # type: ignore[return-value]


def in_own_types(function: _F) -> _F:
    """For an entry whose result is defined by its operands' types, so that float64 would give another."""

    @wraps(function)
    def run(*inputs: Any, **attributes: Any) -> Any:
        return function(*inputs, **attributes)

    vars(run)["is_type_dependent"] = True
    return run  # type: ignore[return-value]


def mended_by(mend: Function) -> Callable[[_F], _F]:
    """For an entry that few random inputs suit, such as one that needs sorted indices.

    `mend` changes the drawn values in place, as little as it can. It gets, by name, any of the entry's attributes and
    inputs, the latter as NumPy arrays, and also `declared` and `random`, which is the row's generator.
    """

    def marked(function: _F) -> _F:
        vars(function)["mend"] = mend
        return function

    return marked


@dataclass(frozen=True)
class _Unrounded:
    results: Any
    dtype: Any = None
    statistics: Sequence[int] = ()


def typed(returned: Any, declared: Declared, widens: bool) -> list[Any]:
    """An entry's results as a flat list. One takes the declared type, if that is as much a float as its own is."""
    unrounded = returned if isinstance(returned, _Unrounded) else _Unrounded(returned)
    results = []
    for n, y in enumerate(flattened(unrounded.results)):
        is_widened = _is_float(y) and y.element_size() >= 4 and n not in unrounded.statistics
        wanted = declared.dtype(n, unrounded.dtype if is_widened else None)
        is_alike = y is not None and wanted and _kind(wanted) == _kind(y.dtype)
        results.append(y.to(wanted) if is_alike and not (widens and _kind(wanted) in "fc") else y)
    return results


def _kind(dtype: Any) -> str:
    return "f" if dtype.is_floating_point else "c" if dtype.is_complex else "b" if dtype == torch.bool else "i"


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and bool(x.is_floating_point())


def _mapped(function: Function, value: Any) -> Any:
    return [_mapped(function, x) for x in value] if isinstance(value, tuple | list) else function(value)
