"""Guesses a shape for an input whose rank the model does not declare, as is common in a GraphDef."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from crosskern.errors import InputError
from crosskern.importers import Selection, select, try_convert
from crosskern.inputs.slots import Slot, candidate_shapes
from crosskern.ir.dtypes import Shape
from crosskern.ir.graph import Node
from crosskern.ops.basic import known

_NEAREST = 12  # constants, whose sizes are tried
_SIZES = 2  # of the open axes, for each form

Form = tuple[int | str, ...]


def with_ranks(selection: Selection, slots: Sequence[Slot], given: Mapping[str, Shape]) -> Sequence[Slot]:
    """If exactly one input lacks a rank, gives it the first shape that every layer accepts."""
    unranked = [slot for slot in slots if slot.shape is None and slot.name not in given]
    if len(unranked) != 1 or any(layer.converter is None for layer in selection.layers):
        return slots
    for form in dict.fromkeys(_forms(selection, unranked[0].name)):
        guess = [replace(slot, shape=form) if slot in unranked else slot for slot in slots]
        for shapes in candidate_shapes(guess, given)[:_SIZES]:
            if (graph := try_convert(selection, shapes)) and all(port.node.size for port in graph.outputs):
                return guess
    return slots


def _forms(selection: Selection, name: str) -> Iterator[Form]:
    """Yields candidate shapes: a reshape tells the size, and weights tell the number of features or channels."""
    for constant in islice(_constants(selection, name), _NEAREST):
        if constant.dtype.kind == "i" and constant.rank == 1 and constant.size > 1:
            extents = known(constant, "shape").tolist()
            if min(extents[1:]) > 0 and math.prod(extents[1:]) > 1:
                yield "?", *extents[1:]
        elif constant.dtype.kind == "f" and constant.rank > 1:
            for width in (constant.shape[-2], constant.shape[1]):
                yield from (("?", "?", "?", width), ("?", width, "?", "?"), ("?", width), ("?", "?", width))
    yield "?", "?"


def _constants(selection: Selection, name: str) -> Iterator[Node]:
    """The constant operands of the layers after an input, in order."""
    reached = {name}
    for layer in selection.layers:
        if reached.intersection(layer.inputs):
            for other in (x for x in layer.inputs if x and x not in reached):
                with suppress(InputError):
                    graph = try_convert(select(selection.model, outputs=[other]), {})
                    if graph and graph.outputs[0].node.is_static:
                        yield graph.outputs[0].node
            reached.update(filter(None, layer.outputs))
