"""Tracks the model's tensors through the passes, so that they can be found in the generated code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from crosskern.ir.graph import Node
from crosskern.ir.traversal import postorder


@dataclass
class Lineage:
    """A tensor that a pass drops lives on beside the graph, as a function of the nodes that remain."""

    forms: dict[str, Node]  # by name: a node with the tensor's shape, type and values
    recodings: list[tuple[Node, Node, int]] = field(default_factory=list)  # codes, the same in another type, the shift
    _fresh: list[tuple[Node, Node, int]] = field(default_factory=list)  # from the pass that is under way

    def _advance(self, replacements: Mapping[Node, Node]) -> None:
        now = dict(replacements)
        followed = [*self.forms.values(), *(node for *pair, _ in self.recodings for node in pair)]
        for node in postorder(followed, lambda node: () if node in replacements else node.operands):
            if node not in now:
                now[node] = node.with_operands(now[operand] for operand in node.operands)
        self.forms = {name: now[node] for name, node in self.forms.items()}
        self.recodings = [*((now[old], now[new], shift) for old, new, shift in self.recodings), *self._fresh]
        self._fresh = []


_current: ContextVar[Lineage | None] = ContextVar("lineage", default=None)


@contextmanager
def following(tensors: Mapping[str, Node]) -> Iterator[Lineage]:
    """Tracks these tensors through the passes that run inside the context, without changing what they do."""
    token = _current.set(lineage := Lineage(dict(tensors)))
    try:
        yield lineage
    finally:
        _current.reset(token)


def note_pass(replacements: Mapping[Node, Node]) -> None:
    """Records a pass's replacements. Each has the values of the node that it replaces, but for rounding."""
    if lineage := _current.get():
        lineage._advance(replacements)


def note_recoding(codes: Node, recoded: Node, shift: int) -> None:
    """Records that `recoded` is `codes + shift`, and may be all that is stored of them."""
    if lineage := _current.get():
        lineage._fresh.append((codes, recoded, shift))
