"""The tensors among arguments and results, and their values as arrays."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from crosskern.compare.blocks import Array
from crosskern.pytorch.dispatch.records import Statistics, Tensor


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """With keys such as `tensors.2`."""
    if isinstance(tree, Mapping | list | tuple):
        for part, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(item, f"{key}.{part}" if key else str(part))
    else:
        yield key, tree


def tensors(tree: Any) -> dict[str, Tensor]:
    return {key: leaf for key, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)}


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """A leaf that comes twice is mapped once, so a tensor that is two arguments stays one."""
    return _mapped(function, tree, {})


def _mapped(function: Callable[[Any], Any], node: Any, done: dict[int, Any]) -> Any:
    """Not a closure, whose cycle would keep every tensor until the next collection."""
    if isinstance(node, Mapping):
        return {key: _mapped(function, item, done) for key, item in node.items()}
    if isinstance(node, list | tuple):
        return [_mapped(function, item, done) for item in node]
    if id(node) not in done:
        done[id(node)] = function(node)
    return done[id(node)]


def is_same(one: Tensor, other: Tensor) -> bool:
    """To the bit."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return not one.numel() or bool(torch.equal(_bytes(one), _bytes(other)))


def _bytes(tensor: Tensor) -> Tensor:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def as_array(tensor: Tensor) -> Array:
    """The floats that NumPy lacks become float32, which holds them exactly."""
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    elif tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16:
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True))


def as_reals(tensor: Tensor) -> Array:
    """The parts of complex numbers lie along a last axis."""
    return as_array(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


def statistics(tensor: Tensor) -> Statistics:
    array, dtype = as_reals(tensor), str(tensor.dtype).removeprefix("torch.")
    if not array.size:
        return Statistics(dtype, tuple(tensor.shape), None, None, None)
    with np.errstate(all="ignore"):
        mean = float(array.mean(dtype=np.float64))
    return Statistics(dtype, tuple(tensor.shape), 1 * array.max().item(), 1 * array.min().item(), mean)
