"""Generates a row's inputs and expected outputs. PyTorch and onnx are imported only for the rows that need them."""

import math
import random
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from crosskern.arrays import holds_numbers
from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.optables.cells import flattened, grouped, is_sequence
from crosskern.optables.data import Data, generate, is_inexact, rounded, row_seed
from crosskern.optables.hooks import Hooks, bind_hook, call_on
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.rows import Output, Row


def make_inputs(row: Row, hooks: Hooks, seed: int) -> Data:
    data = generate(row, seed)
    if not (hooks.golden or row.golden_api):
        _mend(row, data, seed)
    tensor_values, scalar_values = _named_values(row, hooks) if row.attributes else ({}, {})
    _assign(grouped(data.views(row), row.layout), tensor_values, "an attribute")
    _assign(grouped(data.scalars, row.scalar_layout), scalar_values, "an attribute")
    _seed_hooks(row_seed(row, seed) % 2**32)
    if not hooks.customize_inputs:
        return data
    storages, arguments = _for_hook(row, data)
    returned = call_on("customize_inputs", hooks.customize_inputs, row, arguments, data.numbers(row))
    data = replace(data, storages=[as_array(x) for x in storages])
    if returned is not None:
        inputs = row.inputs(grouped(data.views(row), row.layout))
        values = list(returned) if is_sequence(returned) else [returned]
        if len(values) < len(inputs):
            raise InputError(f"the hook customize_inputs returned {len(values)} value(s) for {len(inputs)} inputs")
        slots = [*inputs, *grouped(data.scalars, row.scalar_layout)]
        _assign(slots, dict(enumerate(values[: len(slots)])), "the hook customize_inputs")
    return data


def _mend(row: Row, data: Data, seed: int) -> None:
    """Lets an entry of the catalogue make the drawn values valid, if one is the row's reference."""
    if row.kind == "cann":
        from crosskern.optables import cann

        mend = cann.find(row.operator).mend
    elif row.operator.startswith(("aclnn", "torch_npu")):
        from crosskern.optables import kernels

        mend = kernels.mend
    else:
        return
    mend(row, grouped(data.views(row), row.layout), np.random.default_rng([row_seed(row, seed), 1]))


def _named_values(row: Row, hooks: Hooks) -> tuple[Mapping[int, Any], Mapping[int, Any]]:
    """Returns the values that attributes give to tensors and to scalars, as bound to the reference's signature."""
    arguments, scalars = grouped(row.tensors, row.layout), [0] * len(row.scalar_layout)
    if row.kind == "onnx" and not (hooks.golden or row.golden_api):
        from crosskern.optables.nodes import node_of

        return node_of(row).values if all(length is None for length in row.layout) else {}, {}
    if row.kind == "cann" and not (hooks.golden or row.golden_api):
        from crosskern.optables import cann

        return cann.find(row.operator).tensor_values(row), {}
    if hooks.golden:
        binding = bind_hook("golden", hooks.golden, row, arguments, scalars)
    else:
        from crosskern.optables.calling import bind_function, pytorch_function

        binding = bind_function(pytorch_function(row), row, arguments, scalars)
    inputs = row.inputs(range(len(arguments)))
    return {inputs[n]: value for n, value in binding.tensor_values.items()}, binding.scalar_values


def _assign(slots: Sequence[Any], values: Mapping[int, Any], source: str) -> None:
    for position, value in values.items():
        if isinstance(slot := slots[position], list):
            if not is_sequence(value) or len(value) != len(slot):
                raise InputError(f"{source} must give a list of {len(slot)} for argument {position}")
            _assign(slot, dict(enumerate(value)), source)
        elif slot is not None:
            array = as_array(value)
            if array is None or array.size not in (1, slot.size) or (array.ndim > 1 and array.shape != slot.shape):
                raise InputError(f"{source} gives {value!r:.60} for argument {position}, of shape {list(slot.shape)}")
            fitted = rounded(array, slot.dtype)
            is_flag = slot.dtype.kind == "b"  # any number but 0 is true
            if not (is_inexact(slot.dtype) or is_flag) and not np.array_equal(fitted, array):
                raise InputError(
                    f"{source} gives {value!r:.60} for argument {position}, which {slot.dtype} cannot hold"
                )
            slot[...] = fitted.reshape(slot.shape if array.size == slot.size else ())


