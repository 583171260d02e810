"""Turns NodeDefs into layers, and converts those inside a function or a loop."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from crosskern.errors import InputError
from crosskern.importers.bodies import convert_inner
from crosskern.importers.model import Converter, Layer
from crosskern.importers.tensorflow import arithmetic, detection, indexing, networks, random, tensors
from crosskern.importers.tensorflow.values import attribute
from crosskern.ir.graph import Node
from crosskern.ir.traversal import postorder

CONVERTERS: dict[str, Converter] = {
    name: converter
    for module in (arithmetic, detection, indexing, networks, random, tensors)
    for name, converter in module.CONVERTERS.items()
}

# Of the operators that have more than one.
OUTPUT_NAMES = {
    "CombinedNonMaxSuppression": "nmsed_boxes nmsed_scores nmsed_classes valid_detections",
    "NonMaxSuppressionV4": "selected_indices valid_outputs",
    "NonMaxSuppressionV5": "selected_indices selected_scores valid_outputs",
    "TensorArrayV3": "handle flow",
    "TopKV2": "values indices",
}

# Attributes that repeat the operands' types and number, or that only steer TensorFlow's own execution.
_NO_EFFECT = re.compile(
    r"_.*|T(?!runcate)[a-z_]*|TI|U|N|SrcT|Index|dtype|index_type|out_idx|grad_[abxy]|use_cudnn_on_gpu"
    r"|incompatible_shape_error"
)


def full_name(name: str) -> str:
    return name if re.search(r":\d{1,4}$", name) else f"{name}:0"


def owner(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def needed(nodes: Mapping[str, Any], tensors: Iterable[str]) -> list[Any]:
    """Returns the nodes that TensorFlow would run for these tensors, in order, control dependencies included."""
    names = postorder(map(owner, tensors), lambda name: map(owner, nodes[name].input) if name in nodes else ())
    return [nodes[name] for name in names if name in nodes]


def has_effect(attribute_name: str) -> bool:
    return not _NO_EFFECT.fullmatch(attribute_name)


def attributes(node: Any, *names: str) -> dict[str, Any]:
    """Decodes the named attributes, or by default all that have an effect."""
    return {
        entry.key: attribute(entry.value)
        for entry in node.attr
        if (entry.key in names if names else has_effect(entry.key))
    }


def layer(
    node: Any,
    outputs_read: int,
    converter: Converter | None,
    inner: Callable[[], Sequence[Layer]],
    tensor: Callable[[str], str] = full_name,
) -> Layer:
    inputs = tuple(tensor(name) for name in node.input if not name.startswith("^"))
    if node.op == "Assert":
        inputs = inputs[:1]  # the others are only printed
    counts = [count for count in attributes(node, "num_split", "num").values() if isinstance(count, int)]
    count = max(
        outputs_read, *counts, len(OUTPUT_NAMES.get(node.op, "").split()), len(inputs) if node.op == "IdentityN" else 0
    )
    outputs = tuple(f"{node.name}:{output}" for output in range(min(count, 10_000)))
    facts = attributes(node, "dtype") if node.op in random.TYPED else None
    return Layer(node.name, node.op, inputs, outputs, converter, partial(attributes, node), facts, inner=inner)


def computable(assertions: Iterable[Layer], layers: Mapping[str, Layer], given: Container[str]) -> list[Layer]:
    """Returns the assertions that need no unsupported operator.

    TensorFlow's own often do, to test shapes that are pinned.
    """

    def producers(inner: Layer | None) -> list[Layer | None]:
        return [layers.get(name.rpartition(":")[0]) for name in inner.inputs if name not in given] if inner else []

    def is_computable(last: Layer | None) -> bool:
        return all(inner and inner.converter for inner in postorder([last], producers))

    return list(filter(is_computable, assertions))


def needed_for(
    layers: Mapping[str, Layer], given: Container[str], wanted: Sequence[str], assertions: Iterable[Layer] = ()
) -> list[Layer]:
    """Returns the layers that compute the wanted tensors, operands first. `layers` is keyed by the names of nodes."""

    def producers(names: Sequence[str]) -> list[Layer]:
        return [layers[name.rpartition(":")[0]] for name in names if name not in given]

    ends = [*producers(wanted), *computable(assertions, layers, given)]
    return list(postorder(ends, lambda inner: producers(inner.inputs)))


def compute(
    layers: Mapping[str, Layer], given: Mapping[str, Node], wanted: Sequence[str], assertions: Iterable[Layer] = ()
) -> list[Node]:
    """Converts the layers that `needed_for` finds, and gives the wanted tensors."""
    values = dict(given)

    def value(name: str) -> Node:
        if name not in values:
            raise InputError(f"{name!r}, inside it, is not available")
        return values[name]

    for inner in needed_for(layers, given, wanted, assertions):
        results = convert_inner(inner, [value(name) for name in inner.inputs])
        # Nobody has counted the outputs of a node in a function.
        names = [*inner.outputs, *(f"{inner.name}:{n}" for n in range(len(inner.outputs), len(results)))]
        values.update(zip(names, results, strict=False))
    return [value(name) for name in wanted]
