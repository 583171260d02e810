"""Walks the tensors in nested arguments and results, and converts them to arrays."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from crosskern.compare.blocks import Array
from crosskern.pytorch.dispatch.records import Statistics, Tensor


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the leaves of nested containers, with keys such as `tensors.2`."""
    if isinstance(tree, Mapping | list | tuple):
        for part, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(item, f"{key}.{part}" if key else str(part))
    else:
        yield key, tree


def tensors(tree: Any) -> dict[str, Tensor]:
    return {key: leaf for key, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)}


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Maps a function over the leaves. A repeated leaf is mapped once, so a tensor passed twice stays one tensor."""
    return _mapped(function, tree, {})


def _mapped(function: Callable[[Any], Any], node: Any, done: dict[int, Any]) -> Any:
    """It is not a closure, because that would form a cycle and keep every tensor until the next collection."""
    if isinstance(node, Mapping):
        return {key: _mapped(function, item, done) for key, item in node.items()}
    if isinstance(node, list | tuple):
        return [_mapped(function, item, done) for item in node]
    if id(node) not in done:
        done[id(node)] = function(node)
    return done[id(node)]


def is_same(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors are equal bit for bit."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return not one.numel() or bool(torch.equal(_bytes(one), _bytes(other)))


def _bytes(tensor: Tensor) -> Tensor:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def as_array(tensor: Tensor) -> Array:
    """Converts a tensor to an array. Float types that NumPy lacks become float32, which holds them exactly."""
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    elif tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16:
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True))


def as_reals(tensor: Tensor) -> Array:
    """Converts a tensor to a real array. The parts of complex numbers lie along a new last axis."""
    return as_array(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def random_signs(shape: Any, generator: Any) -> Tensor:
    return 2 * torch.randint(2, shape, generator=generator, dtype=torch.float32, device="cpu") - 1


def statistics(tensor: Tensor) -> Statistics:
    array, dtype = as_reals(tensor), dtype_name(tensor.dtype)
    if not array.size:
        return Statistics(dtype, tuple(tensor.shape), None, None, None)
    with np.errstate(all="ignore"):
        mean = float(array.mean(dtype=np.float64))
    numbers = array.astype(np.uint8) if array.dtype == bool else array
    return Statistics(dtype, tuple(tensor.shape), numbers.max().item(), numbers.min().item(), mean)
