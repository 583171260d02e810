"""Assignments to variables. A handle stands for its variable's value, so a node that assigns gives a new one."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any

from crosskern.errors import NotSupported
from crosskern.importers.model import Converter
from crosskern.importers.tensorflow.layers import attributes
from crosskern.ops.basic import apply

CONVERTERS: dict[str, Converter] = {
    "AssignAddVariableOp": partial(apply, "add"),
    "AssignSubVariableOp": partial(apply, "subtract"),
    "AssignVariableOp": lambda _, value, validate_shape=False: value,
}
_READERS = ("ReadVariableOp", "ResourceGather")
_WRITERS = re.compile(r"Assign.*|.*Assign|(Resource)?(Scatter(Nd)?(Add|Sub|Update|Div|Max|Min|Mul)|(Sparse)?Apply.*)")


class Assignments:
    """Finds what the nodes of a graph assign. A function returns the arguments that it assigns after its results."""

    def __init__(self, functions: Mapping[str, Any], with_callees: Callable[[Sequence[Any]], list[Any]]) -> None:
        self._functions, self._with_callees = functions, with_callees
        self._arguments: dict[str, list[int]] = {}
        self._checked: set[str] = set()

    def of(self, node: Any) -> dict[int, int]:
        """For each input that a node assigns, by position, the output that has its new value."""
        if not (name := self._callee(node)):
            return {0: 0} if node.op in CONVERTERS else {}
        first = len(self._functions[name].signature.output_arg)
        return {position: first + n for n, position in enumerate(self.arguments(name))}

    def arguments(self, name: str) -> list[int]:
        """The positions of the arguments that a function assigns."""
        if name not in self._arguments:
            function, self._arguments[name] = self._functions[name], []  # in case it calls itself
            handles = {node.input[position] for node in function.node_def for position in self.of(node)}
            self._arguments[name] = [n for n, x in enumerate(function.signature.input_arg) if x.name in handles]
        return self._arguments[name]

    def check(self, nodes: Sequence[Any], handles: Container[str]) -> None:
        """Refuses any write but an assignment to one of these handles, even if no result needs it."""
        assigned = {node.input[position] for node in nodes for position in self.of(node)}
        for node in nodes:
            used = [name for name in node.input if name in assigned]
            if name := self._callee(node):
                self.check_function(name)
            elif node.op not in (*CONVERTERS, *_READERS):
                self.refuse(self._with_callees([node]))
                if used:  # it might hand the handle on, which would then miss later assignments
                    raise NotSupported(
                        f"node {node.name!r} ({node.op}) takes a variable that changes, which is not supported"
                    )
            if len(set(used)) < len(used) or any(node.input[position] not in handles for position in self.of(node)):
                raise _refusal(node)

    def check_function(self, name: str) -> None:
        if name not in self._checked:
            function = self._functions[name]
            self._checked.add(name)
            try:
                self.check(function.node_def, {x.name for x in function.signature.input_arg})
            except NotSupported:
                self._checked.remove(name)
                raise

    @staticmethod
    def refuse(nodes: Sequence[Any]) -> None:
        if writer := next((node for node in nodes if _WRITERS.fullmatch(node.op)), None):
            raise _refusal(writer)

    def _callee(self, node: Any) -> str:
        name = attributes(node, "f").get("f") if node.op.endswith("PartitionedCall") else node.op
        return str(name) if name in self._functions else ""


def _refusal(node: Any) -> NotSupported:
    return NotSupported(
        f"node {node.name!r} ({node.op}) changes a variable, which is supported only for a whole variable "
        "in a function of a SavedModel, outside loops and branches"
    )
