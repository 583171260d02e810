"""Calls a row's PyTorch function: on the CPU as the reference, on a device, or under the tracer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from crosskern.errors import CrosskernError, GeneratedCodeError, InputError
from crosskern.importers.torch.tracing import trace
from crosskern.ir.dtypes import Array, carrier
from crosskern.ir.graph import Graph
from crosskern.optables import aclnn, cann, cells, kernels
from crosskern.optables.binding import Binding, bind, canonical
from crosskern.optables.data import Data, is_inexact, rounded, wide
from crosskern.optables.functions import Function, find
from crosskern.optables.hooks import Hook, Hooks, call_on
from crosskern.optables.outcomes import NO_FALLBACK, Unsupported
from crosskern.optables.rows import Row
from crosskern.optables.tensors import arguments_of, as_array, as_tensor, torch
from crosskern.runtimes.torch_fallbacks import run_watched

# What they compute is defined by their operands' own types.
_TYPE_DEPENDENT = re.compile(r".*\.(nextafter|nan_to_num|view|frexp|_?fake_quantize\w*)_?(\.\w+)?")


def reference_function(row: Row) -> Function | cann.Entry:
    return cann.find(row.operator) if row.kind == "cann" and not row.golden_api else pytorch_function(row)


def pytorch_function(row: Row) -> Function:
    if not row.golden_api and (function := kernels.function_for(row)):
        return function
    if row.golden_api or row.kind != "aclnn":
        return find(row.golden_api or row.operator)
    if not (function := aclnn.corresponding(row.operator)):
        raise Unsupported(
            f"{row.operator} corresponds to no PyTorch function, and has no golden hook; add one with --plugin"
        )
    aclnn.check_formats(row, function)
    return function


def subject(row: Row, hooks: Hooks) -> tuple[Function | cann.Entry | Hook, str]:
    """Returns the function to run on the target, and a warning if it is not the one that the row names."""
    if row.kind == "cann":
        return cann.find(row.operator), ""
    if row.kind != "aclnn":
        return find(row.operator), ""
    function, warning = aclnn.corresponding(row.operator), f"{row.operator} itself was not called: the row ran as"
    inputs, scalars = row.inputs([None] * len(row.layout)), [0] * len(row.scalar_layout)
    if hooks.golden and not (function and bind(function.signatures, inputs, scalars, _attributes(row))):
        return hooks.golden, f"{warning} its golden hook"
    function = function or pytorch_function(row)
    return function, f"{warning} {function.name}"


def bind_function(function: Function, row: Row, arguments: Sequence[Any], scalars: Sequence[Any]) -> Binding:
    """Binds a row's values. If no signature fits, they are passed as they are, so that PyTorch says what is wrong."""
    inputs, attributes = row.inputs(arguments), _attributes(row)
    if _stands_in(function, row):  # it may lack an attribute that is switched off, as conv2d lacks `transposed`
        known = {canonical(p.name) for signature in function.signatures for p in signature.parameters}
        attributes = {name: x for name, x in attributes.items() if canonical(name) in known or any(cells.flattened(x))}
    return bind(function.signatures, inputs, scalars, attributes) or Binding([*inputs, *scalars], attributes)


def _stands_in(function: Function | Hook, row: Row) -> bool:
    return isinstance(function, Function) and function.name == row.golden_api != row.operator


def _attributes(row: Row) -> dict[str, Any]:
    if "device" in row.attributes:
        raise InputError("a row cannot have the attribute 'device'; the target chooses that")
    given: Mapping[str, Any] = aclnn.keywords(row) if row.kind == "aclnn" else row.attributes
    return {name: _torch_constant(name, value) if isinstance(value, str) else value for name, value in given.items()}


def _torch_constant(name: str, text: str) -> Any:
    """Converts an attribute's text to a dtype, layout or memory format, if it names one."""
    if "dtype" in name.lower():
        try:
            return getattr(torch, cells.dtype(text).name)
        except ValueError as error:
            raise InputError(f"the attribute {name}: {error}") from None
    is_meant = text.startswith("torch.") or name in ("memory_format", "layout")
    value = vars(torch).get(text.removeprefix("torch.")) if is_meant else None
    return value if isinstance(value, torch.dtype | torch.memory_format | torch.layout) else text


