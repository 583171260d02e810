"""Dynamic shapes: the values of named dimensions, and likely values for those that nobody has given."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from crosskern.ir.dtypes import Shape

# An extent that is a string is dynamic. Equal names have equal extents, except for "?".
DynamicShape: TypeAlias = tuple[int | str, ...]

# Small first, for a quick test; then what pictures and sound usually need.
_EXTENTS = (64, 224, 256, 512, 16000, 16, 3, 1)
_MAX_VALUES = 1 << 24  # in an input whose shape is our choice
_BATCH = re.compile(r"batch.*|[nb]|bs", re.IGNORECASE)
_STATE = re.compile(r"state|hidden|cell|(^|[^a-z])[hc]([^a-z]|$)", re.IGNORECASE)
_SEQUENCE = re.compile(r"seq|len|time|frame", re.IGNORECASE)


def named_extents(declared: Mapping[str, DynamicShape | None], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The value of each named dimension, from the shapes that some of the tensors have."""
    pairs = (
        pair for name, stated in declared.items() for pair in zip(stated or (), shapes.get(name, ()), strict=False)
    )
    return {name: extent for name, extent in pairs if isinstance(name, str) and name != "?"}


def with_extents(shape: DynamicShape, extents: Mapping[str, int]) -> DynamicShape:
    return tuple(extents.get(extent, extent) if isinstance(extent, str) else extent for extent in shape)


def example_shapes(declared: Mapping[str, DynamicShape], others: Iterable[Shape] = ()) -> list[dict[str, Shape]]:
    """Sets of shapes to try, the likeliest first: a batch of 1, and one size for all the other dynamic axes.

    `others` are the shapes of the inputs that need none.
    """
    leading = {shape[0] for shape in declared.values() if len(shape) > 1} - {"?"}

    def extent(stated: int | str, is_first: bool, batch: int, size: int) -> int:
        if isinstance(stated, int):
            return stated
        if "+" in stated:  # as exporters of language models write it: "past_length + 1"
            terms = [term.strip() for term in stated.split("+")]
            return sum(int(x) if re.fullmatch("[0-9]{1,9}", x) else extent(x, False, batch, size) for x in terms)
        is_batch = _BATCH.fullmatch(stated) or ((is_first or stated in leading) and not _SEQUENCE.search(stated))
        return batch if is_batch else size

    def filled(shape: DynamicShape, batch: int, size: int) -> Shape:
        return tuple(extent(stated, axis == 0 and len(shape) > 1, batch, size) for axis, stated in enumerate(shape))

    sizes = [*((1, size) for size in _EXTENTS), *((size, size) for size in _EXTENTS)]
    plain = [{name: filled(shape, *pair) for name, shape in declared.items()} for pair in sizes]
    states, others = [name for name, shape in declared.items() if _is_state(name, shape)], list(others)

    def with_one_batch(shapes: dict[str, Shape]) -> dict[str, Shape]:
        rest = (*others, *(shape for name, shape in shapes.items() if name not in states))
        batch = next((shape[0] for shape in rest if len(shape) > 1), 1)
        return shapes | {name: (shapes[name][0], batch, shapes[name][2]) for name in states}

    every = dict.fromkeys(tuple(shapes.values()) for shapes in (*map(with_one_batch, plain), *plain))
    modest = [shapes for shapes in every if all(math.prod(shape) <= _MAX_VALUES for shape in shapes)] or [*every][-1:]
    return [dict(zip(declared, shapes, strict=True)) for shapes in modest]


def _is_state(name: str, shape: DynamicShape) -> bool:
    """Whether it looks like a recurrent layer's state, [layers, batch, units], whose batch has no telling name."""
    if [*map(type, shape)] != [int, str, int] or _SEQUENCE.search(axis := str(shape[1])) or _BATCH.fullmatch(axis):
        return False
    return shape[0] != 1 or bool(_STATE.search(name))
