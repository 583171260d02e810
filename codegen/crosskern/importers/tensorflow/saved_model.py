"""A SavedModel: a graph, signatures that name its inputs and outputs, and variables that become constants or states."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from crosskern.errors import InputError
from crosskern.importers.model import Declared, Layer, Model
from crosskern.importers.protobuf import parse
from crosskern.importers.tensorflow.checkpoint import Checkpoint
from crosskern.importers.tensorflow.functions import Library
from crosskern.importers.tensorflow.graph import assertions, read_graph
from crosskern.importers.tensorflow.layers import attributes, full_name, needed, owner
from crosskern.importers.tensorflow.schema import SavedModel
from crosskern.importers.tensorflow.values import dimensions, element_type
from crosskern.ir.graph import Node
from crosskern.ir.traversal import postorder
from crosskern.ops.basic import constant

_VARIABLES = ("VarHandleOp", "Variable", "VariableV2")


def served_graph(path: Path) -> Any:
    """Returns the MetaGraphDef that is tagged `serve`, or the only one; None if the file is no SavedModel."""
    proto = parse(SavedModel, path.read_bytes())
    if not (graphs := [meta for meta in (proto.meta_graphs if proto else ()) if meta.graph_def.node]):
        return None
    served = [meta for meta in graphs if list(meta.meta_info_def.tags) == ["serve"]] or graphs
    if len(served) > 1:
        raise InputError("it has several graphs, and not one with just the tag 'serve'; export it again")
    return served[0]


def read_saved_model(path: Path) -> Model | None:
    if not (meta := served_graph(path)):
        return None
    inputs, outputs = _signature(meta)
    fetched = [full_name(info.name) for info in outputs.values()]
    nodes, library = {node.name: node for node in meta.graph_def.node}, Library(meta.graph_def.library)
    try:
        states = _states(needed(nodes, fetched), library)
        keys = dict(_restored(needed(nodes, [meta.saver_def.restore_op_name]), library))
    except (LookupError, RecursionError, TypeError, ValueError):
        return None
    if not (model := read_graph(path, meta.graph_def, [*fetched, *states.values()])):
        return None
    checkpoint = Checkpoint(path.parent)

    def frozen(layer: Layer) -> Layer:
        if layer.op not in _VARIABLES:
            return layer
        return replace(layer, converter=partial(_variable, checkpoint, keys.get(layer.name)), attributes=dict)

    aliases = {key: full_name(info.name) for key, info in (outputs | inputs).items()}
    declared = {aliases[key]: _declared(info) for key, info in inputs.items()}
    unfed = [Layer(name.rpartition(":")[0], "Placeholder", (), (name,), None) for name in model.inputs]
    layers = [*(layer for layer in unfed if layer.outputs[0] not in declared), *map(frozen, model.layers)]
    return replace(
        model,
        layers=layers,
        inputs=list(declared),
        outputs=fetched,
        declared={**model.declared, **declared},
        full_name=lambda name: aliases.get(name) or full_name(name),
        states=states,
        assertions=assertions(needed(nodes, fetched), library, layers, declared),
    )


def _states(run: Sequence[Any], library: Library) -> dict[str, str]:
    """The variables that a run assigns, each with its new value. Only the call that assigns one may read it."""
    readers = Counter(name for node in run for name in node.input)
    calls = {name for node in run if node.op.endswith("PartitionedCall") for name in node.input if readers[name] == 1}
    library.assignments.check(run, calls & {node.name for node in run if node.op == "VarHandleOp"})
    assigned = ((node, *pair) for node in run for pair in library.assignments.of(node).items())
    return {full_name(node.input[position]): f"{node.name}:{output}" for node, position, output in assigned}


def _signature(meta: Any) -> list[dict[str, Any]]:
    """Returns the serving signature's inputs and outputs, each in the order of their keys."""
    signatures = {entry.key: entry.value for entry in meta.signature_def if not entry.key.startswith("__")}
    if "serving_default" not in signatures and len(signatures) != 1:
        raise InputError(f"it has the signatures {sorted(signatures)}; export it with one called serving_default")
    chosen = signatures.get("serving_default") or next(iter(signatures.values()))
    if composite := [entry.key for entry in (*chosen.inputs, *chosen.outputs) if not entry.value.name]:
        raise InputError(f"{composite[0]!r} is sparse or ragged, which is not supported")
    return [{x.key: x.value for x in sorted(side, key=lambda x: x.key)} for side in (chosen.inputs, chosen.outputs)]


def _declared(info: Any) -> Declared:
    """Returns an input's declared type and shape. Unless it is pinned, the batch is 1."""
    shape = dimensions(info.tensor_shape)
    is_batched = shape and "?" not in shape[1:]
    default = tuple(n if isinstance(n, int) else 1 for n in shape) if shape and is_batched else None
    return Declared(element_type(info.dtype), shape, default)


def _restored(listed: Sequence[Any], library: Library) -> Iterator[tuple[str, bytes]]:
    """Yields each variable's name with its key in the checkpoint, from the operators that would restore it."""
    nodes = {node.name: node for node in listed}

    def source(tensor: str) -> str:
        names = postorder([tensor], lambda x: nodes[owner(x)].input[:1] if op(x) == "Identity" else ())
        return next(names)

    def op(tensor: str) -> str:
        return nodes[owner(tensor)].op if owner(tensor) in nodes else ""

    for node in listed:
        if node.op in ("Assign", "AssignVariableOp") and op(value := source(node.input[1])) == "RestoreV2":
            names = nodes[owner(nodes[owner(value)].input[1])]
            (keys,) = (entry.value.tensor.string_val for entry in names.attr if entry.key == "value")
            yield owner(source(node.input[0])), keys[int(full_name(value).rpartition(":")[2])]
        elif node.op.endswith("PartitionedCall"):
            function = library.functions[attributes(node, "f")["f"]]
            given = {arg.name: x for arg, x in zip(function.signature.input_arg, node.input, strict=False)}
            for name, key in _restored(function.node_def, library):
                if name in given:
                    yield owner(source(given[name])), key


def _variable(checkpoint: Checkpoint, key: bytes | None) -> Node:
    if key is None:
        raise InputError("the model's checkpoint has no value for it")
    return constant(checkpoint.read(key))
