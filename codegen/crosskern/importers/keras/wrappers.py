"""The layers that hold others: TimeDistributed, Bidirectional, and RNN with its cells."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from crosskern.importers.keras.recurrent import sequence_and_states
from crosskern.importers.model import Converter, choice, require
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, reshape

# Takes an inner layer's description, and optionally which of the weights are its own. Gives its converter.
Wrapped: TypeAlias = Callable[..., Callable[..., Sequence[Node]]]

_REVERSED = {1: slice(None, None, -1)}


def frames(x: Node) -> Node:
    """Joins the steps of a sequence to its batch."""
    return reshape(x, (-1, *x.shape[2:]))


def sequence_like(x: Node, y: Node) -> Node:
    """Undoes `frames(x)` on a result `y`."""
    return reshape(y, (*x.shape[:2], *y.shape[1:]))


def _time_distributed(x: Node, *, layer: Any, wrapped: Wrapped) -> Node:
    (y,) = wrapped(layer)(frames(x))
    return sequence_like(x, y)


def directions(config: Any) -> list[Any]:
    """The descriptions of the forward and the backward layer of a Bidirectional."""
    layer = config["layer"]
    opposite = layer | {"config": layer["config"] | {"go_backwards": not layer["config"]["go_backwards"]}}
    return [layer, config.get("backward_layer") or opposite]


def _bidirectional(
    x: Any,
    initial_state: Any = None,
    *,
    layer: Any,
    wrapped: Wrapped,
    backward_layer: Any = None,
    merge_mode: str | None = "concat",
    mask: Node | None = None,
) -> list[Node]:
    x, given = sequence_and_states(x, initial_state)
    forward, backward = directions({"layer": layer, "backward_layer": backward_layer})
    config, half, middle = forward["config"], len(given) // 2, _weight_count(forward)
    require("trainable of its backward layer", backward["config"].get("trainable"), config.get("trainable"))
    masking = {"mask": mask, "zero_output_for_mask": config["return_sequences"]}
    a, *states = wrapped(forward, slice(middle))(x, given[:half], **masking)
    b, *others = wrapped(backward, slice(middle, None))(x, given[half:], **masking)
    b = mv.take(b, _REVERSED) if config["return_sequences"] else b
    merges: dict[str | None, Callable[[], list[Node]]] = {
        "concat": lambda: [mv.concat([a, b], -1)],
        "sum": lambda: [apply("add", a, b)],
        "mul": lambda: [apply("multiply", a, b)],
        "ave": lambda: [apply(lambda p, q: (p + q) / 2, a, b)],
        None: lambda: [a, b],
    }
    return [*choice("merge_mode", merge_mode, merges)(), *states, *others]


def cells(described: Any) -> list[Any]:
    """The descriptions that have the settings of a recurrent layer's cells: its own, unless it is an RNN."""
    config = described["config"]
    inner = [config["cell"]] if "cell" in config else config.get("cells")
    return [cell for part in inner for cell in cells(part)] if inner else [described]


def state_count(cell: Any) -> int:
    return 2 if "LSTM" in cell["class_name"] else 1


def _weight_count(described: Any) -> int:
    return sum(3 if cell["config"].get("use_bias") else 2 for cell in cells(described))


def _rnn(
    x: Any,
    initial_state: Any = None,
    *,
    cell: Any,
    wrapped: Wrapped,
    return_sequences: bool,
    return_state: bool,
    go_backwards: bool,
    mask: Node | None = None,
    zero_output_for_mask: bool = False,
) -> list[Node]:
    """Converts RNN. Each of its cells becomes a layer, which takes the whole sequence from the one before it."""
    x, given = sequence_and_states(x, initial_state)
    if go_backwards:
        x, mask = mv.take(x, _REVERSED), mask and mv.take(mask, _REVERSED)
    stack, first, states = cells(cell), 0, list[Node]()
    for number, one in enumerate(stack, 1):
        layer = one | {"class_name": one["class_name"].removesuffix("Cell")}
        x, *own = wrapped(layer, slice(first, first := first + _weight_count(one)))(
            x,
            given[len(states) :][: state_count(one)],
            return_sequences=return_sequences or number < len(stack),
            return_state=True,
            go_backwards=False,
            mask=mask,
            zero_output_for_mask=zero_output_for_mask,
        )
        states += own
    return [x, *states] if return_state else [x]


CONVERTERS: dict[str, Converter] = {"Bidirectional": _bidirectional, "RNN": _rnn, "TimeDistributed": _time_distributed}
