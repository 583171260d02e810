"""The reader of frozen TensorFlow GraphDefs."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from crosskern.importers.model import Converter, Declared, Layer, Model
from crosskern.importers.protobuf import parse
from crosskern.importers.tensorflow import arithmetic, networks, tensors
from crosskern.importers.tensorflow.schema import GraphDef
from crosskern.importers.tensorflow.values import attribute

CONVERTERS: dict[str, Converter] = {**arithmetic.CONVERTERS, **tensors.CONVERTERS, **networks.CONVERTERS}

# Attributes that repeat the operands' types and number, or that only steer TensorFlow's own execution.
_NO_EFFECT = re.compile(
    r"_.*|T(?!runcate)[a-z_]*|TI|U|N|SrcT|Index|dtype|index_type|out_idx|grad_[abxy]|use_cudnn_on_gpu|incompatible_shape_error"
)


def read(path: Path) -> Model | None:
    nodes = proto.node if (proto := parse(GraphDef, path.read_bytes())) else []
    texts = [text for node in nodes for text in (node.name, node.op, *node.input)]
    if not nodes or not all(text and isinstance(text, str) for text in texts):
        return None
    consumed: dict[str, int] = defaultdict(int)  # the highest output that is read
    for node in nodes:
        for name in node.input:
            producer, _, output = _full_name(name.lstrip("^")).rpartition(":")
            consumed[producer] = max(consumed[producer], int(output))
    ends = [node for node in nodes if node.name not in consumed and node.op not in ("Const", "NoOp")]
    return Model(
        path,
        layers=[_layer(node, consumed[node.name] + 1) for node in nodes if node.op != "Placeholder"],
        inputs=[f"{node.name}:0" for node in nodes if node.op == "Placeholder"],
        outputs=[f"{node.name}:0" for node in ends],
        declared={f"{node.name}:0": _declared(node) for node in nodes if node.op != "Const"},
        full_name=_full_name,
    )


def _full_name(name: str) -> str:
    return name if re.search(r":\d{1,4}$", name) else f"{name}:0"


def _attributes(node: Any, *names: str) -> dict[str, Any]:
    """The named attributes, or else all that have an effect."""
    return {
        entry.key: attribute(entry.value)
        for entry in node.attr
        if (entry.key in names if names else not _NO_EFFECT.fullmatch(entry.key))
    }


def _layer(node: Any, outputs_read: int) -> Layer:
    inputs = tuple(_full_name(name) for name in node.input if not name.startswith("^"))
    count = max(outputs_read, *_attributes(node, "num_split", "num").values(), len(inputs) * (node.op == "IdentityN"))
    return Layer(
        node.name,
        node.op,
        inputs,
        tuple(f"{node.name}:{output}" for output in range(count)),
        CONVERTERS.get(node.op),
        partial(_attributes, node),
    )


def _declared(node: Any) -> Declared:
    stated = _attributes(node, "dtype", "T", "shape", "_output_shapes")
    dtype = stated.get("dtype", stated.get("T"))
    if node.op == "Placeholder" and stated.get("shape"):
        return Declared(dtype, stated["shape"])
    return Declared(dtype, (stated.get("_output_shapes") or [stated.get("shape")])[0])
