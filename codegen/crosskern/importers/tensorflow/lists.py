"""The lists of tensors that loops read and fill: TensorFlow 2's TensorList and 1's TensorArray.

A list exists only during the import. A TensorArray's items travel with its flow, and its handle is not used.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from crosskern.errors import InputError
from crosskern.importers.model import Converter
from crosskern.ir.dtypes import INT32
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import broadcast, constant, known_ints
from crosskern.ops.lists import TensorList, tensor_list

_MAX_ITEMS = 1_000_000


def _empty(size: Node) -> TensorList:
    (count,) = known_ints(size, "size")
    if count > _MAX_ITEMS:
        raise InputError(f"a list of {count} tensors is too long")
    return tensor_list([None] * count)


def _unstack(x: Node) -> list[Node]:
    return [mv.squeeze(mv.take(x, {0: slice(n, n + 1)}), [0]) for n in range(x.shape[0])]


def _written(old: TensorList, indices: Node, values: Sequence[Node]) -> TensorList:
    """Returns the list with these items set, grown if one lies beyond its end."""
    new = dict(zip(known_ints(indices, "index"), values, strict=True))
    if not all(0 <= index < _MAX_ITEMS for index in new):
        raise InputError(f"it writes to {sorted(new)} of a list")
    items = [*old.items, *[None] * (max(new, default=0) + 1 - len(old.items))]
    return tensor_list(new.get(index, item) for index, item in enumerate(items))


def _read(source: TensorList, indices: Iterable[int]) -> list[Node]:
    """Reads items of a list. One that was never written is zeros, shaped like the others."""
    if not (like := next(filter(None, source.items), None)):
        raise InputError("it reads a list that nothing was written to")
    if outside := [index for index in indices if not 0 <= index < len(source.items)]:
        raise InputError(f"it reads item {outside[0]} of a list of {len(source.items)}")
    return [source.items[index] or broadcast(constant(0, like.dtype), like.shape) for index in indices]


def _item(source: TensorList, index: Node) -> Node:
    return _read(source, known_ints(index, "index"))[0]


def _stack(source: TensorList, shape: Node, *, element_dtype: Any, num_elements: int = -1) -> Node:
    return mv.stack(_read(source, range(len(source.items))), 0)


def _set_item(
    old: TensorList, index: Node, x: Node, *, element_dtype: Any, resize_if_index_out_of_bounds: int = 0
) -> Node:
    (position,) = known_ints(index, "index")
    if position >= len(old.items) and not resize_if_index_out_of_bounds:
        raise InputError(f"it writes item {position} of a list of {len(old.items)}")
    return _written(old, index, [x])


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


def _array_gather(handle: Node, indices: Node, flow: TensorList, *, element_shape: Any = None) -> Node:
    return mv.stack(_read(flow, known_ints(indices, "indices")), 0)


CONVERTERS: dict[str, Converter] = {
    "TensorArrayGatherV3": _array_gather,
    "TensorArrayReadV3": lambda handle, index, flow: _item(flow, index),
    "TensorArrayScatterV3": lambda handle, indices, x, flow: _written(flow, indices, _unstack(x)),
    "TensorArraySizeV3": lambda handle, flow: constant(len(flow.items), INT32),
    "TensorArrayV3": _array,
    "TensorArrayWriteV3": lambda handle, index, x, flow: _written(flow, index, [x]),
    "TensorListFromTensor": lambda x, shape, element_dtype, shape_type: tensor_list(_unstack(x)),
    "TensorListGetItem": lambda source, index, shape, element_dtype: _item(source, index),
    "TensorListLength": lambda source: constant(len(source.items), INT32),
    "TensorListReserve": lambda shape, size, element_dtype, shape_type: _empty(size),
    "TensorListSetItem": _set_item,
    "TensorListStack": _stack,
}
