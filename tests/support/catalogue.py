"""Examples of CANN's operators, each with values from something other than PyTorch, and the checks that they get."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest

from crosskern.errors import InputError
from crosskern.ir.evaluate import evaluate
from crosskern.optables import calling
from crosskern.optables.cells import flattened
from crosskern.optables.data import Data, is_inexact, wide
from crosskern.optables.hooks import Hooks
from crosskern.optables.reference import make_inputs, with_expected
from crosskern.optables.table import read_table
from crosskern.optables.tensors import torch
from tests.support.tables import write_table


@dataclass(frozen=True)
class Example:
    """`inputs` has an array, a list of arrays or None for each of the operator's.

    `expected` gets them with floats as float64, and returns an array for each output, or None for one left open.
    """

    operator: str
    inputs: tuple
    expected: Callable
    attributes: dict = field(default_factory=dict)
    cells: dict = field(default_factory=dict)  # further columns, such as `input_formats` or `output_dtypes`
    traces: bool = True  # whether a generated target takes it
    tolerance: float = 1e-5  # of the largest expected magnitude, for float32


def example(operator, *inputs, expected, cells=None, traces=True, tolerance=1e-5, **attributes):
    return Example(operator, inputs, expected, attributes, cells or {}, traces, tolerance)


def each(examples):
    return pytest.mark.parametrize("case", examples, ids=[x.operator for x in examples])


def _each_array(function, inputs):
    return tuple(_each_array(function, x) if isinstance(x, list) else x if x is None else function(x) for x in inputs)


def cells_of(case):
    cells = {"testcase_name": "example", "op_name": case.operator, "input_shapes": _each_array(np.shape, case.inputs)}
    cells["input_dtypes"] = _each_array(lambda x: np.asarray(x).dtype.name, case.inputs)
    return cells | {"attributes": case.attributes, **case.cells}


def row_and_data(case, folder):
    """The row as a table has it, with the example's values."""
    inputs = _each_array(np.asarray, case.inputs)
    (row,) = read_table(write_table(folder / "cases.csv", cells_of(case))).rows
    assert not row.fault, row.fault
    make_inputs(row, Hooks(), 0)
    return row, with_expected(row, Hooks(), Data([x if x is None else x.copy() for x in flattened(inputs)], []))


def assert_close(actual, expected, tolerance, what):
    assert len(actual) == len(expected), f"{what} gives {len(actual)} output(s)"
    for n, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (got is None) == (wanted is None), f"output {n} of {what}"
        if got is not None:
            got, wanted = np.asarray(got), np.asarray(wanted)
            assert got.shape == wanted.shape, f"output {n} of {what} has the shape {got.shape}, not {wanted.shape}"
            if not is_inexact(got.dtype):
                np.testing.assert_array_equal(got, wanted, err_msg=f"output {n} of {what}")
                continue
            allowed = max(tolerance, {"float16": 2e-3, "bfloat16": 2e-2}.get(got.dtype.name, 0))
            got, wanted = got.astype(wide(got.dtype)), wanted.astype(wide(got.dtype))
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=allowed * scale, err_msg=f"output {n} of {what}")


def check(case, folder):
    """Checks the reference, the call on a device and the traced graph against the example's own values."""
    row, data = row_and_data(case, folder)
    assert not data.warnings
    widened = _each_array(lambda x: np.asarray(x).astype(wide(np.asarray(x).dtype)), case.inputs)
    with np.errstate(all="ignore"):
        expected = flattened(case.expected(*widened))
    assert_close(data.expected, expected, case.tolerance, "the reference")
    outputs, storages = calling.on_device(row, data, Hooks(), torch.device("cpu"))
    assert_close(outputs, expected, case.tolerance, "the call on a device")
    assert [x is None or x.dtype for x in outputs] == [x is None or x.dtype for x in data.expected]
    assert all(x.tobytes() == data.storages[n].tobytes() for n, x in storages.items()), "it changes an input"
    if not case.traces:
        with pytest.raises((InputError, RuntimeError)):
            calling.graph_of(row, data, Hooks())
        return
    graph, arrays, present, _ = calling.graph_of(row, data, Hooks())
    values = iter(evaluate(graph, arrays))
    assert_close([next(values) if x else None for x in present], expected, case.tolerance, "the traced graph")


def uniform(*shape, low=-2, high=2, dtype=np.float32, seed=None):
    """Seeded by its arguments, so give a `seed` to tell two arrays of one shape apart."""
    random = np.random.default_rng([seed or 0, *shape])
    if np.dtype(dtype).kind in "iub":
        return random.integers(max(low, 0) if np.dtype(dtype).kind in "ub" else low, high, shape).astype(dtype)
    return random.uniform(low, high, shape).astype(dtype)


def by_differences(function, x, upstream, step=1e-6):
    """The gradient of `sum(function(x) * upstream)`, by central differences."""
    gradient = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        (change := np.zeros(x.shape))[index] = step
        gradient[index] = np.sum((function(x + change) - function(x - change)) * upstream) / (2 * step)
    return gradient
