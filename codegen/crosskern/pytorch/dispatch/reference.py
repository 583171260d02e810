"""Repeats a device's call on the CPU."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any

import torch

from crosskern.pytorch.dispatch import attention
from crosskern.pytorch.dispatch.operators import Arguments, name_of, resolve, with_defaults
from crosskern.pytorch.dispatch.records import Call, NotComparable, Tensor
from crosskern.pytorch.dispatch.tensors import is_same, leaves, mapped, random_signs, tensors

Outputs = Mapping[str, Tensor | None]  # by name: output, output.1, output.running_mean

_FROM_HALF = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_FROM_SINGLE = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_BOUND_TO_TYPE = {"nan_to_num", "nan_to_num_", "nextafter", "nextafter_"}  # they mean something else in a wider one
_DECOMPOSED = {"cudnn_batch_norm", "cudnn_batch_norm_backward"}  # PyTorch defines these by others that the CPU has
_LEAST_NUDGE = 2.0**-17  # 64 steps of float32: the order of a long sum costs more than one
_NUDGES = 3


class Reference:
    """The CPU's results for a call, computed on first use. A run that raises has no outputs, and sets `refusal`."""

    def __init__(self, call: Call) -> None:
        self._call, self.op, self.refusal = call, resolve(call.overload), ""
        self._changed = set(call.changed)
        self._returned: set[str] = set()

    @property
    def actual(self) -> Outputs:
        """The device's outputs, with each argument that either side changed."""
        _ = self.same or self.wider
        return self._outputs(self._call.result, tensors(self._call.arguments) | dict(self._call.changed))

    @cached_property
    def same(self) -> Outputs:
        return self._run(mapped(_cloned, self._call.arguments), is_first=True)

    @cached_property
    def wider(self) -> Outputs:
        """The outputs in the next wider type. Devices often sum in it, and the CPU may lack the narrow one."""
        arguments = self._widened()
        return self._run(arguments, is_first=not self.same) if arguments else {}

    @cached_property
    def nudged(self) -> list[Outputs]:
        """Outputs for inputs moved by about their rounding error, which show how much of a result is noise."""
        generator = torch.Generator().manual_seed(0)  # the user's is left alone
        given = tensors(self._call.arguments).values()
        step = max([_LEAST_NUDGE, *(torch.finfo(x.dtype).eps for x in given if _is_inexact(x))])

        def moved(leaf: Any) -> Any:
            if not _is_inexact(leaf):
                return _cloned(leaf)
            return leaf.clone().mul_(1 + step * random_signs(leaf.shape, generator))

        arguments = self._call.arguments if self.same else self._widened()
        return [self._run(mapped(moved, arguments)) for _ in range(_NUDGES)]

    def with_changed(self, names: Collection[str], change: Callable[[Tensor], Tensor]) -> Outputs:
        """Runs with `change` applied to the floats of these arguments. Floats of 16 bits become float32 first."""

        def prepared(is_chosen: bool, leaf: Any) -> Any:
            if not _is_inexact(leaf):
                return _cloned(leaf)
            copy = leaf.to(_FROM_HALF.get(leaf.dtype, leaf.dtype), copy=True)
            return change(copy) if is_chosen else copy

        return self._run(
            {name: mapped(partial(prepared, name in names), x) for name, x in self._call.arguments.items()}
        )

    def _widened(self) -> Arguments:
        """The arguments in the next wider type, or none if there is no such type."""
        types = {_dtype(leaf) for _, leaf in leaves(self._call.arguments)}
        table = _FROM_HALF if types & _FROM_HALF.keys() else _FROM_SINGLE
        if not types & table.keys() or name_of(self.op) in _BOUND_TO_TYPE:
            return {}

        def widened(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return leaf.to(table.get(leaf.dtype, leaf.dtype), copy=True)
            return table.get(_dtype(leaf), leaf)

        arguments = mapped(widened, self._call.arguments)
        return {name: False if name == "half_to_float" else x for name, x in arguments.items()}

    def _run(self, arguments: Arguments, is_first: bool = False) -> Outputs:
        try:
            result = _repeat(self.op, arguments)
        except Exception as error:
            self.refusal = self.refusal or _refusal(error)
            return {}
        given = tensors(arguments)
        if is_first:
            returned = {id(x) for _, x in leaves(result)}
            self._returned = {key for key, x in given.items() if id(x) in returned}
            old = tensors(self._call.arguments)
            self._changed |= {key for key, x in given.items() if not is_same(x, old[key].to(x.dtype))}
        return self._outputs(result, given)

    def _outputs(self, result: Any, arguments: Mapping[str, Tensor]) -> Outputs:
        results = dict(leaves(result, "output")) if self.op._schema.returns else {}
        shown = self._changed - self._returned - self._call.aliases
        found = results | {f"output.{key}": x for key, x in arguments.items() if key in shown}
        return {name: x if x is None else torch.as_tensor(x, device="cpu") for name, x in found.items()}


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _refusal(error: Exception) -> str:
    if isinstance(error, NotComparable):
        return str(error)
    if isinstance(error, NotImplementedError) and "'CPU' backend" in str(error):
        return "the CPU has no kernel for it"
    return f"the CPU raised {brief(error)}"


def _repeat(op: Any, arguments: Arguments) -> Any:
    if attention.has_formula(op):
        return attention.by_formula(op, with_defaults(op, arguments))
    name = name_of(op)
    if "max_pool" in name and name.endswith("backward") and "indices" in arguments:
        _check_indices(arguments, int(name.partition("max_pool")[2][0]))
    function = torch._decomp.decomposition_table[op] if name in _DECOMPOSED else op
    keywords = dict(arguments)
    args = [keywords.pop(x.name) for x in op._schema.arguments if not x.kwarg_only and x.name in arguments]
    return function(*args, **keywords)


def _check_indices(arguments: Arguments, rank: int) -> None:
    """Checks indices that a faulty device may have made, since the CPU's kernel writes through them unchecked."""
    indices, size = arguments["indices"], math.prod(arguments["self"].shape[-rank:])
    if ((indices < 0) | (indices >= size)).any():
        raise IndexError("the indices lie outside the input")


def _cloned(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf


def _dtype(leaf: Any) -> Any:
    return leaf if isinstance(leaf, torch.dtype) else getattr(leaf, "dtype", None)


def _is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.itemsize > 1 and (leaf.is_floating_point() or leaf.is_complex())
