"""Copies a device call's arguments and results to the CPU."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from crosskern.pytorch.dispatch.operators import Arguments, written
from crosskern.pytorch.dispatch.records import Call, NotComparable, Tensor
from crosskern.pytorch.dispatch.short_formats import short_format
from crosskern.pytorch.dispatch.tensors import is_same, mapped, tensors


def before(op: Any, arguments: Arguments, device: Any) -> Call:
    copies = mapped(_on_cpu, arguments)
    return Call(str(op), copies, torch.get_default_dtype(), short_format=short_format(op, copies, device))


def after(call: Call, op: Any, arguments: Arguments, result: Any) -> Call:
    """Adds the result. Every tensor argument is read again, since a kernel may write to one that it should not."""
    given, old, targets = tensors(arguments), tensors(call.arguments), written(op)
    declared = {key: x for key, x in given.items() if key.partition(".")[0] in targets}
    memories = {_memory(x) for x in declared.values()}
    aliases = frozenset(key for key, x in given.items() if key not in declared and _memory(x) in memories)
    result, new = mapped(_on_cpu, [result, {key: x for key, x in given.items() if key not in aliases}])
    changed: Mapping[str, Tensor] = {key: x for key, x in new.items() if key in declared or not is_same(x, old[key])}
    return replace(call, result=result, changed=changed, aliases=aliases)


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _on_cpu(value: Any) -> Any:
    """Copies a value to the CPU with the device's own copy operator, which alone knows its private layouts."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):  # only a call that draws nothing comes here
        return None
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_meta:
        raise NotComparable("it has a sparse, nested, quantised or meta tensor")
    copy = value.detach().to("cpu", copy=True)
    if type(copy).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise NotComparable(f"it has a {type(value).__name__}, which is no plain tensor on the CPU")
    return copy.resolve_conj().resolve_neg()
