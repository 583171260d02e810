"""Layers for the operators that users register: it calls their functions on tensors, and checks what they return."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.custom.blocks import as_node
from crosskern.importers.custom.library import Library
from crosskern.importers.custom.tensors import Tensor, nodes
from crosskern.importers.model import Declared, Layer, Model, refuse_setting
from crosskern.ir.dtypes import describe
from crosskern.ir.graph import Node
from crosskern.ir.sizes import Size, is_open
from crosskern.ops.precision import narrowed, widened
from crosskern.plugins import Format, Operator, Plugin, operators_in_force

_UNDECLARED = Declared(None, None)
_DECLARED = "declared"  # the parameter by which a function asks what the model says of its results
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_FORMATS: dict[str, Format] = {".onnx": "onnx", ".tflite": "tflite", ".pt2": "torch"}
_CUSTOM_NAMES = {
    ".onnx": r"(?!ai\.onnx\.|com\.microsoft\.|com\.ms\.)\S+\.\S+",
    ".tflite": r"CUSTOM \S+",
    ".pt2": r".* \(a custom operator.*",
}

_in_force: ContextVar[Mapping[tuple[Format, str], Operator] | None] = ContextVar("custom operators", default=None)


@contextmanager
def offering(plugin: Plugin | None) -> Iterator[None]:
    """Lets a reader `find` the plug-in's operators and the installed ones."""
    token = _in_force.set(operators_in_force(plugin))
    try:
        yield
    finally:
        _in_force.reset(token)


def is_custom(model: Path, op: str) -> bool:
    """Whether an unsupported layer's operator is none of its format's own."""
    return bool((pattern := _CUSTOM_NAMES.get(model.suffix.lower())) and re.fullmatch(pattern, op))


def registered_names(model: Model) -> list[str]:
    """The custom operators that the model could have used."""
    own = _FORMATS.get(model.path.suffix.lower())
    return sorted(name for kind, name in operators_in_force(model.plugin) if kind == own)


def find(kind: Format, name: str, is_built_in: bool) -> Operator | None:
    if (operator := (_in_force.get() or {}).get((kind, name))) and is_built_in:
        raise InputError(f"{operator.place} registers {name}, which is built in; remove that, or rename the operator")
    return operator


def layer(
    operator: Operator,
    name: str,
    op: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    attributes: Callable[[], Mapping[str, Any]],
    declared: Mapping[str, Declared],
) -> Layer:
    """The layer of a format whose operands are tensors, and whose other arguments are attributes."""

    def converter(*operands: Node | None) -> list[Node]:
        given = [operand(x) if x else None for x in operands]
        for x, tensor in zip(given, inputs, strict=True):
            if x is not None and (stated := declared.get(tensor)):
                x.scale, x.zero_point = stated.scale, stated.zero_point
        stated_results = [declared.get(tensor, _UNDECLARED) if tensor else None for tensor in outputs]
        results = convert(operator, given, attributes(), stated_results)
        first = next(filter(None, operands), None)
        pairs = zip(results, stated_results, strict=False)
        return [narrowed(y, first.dtype) if first and not (own and own.dtype) else y for y, own in pairs]

    return Layer(name, op, tuple(inputs), tuple(outputs), converter)


def operand(node: Node) -> Tensor:
    """Narrow floats have no arithmetic, so the user's function gets them as float32."""
    return Tensor(node.shape, (wide := widened(node)).dtype, wide)


def parameters(operator: Operator) -> Mapping[str, inspect.Parameter]:
    """Those of its function that a model can fill."""
    own = list(inspect.signature(operator.function).parameters.items())
    return dict(own[1:] if operator.source else own)


def convert(
    operator: Operator, operands: Sequence[Any], attributes: Mapping[str, Any], declared: Sequence[Declared | None]
) -> list[Node]:
    """Calls the operator's function. `declared` has an entry for each result, or None for an unused one."""
    values, keywords = _arguments(operator, operands, attributes, declared)
    values = [Library(operator.source), *values] if operator.source else values
    try:
        returned = operator.function(*values, **keywords)
        results = [_result(y) for y in (returned if isinstance(returned, list | tuple) else [returned])]
    except InputError as error:
        error.args = (f"{_place(operator, error)}: {error}",)  # in place, which keeps its class
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{_place(operator, error)} raised {error!r}") from error
    if any(declared[len(results) :]):
        raise InputError(f"{operator.place} returns {len(results)} tensor(s), but the layer has {len(declared)}")
    return list(map(partial(_checked, operator), range(len(results)), results, declared))


def _arguments(
    operator: Operator, operands: Sequence[Any], attributes: Mapping[str, Any], declared: Sequence[Declared | None]
) -> tuple[list[Any], dict[str, Any]]:
    """Attributes go by name, and the operands fill the other parameters in order."""
    own, rest = parameters(operator), list(operands)
    takes_any = any(one.kind == one.VAR_KEYWORD for one in own.values())
    if not takes_any and (unknown := [name for name in attributes if name not in own]):
        refuse_setting(f"{operator.place} has no parameter for its attribute {', '.join(map(repr, unknown))}")
    keywords = {**({_DECLARED: [x or _UNDECLARED for x in declared]} if _DECLARED in own else {}), **attributes}
    values = []
    for name in (name for name, one in own.items() if one.kind in _POSITIONAL):
        if rest:
            values.append(keywords.pop(name) if name in keywords else rest.pop(0))
    while rest and rest[-1] is None:
        rest.pop()
    try:
        inspect.Signature(list(own.values())).bind(*values, *rest, **keywords)
    except TypeError as error:
        given = f"{len(operands)} operand(s) and the attributes {list(attributes)}"
        after = " after its first parameter, which is for its C file" if operator.source else ""
        raise InputError(f"{operator.place} does not take {given}{after}: {error}") from None
    return [*values, *rest], keywords


def _result(value: Any) -> Node:
    if not isinstance(value, Tensor | np.ndarray | np.generic | Size | int | float):
        raise InputError(f"it must return tensors, not {value!r:.60}")
    return as_node(nodes(value))


def _place(operator: Operator, error: BaseException) -> str:
    """The last line of the operator's own file that an error passed."""
    files = operator.file, getattr(getattr(operator.function, "__code__", None), "co_filename", None)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else operator.place


def _checked(operator: Operator, position: int, result: Node, declared: Declared | None) -> Node:
    dtype, shape = (declared.dtype, declared.shape) if declared else (None, None)
    result = result if dtype is None else narrowed(result, dtype)
    dtype, shape = result.dtype if dtype is None else dtype, result.shape if shape is None else shape
    fixed = [(n, m) for n, m in zip(shape, result.shape, strict=False) if not (isinstance(n, str) or is_open(m))]
    if (dtype, len(shape)) != (result.dtype, result.rank) or any(n != m for n, m in fixed):
        raise InputError(
            f"{operator.place} returns {describe(result.dtype, result.shape)} as output {position}, "
            f"but the model declares {dtype}[{'x'.join(map(str, shape))}]"
        )
    return result
