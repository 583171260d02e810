"""NodeDefs as layers, and the functions of a graph's library as converters that inline them."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from crosskern.errors import InputError
from crosskern.importers.model import Converter, Layer
from crosskern.importers.tensorflow import arithmetic, networks, tensors
from crosskern.importers.tensorflow.values import attribute
from crosskern.ir.graph import Node
from crosskern.ir.traversal import postorder

CONVERTERS: dict[str, Converter] = {**arithmetic.CONVERTERS, **tensors.CONVERTERS, **networks.CONVERTERS}

# Attributes that repeat the operands' types and number, or that only steer TensorFlow's own execution.
_NO_EFFECT = re.compile(
    r"_.*|T(?!runcate)[a-z_]*|TI|U|N|SrcT|Index|dtype|index_type|out_idx|grad_[abxy]|use_cudnn_on_gpu"
    r"|incompatible_shape_error"
)


def full_name(name: str) -> str:
    return name if re.search(r":\d{1,4}$", name) else f"{name}:0"


def attributes(node: Any, *names: str) -> dict[str, Any]:
    """The named attributes, or else all that have an effect."""
    return {
        entry.key: attribute(entry.value)
        for entry in node.attr
        if (entry.key in names if names else not _NO_EFFECT.fullmatch(entry.key))
    }


def layer(node: Any, outputs_read: int, converters: Mapping[str, Converter]) -> Layer:
    inputs = tuple(full_name(name) for name in node.input if not name.startswith("^"))
    counts = [count for count in attributes(node, "num_split", "num").values() if isinstance(count, int)]
    count = max(outputs_read, *counts, len(inputs) * (node.op == "IdentityN"))
    outputs = tuple(f"{node.name}:{output}" for output in range(min(count, 10_000)))
    return Layer(node.name, node.op, inputs, outputs, converters.get(node.op), partial(attributes, node))


def inline(function: Any, *operands: Node) -> Sequence[Node]:
    """The results of a FunctionDef. Inside one, a tensor is `argument` or `node:output name:index`."""
    layers = {node.name: layer(node, 1, CONVERTERS) for node in function.node_def}
    values = {arg.name: [x] for arg, x in zip(function.signature.input_arg, operands, strict=True)}

    def value(name: str) -> Node:
        owner, *output = name.split(":")
        if owner in layers and layers[owner].op.startswith("FusedBatchNorm") and output[0] != "y":
            raise InputError(f"{name!r}, in its function, is not available")
        return values[owner][int(output[-1]) if output else 0]

    def producers(names: Sequence[str]) -> list[Layer]:
        return [layers[owner] for name in names if (owner := name.partition(":")[0]) in layers]

    returned = {entry.key: entry.value for entry in function.ret}
    results = [returned[arg.name] for arg in function.signature.output_arg]
    needed = list(postorder(producers(results), lambda inner: producers(inner.inputs)))
    if unsupported := sorted({inner.op for inner in needed if inner.converter is None}):
        raise InputError(f"its function uses unsupported operators: {', '.join(unsupported)}")
    for inner in needed:
        values[inner.name] = list(inner.convert([value(name) for name in inner.inputs]))
    return [value(name) for name in results]
