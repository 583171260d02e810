"""Converts a selection of layers to a graph, or raises a Refusal that lists what is in the way."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from crosskern.importers.attempts import Attempt, attempt
from crosskern.importers.formats import read_model
from crosskern.importers.model import Model
from crosskern.importers.refusals import refusal
from crosskern.importers.selection import Inputs, Selection, select
from crosskern.ir.graph import Graph, Node, Port
from crosskern.ir.sizes import Size
from crosskern.ops.basic import constant


def load_graph(path: Path, inputs: Inputs, outputs: Iterable[str] = ()) -> Graph:
    return convert(select(read_model(path), inputs, outputs), inputs)


def convert(selection: Selection, pins: Inputs) -> Graph:
    return convert_with_tensors(selection, pins)[0]


def convert_with_tensors(selection: Selection, pins: Inputs) -> tuple[Graph, dict[str, Node]]:
    """Also gives the node of each of the model's tensors, operands first."""
    if not (tried := attempt(selection, pins)).succeeded:
        raise refusal(tried, pins)
    return _graph(tried), tried.conversion.tensors


def try_convert(selection: Selection, pins: Inputs) -> Graph | None:
    """Gives None in place of a refusal, which saves the further conversions that its advice takes."""
    tried = attempt(selection, pins, with_examples=False)
    return _graph(tried) if tried.succeeded else None


def refuse_unsupported(selection: Selection) -> None:
    """Refuses a model that has an unsupported operator, before the shapes of its inputs have been given."""
    if any(layer.unsupported for layer in selection.layers):
        raise refusal(replace(attempt(selection, {}), dynamic={}), {})


def _graph(tried: Attempt) -> Graph:
    done, model = tried.conversion, tried.conversion.selection.model
    inputs = tuple(
        replace(_port(model, name, x), bound=tried.bound.get(name))
        for name, x in done.inputs.items()
        if name not in done.selection.state
    )
    outputs = tuple(_port(model, name, done.tensors[name]) for name in done.selection.outputs)
    extents = dict.fromkeys(n for port in outputs for n in port.node.shape if isinstance(n, Size))
    told = tuple((size, constant(size)) for size in extents if size not in dict(done.given))
    return Graph(inputs, outputs, tuple(done.states), tuple(done.checks), done.given, told)


def _port(model: Model, name: str, node: Node) -> Port:
    declared = model.declared.get(name)
    return Port(name, node, declared.scale, declared.zero_point) if declared else Port(name, node)
