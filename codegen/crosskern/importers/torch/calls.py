"""Finds the converter of a call, and checks its results against the types that PyTorch traced.

A converter has the parameter names of its operator's schema, with `x` for `self` and `input`, and serves all overloads.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from crosskern.errors import InputError
from crosskern.importers.model import Converter, as_results, parameter_names
from crosskern.importers.torch import (
    arithmetic,
    assertions,
    fake_quantised,
    images,
    indexing,
    networks,
    qparams,
    quantised,
    random,
    reductions,
    sequences,
    tensors,
)
from crosskern.importers.torch.advice import DECOMPOSE, with_reason
from crosskern.importers.torch.program import Call, Meta, Ref
from crosskern.importers.torch.promotion import rounded_operands
from crosskern.importers.torch.sizes import FUNCTIONS, readable
from crosskern.importers.torch.views import VIEWS
from crosskern.ir.dtypes import BOOL, describe
from crosskern.ir.graph import Node
from crosskern.ops.basic import cast, constant, known
from crosskern.ops.checks import only_if
from crosskern.ops.control import either
from crosskern.ops.precision import narrowed, widened

CONVERTERS: dict[str, Converter] = {
    name: converter
    for module in (
        arithmetic,
        assertions,
        fake_quantised,
        images,
        indexing,
        networks,
        qparams,
        quantised,
        random,
        reductions,
        sequences,
        tensors,
    )
    for names, converter in module.CONVERTERS.items()
    for name in names.split()
}
VIEW_NAMES = {name for names in VIEWS for name in names.split()}

# They say where and how a tensor is stored, or how to find its gradient.
_IMMATERIAL = {
    *("copy", "cudnn_enable", "cudnn_enabled", "device", "implicit", "layout", "memory_format", "momentum"),
    *("non_blocking", "pin_memory", "scale_grad_by_freq", "sparse", "sparse_grad"),
}
_FACTS = ("traced", "source")  # a converter may ask for the Meta of its result, and of its first operand
_ROUND_EACH_STEP = {*qparams.CONVERTERS, *quantised.CONVERTERS}  # PyTorch composes them of other operators
_TAKE_ANY_NUMBER = {
    *("cond", "number", "full", "full_like", "scalar_tensor", "fill", "masked_fill"),
    *(name for names in arithmetic.CONVERTERS for name in names.split()),
    *assertions.NAMES,
}


def _cond(condition: Node | bool, results: Sequence[Any]) -> Node:
    """Picks one result of a `cond`."""
    if_true, if_false = (x if isinstance(x, Node) else constant(x) for x in results)
    if not isinstance(condition, Node):
        return if_true if condition else if_false
    if condition.is_static:
        return if_true if known(condition, "condition").item() else if_false
    return either(arithmetic.truth(condition), if_true, if_false)


_OWN: dict[str, Converter] = {"cond": _cond, "number": lambda x: x if isinstance(x, Node) else constant(x)}


def is_in_place(op: str) -> bool:
    return bool(re.fullmatch(r"aten\.(.*[^_]_|__i(and|or|xor|lshift|rshift)__)", op))


def function_name(op: str) -> str:
    """Returns an operator's bare name: `add` for both `aten.add` and `aten.add_`."""
    name = op.removeprefix("aten.")
    if not is_in_place(op):
        return name
    return name.replace("__i", "__") if name.endswith("__") else name[:-1]


def _on_numbers(op: str) -> Any:
    module, _, name = op.rpartition(".")
    return FUNCTIONS.get(name) if module in ("_operator", "math", "torch") else None


def _converter(op: str) -> Converter | None:
    """An operator from outside ATen is listed with its namespace."""
    if "." not in op:
        return _OWN.get(op)
    return CONVERTERS.get(op.removeprefix("aten.")) or CONVERTERS.get(function_name(op))  # `bernoulli_` has its own


def refusal(call: Call) -> str:
    """Returns the operator with the reason why it is refused, or "" if it has a converter."""
    if _on_numbers(call.op):
        return ""
    if not (converter := _converter(call.op)):
        return with_reason(call.op, function_name(call.op))
    if unknown := [name for name in call.arguments if name not in parameter_names(converter) | _IMMATERIAL]:
        described = f"{call.op} with the argument {unknown[0]!r}"
        # A tensor that is given by name is an `out`, which decomposing turns into a result.
        are_outs = all(name in call.keywords and isinstance(call.arguments[name], Ref) for name in unknown)
        return f"{described} ({DECOMPOSE})" if are_outs else described
    if any(isinstance(value, complex) for value in call.arguments.values()):
        return f"{call.op} (it needs complex numbers)"
    return ""


