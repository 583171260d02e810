"""A row as a call of PyTorch: on the CPU for its reference, on a device, or traced into a graph."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from crosskern.errors import CrosskernError, GeneratedCodeError, InputError
from crosskern.importers.torch.tracing import trace
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Graph
from crosskern.optables import aclnn, cells
from crosskern.optables.binding import Binding, bind
from crosskern.optables.data import Data, is_inexact, rounded, wide
from crosskern.optables.functions import Function, find
from crosskern.optables.hooks import Hook, Hooks, call_on
from crosskern.optables.outcomes import NO_FALLBACK, Unsupported
from crosskern.optables.rows import Row
from crosskern.optables.tensors import arguments_of, as_array, as_tensor, torch
from crosskern.runtimes.torch_fallbacks import run_watched

# What they compute is defined by their operands' own types.
_BY_THEIR_TYPES = re.compile(r".*\.(nextafter|nan_to_num|view|frexp|_?fake_quantize\w*)_?(\.\w+)?")


def named_function(row: Row) -> Function:
    if row.kind != "aclnn":
        return find(row.operator)
    if not (function := aclnn.corresponding(row.operator)):
        raise Unsupported(
            f"{row.operator} corresponds to no PyTorch function, and has no golden hook; add one with --plugin"
        )
    return function


def reference_function(row: Row) -> Function:
    return find(row.golden_api) if row.golden_api else named_function(row)


def subject(row: Row, hooks: Hooks) -> tuple[Function | Hook, str]:
    """What runs on the target, and a warning if that is not what the row names."""
    if row.kind != "aclnn":
        return find(row.operator), ""
    stand_in = aclnn.corresponding(row.operator)
    if (
        stand_in
        and hooks.golden
        and not _binding(stand_in, row, [None] * len(row.layout), [0] * len(row.scalar_layout))
    ):
        stand_in = None
    stand_in = stand_in or (None if hooks.golden else reference_function(row))
    name = stand_in.name if stand_in else "its golden hook"
    return stand_in or hooks.golden, f"{row.operator} itself was not called: the row ran as {name}"  # type: ignore[return-value]


def _binding(function: Function, row: Row, arguments: Sequence[Any], scalars: Sequence[Any]) -> Binding | None:
    inputs = [x for n, x in enumerate(arguments) if n not in row.outs]
    return bind(function.signatures, inputs, scalars, _attributes(row))


def bind_function(function: Function, row: Row, arguments: Sequence[Any], scalars: Sequence[Any]) -> Binding:
    """Where no signature is known to fit, PyTorch gets the values as they come, and says what is wrong."""
    inputs = [x for n, x in enumerate(arguments) if n not in row.outs]
    return _binding(function, row, arguments, scalars) or Binding([*inputs, *scalars], _attributes(row))


def _attributes(row: Row) -> dict[str, Any]:
    if "device" in row.attributes:
        raise InputError("a row cannot have the attribute 'device'; the target chooses that")
    given: Mapping[str, Any] = aclnn.keywords(row) if row.kind == "aclnn" else row.attributes
    return {name: _constant(name, value) if isinstance(value, str) else value for name, value in given.items()}


def _constant(name: str, text: str) -> Any:
    """Types, layouts and memory formats are written as text."""
    if "dtype" in name.lower():
        try:
            return getattr(torch, cells.dtype(text).name)
        except ValueError as error:
            raise InputError(f"the attribute {name}: {error}") from None
    is_meant = text.startswith("torch.") or name in ("memory_format", "layout")
    value = vars(torch).get(text.removeprefix("torch.")) if is_meant else None
    return value if isinstance(value, torch.dtype | torch.memory_format | torch.layout) else text


def invoke(
    function: Function | Hook,
    row: Row,
    storages: Sequence[Any],
    scalars: Sequence[Any],
    device: Any = None,
    widens: bool = False,
) -> list[Any]:
    """The outputs: what the call returns, and then the other tensors that the row says it writes."""
    arguments = arguments_of(row, storages)
    outs, changed = ([arguments[n] for n in positions] for positions in (row.outs, row.changed))
    if isinstance(function, Function):
        binding = bind_function(function, row, arguments, scalars)
        if widens:
            binding.arguments = list(map(_widened, binding.arguments))
            binding.keywords = {name: _widened(value) for name, value in binding.keywords.items()}
        if outs and row.kind == "torch":
            is_one = len(binding.outs) != len(outs)
            binding.keywords |= dict(zip(binding.outs, [tuple(outs)] if is_one else outs, strict=False))
        if device and len(outs) == len(arguments):  # no tensor tells it where to compute
            binding.keywords["device"] = device
        returned = function.call(*binding.arguments, **binding.keywords)
    else:
        returned = call_on("golden", function, row, arguments, scalars)
    results = [] if returned is None else cells.flattened(returned)
    if row.kind == "aclnn" and results:
        return _stored(row, results, cells.flattened(outs or changed), cells.flattened(changed if outs else []))
    written = [x for x in cells.flattened([outs, changed]) if x is not None]
    return [*results, *(x for x in written if not any(x is y for y in results))]


def _stored(row: Row, results: list[Any], outs: list[Any], changed: list[Any]) -> list[Any]:
    """An aclnn call leaves its results in the tensors that it is given, and so in their types."""
    if len(results) < len(outs):
        raise InputError(f"it gives {len(results)} output(s), but the row has {len(outs)}; set output_tensor_indexes")
    stored = []
    for result, out in zip(results, outs, strict=False):
        result = result if isinstance(result, torch.Tensor) else torch.as_tensor(result)
        if out is None or result is out:
            stored.append(out)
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
    """A run in the row's own types gives the outputs' types and integers. A run in float64 gives their floats."""
    function, scalars = reference_function(row), data.numbers(row)
    if re.search(r"\.(new_)?empty", function.name) and not may_be_random:
        raise Unsupported(f"{function.name} leaves its values unset; judge it with a compare hook")

    def computed(widens: bool) -> list[Any]:
        arrays = [x.astype(wide(x.dtype)) if widens and x is not None else x for x in data.storages]
        storages = [*map(as_tensor, arrays)]
        with torch.no_grad():
            outputs = [as_array(x) for x in invoke(function, row, storages, scalars, widens=widens)]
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
    if _BY_THEIR_TYPES.fullmatch(function.name) or not any(x is not None and is_inexact(x.dtype) for x in own):
        return data
    default = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64)  # for what makes floats of integers, or of nothing
        pairs = list(zip(own, computed(True), strict=True))
        expected = [x if x is None or not is_inexact(x.dtype) else rounded(y, x.dtype) for x, y in pairs]
    except Exception as error:
        return replace(data, warnings=(f"the reference is in the row's own types, since float64 fails: {error}",))
    finally:
        torch.set_default_dtype(default)
    return replace(data, expected=tuple(expected), reference=f"{data.reference} in float64")


def _strided(row: Row) -> list[int]:
    return [n for n in row.written if (x := row.tensors[n]) and x.strides is not None]


def on_device(row: Row, data: Data, hooks: Hooks, device: Any) -> tuple[list[Any], dict[int, Array]]:
    """The outputs, and by position the storages afterwards of the inputs and of the views that were written."""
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
    if not isinstance(function, Function) and device.type != "cpu":
        function = _confined(function, device)
    return invoke(function, row, storages, data.numbers(row), device)


def _confined(hook: Hook, device: Any) -> Hook:
    """A hook that computes on the CPU would pass without trying the device."""

    @wraps(hook)
    def run(*arguments: Any, **keywords: Any) -> Any:
        returned = hook(*arguments, **keywords)
        places = (getattr(x, "device", None) for x in cells.flattened(returned) if x is not None)
        if any(getattr(place, "type", "") != device.type for place in places):
            raise Unsupported(f"the golden hook computes on the CPU, so it cannot stand in for a call on {device}")
        return returned

    return run


def graph_of(row: Row, data: Data, hooks: Hooks) -> tuple[Graph, list[Array], list[bool], list[int]]:
    """With its inputs, whether each of the row's outputs is present, and whose storages follow those."""
    function, present, strided = subject(row, hooks)[0], list[bool](), _strided(row)
    arrays = [x for x in data.storages if x is not None]

    def run(*tensors: Any) -> list[Any]:
        rest = iter(tensors)
        storages = [None if x is None else next(rest) for x in data.storages]
        results = invoke(function, row, storages, data.numbers(row))
        present.extend(x is not None for x in results)
        return [*(x for x in results if x is not None), *(storages[n] for n in strided)]

    return trace(row.operator, run, [as_tensor(x) for x in arrays], arrays), arrays, present, strided
