"""The reader of frozen TensorFlow GraphDefs."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from crosskern.importers.model import Declared, Model
from crosskern.importers.protobuf import parse
from crosskern.importers.tensorflow.layers import CONVERTERS, attributes, full_name, inline, layer
from crosskern.importers.tensorflow.quantisers import recognised
from crosskern.importers.tensorflow.schema import GraphDef

__all__ = ["CONVERTERS", "read"]


def read(path: Path) -> Model | None:
    proto = parse(GraphDef, path.read_bytes())
    nodes = proto.node if proto else []
    texts = [text for node in nodes for text in (node.name, node.op, *node.input)]
    if not nodes or not all(text and isinstance(text, str) for text in texts):
        return None
    functions = {str(function.signature.name): function for function in proto.library.function}
    converters = CONVERTERS | {name: recognised(name, partial(inline, body)) for name, body in functions.items()}
    consumed: dict[str, int] = defaultdict(int)  # the highest output that is read
    for node in nodes:
        for name in node.input:
            producer, _, output = full_name(name.lstrip("^")).rpartition(":")
            consumed[producer] = max(consumed[producer], int(output))
    ends = [node for node in nodes if node.name not in consumed and node.op not in ("Const", "NoOp")]
    return Model(
        path,
        layers=[layer(node, consumed[node.name] + 1, converters) for node in nodes if node.op != "Placeholder"],
        inputs=[f"{node.name}:0" for node in nodes if node.op == "Placeholder"],
        outputs=[f"{node.name}:0" for node in ends],
        declared={f"{node.name}:0": _declared(node, proto.versions.producer) for node in nodes if node.op != "Const"},
        full_name=full_name,
    )


def _declared(node: Any, producer: int) -> Declared:
    stated = attributes(node, "dtype", "T", "shape", "_output_shapes")
    dtype = stated.get("dtype", stated.get("T"))
    if node.op == "Placeholder" and stated.get("shape"):
        return Declared(dtype, stated["shape"])
    # Up to version 21, an empty shape meant an unknown one.
    return Declared(dtype, (stated.get("_output_shapes") or [stated.get("shape") if producer > 21 else None])[0])
