"""ONNX's sequences and optionals, within a model. Their lengths and the positions in them must be constant."""

from collections.abc import Sequence

from crosskern.errors import InputError
from crosskern.importers.model import Converter
from crosskern.ir.dtypes import BOOL, INT64
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import constant, known, known_ints
from crosskern.ops.lists import TensorList, tensor_list


def _items(sequence: Node) -> list[Node]:
    if not isinstance(sequence, TensorList):
        raise InputError(f"it needs a sequence, not {sequence}")
    return [x for x in sequence.items if x]


def _position(given: Node | None, items: Sequence[Node], last: int) -> int:
    """Returns a checked position in a sequence, which by default is the last that is allowed."""
    position = known(given, "position").item() if given else last
    if not -len(items) <= position <= last:
        raise InputError(f"a sequence of {len(items)} has no position {position}")
    return int(position + len(items) if position < 0 else position)


def _at(sequence: Node, position: Node) -> Node:
    items = _items(sequence)
    return items[_position(position, items, len(items) - 1)]


def _insert(sequence: Node, x: Node, position: Node | None = None) -> Node:
    items = _items(sequence)
    items.insert(_position(position, items, len(items)), x)
    return tensor_list(items)


def _erase(sequence: Node, position: Node | None = None) -> Node:
    items = _items(sequence)
    del items[_position(position, items, len(items) - 1)]
    return tensor_list(items)


def _split(x: Node, split: Node | None = None, *, axis: int = 0, keepdims: int = 1) -> Node:
    extent, sizes = x.shape[axis], known_ints(split, "sizes") if split else [1]
    if not (split and split.rank):
        sizes = [min(sizes[0], extent - start) for start in range(0, extent, sizes[0])]
    parts = mv.split(x, axis, sizes) if sizes else []
    return tensor_list(parts if split or keepdims else (mv.squeeze(part, [axis]) for part in parts))


CONVERTERS: dict[str, Converter] = {
    "ConcatFromSequence": lambda x, axis, new_axis=0: (mv.stack if new_axis else mv.concat)(_items(x), axis),
    "OptionalGetElement": lambda x: x,
    "OptionalHasElement": lambda x=None: constant(x is not None, BOOL),
    "SequenceAt": _at,
    "SequenceConstruct": lambda *items: tensor_list(items),
    "SequenceEmpty": lambda dtype=0: tensor_list(()),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda x: constant(len(_items(x)), INT64),
    "SplitToSequence": _split,
}