def _seed_hooks(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def as_array(value: Any) -> Any:
    """Copies a hook's result into a NumPy array. None stays None."""
    if value is None:
        return None
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        from crosskern.optables import tensors

        return tensors.as_array(value)
    with suppress(ValueError):
        if holds_numbers(array := np.array(value)) or array.dtype.kind == "c":
            return array
    raise InputError(f"{value!r:.60} is not an array of numbers")


def _for_hook(row: Row, data: Data) -> tuple[list[Any], list[Any]]:
    """Returns copies of the storages, and the arguments: arrays for an op_name, PyTorch tensors for an api_name."""
    if row.has_op_name:
        return (own := data.copy()).storages, grouped(own.views(row), row.layout)
    from crosskern.optables.tensors import arguments_of, as_tensor

    storages = [as_tensor(x) for x in data.storages]
    return storages, arguments_of(row, storages)


def with_expected(row: Row, hooks: Hooks, data: Data) -> Data:
    """Adds the expected outputs. The reference works on copies, so the inputs stay as they were."""
    if hooks.golden:
        arguments = _for_hook(row, data)[1]
        returned = call_on("golden", hooks.golden, row, arguments, data.numbers(row))
        values = flattened([arguments[n] for n in row.outs + row.changed] if returned is None else returned)
        data = replace(data, expected=tuple(map(as_array, values)), reference="the golden hook", is_typed=False)
    elif row.kind == "onnx" and not row.golden_api:
        from crosskern.optables.nodes import evaluate, node_of

        outputs, name = evaluate(node_of(row), data.copy().views(row))
        data = replace(data, expected=tuple(outputs), reference=name, read_only=tuple(range(len(row.tensors))))
    else:
        from crosskern.optables.calling import reference

        data = reference(row, data, may_be_random=bool(hooks.compare))
    if all(x is None for x in data.expected):
        raise Unsupported(f"{data.reference} gives no output; if the call writes a tensor, set inplace_input_indexes")
    data = _as_declared(row, data)
    if all(x is None for x in data.expected):
        raise InputError("output_shapes has None for every output, which leaves nothing to compare; give a shape")
    return data


def _as_declared(row: Row, data: Data) -> Data:
    """Checks the reference's outputs against the declared shapes and types, and rounds a hook's floats to those."""
    outs = [row.tensors[n] for n in row.positions(row.outs or row.changed)] if not data.is_typed else []
    is_all = row.kind == "aclnn" or len(outs) == len(data.expected)
    declared = list(row.outputs) or [Output(None, x.dtype) for x in outs if x and is_all]
    if len(declared) > max(len(data.expected), 1):
        raise InputError(f"the row has {len(declared)} outputs, but {data.reference} gives {len(data.expected)}")
    expected = list(data.expected)
    for n, (output, array) in enumerate(zip(declared, data.expected, strict=False)):
        if array is None or output.is_absent:
            expected[n] = None
            continue
        if output.shape is not None and not (_fits(array, output.shape) or _is_unreduced(row, array, output.shape)):
            raise InputError(
                f"output_shapes has {output.shape} for output {n}, but {data.reference} gives {array.shape}"
            )
        if output.dtype is not None and array.dtype != output.dtype:
            if data.is_typed or is_inexact(array.dtype) != is_inexact(output.dtype):
                raise InputError(f"the row has {output.dtype} for output {n}, but {data.reference} gives {array.dtype}")
            expected[n] = rounded(array, output.dtype)
    is_declared = len(declared) >= len(expected) and all(output.dtype is not None for output in declared)
    return replace(data, expected=tuple(expected), is_typed=data.is_typed or is_declared)


def _is_unreduced(row: Row, array: Array, shape: Sequence[int]) -> bool:
    """Huawei's tables often declare a loss in its input's shape, even where `reduction` makes it one number."""
    is_reduced = row.kind == "cann" and "reduction" in row.attributes and array.ndim == 0
    return is_reduced and any(x and x.shape == shape for x in row.tensors[:1])


def _fits(array: Array, shape: Sequence[int]) -> bool:
    """Whether an array has the declared shape. A table may write a scalar as (1,)."""
    if array.ndim != len(shape):
        return array.size == math.prod(shape) == 1
    return all(wanted < 0 or wanted == extent for wanted, extent in zip(shape, array.shape, strict=True))
