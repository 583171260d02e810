"""Turns each of TensorFlow 1's loops, which are cycles in the graph, into one layer.

A variable goes Enter, Merge, Switch, and from there either to Exit or through the body to NextIteration and the Merge.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from crosskern.importers.loops import while_loop
from crosskern.importers.model import Layer
from crosskern.importers.tensorflow.layers import compute, needed_for
from crosskern.ir.graph import Node


@dataclass(eq=False)
class _Frame:
    layers: Mapping[str, Layer]  # of the whole graph, by node
    enters: list[Layer] = field(default_factory=list)
    merges: list[Layer] = field(default_factory=list)
    switches: list[Layer] = field(default_factory=list)
    exits: list[Layer] = field(default_factory=list)

    def __call__(self, *operands: Node) -> list[Node]:
        entered = {enter.outputs[0]: x for enter, x in zip(self.enters, operands, strict=True)}
        # Each Merge's inputs: the Enter, and then the NextIteration.
        ends = [sorted(merge.inputs, key=lambda name: name not in entered) for merge in self.merges]

        def given(state: Sequence[Node]) -> dict[str, Node]:
            merged = {merge.outputs[0]: x for merge, x in zip(self.merges, state, strict=True)}
            return entered | merged | {f"{switch.name}:1": merged[switch.inputs[0]] for switch in self.switches}

        condition, updates = self._source(self.switches[0].inputs[1]), [self._source(later) for _, later in ends]
        last = while_loop(
            lambda state: compute(self.layers, given(state), [condition])[0],
            lambda state: compute(self.layers, given(state), updates),
            [entered[first] for first, _ in ends],
        )
        return [given(last)[self._source(leaving.inputs[0])] for leaving in self.exits]

    def inner(self) -> list[Layer]:
        """The layers of its condition and its body."""
        entered = {enter.outputs[0] for enter in self.enters}
        given = {*entered, *(merge.outputs[0] for merge in self.merges), *(f"{x.name}:1" for x in self.switches)}
        later = [name for merge in self.merges for name in merge.inputs if name not in entered]
        return needed_for(self.layers, given, list(map(self._source, [self.switches[0].inputs[1], *later])))

    def _source(self, tensor: str) -> str:
        """Returns the first input of the layer that produces this tensor."""
        return self.layers[tensor.rpartition(":")[0]].inputs[0]


def with_loops(layers: Sequence[Layer]) -> list[Layer]:
    """Replaces each loop's Exits with one layer. The layers inside the loop stay, but only that one reaches them."""
    by_node = {layer.name: layer for layer in layers}
    frames: dict[str, _Frame] = defaultdict(lambda: _Frame(by_node))
    frame_of: dict[str, _Frame] = {}  # by tensor
    for enter in (layer for layer in layers if layer.op == "Enter"):
        frame_of[enter.outputs[0]] = frame = frames[enter.attributes().get("frame_name", "")]
        frame.enters.append(enter)
    conditions = {layer.outputs[0] for layer in layers if layer.op == "LoopCond"}
    for op, role in (("Merge", "merges"), ("Switch", "switches"), ("Exit", "exits")):
        found = {}
        for layer in (layer for layer in layers if layer.op == op):
            if (op != "Switch" or conditions.intersection(layer.inputs)) and (
                name := next((name for name in layer.inputs if name in frame_of), None)
            ):
                getattr(frame_of[name], role).append(layer)
                found[layer.outputs[0]] = frame_of[name]
        frame_of = found
    for name, frame in frames.items():
        inputs = tuple(x for enter in frame.enters for x in enter.inputs[:1])
        outputs = tuple(leaving.outputs[0] for leaving in frame.exits)
        loop = Layer(name, "While", inputs, outputs, frame, inner=frame.inner)
        by_node |= dict.fromkeys((leaving.name for leaving in frame.exits), loop)
    return list(dict.fromkeys(by_node.values()))
