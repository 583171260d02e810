"""Mends random inputs where no range can say which values are valid, as CANN's own input hooks do."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from crosskern.optables.catalogue.entries import Function

Draw: TypeAlias = Callable[[Mapping[str, Any], np.random.Generator], None]


def drawn_by(draw: Draw) -> Callable[[Function], Function]:
    """`draw` gets an entry's generated arrays and given attributes by name, and changes the arrays in place."""

    def mark(function: Function) -> Function:
        vars(function)["draw"] = draw
        return function

    return mark


def packed_scales(*names: str) -> Draw:
    """Redraws the named inputs if they are packed scales from a range of small integers, which all stand for zero."""

    def draw(inputs: Mapping[str, Any], random: np.random.Generator) -> None:
        for scale in (inputs[name] for name in names if name in inputs):
            if scale.dtype in (np.int64, np.uint64) and (abs(scale) < 2**23).all():
                floats = random.choice([-1, 1], scale.shape) * 2 ** random.uniform(-7, 1, scale.shape)
                scale[...] = np.asarray(floats, np.float32).view(np.uint32) >> 13 << 13
                scale |= scale.dtype.type(1 << 46)  # marks an 8-bit result as signed

    return draw
