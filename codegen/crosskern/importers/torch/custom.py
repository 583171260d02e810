"""Calls of `torch.library` operators that a plug-in supplies."""

from collections.abc import Iterator, Mapping
from typing import Any

from crosskern.errors import InputError
from crosskern.importers import custom
from crosskern.importers.model import Declared
from crosskern.importers.torch import calls
from crosskern.importers.torch.program import Call, Meta, Ref, refs_in
from crosskern.importers.torch.sizes import readable
from crosskern.ir.graph import Node
from crosskern.ops.basic import known
from crosskern.plugins import Operator


def find(call: Call) -> Operator | None:
    operator = custom.find("torch", call.op, is_built_in=not calls.refusal(call))
    first = next(iter(call.arguments.values()), None)
    is_functionalised = isinstance(first, str) and first.startswith(f"torch.ops.{call.op}")
    if operator and (is_functionalised or calls.is_in_place(call.op) or not any(call.outputs)):
        raise InputError(f"{call.op} changes its arguments, which {operator.place} cannot; make it return its results")
    return operator


def convert(*operands: Node, call: Call, metas: Mapping[str, Meta], operator: Operator) -> list[Node]:
    """Tensors are the operands, in the schema's order. All else goes by name, as does what the caller named."""
    remaining, own = iter(operands), custom.parameters(operator)
    given, attributes = [], {}
    for name, argument in call.arguments.items():
        value = _value(argument, remaining, name)
        is_tensor = any(ref.is_tensor for ref in refs_in(argument))
        is_keyword = name in own and (name in call.keywords or own[name].kind == own[name].KEYWORD_ONLY)
        if not is_keyword and (is_tensor or (argument is None and name not in own)):
            given.append(value)
        else:
            attributes[name] = value
    traced = (metas.get(name) for name in call.outputs)
    declared = [Declared(meta.dtype, tuple(map(readable, meta.sizes))) if meta else None for meta in traced]
    with calls.in_its_branch(call, operands):
        return custom.convert(operator, given, attributes, declared)


def _value(argument: Any, operands: Iterator[Node], name: str) -> Any:
    if isinstance(argument, list):
        return [_value(item, operands, name) for item in argument]
    if not isinstance(argument, Ref):
        return argument
    return custom.operand(next(operands)) if argument.is_tensor else known(next(operands), f"argument {name!r}").item()