def run(call: Call, operands: Sequence[Node], metas: Mapping[str, Meta]) -> Sequence[Node]:
    """Calls the converter. `operands` has a node for each of the call's references."""
    # Narrow floats are computed in float32 and rounded at the end, as in PyTorch. A comparison rounds its operands.
    types = [meta.dtype if (meta := metas.get(name)) else None for name in call.outputs]
    is_widened = function_name(call.op) not in VIEW_NAMES | _ROUND_EACH_STEP and types[:1] != [BOOL]
    at_run_time = _at_run_time(call, operands)
    remaining, takes_any = iter(operands), bool(at_run_time) or function_name(call.op) in _TAKE_ANY_NUMBER
    arguments = {name: _filled(value, remaining, name, takes_any) for name, value in call.arguments.items()}
    if at_run_time:
        return as_results(at_run_time(*map(assertions.as_number, arguments.values())))
    if function := _on_numbers(call.op):
        return [constant(function(*arguments.values()))]
    if is_widened:
        arguments |= rounded_operands(function_name(call.op), arguments)
        arguments = {name: _widened(value) for name, value in arguments.items()}
    converter = _converter(call.op)
    assert converter
    subjects = (next(iter(call.outputs), ""), call.refs[0].name if call.refs else "")
    facts = {fact: metas.get(name) for fact, name in zip(_FACTS, subjects, strict=True)}
    given = {name: value for name, value in (facts | arguments).items() if name in parameter_names(converter)}
    results = as_results(converter(**given))
    if is_in_place(call.op):
        return [cast(results[0], operands[0].dtype)]
    rounded = [x if dtype is None else narrowed(x, dtype) for x, dtype in zip(results, types, strict=False)]
    return [*rounded, *results[len(rounded) :]]


def _at_run_time(call: Call, operands: Sequence[Node]) -> Converter | None:
    """Returns a converter for arithmetic on numbers that only an assertion reads, which may depend on the input."""
    if call.only_asserts and _on_numbers(call.op) and not all(x.is_static for x in operands[: len(call.refs)]):
        return assertions.ON_NUMBERS.get(call.op.rpartition(".")[2])
    return None


def _widened(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_widened, value))
    return widened(value) if isinstance(value, Node) else value


def _filled(value: Any, operands: Iterator[Node], role: str, takes_any: bool) -> Any:
    if isinstance(value, list):
        return [_filled(item, operands, role, takes_any and role == "results") for item in value]
    if not isinstance(value, Ref):
        return value
    node = next(operands)
    if value.is_tensor or (takes_any and not node.is_static):
        return node
    return known(node, f"argument {role!r}").item()


@contextmanager
def in_its_branch(call: Call, operands: Sequence[Node]) -> Iterator[None]:
    """A call's own operands come first, then the conditions of its branch, then mere dependencies."""
    later = iter(operands[len(call.refs) :])
    with ExitStack() as stack:
        for condition, side in call.branch.conditions:
            value = next(later) if isinstance(condition, Ref) else constant(condition)
            stack.enter_context(only_if(arithmetic.truth(value), side))
        yield


def convert(*operands: Node, call: Call, metas: Mapping[str, Meta]) -> Sequence[Node]:
    with in_its_branch(call, operands):
        results = run(call, operands, metas)
    for name, node in zip(call.outputs, results, strict=False):
        if (meta := metas.get(name)) and not _agrees(node, meta):
            traced = f"{meta.dtype}[{'x'.join(str(readable(size)) for size in meta.sizes)}]"
            raise InputError(
                f"it gives {describe(node.dtype, node.shape)} here, but gave {traced} when it was exported; "
                "export the model for the shapes and types that you need"
            )
    return results


def _agrees(node: Node, meta: Meta) -> bool:
    pairs = zip(meta.sizes, node.shape, strict=False)
    same_extents = all(isinstance(size, str) or size == extent for size, extent in pairs)
    return same_extents and (node.dtype, node.rank) == (meta.dtype, len(meta.sizes))
