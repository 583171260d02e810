"""Loads a model for Blueoil's interface, which has one float32 input and one float32 output."""

from dataclasses import replace
from pathlib import Path

from crosskern.errors import InputError
from crosskern.importers import Inputs, Model, Selection, convert, read_model, select
from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.graph import Graph
from crosskern.ir.sizes import is_open

_HINT = "but Blueoil's interface has one float32 input and one float32 output; use `crosskern generate` for this model"


def load_network(path: Path, with_layers: bool) -> Graph:
    """Loads a graph whose last output is the result. `with_layers` adds each tensor that depends on the input."""
    model = read_model(path)
    for role, names in (("inputs", model.inputs), ("outputs", model.outputs)):
        if len(names) != 1:
            raise InputError(f"{path} has {len(names)} {role} ({', '.join(names)}), {_HINT}")
    selection = select(model)
    if with_layers:
        selection = replace(selection, outputs=(*_inner_tensors(selection), *selection.outputs))
    graph = convert(selection, _batch_of_one(model))
    *layers, result = graph.outputs
    for port in (*graph.inputs, result):
        if port.node.dtype != FLOAT32:
            raise InputError(f"{path}: {port.name!r} is {port.node.dtype}, {_HINT}")
    if is_open(*result.node.shape):
        raise InputError(f"{path}: data decides the shape of {result.name!r}, {_HINT}")
    kept = (port for port in layers if not (port.node.is_static or is_open(*port.node.shape)))
    return replace(graph, outputs=(*kept, result), told=())


def _batch_of_one(model: Model) -> Inputs:
    (name,) = model.inputs
    shape = model.declared[name].shape
    if shape is None or not all(isinstance(extent, int) for extent in shape[1:]):
        raise InputError(
            f"{model.path}: the shape of input {name!r} is dynamic in more than its batch axis; "
            "export the model with a fixed shape, or use `crosskern generate --input`"
        )
    return {name: [extent if isinstance(extent, int) else 1 for extent in shape]}


def _inner_tensors(selection: Selection) -> list[str]:
    """Lists, in order, the tensors that depend on the input and that another layer reads."""
    reached = dict.fromkeys(selection.inputs)
    for layer in selection.layers:
        if any(name in reached for name in layer.inputs):
            reached.update(dict.fromkeys(filter(None, layer.outputs)))
    read = {name for layer in selection.layers for name in layer.inputs}
    return [name for name in reached if name in read and name not in (*selection.inputs, *selection.outputs)]
