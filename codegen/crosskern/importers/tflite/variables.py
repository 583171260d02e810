"""Tensors that operators overwrite, as a chain of versions. The last version is the next run's first."""

from collections.abc import Sequence

from crosskern.importers.model import Layer
from crosskern.importers.tflite.schema import Operator, Subgraph, Tensor

# The operators of resource variables, which compute nothing.
BOOKKEEPING = ("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE")


class Variables:
    """Tracks the version of each variable through the main subgraph's operators, in their order."""

    def __init__(self, subgraphs: Sequence[Subgraph]) -> None:
        self.states: dict[str, str] = {}  # the latest version of each variable that has been written
        self.starts: list[Layer] = []  # they give the resource variables' initial values
        self._subgraphs = subgraphs
        self._resources: dict[Tensor | None, str] = {}  # by handle

    def current(self, tensor: Tensor) -> str:
        return self.states.get(tensor.name, tensor.name)

    def advance(self, tensor: Tensor) -> str:
        """Starts a variable tensor's next version, and returns its name."""
        self.states[tensor.name] = f"{self.current(tensor)} (updated)"
        return self.states[tensor.name]

    def layer(self, op: Operator) -> Layer | None:
        """Records an operator of `BOOKKEEPING`. Only a read gives a layer."""
        resource = self._resources.get(op.inputs[0]) if op.inputs else None
        if op.name == "VAR_HANDLE":
            shared = b"/".join(op.options.get(part) or b"" for part in ("container", "shared_name"))
            self._resources |= dict.fromkeys(op.outputs, f"variable {shared.decode(errors='replace')}")
        elif op.name == "CALL_ONCE":
            self._initialise(op.options.get("init_subgraph_index", 0))
        elif op.name == "ASSIGN_VARIABLE" and resource and op.inputs[-1]:
            self.states[resource] = op.inputs[-1].name
        elif op.name == "READ_VARIABLE" and op.outputs:
            name = op.outputs[0].name
            if self._is_written_elsewhere():
                return Layer(
                    name, "READ_VARIABLE in a model whose loops or branches assign variables", (), (name,), None
                )
            if resource and (resource in self.states or any(resource in start.outputs for start in self.starts)):
                return _copy(op.name, self.states.get(resource, resource), name)
            return Layer(name, "READ_VARIABLE of a variable with no constant initial value", (), (name,), None)
        return None

    def _is_written_elsewhere(self) -> bool:
        main = self._subgraphs[0].operators
        seen = {0, *(op.options.get("init_subgraph_index") for op in main if op.name == "CALL_ONCE")}
        others = (graph for number, graph in enumerate(self._subgraphs) if number not in seen)
        return any(op.name == "ASSIGN_VARIABLE" for graph in others for op in graph.operators)

    def _initialise(self, subgraph: int) -> None:
        for op in self._subgraphs[subgraph].operators if 0 < subgraph < len(self._subgraphs) else ():
            if op.name == "VAR_HANDLE":
                self.layer(op)
            elif op.name == "ASSIGN_VARIABLE" and len(op.inputs) == 2:
                handle, value = op.inputs
                if handle in self._resources and value and value.data is not None:
                    self.starts.append(_copy(op.name, value.name, self._resources[handle]))


def _copy(op: str, source: str, name: str) -> Layer:
    return Layer(name, op, (source,), (name,), lambda x: x)
