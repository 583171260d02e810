"""What a custom operator's function gets in place of arrays. NumPy hands each call on one to `blocks`."""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from crosskern.errors import InputError
from crosskern.importers.custom import blocks
from crosskern.ir.dtypes import Array, DType, Shape, describe
from crosskern.ir.graph import Node
from crosskern.ops.basic import known

_IMMUTABLE = "a tensor cannot be changed in place; write y = y + x for y += x, or use where or concatenate"
_METHODS = "argmax argmin argsort astype clip copy cumsum max mean min prod ravel round squeeze sum swapaxes take"


class Tensor(NDArrayOperatorsMixin):
    """A node that behaves as an array. One from `empty_like` has no node until a C function fills it."""

    scale, zero_point = 0.0, 0  # of an operand that the model quantises

    def __init__(self, shape: Shape, dtype: DType, node: Node | None = None) -> None:
        self.shape, self.dtype, self.filled = shape, dtype, node

    @property
    def node(self) -> Node:
        if not self.filled:
            raise InputError("a tensor from empty_like is used before a C function has filled it")
        return self.filled

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    def reshape(self, *shape: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)

    def flatten(self) -> Any:
        return np.ravel(self)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _METHODS.split():
            return partial(self._call, getattr(np, name), self)
        if name in ("item", "tolist"):
            return getattr(self.__array__(), name)  # type: ignore[no-any-return]
        raise AttributeError(name) if name.startswith("_") else blocks.no_block(name)

    def __repr__(self) -> str:
        return f"<tensor {describe(self.dtype, self.shape)}>"

    def __array_ufunc__(self, function: np.ufunc, method: str, *values: Any, **options: Any) -> Any:
        if "out" in options:
            raise InputError(_IMMUTABLE)
        if method != "__call__" or options:
            raise blocks.no_block(f"{function.__name__} with {next(iter(options), method)}")
        return tensors(blocks.ufunc(function, *nodes(values)))

    def __array_function__(self, function: Any, _: object, values: Any, options: Any) -> Any:
        return self._call(function, *values, **options)

    @staticmethod
    def _call(function: Callable[..., Any], /, *values: Any, **options: Any) -> Any:
        if function is np.empty_like:
            return Tensor(*blocks.layout_like(*values, **options))
        if not (block := blocks.FUNCTIONS.get(function)):
            raise blocks.no_block(function.__name__)
        try:
            inspect.signature(block).bind(*values, **options)
        except TypeError as error:
            raise InputError(f"the building block {function.__name__} does not take these arguments: {error}") from None
        return tensors(block(*nodes(values), **{name: nodes(value) for name, value in options.items()}))

    def __getitem__(self, key: Any) -> Any:
        return tensors(blocks.subscript(self.node, nodes(key)))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise InputError(_IMMUTABLE)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(known(self.node, "tensor that Python reads"), dtype)

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __float__(self) -> float:
        return float(self.__array__().item())

    def __int__(self) -> int:
        return int(self.__array__().item())

    def __index__(self) -> int:
        return self.__array__().item().__index__()  # type: ignore[no-any-return]


def tensors(value: Any) -> Any:
    """Wraps the nodes in a value, which may be a list of them."""
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(tensors, value))
    return Tensor(value.shape, value.dtype, value) if isinstance(value, Node) else value


def nodes(value: Any) -> Any:
    """The inverse of `tensors`."""
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(nodes, value))
    if isinstance(value, slice):
        return slice(*nodes([value.start, value.stop, value.step]))
    return value.node if isinstance(value, Tensor) else value