def invoke(
    function: Function | cann.Entry | Hook,
    row: Row,
    storages: Sequence[Any],
    data: Data,
    device: Any = None,
    widens: bool = False,
) -> list[Any]:
    """Calls the function. Returns its results, followed by the other tensors that the row says it writes."""
    arguments, scalars = arguments_of(row, storages), data.numbers(row)
    if isinstance(function, cann.Entry):
        return function.call(row, arguments, cells.grouped(data.views(row), row.layout), device, widens)
    outs, changed = ([arguments[n] for n in positions] for positions in (row.outs, row.changed))
    if isinstance(function, Function):
        binding = bind_function(function, row, arguments, scalars)
        if widens:
            binding.arguments = list(map(_widened, binding.arguments))
            binding.keywords = {name: _widened(value) for name, value in binding.keywords.items()}
        if outs and row.kind == "torch" and not _stands_in(function, row):
            is_one = len(binding.outs) != len(outs)
            binding.keywords |= dict(zip(binding.outs, [tuple(outs)] if is_one else outs, strict=False))
        if function.reads_values:
            binding.keywords["on_host"] = row.inputs(cells.grouped(data.views(row), row.layout))
        if device and len(outs) == len(arguments):  # no tensor tells it where to compute
            binding.keywords["device"] = device
        returned = function.call(*binding.arguments, **binding.keywords)
    else:
        returned = call_on("golden", function, row, arguments, scalars)
    results = [] if returned is None else cells.flattened(returned)
    if results and (row.kind == "aclnn" or (outs and _stands_in(function, row))):
        return _store_results(row, results, cells.flattened(outs or changed), cells.flattened(changed if outs else []))
    written = [x for x in cells.flattened([outs, changed]) if x is not None]
    return [*results, *(x for x in written if not any(x is y for y in results))]


def _store_results(row: Row, results: list[Any], outs: list[Any], changed: list[Any]) -> list[Any]:
    """Copies the results into the output tensors, as an aclnn call does, which converts them to those types."""
    if len(results) < len(outs):
        raise InputError(f"it gives {len(results)} output(s), but the row has {len(outs)}; set output_tensor_indexes")
    stored = []
    for result, out in zip(results, outs, strict=False):
        result = result if isinstance(result, torch.Tensor | None) else torch.as_tensor(result)
        if out is None or result is None or result is out:
            stored.append(None if result is None else out)
        elif row.operator in aclnn.SIZED_BY_DATA:
            stored.append(result.to(out.dtype))
        elif result.squeeze().shape == out.squeeze().shape:
            stored.append(out.copy_(result.reshape(out.shape)))
        else:
            raise InputError(f"it gives the shape {list(result.shape)}, but the output tensor has {list(out.shape)}")
    return stored + changed


def _widened(value: Any) -> Any:
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def reference(row: Row, data: Data, may_be_random: bool) -> Data:
    """Computes the expected outputs: types and integers from a run in the row's types, floats from one in float64."""
    function = reference_function(row)
    if re.search(r"\.(new_)?empty", function.name) and not may_be_random:
        raise Unsupported(f"{function.name} leaves its values unset; judge it with a compare hook")

    def computed(widens: bool) -> list[Any]:
        arrays = [x.astype(wide(x.dtype)) if widens and x is not None else x for x in data.storages]
        storages = [*map(as_tensor, arrays)]
        with torch.no_grad():
            outputs = [as_array(x) for x in invoke(function, row, storages, data, widens=widens)]
        written.update(
            n for n, x in enumerate(arrays) if x is not None and x.tobytes() != as_array(storages[n]).tobytes()
        )
        return outputs

    state, own, written = torch.get_rng_state(), None, set[int]()
    narrow = [x.dtype for x in row.tensors if x and is_inexact(x.dtype)]
    try:
        try:
            own = computed(False)
        except NotImplementedError:  # the CPU lacks a narrow type that the device may have
            if not narrow:
                raise
            own = [x if x is None or not is_inexact(x.dtype) else rounded(x, narrow[0]) for x in computed(True)]
    except (CrosskernError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{function.name} refuses this row on the CPU: {error}") from None
    if not (may_be_random or torch.equal(state, torch.get_rng_state())):
        raise Unsupported(f"the result of {function.name} is random; judge it with a compare hook")
    # Another function says nothing of what the row's own may write.
    read_only = () if row.golden_api else tuple(n for n in range(len(row.tensors)) if n not in written)
    data = replace(data, expected=tuple(own), reference=f"{function.name} on the CPU", read_only=read_only)
    is_own = (
        function.is_type_dependent if isinstance(function, cann.Entry) else _TYPE_DEPENDENT.fullmatch(function.name)
    )
    if is_own or not any(x is not None and is_inexact(x.dtype) for x in own):
        return data
    default = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64)  # for what makes floats of integers, or of nothing
        pairs = list(zip(own, computed(True), strict=True))
        if isinstance(function, cann.Entry):  # CANN's kernels reach a narrow float through float32, which moves ties
            pairs = [(x, y if x is None else rounded(y, carrier(x.dtype))) for x, y in pairs]
        expected = [x if x is None or not is_inexact(x.dtype) else rounded(y, x.dtype) for x, y in pairs]
    except Exception as error:
        return replace(data, warnings=(f"the reference is in the row's own types, since float64 fails: {error}",))
    finally:
        torch.set_default_dtype(default)
    return replace(data, expected=tuple(expected), reference=f"{data.reference} in float64")


