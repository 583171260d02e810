"""Subgraphs: branches, the bodies of loops, and functions. Each use converts them again, in place."""

from collections.abc import Container, Mapping, Sequence
from functools import partial

from crosskern.errors import InputError
from crosskern.importers.model import Layer
from crosskern.ir.graph import Node, current_sources, standing_for
from crosskern.ir.traversal import postorder
from crosskern.ops.checks import current_scope
from crosskern.ops.control import branched
from crosskern.ops.random import draw_count

Tensors = Mapping[str, Node | None]


class InnerLayerError(InputError):
    """A layer of a subgraph cannot be converted. `layers` lead to it, outermost first."""

    def __init__(self, layer: Layer, error: InputError) -> None:
        super().__init__(str(error))
        self.layers: tuple[Layer, ...] = (layer,)
        self.error: InputError = error
        if isinstance(error, InnerLayerError):
            self.layers, self.error = (layer, *error.layers), error.error


class MissingConverter(InputError):
    """A layer's operator is not supported."""


def convert_inner(layer: Layer, operands: Sequence[Node | None]) -> Sequence[Node]:
    """Converts a layer of a subgraph, and lets an error say which layer it was."""
    try:
        if not layer.converter:
            raise MissingConverter(f"{layer.op} is not supported")
        with standing_for([*current_sources()[:1], layer.source]):
            return layer.convert(operands)
    except InputError as error:
        raise InnerLayerError(layer, error) from None


def needed_layers(layers: Sequence[Layer], given: Container[str], wanted: Sequence[str]) -> tuple[Layer, ...]:
    """The layers that compute the wanted tensors from the given ones, operands first."""
    producers = {name: layer for layer in layers for name in layer.outputs if name and name not in given}

    def producing(names: Sequence[str]) -> list[Layer]:
        return [producers[name] for name in names if name in producers]

    return tuple(postorder(producing(wanted), lambda layer: producing(layer.inputs)))


class Body:
    """A subgraph. A layer whose operands are the same as last time, such as a weight, is not converted again."""

    def __init__(self, layers: Sequence[Layer], inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.layers = needed_layers(layers, inputs, outputs)
        own = {"", *inputs, *(name for layer in self.layers for name in layer.outputs)}
        read = dict.fromkeys([*(name for layer in self.layers for name in layer.inputs), *outputs])
        self.captured = tuple(name for name in read if name not in own)  # tensors of the graphs around it
        self._latest: dict[Layer, tuple[list[object], Sequence[Node]]] = {}

    def __call__(self, arguments: Sequence[Node | None], outer: Tensors | None = None) -> list[Node]:
        tensors = {**(outer or {}), **dict(zip(self.inputs, arguments, strict=True)), "": None}
        for layer in self.layers:
            converted = self._results(layer, [_available(tensors, name) for name in layer.inputs])
            tensors.update((name, x) for name, x in zip(layer.outputs, converted, strict=False) if name)
        results = [_available(tensors, name) for name in self.outputs]
        if None in results:
            raise InputError(f"its result {self.outputs[results.index(None)]!r} is absent")
        return [x for x in results if x]

    def _results(self, layer: Layer, operands: Sequence[Node | None]) -> Sequence[Node]:
        # A layer's checks hold only under the condition that it was converted for.
        key = [*operands, current_scope() if any(x and not x.is_static for x in operands) else None]
        if layer not in self._latest or self._latest[layer][0] != key:
            draws, results = draw_count(), convert_inner(layer, operands)
            if draw_count() > draws:  # each use has random numbers of its own
                return results
            self._latest[layer] = key, results
        return self._latest[layer][1]


def _available(tensors: Tensors, name: str) -> Node | None:
    if name not in tensors:
        raise InputError(f"the tensor {name!r} is not available")
    return tensors[name]


def layers_of(*bodies: Body) -> list[Layer]:
    return [layer for body in bodies for layer in body.layers]


def all_supported(*bodies: Body) -> bool:
    return all(layer.converter for layer in layers_of(*bodies))


def branch(then: Body, otherwise: Body, condition: Node, *operands: Node) -> list[Node]:
    return branched(condition, partial(then, operands), partial(otherwise, operands))
