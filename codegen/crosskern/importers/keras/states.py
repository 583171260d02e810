"""Stateful recurrent layers: each is a plain one that starts from the model's state, and returns the next."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from crosskern.importers.keras import recurrent
from crosskern.importers.keras.operands import leaves
from crosskern.importers.keras.wrappers import cells, directions, state_count
from crosskern.ir.dtypes import BOOL, FLOAT32
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ops import linear
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.reductions import reduce as reduce_axes


def kept_states(described: Any) -> list[Any]:
    """For each state that a layer keeps between runs, the settings of its cell."""
    kind, config = described["class_name"], described["config"]
    if kind == "Bidirectional":
        return [state for layer in directions(config) for state in kept_states(layer)]
    if kind not in (*recurrent.LAYERS, "RNN") or not config.get("stateful"):
        return []
    return [cell["config"] for cell in cells(described) for _ in range(state_count(cell))]


def stateless(described: Any) -> Any:
    """The same layer without a state of its own, and with its last states at the end of its results."""
    config = described["config"]
    if described["class_name"] == "Bidirectional":
        changes = dict(zip(("layer", "backward_layer"), map(stateless, directions(config)), strict=True))
    else:
        changes = {"stateful": False, "return_state": True}
    return described | {"config": config | changes}


def first_state(cell: Any, x: Node) -> Node:
    """The zeros that a cell starts from, for the sequence `x`. Keras does not save the state that it has reached."""
    if "units" in cell:
        return constant(np.zeros((x.shape[0], cell["units"]), FLOAT32))
    window = linear.window(cell["kernel_size"], cell["strides"], cell["dilation_rate"])
    spans = [1] * len(window.span) if cell["padding"] == "same" else window.span
    space = [(n - span) // stride + 1 for n, span, stride in zip(x.shape[2:-1], spans, window.strides, strict=True)]
    return constant(np.zeros((x.shape[0], *space, cell["filters"]), FLOAT32))


def starting_states(described: Any, kept: Sequence[Node], given: Sequence[Node], major: int) -> Sequence[Node]:
    """Chooses between the kept states and those that the call gives.

    Keras 3 prefers the given ones. Keras 2 takes them only while those of that direction are all zero.
    """
    if not given or major == 3:
        return given or kept
    if described["class_name"] == "Bidirectional":
        half, layer = len(kept) // 2, described["config"]["layer"]
        return leaves(
            [starting_states(layer, kept[part], given[part], major) for part in (slice(half), slice(half, None))]
        )
    flags = [reduce_axes("max", cast(state, BOOL), range(state.rank), keep=False) for state in kept]
    has_run = reduce(lambda a, b: apply("bit_or", a, b), flags)
    return [apply(select, has_run, old, new) for old, new in zip(kept, given, strict=True)]