def _strided(row: Row) -> list[int]:
    return [n for n in row.written if (x := row.tensors[n]) and x.strides is not None]


def on_device(row: Row, data: Data, hooks: Hooks, device: Any) -> tuple[list[Any], dict[int, Array]]:
    """Runs a row on a device. Returns the outputs, and the final storages of its inputs and written views."""
    watched = [*_strided(row), *(n for n, x in enumerate(row.tensors) if x and n not in row.written)]
    try:
        with torch.no_grad():
            storages = [None if x is None else as_tensor(x).to(device) for x in data.storages]
            call = partial(_results, row, data, hooks, device, storages)
            results, fallback = (call(), "") if device.type == "cpu" else run_watched(row.operator, storages, call)
            if fallback:
                raise Unsupported(f"{row.operator} is not implemented on {device}, and ran on the CPU: {fallback}")
            return [as_array(x) for x in results], {n: as_array(storages[n]) for n in watched}
    except CrosskernError:
        raise
    except NotImplementedError as error:
        raise Unsupported(f"{row.operator} is not implemented on {device}: {str(error).partition('. ')[0]}") from None
    except Exception as error:
        first, _, log = str(error).strip().partition("\n")  # a vendor's stack may follow
        if NO_FALLBACK in first:
            raise Unsupported(f"{row.operator} is not implemented on {device}: {first}", log) from None
        raise GeneratedCodeError(f"{row.operator} failed on {device}: {first or repr(error)}", log) from None


def _results(row: Row, data: Data, hooks: Hooks, device: Any, storages: Sequence[Any]) -> list[Any]:
    if row.kind == "onnx":
        from crosskern.optables import eager, nodes

        return eager.run(nodes.node_of(row), cells.flattened(arguments_of(row, storages)), device)
    function, _ = subject(row, hooks)
    if not isinstance(function, Function | cann.Entry) and device.type != "cpu":
        function = _require_device(function, device)
    return invoke(function, row, storages, data, device)


def _require_device(hook: Hook, device: Any) -> Hook:
    """Wraps a hook to refuse results from the CPU, which would pass without testing the device."""

    @wraps(hook)
    def run(*arguments: Any, **keywords: Any) -> Any:
        returned = hook(*arguments, **keywords)
        places = (getattr(x, "device", None) for x in cells.flattened(returned) if x is not None)
        if any(getattr(place, "type", "") != device.type for place in places):
            raise Unsupported(f"the golden hook computes on the CPU, so it cannot stand in for a call on {device}")
        return returned

    return run


def graph_of(row: Row, data: Data, hooks: Hooks) -> tuple[Graph, list[Array], list[bool], list[int]]:
    """Traces a row. Returns the graph, its inputs, which outputs are present, and the strided tensors it writes."""
    function, present, strided = subject(row, hooks)[0], list[bool](), _strided(row)
    arrays = [x for x in data.storages if x is not None]

    def run(*tensors: Any) -> list[Any]:
        rest = iter(tensors)
        storages = [None if x is None else next(rest) for x in data.storages]
        results = invoke(function, row, storages, data)
        present.extend(x is not None for x in results)
        return [*(x for x in results if x is not None), *(storages[n] for n in strided)]

    return trace(row.operator, run, [as_tensor(x) for x in arrays], arrays), arrays, present, strided
