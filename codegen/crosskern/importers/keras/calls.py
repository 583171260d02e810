"""Decodes the arguments of a layer's call, as Keras 2 or Keras 3 saves them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

Call: TypeAlias = tuple[list[Any], dict[str, Any]]  # the positional and the keyword arguments


@dataclass(frozen=True)
class Reference:
    """An output of a call of a layer."""

    layer: str
    call: int
    output: int
    # What the file records of it, unchecked. Only Keras 3 has the type.
    shape: Any = field(default=None, compare=False)
    dtype: Any = field(default=None, compare=False)


def arguments(node: Any) -> Call:
    """Returns a call's arguments, with a Reference for each tensor."""
    if isinstance(node, dict):
        return decoded(node["args"]), decoded(node["kwargs"])
    # Keras 2 has only the first argument by position, and repeats the keywords with each of its tensors.
    first = references(node)
    while not _is_reference(node):
        node = next(iter(node.values() if isinstance(node, dict) else node))
    is_single = isinstance(first, list) and len(first) == 1
    return [first[0] if is_single else first], references(decoded(node[3])) if len(node) > 3 else {}


def _is_reference(value: Any) -> bool:
    return isinstance(value, list) and len(value) in (3, 4) and isinstance(value[0], str) and isinstance(value[1], int)


def references(value: Any) -> Any:
    """Replaces each `[layer, call, output]` in a value with a Reference."""
    if _is_reference(value):
        return value[2] if value[0] == "_CONSTANT_VALUE" else Reference(*value[:3])
    return _each(references, value)


def decoded(value: Any) -> Any:
    """Unwraps the tuples, arrays and tensors that Keras has encoded in JSON."""
    match value:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": [layer, call, output]} as config}:
            return Reference(layer, call, output, config.get("shape"), config.get("dtype"))
        case {"class_name": "__tuple__", "config": {"value": items}} | {"class_name": "__tuple__", "items": items}:
            return decoded(items)
        case {"class_name": "__numpy__" | "__tensor__", "config": {"value": items, "dtype": dtype}}:
            return np.array(items, dtype)
        case {"class_name": "__slice__", "config": {"start": start, "stop": stop, "step": step}}:
            return slice(start, stop, step)
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": "TensorShape", "items": items} | {"class_name": "__tensor_shape__", "config": items}:
            return items
    return _each(decoded, value)


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: function(item) for key, item in value.items()}
    return [function(item) for item in value] if isinstance(value, list | tuple) else value


def tensors(value: Any) -> Iterator[Reference]:
    """Yields the References in a value in Keras' order, which sorts a dictionary's keys."""
    if isinstance(value, Reference):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in [value[key] for key in sorted(value)] if isinstance(value, dict) else value:
            yield from tensors(item)


def substituted(value: Any, operands: dict[Reference, Any]) -> Any:
    return operands[value] if isinstance(value, Reference) else _each(lambda item: substituted(item, operands), value)


def named(tensor: str) -> Reference:
    """Refers to a tensor by its full name, which is the same inside a nested model and outside."""
    return Reference(tensor, 0, 0)


def names(value: Any) -> list[str]:
    """The tensors in a value whose References have been `named`."""
    return [x.layer for x in tensors(value)]
