"""The lists of tensors that loops read and fill: TensorFlow 2's TensorList and 1's TensorArray.

A list exists only during the import. Once a loop carries it, or a position in it is not constant, it is the tensor of
its stacked items. A TensorArray's items travel with its flow, and its handle is not used.
"""

from typing import Any

from crosskern.errors import InputError
from crosskern.importers.model import Converter
from crosskern.ir.dtypes import INT32
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Slice
from crosskern.ir.sizes import highest, is_open, maximum
from crosskern.ir.symbolic import symbolic_value
from crosskern.ops import movement as mv
from crosskern.ops.basic import constant, known_ints, length, reshape
from crosskern.ops.checks import reject_outside
from crosskern.ops.lists import TensorList, stacked, tensor_list

_MAX_ITEMS = 2**24


def _empty(size: Node) -> TensorList:
    (count,) = known_ints(size, "size")
    return tensor_list((), maximum(count, 0))


def _length(source: Node) -> int:
    return source.length if isinstance(source, TensorList) else source.shape[0]


def _whole(source: Node) -> Node:
    if not isinstance(source, TensorList):
        return source
    if not (like := next(filter(None, source.items), None)):
        raise InputError("it reads a list that nothing was written to")
    return stacked(source, like.shape, like.dtype)


def _item(source: Node, index: Node) -> Node:
    if isinstance(source, TensorList) and index.is_static:
        (position,) = known_ints(index, "index")
        if 0 <= position < len(source.items) and (item := source.items[position]):
            return item
    return mv.gather(_whole(source), reshape(index, ()), 0, wraps=False)


def _written(old: Node, index: Node, x: Node, may_grow: bool = True) -> Node:
    count, stated = _length(old), symbolic_value(index)
    if not may_grow or stated is None:
        reject_outside(index, 0, count - 1, "a position in a list")
    position = length(index, 0, count - 1) if stated is None else stated.item()
    if position < 0 or highest(position) >= _MAX_ITEMS:
        raise InputError(f"it writes to item {position} of a list")
    if isinstance(old, TensorList) and not is_open(position, count):
        items = [*old.items, *[None] * (position + 1 - len(old.items))]
        return tensor_list([*items[:position], x, *items[position + 1 :]], max(count, position + 1))
    whole = stacked(old, x.shape, x.dtype) if isinstance(old, TensorList) else old
    grown = mv.pad(whole, [(0, maximum(position - count, 0)), *[(0, 0)] * x.rank])
    return mv.overwritten(grown, mv.unsqueeze(x, [0]), 0, position)


def _scattered(old: Node, indices: Node, x: Node) -> Node:
    if _is_counting(indices, _length(old)):
        return x
    for row, position in enumerate(known_ints(indices, "index")):
        old = _written(old, constant(position), mv.gather(x, constant(row), 0))
    return old


def _is_counting(indices: Node, count: int) -> bool:
    """Whether they run through a whole list. An open range is the start of a constant one."""
    is_cut = isinstance(indices.kind, Slice) and indices.kind == Slice((0,), (1,))
    values = known_ints(indices.operands[0] if is_cut else indices, "indices")
    return indices.shape == (count,) and values == [*range(len(values))]


def _set_item(old: Node, index: Node, x: Node, *, element_dtype: Any, resize_if_index_out_of_bounds: int = 0) -> Node:
    return _written(old, index, x, bool(resize_if_index_out_of_bounds))


def _array(
    size: Node,
    *,
    element_shape: Any = None,
    dynamic_size: bool = False,
    clear_after_read: bool = True,
    identical_element_shapes: bool = False,
    tensor_array_name: str = "",
) -> list[Node]:
    return [tensor_list(()), _empty(size)]


def _array_gather(handle: Node, indices: Node, flow: Node, *, element_shape: Any = None) -> Node:
    return mv.gather(_whole(flow), indices, 0, wraps=False)


CONVERTERS: dict[str, Converter] = {
    "TensorArrayGatherV3": _array_gather,
    "TensorArrayReadV3": lambda handle, index, flow: _item(flow, index),
    "TensorArrayScatterV3": lambda handle, indices, x, flow: _scattered(flow, indices, x),
    "TensorArraySizeV3": lambda handle, flow: constant(_length(flow), INT32),
    "TensorArrayV3": _array,
    "TensorArrayWriteV3": lambda handle, index, x, flow: _written(flow, index, x),
    "TensorListFromTensor": lambda x, shape, element_dtype, shape_type: x,
    "TensorListGetItem": lambda source, index, shape, element_dtype: _item(source, index),
    "TensorListLength": lambda source: constant(_length(source), INT32),
    "TensorListReserve": lambda shape, size, element_dtype, shape_type: _empty(size),
    "TensorListSetItem": _set_item,
    "TensorListStack": lambda source, shape, element_dtype, num_elements=-1: _whole(source),
}
