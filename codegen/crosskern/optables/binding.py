"""Binds a row's tensors, scalars and attributes to the parameters of a function.

Tensors, and then scalars, fill the parameters that can take them in order. Attributes go by name.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from crosskern.optables.sheet import key

# Words for one thing in PyTorch, its schemas and aclnn's headers.
_SYNONYMS = {"input": "self", "dims": "dim", "axis": "dim", "keepdims": "keepdim", "shape": "size"}


@dataclass(frozen=True)
class Parameter:
    name: str
    takes_tensor: bool
    takes_scalar: bool
    is_required: bool
    is_keyword: bool = False  # it cannot be given by position


@dataclass(frozen=True)
class Signature:
    parameters: Sequence[Parameter]
    takes_more: bool = False  # *args
    takes_keywords: bool = False  # any other attribute
    outs: Sequence[str] = ("out",)  # the keywords of its output tensors


@dataclass
class Binding:
    arguments: list[Any] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)
    # What attributes say that the row's own tensors and scalars hold, by position among those.
    tensor_values: dict[int, Any] = field(default_factory=dict)
    scalar_values: dict[int, Any] = field(default_factory=dict)
    outs: Sequence[str] = ("out",)


def signature_of(function: Callable[..., Any]) -> Signature:
    """Reads a Python signature. An unannotated parameter takes anything, but no tensor if its default is a number."""
    try:
        declared = inspect.signature(function).parameters
    except ValueError:  # it is written in C
        return Signature((), takes_more=True, takes_keywords=True)
    parameters, kinds = [], set()
    for p in declared.values():
        kinds.add(p.kind)
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            is_free, is_keyword, said = p.annotation is p.empty, p.kind == p.KEYWORD_ONLY, str(p.annotation)
            is_tensor = bool(re.search("Tensor|ndarray|NDArray|Any", said)) or (
                is_free and p.default in (p.empty, None)
            )
            is_scalar = bool(re.search("float|Number|Any", said)) or (is_free and not isinstance(p.default, bool | str))
            parameters.append(
                Parameter(p.name, is_tensor and not is_keyword, is_scalar, p.default is p.empty, is_keyword)
            )
    return Signature(parameters, inspect.Parameter.VAR_POSITIONAL in kinds, inspect.Parameter.VAR_KEYWORD in kinds)


def bind(
    signatures: Sequence[Signature],
    tensors: Sequence[Any],
    scalars: Sequence[Any],
    attributes: Mapping[str, Any],
    spare: Sequence[Any] = (),
) -> Binding | None:
    """Binds to the first signature that takes every value, or returns None.

    `spare` tensors are passed only to parameters that need them. An attribute normally supplies its parameter. If that
    would leave tensors or scalars unbound, the attribute sets the values of one of those instead.
    """
    for pins in ((False, False), (True, False), (False, True), (True, True)):
        for signature in signatures:
            if binding := _try_signature(signature, tensors, scalars, attributes, list(spare), *pins):
                return binding
    return None


def canonical(name: str) -> str:
    """The same for the names that PyTorch, its schemas and aclnn's headers have for one parameter."""
    name = key(name).removesuffix("optional")
    return _SYNONYMS.get(name, name)


def _try_signature(
    signature: Signature,
    tensors: Sequence[Any],
    scalars: Sequence[Any],
    attributes: Mapping[str, Any],
    spare: list[Any],
    pins_tensors: bool,
    pins_scalars: bool,
) -> Binding | None:
    binding, is_in_order = Binding(outs=signature.outs), True
    tensors_left, scalars_left, named = list(enumerate(tensors)), list(enumerate(scalars)), dict(attributes)
    for p in signature.parameters:
        synonyms = (name for name in named if canonical(name) == canonical(p.name))
        name = p.name if p.name in named else next(synonyms, None)
        if p.takes_tensor and tensors_left and (name is None or pins_tensors):
            position, value = tensors_left.pop(0)
            if name is not None:
                binding.tensor_values[position] = named.pop(name)
        elif p.takes_scalar and scalars_left and (name is None or pins_scalars):
            position, value = scalars_left.pop(0)
            if name is not None:
                binding.scalar_values[position] = named.pop(name)
        elif name is not None:
            value = named.pop(name)
        elif spare and p.takes_tensor and (p.is_required or "out" in p.name.lower()):
            value = spare.pop(0)
        elif p.is_required:
            return None
        else:
            is_in_order = False
            continue
        if is_in_order and not p.is_keyword:
            binding.arguments.append(value)
        else:
            binding.keywords[p.name] = value
    rest = [value for _, value in (*tensors_left, *scalars_left)]
    if signature.takes_more and is_in_order:
        binding.arguments += rest
    elif any(value is not None for value in rest):
        return None
    binding.keywords |= named
    return binding if signature.takes_keywords or not named else None
