"""ONNX's sequences and optionals, within a model. In a loop, or if its length is open, a sequence is one tensor."""

import math
from collections.abc import Sequence

from crosskern.errors import InputError
from crosskern.importers.model import Converter
from crosskern.ir.dtypes import BOOL, INT64
from crosskern.ir.graph import Node
from crosskern.ir.sizes import is_open
from crosskern.ops import movement as mv
from crosskern.ops.basic import as_axis, constant, known, known_ints, reshape
from crosskern.ops.lists import TensorList, tensor_list


def _items(sequence: Node) -> list[Node]:
    if not isinstance(sequence, TensorList):
        return [mv.gather(sequence, constant(n), 0) for n in range(sequence.shape[0])]
    return [x for x in sequence.items if x]


def _position(given: Node | None, items: Sequence[Node], last: int) -> int:
    """Returns a checked position in a sequence, which by default is the last that is allowed."""
    position = known(given, "position").item() if given else last
    if not -len(items) <= position <= last:
        raise InputError(f"a sequence of {len(items)} has no position {position}")
    return int(position + len(items) if position < 0 else position)


def _at(sequence: Node, position: Node) -> Node:
    if not isinstance(sequence, TensorList) or not position.is_static:
        rows = mv.stack(_items(sequence), 0) if isinstance(sequence, TensorList) else sequence
        return mv.gather(rows, reshape(position, ()), 0)
    items = _items(sequence)
    return items[_position(position, items, len(items) - 1)]


def _insert(sequence: Node, x: Node, position: Node | None = None) -> Node:
    if not (isinstance(sequence, TensorList) or position):
        return mv.concat([sequence, mv.unsqueeze(x, [0])], 0)
    items = _items(sequence)
    items.insert(_position(position, items, len(items)), x)
    return tensor_list(items)


def _erase(sequence: Node, position: Node | None = None) -> Node:
    items = _items(sequence)
    del items[_position(position, items, len(items) - 1)]
    return tensor_list(items)


def _split(x: Node, split: Node | None = None, *, axis: int = 0, keepdims: int = 1) -> Node:
    extent, sizes = x.shape[axis], known_ints(split, "sizes") if split else [1]
    if is_open(extent) and sizes == [1] and not (split and split.rank):
        rows = mv.move_axis(x, axis, 0)
        return mv.unsqueeze(rows, [as_axis(axis, x.rank) + 1]) if split or keepdims else rows
    if not (split and split.rank):
        sizes = [min(sizes[0], extent - start) for start in range(0, extent, sizes[0])]
    parts = mv.split(x, axis, sizes) if sizes else []
    return tensor_list(parts if split or keepdims else (mv.squeeze(part, [axis]) for part in parts))


def _joined(sequence: Node, *, axis: int, new_axis: int = 0) -> Node:
    if isinstance(sequence, TensorList):
        return (mv.stack if new_axis else mv.concat)(_items(sequence), axis)
    axis = as_axis(axis, sequence.rank if new_axis else sequence.rank - 1)
    rows = mv.move_axis(sequence, 0, axis)
    return (
        rows
        if new_axis
        else reshape(rows, (*rows.shape[:axis], math.prod(rows.shape[axis : axis + 2]), *rows.shape[axis + 2 :]))
    )


CONVERTERS: dict[str, Converter] = {
    "ConcatFromSequence": _joined,
    "OptionalGetElement": lambda x: x,
    "OptionalHasElement": lambda x=None: constant(x is not None, BOOL),
    "SequenceAt": _at,
    "SequenceConstruct": lambda *items: tensor_list(items),
    "SequenceEmpty": lambda dtype=0: tensor_list(()),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda x: constant(x.length if isinstance(x, TensorList) else x.shape[0], INT64),
    "SplitToSequence": _split,
}
