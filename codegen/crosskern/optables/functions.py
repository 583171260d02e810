"""Looks up the PyTorch function that a table names. Only functions that compute on tensors are allowed.

No name makes this import a module, follow an attribute of an object, or reach a function that takes a file or code.
"""

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from crosskern.optables.binding import Parameter, Signature, signature_of
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.tensors import torch

_MODULES = ("torch", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft")
_WRITTEN_IN_PYTHON = ("torch.functional", "torch.nn.functional")  # all that they define are functions of tensors
_METHODS = re.compile(
    r"float|double|half|bfloat16|long|int|short|char|byte|bool|"
    r"__(getitem|[ri]?(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor)|neg|abs|invert|eq|ne|lt|le|gt|ge)__"
)
_VENDORS = re.compile(r"aten|npu|atb|cann_\w+")  # elsewhere, text could be a path or a program
_INTERNAL = re.compile(r"c10d.*|symm_mem|profiler|inductor.*|static_runtime|prims|streams|fsdp")  # PyTorch's own
_FILES = re.compile(r"file|path|(\b|_)(dir|save|load|dump|print|prompt)(\b|_)")


@dataclass(frozen=True)
class Function:
    name: str
    call: Callable[..., Any]
    signatures: tuple[Signature, ...]
    reads_values: bool = False  # it also takes its inputs as NumPy arrays, by the keyword `on_host`


@cache
def find(name: str) -> Function:
    place, _, last = name.rpartition(".")
    if match := re.fullmatch(r"torch\.ops\.([a-z]\w*)\.(\w+)(?:\.(\w+))?", name, re.ASCII):
        namespace, operator, overload = match.groups()
        if schemas := [s for s in _schemas(namespace, operator) if overload in (None, s.overload_name or "default")]:
            packet = getattr(getattr(torch.ops, namespace), operator)
            return Function(name, getattr(packet, overload) if overload else packet, _signatures(schemas, "self"))
    elif place == "torch_npu":
        if place not in sys.modules:
            raise Unsupported(f"{name} needs torch_npu; run it on torch:npu, with a golden_api or a golden hook")
        if (schemas := _schemas("npu", last)) and (function := vars(sys.modules[place]).get(last)):
            return Function(name, function, _signatures(schemas, "self"))
    elif place in (*_MODULES, "torch.Tensor"):
        is_method = place == "torch.Tensor"
        function = getattr(torch.Tensor, last, None) if is_method else vars(sys.modules[place]).get(last)
        schemas = _schemas("aten", last if is_method else getattr(function, "__name__", ""))
        is_operator = bool(schemas or (is_method and _METHODS.fullmatch(last)))
        if function is torch.einsum:  # whose own signature says only *args
            return Function(name, function, (Signature([Parameter("equation", False, False, True)], takes_more=True),))
        if inspect.isfunction(function) and (is_operator if is_method else function.__module__ in _WRITTEN_IN_PYTHON):
            return Function(name, function, (signature_of(function),))
        if is_operator and (inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)):
            return Function(name, function, _signatures(schemas, "input", is_method))
    raise Unsupported(
        f"{name} is not an operator of PyTorch {torch.__version__}. A table may name the functions of tensors in "
        f"{', '.join(_MODULES)}, torch.Tensor, torch.ops and torch_npu"
    )


def _schemas(namespace: str, name: str) -> list[Any]:
    """Returns an operator's dispatcher schemas, without TorchScript's own for lists, files and the interpreter."""
    if not (name.isascii() and name.isidentifier()) or _FILES.search(name) or _INTERNAL.fullmatch(namespace):
        return []
    found = torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}")
    return [schema for schema in found if _is_dispatched(schema) and _is_tensor_operator(namespace, schema)]


def _is_dispatched(schema: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip(".")))


def _is_tensor_operator(namespace: str, schema: Any) -> bool:
    texts = [argument.name for argument in schema.arguments if "str" in str(argument.type)]
    if any(map(_FILES.search, texts)) or (texts and not _VENDORS.fullmatch(namespace)):
        return False
    return any("Tensor" in str(item.type) for item in (*schema.arguments, *schema.returns))


def _signatures(schemas: list[Any], self_keyword: str, is_method: bool = False) -> tuple[Signature, ...]:
    """Converts schemas to signatures. Those with output tensors come first, since they give the outputs' keywords."""
    signatures = []
    for schema in sorted(schemas, key=lambda schema: not any(argument.is_out for argument in schema.arguments)):
        arguments = sorted(schema.arguments, key=lambda argument: is_method and argument.name != "self")
        parameters = [
            Parameter(
                self_keyword if argument.name == "self" else argument.name,
                "Tensor" in str(argument.type),
                bool(re.search("number|float", str(argument.type))),
                not argument.has_default_value(),
                # By position, a last `alpha` would choose a deprecated overload that has it second.
                argument.kwarg_only or (argument.name == "alpha" and argument is arguments[-1]),
            )
            for argument in arguments
            if not argument.is_out
        ]
        outs = [argument.name for argument in arguments if argument.is_out]
        signatures.append(Signature(parameters, outs=outs if outs and self_keyword == "self" else ("out",)))
    return tuple(signatures)
