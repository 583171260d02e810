"""A graph's library of functions, and the operators that call them. Every call is inlined."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from crosskern.errors import InputError, NotSupported
from crosskern.importers.loops import while_loop
from crosskern.importers.model import Converter, Layer, require
from crosskern.importers.tensorflow import lists, variables
from crosskern.importers.tensorflow.layers import (
    CONVERTERS,
    OUTPUT_NAMES,
    attributes,
    compute,
    full_name,
    layer,
    needed,
    needed_for,
)
from crosskern.importers.tensorflow.quantisers import recognised
from crosskern.ir.graph import Node
from crosskern.ir.traversal import postorder
from crosskern.ops.basic import known
from crosskern.ops.control import branched
from crosskern.ops.movement import gather


class Library:
    def __init__(self, proto: Any) -> None:
        self.functions = {str(function.signature.name): function for function in proto.function}
        self._open: list[str] = []
        self._layers: dict[str, list[Layer]] = {}  # by function, for a refusal to look through
        self.assignments = variables.Assignments(self.functions, self._with_callees)
        self.converters: dict[str, Converter] = {
            **CONVERTERS,
            **lists.CONVERTERS,
            **variables.CONVERTERS,
            **dict.fromkeys(("If", "StatelessIf"), self._if),
            **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), self._call),
            **dict.fromkeys(("StatelessWhile", "While"), self._while),
            "ReadVariableOp": lambda x: x,  # a variable's handle is its value
            "ResourceGather": _resource_gather,
            **{name: recognised(name, partial(self._inline, name)) for name in self.functions},
        }

    def layer(self, node: Any, outputs_read: int = 1, tensor: Callable[[str], str] = full_name) -> Layer:
        converter = self.converters.get(node.op)
        return layer(node, outputs_read, converter, partial(self._inner, node) if converter else tuple, tensor)

    def _inner(self, node: Any) -> list[Layer]:
        """The layers that the results of the functions that a node calls depend on."""
        called = [node.op, *attributes(node, "f", "cond", "body", "then_branch", "else_branch").values()]
        names = [name for name in called if isinstance(name, str) and name in self.functions]
        for name in names:
            if name not in self._layers:
                self._layers[name] = needed_for(*self._opened(self.functions[name]))
        return [inner for name in names for inner in self._layers[name]]

    def _opened(self, function: Any) -> tuple[dict[str, Layer], list[str], list[str]]:
        """A function's layers by the names of their nodes, and the tensors that it takes and returns."""
        flat = partial(_flat, {node.name: node.op for node in function.node_def})
        returned = {entry.key: flat(entry.value) for entry in function.ret}
        inputs, nodes = [f"{x.name}:0" for x in function.signature.input_arg], {x.name: x for x in function.node_def}
        layers, assigned = {}, dict[str, str]()  # the latest value of each variable

        def latest(tensor: str) -> str:
            return assigned.get(flat(tensor), flat(tensor))

        for node in needed(nodes, nodes):
            layers[node.name] = self.layer(node, tensor=latest)
            assigned |= {
                flat(node.input[n]): f"{node.name}:{output}" for n, output in self.assignments.of(node).items()
            }
        results = [returned[y.name] for y in function.signature.output_arg]
        return layers, inputs, [*results, *(assigned[name] for name in inputs if name in assigned)]

    def _call(self, *operands: Node, f: str, config: str = "", config_proto: str = "", executor_type: str = "") -> Any:
        return self.converters[f](*operands)

    def _while(
        self, *state: Node, cond: str, body: str, output_shapes: Any = (), parallel_iterations: int = 0
    ) -> Sequence[Node]:
        return while_loop(lambda xs: self._inline(cond, *xs)[0], lambda xs: self._inline(body, *xs), state)

    def _if(
        self, condition: Node, *operands: Node, then_branch: str, else_branch: str, output_shapes: Any = ()
    ) -> Sequence[Node]:
        if condition.rank:
            raise InputError("its condition must be a scalar")
        if condition.is_static:
            return self._inline(then_branch if known(condition, "condition") else else_branch, *operands)
        if condition.dtype.kind != "b":
            raise NotSupported("its condition depends on the input, so must be a bool")
        return branched(condition, *(partial(self._inline, name, *operands) for name in (then_branch, else_branch)))

    def _inline(self, name: str, /, *operands: Node) -> Sequence[Node]:
        if name in self._open:
            raise NotSupported(f"the function {name!r} calls itself, which is not supported")
        function = self.functions[name]
        self.assignments.check_function(name)
        layers, inputs, outputs = self._opened(function)
        assertions = [layers[node.name] for node in function.node_def if self.asserts(node)]
        self._open.append(name)
        try:
            return compute(layers, dict(zip(inputs, operands, strict=True)), outputs, assertions)
        finally:
            self._open.pop()

    def asserts(self, node: Any) -> bool:
        """Whether the node, or a function that it calls, has a check that runs even if no result depends on it."""
        return any(inner.op in ("Assert", "CheckNumerics") for inner in self._with_callees([node]))

    def _with_callees(self, nodes: Sequence[Any]) -> list[Any]:
        reached = postorder(self._callees(nodes), lambda caller: self._callees(self.functions[caller].node_def))
        return [*nodes, *(node for callee in reached for node in self.functions[callee].node_def)]

    def _callees(self, nodes: Sequence[Any]) -> list[str]:
        names = (name for node in nodes for name in (node.op, *(x.value.func.name for x in node.attr)))
        return [name for name in names if name in self.functions]


def _flat(ops: dict[str, str], tensor: str) -> str:
    """Turns a function's `argument` or `node:output name:index` into `node:index`."""
    owner, *output = tensor.split(":")
    op = ops.get(owner, "")
    if op.startswith("FusedBatchNorm") and output[0] != "y":
        raise InputError(f"{tensor!r}, in its function, is not available")
    if not output:
        return f"{owner}:0"
    names = OUTPUT_NAMES.get(op, "").split()
    return f"{owner}:{(names.index(output[0]) if names else 0) + int(output[-1])}"


def _resource_gather(x: Node, indices: Node, *, batch_dims: int = 0, validate_indices: bool = True) -> Node:
    require("batch_dims", batch_dims, 0)
    return gather(x, indices, 0, wraps=False)
