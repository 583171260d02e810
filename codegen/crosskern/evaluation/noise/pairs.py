"""Pairs of tensors that hold the same numbers in the two models, and the pairing of the models' inputs."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from crosskern.errors import InputError
from crosskern.importers import Selection
from crosskern.importers.model import Declared
from crosskern.ir.dtypes import Array, Shape
from crosskern.ir.graph import Node


class DifferentNetworks(InputError):
    def __init__(self, quantised: Selection, original: Selection, reason: str) -> None:
        super().__init__(
            f"{quantised.model.path} and {original.model.path} are not the same network: {reason}. "
            "Give --against the float model that was quantised"
        )


@dataclass(frozen=True)
class Layout:
    """How a float tensor becomes the quantised one: its axes are put in this order, and it is reshaped."""

    float_shape: Shape
    order: Shape
    shape: Shape

    @property
    def moved_shape(self) -> Shape:
        return tuple(self.float_shape[axis] for axis in self.order)

    def forth(self, values: Array) -> Array:
        return values.transpose(self.order).reshape(self.shape)

    def back(self, values: Array) -> Array:
        return values.reshape(self.moved_shape).transpose(np.argsort(self.order).tolist())


@dataclass(frozen=True)
class Pair:
    node: Node
    float_node: Node
    layout: Layout


def layouts(float_shape: Shape, shape: Shape) -> list[Layout]:
    """The channels may stay, or go to the other end. If the extents show which, it returns only that layout."""
    axes = tuple(range(len(float_shape)))
    orders = [axes, (0, *axes[2:], 1), (0, axes[-1], *axes[1:-1])] if len(axes) > 2 else [axes]
    if len(axes) > 3:
        orders.append((*axes[:-2], axes[-1], axes[-2]))
    distinct = {tuple(axis for axis in order if float_shape[axis] > 1): order for order in reversed(orders)}
    found = [Layout(float_shape, order, shape) for order in sorted(distinct.values())]
    return [layout for layout in found if _squeezed(layout.moved_shape) == _squeezed(shape)] or found


def _squeezed(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def pair_inputs(quantised: Selection, original: Selection, sample: Sequence[Array]) -> list[tuple[int, Layout]]:
    """For each input of the float model, finds the position of the quantised model's, by size and then by name."""
    free, found = dict(enumerate(quantised.inputs)), dict[str, tuple[int, Layout]]()
    if len(original.inputs) != len(free):
        reason = f"one has the inputs {list(quantised.inputs)}, and the other {list(original.inputs)}"
        raise DifferentNetworks(quantised, original, reason)
    for is_alike in (str.__eq__, _are_named_alike, lambda *_: True):
        for name in (name for name in original.inputs if name not in found):
            declared = original.model.declared.get(name, Declared(None, None))
            fitting = ((n, x) for n in free if is_alike(free[n], name) for x in _fitting(declared, sample[n].shape))
            if first := next(fitting, None):
                found[name] = first
                del free[first[0]]
    if left := [name for name in original.inputs if name not in found]:
        shape, shapes = list(original.model.declared[left[0]].shape or ()), [list(sample[n].shape) for n in free]
        reason = f"the float model's input {left[0]!r} has the shape {shape}, and the quantised one's {shapes[0]}"
        raise DifferentNetworks(quantised, original, reason)
    return [found[name] for name in original.inputs]


def _are_named_alike(first: str, second: str) -> bool:
    """TFLite's converter turns "x" into "serving_default_x:0"."""
    return len({re.sub(r"^serving_default_|(_int8)?(:\d+)?$", "", name) for name in (first, second)}) == 1


def _fitting(declared: Declared, shape: Shape) -> Iterator[Layout]:
    """The layouts in which an input takes a sample of this shape."""
    if (extents := declared.shape) is None:
        yield Layout(shape, tuple(range(len(shape))), shape)
        return
    moved = [(shape[0], shape[-1], *shape[1:-1]), (shape[0], *shape[2:], shape[1])] if len(shape) > 2 else []
    for own in (shape, *moved, tuple(1 if isinstance(extent, str) else extent for extent in extents)):
        is_taken = len(own) == len(extents) and all(
            isinstance(a, str) or a == b for a, b in zip(extents, own, strict=True)
        )
        if is_taken and math.prod(own) == math.prod(shape):
            yield layouts(own, shape)[0]
