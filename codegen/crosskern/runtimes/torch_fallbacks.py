"""Detects a call that a PyTorch device hands to the CPU.

A back end may fall back inside any kernel, without a warning, and by calling the CPU's kernel directly. What it cannot
avoid is copying the operands to the host and the result back, so those copies are what is watched. The kernels that do
the watching have the dispatch key BackendSelect: every call passes it, and unlike a dispatch mode it stays active
inside a device's kernel and changes the path of no other operator.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# The operators that every transfer comes down to, with the positions of their source and destination.
_PRIMITIVES = {"copy_": (1, 0), "_copy_from": (0, 1), "_copy_from_and_resize": (0, 1)}
# The calls whose job is to move values. Only a round trip is a fall-back in these.
_TRANSFERS = {*_PRIMITIVES, "copy", "to", "_to_copy", "_to_cpu", "type_as", "_foreach_copy", "_foreach_copy_"}
_MAX_METADATA = 1024  # integers in a vector, such as the lengths of a batch's sequences
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@dataclass
class _Traffic:
    """What crossed between the device and the host during one call."""

    downloads: list[Any] = field(default_factory=list)  # tensors of the device that the host read
    uploads: list[Any] = field(default_factory=list)  # those that the host filled, and the device's copies of them

    def note(self, source: Any, destination: Any) -> None:
        if not source.numel():
            return
        is_constant = source.numel() == 1 and not self.downloads  # such as a value to fill with
        if _is_on_device(source) and destination.is_cpu:
            self.downloads.append(source)
        elif _is_on_device(destination) and not is_constant and (source.is_cpu or self.is_from_host(source)):
            self.uploads.append(destination)

    def is_from_host(self, tensor: Any) -> bool:
        has_storage = torch._C._has_storage  # a sparse or a batched tensor has none, and comparing it would raise
        return any(
            x is tensor or (has_storage(x) and has_storage(tensor) and torch._C._is_alias_of(x, tensor))
            for x in self.uploads
        )


class _Thread(threading.local):
    traffic: _Traffic | None = None


class _Registration:
    """Registers the watching kernels for the whole process, for as long as any thread needs them."""

    def __init__(self) -> None:
        self._lock, self._users, self._kernels = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                library = self._kernels.enter_context(torch.library._scoped_library("aten", "IMPL"))
                for name in _PRIMITIVES:
                    library.impl(name, partial(_copy, name), "BackendSelect", with_keyset=True)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._kernels.close()


_thread = _Thread()
watching_copies = _Registration()  # holding it around many calls of `run_watched` saves each a registration


def run_watched(name: str, operands: object, call: Callable[[], Any]) -> tuple[Any, str]:
    """Returns the call's result, and the evidence that it ran on the CPU, which is empty if it did not.

    `name` is that of an operator or a function. `operands` holds the tensors that it may write.
    """
    with watching_copies, _recording(traffic := _Traffic()):
        result = call()
    if not (traffic.downloads or traffic.uploads):
        return result, ""
    if _TRANSFERS.intersection(name.split(".")):
        return result, "its values went through the host" if traffic.downloads and traffic.uploads else ""
    return result, _evidence(traffic, operands, result)


def _evidence(traffic: _Traffic, operands: object, result: Any) -> str:
    if any(map(traffic.is_from_host, _on_device([result, operands]))):
        return "its result was copied from the host"
    answers_on_host = result is not None and not _on_device(result)  # as torch.equal does
    for tensor in traffic.downloads:
        if tensor.numel() > 1 and (answers_on_host or not _is_metadata(tensor)):
            return f"it copied a tensor of shape {list(tensor.shape)} to the host"
    return ""


def _is_metadata(tensor: Any) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.dim() == 1 and len(tensor) <= _MAX_METADATA


def _is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def _on_device(tree: object) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if _is_on_device(leaf)]


@contextmanager
def _recording(traffic: _Traffic) -> Iterator[None]:
    outer, _thread.traffic = _thread.traffic, traffic
    try:
        yield
    finally:
        _thread.traffic = outer


def _copy(name: str, keys: Any, *args: Any) -> Any:
    # A number that was wrapped in a tensor reaches Python unwrapped.
    pair = [x if isinstance(x, torch.Tensor) else _wrapped(x) for x in args[:2]]
    below = keys.remove(torch._C.DispatchKey.BackendSelect)
    result = getattr(torch.ops.aten, name).default.redispatch(below, *pair, *args[2:])
    if _thread.traffic:
        _thread.traffic.note(*(pair[position] for position in _PRIMITIVES[name]))
    return result


def _wrapped(number: complex) -> Any:
    dtype = torch.uint64 if isinstance(number, int) and number >= 2**63 else _NUMBER_TYPES[type(number)]
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")
