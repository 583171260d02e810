"""Reads a GraphDef into a Model."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any

from crosskern.importers.model import Declared, Layer, Model
from crosskern.importers.tensorflow.frames import with_loops
from crosskern.importers.tensorflow.functions import Library
from crosskern.importers.tensorflow.layers import attributes, computable, full_name, needed


def read_graph(path: Path, proto: Any, fetched: Iterable[str] = ()) -> Model | None:
    """Returns None if the graph is damaged. `fetched` names the tensors that are read from outside the graph."""
    nodes = proto.node
    texts = [text for node in nodes for text in (node.name, node.op, *node.input)]
    if not nodes or not all(text and isinstance(text, str) for text in texts):
        return None
    library = Library(proto.library)
    consumed: dict[str, int] = defaultdict(int)  # the highest output that is read
    for name in (*fetched, *(name for node in nodes for name in node.input)):
        producer, _, output = full_name(name.lstrip("^")).rpartition(":")
        consumed[producer] = max(consumed[producer], int(output))
    nodes = [node for node in nodes if node.name in consumed or not _is_left_over(node)]
    ends = [node for node in nodes if node.name not in consumed and node.op not in ("Assert", "Const", "NoOp")]
    layers = with_loops([library.layer(node, consumed[node.name] + 1) for node in nodes if node.op != "Placeholder"])
    inputs = [f"{node.name}:0" for node in nodes if node.op == "Placeholder"]
    run = needed({node.name: node for node in nodes}, (node.name for node in ends))
    return Model(
        path,
        layers=layers,
        inputs=inputs,
        outputs=[f"{node.name}:0" for node in ends],
        declared={f"{node.name}:0": _declared(node, proto.versions.producer) for node in nodes if node.op != "Const"},
        full_name=full_name,
        assertions=assertions(run, library, layers, inputs),
    )


def assertions(run: Sequence[Any], library: Library, layers: Sequence[Layer], inputs: Container[str]) -> list[Layer]:
    """Returns the layers that check something, among the nodes that TensorFlow would run."""
    by_node = {layer.name: layer for layer in layers}
    return computable((by_node[x.name] for x in run if x.name in by_node and library.asserts(x)), by_node, inputs)


def _is_left_over(node: Any) -> bool:
    """Whether a node is one of the unused placeholders that TensorFlow leaves behind when it copies a loop."""
    return node.op == "Placeholder" and bool(re.fullmatch(r"(.*/)?unused_control_flow_input(_\d+)?", node.name))


def _declared(node: Any, producer: int) -> Declared:
    stated = attributes(node, "dtype", "T", "shape", "_output_shapes")
    dtype = stated.get("dtype", stated.get("T"))
    if node.op == "Placeholder" and stated.get("shape"):
        return Declared(dtype, stated["shape"])
    # Up to version 21, an empty shape meant an unknown one.
    return Declared(dtype, (stated.get("_output_shapes") or [stated.get("shape") if producer > 21 else None])[0])
