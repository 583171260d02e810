"""Compares a row's outputs with the expected ones, using the table's tolerances and the plug-in's hooks."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crosskern.arrays import storable
from crosskern.compare import Check, Comparison, Tolerance, passing_constant
from crosskern.compare.overrides import Overrides, overrides
from crosskern.errors import InputError
from crosskern.ir.dtypes import Array, DType
from crosskern.optables.cells import flattened, grouped, is_sequence
from crosskern.optables.data import Data, is_inexact, rounded
from crosskern.optables.hooks import CompareContext, Hook, Hooks, call
from crosskern.optables.outcomes import PASS, RowResult, result
from crosskern.optables.reference import as_array
from crosskern.optables.rows import Row
from crosskern.options.tolerance import PLUGIN

FOR_TABLES = ("method", "rtol", "atol", "max_incorrect_percent")  # the parts of a tolerance that a table takes
_METHODS = ("close", "cosine", "binary", "exact", "ulp", "single-benchmark")
_ATOL = 1e-8
_AT_MOST = 1 + 2**-50  # a table allows its fraction itself, and a `Tolerance` only what is below


@dataclass(frozen=True)
class Outputs:
    """The results of running a row on a target."""

    arrays: Sequence[Array | None]
    storages: Mapping[int, Array]  # afterwards, by position, of tensors that should be wholly or partly as they were
    warnings: Sequence[str] = ()
    faults: Sequence[str] = ()  # what the target saw the operator do wrong, whatever its values


def flags(method: str | None, rtol: float | None, atol: float | None, max_incorrect: float | None) -> Overrides:
    if method not in (None, *_METHODS):
        raise InputError(f"there is no method {method!r} for a table; choose from {', '.join(_METHODS)}")
    method = "exact" if method == "binary" else method
    return overrides(method=method, rtol=rtol, atol=atol, max_incorrect_percent=max_incorrect)


def tolerance(row: Row, position: int, dtypes: Sequence[DType | None], given: Overrides) -> Tolerance:
    """Returns the tolerance of one output.

    Integers must be equal, unless the row gives that output its own tolerance or has no float output. `exact` is the
    only method from the command line that applies to integers too.
    """
    dtype = dtypes[position]
    assert dtype is not None
    is_float, has_floats = is_inexact(dtype), any(x is not None and is_inexact(x) for x in dtypes)

    def own(values: Sequence[Any], default: Any) -> Any:
        is_shared = len(values) == 1 and (is_float or not has_floats)
        value = values[0] if is_shared else values[position] if position < len(values) else None
        return default if value is None else value

    usual, atol = (1e-3 if dtype.itemsize < 4 else 1e-4, _ATOL) if is_float else (0.0, 0.0)
    rtol, fraction = own(row.tolerances, (usual, usual))
    rule = Tolerance(rtol, own(row.atols, atol), 100 * fraction * _AT_MOST, max_norm_error=np.inf)
    return replace(rule, **given.given) if is_float or given.method == "exact" else rule


def judge(row: Row, target: str, data: Data, outputs: Outputs, hooks: Hooks, given: Overrides) -> RowResult:
    warnings = [*outputs.warnings, *row.warnings, *hooks.warnings, *data.warnings]

    def verdict(message: str, comparisons: Sequence[Comparison] = ()) -> RowResult:
        is_wrong = bool(message) or not all(comparison.passed for comparison in comparisons)
        status = 1 if is_wrong else 0
        found = result(row, target, "compare", status, message=message, outputs=(*comparisons,), warnings=(*warnings,))
        return RowResult(found, "FAIL" if is_wrong else PASS, ", ".join(map(_precision, comparisons)), data.reference)

    wanted = [n for n, x in enumerate(data.expected) if x is not None]
    if len(outputs.arrays) > len(data.expected):
        return verdict(f"it gave {len(outputs.arrays)} output(s), but the reference has {len(data.expected)}")
    if lacking := [n for n in wanted if n >= len(outputs.arrays) or outputs.arrays[n] is None]:
        return verdict(f"it gave no output {lacking[0]}, which the reference has")
    pairs = [_comparable_pair(row, data, outputs.arrays[n], data.expected[n]) for n in wanted]
    context = CompareContext(grouped(data.views(row), row.layout), data.numbers(row), row.attributes, row.fields)
    if hooks.pre_compare:
        had_values, pairs = any(x.size for _, x in pairs), _pre_compare(hooks.pre_compare, pairs, context)
        if had_values and not any(x.size for pair in pairs for x in pair):
            raise InputError("the hook pre_compare left no value to compare; have it keep some, or change the inputs")
    dtypes: list[DType | None] = [None] * len(data.expected)
    for n, (_, expected) in zip(wanted, pairs, strict=True):
        dtypes[n] = expected.dtype
    checks = [Check(tolerance(row, n, dtypes, given), str(n)) for n in wanted]
    if hooks.compare and all(actual.shape == expected.shape for actual, expected in pairs):
        answers = _hook_verdicts(hooks.compare, pairs, context)
        checks = [_constant_check(str(n), answer) for n, answer in zip(wanted, answers, strict=True)]
    comparisons = [_compare(check, *pair) for check, pair in zip(checks, pairs, strict=True)]
    warnings += [warning for comparison in comparisons for warning in comparison.warnings]
    warnings += [
        f"output {c.name} is expected to be NaN throughout; set input_data_ranges"
        for c in comparisons
        if c.expected_nans == c.size > 0
    ]
    if not hooks.compare:
        warnings += filter(None, (_weakness_warning(check, x) for check, (_, x) in zip(checks, pairs, strict=True)))
    faults = [*outputs.faults]
    for n in (n for n, after in outputs.storages.items() if not _is_intact(row, n, data.storages[n], after)):
        if n in row.written:
            faults.append(f"it wrote outside the view of tensor {n}, into the rest of its storage")
        elif n in data.read_only:
            faults.append(f"it changed tensor {n}, which is only an input")
        else:
            warnings.append(f"it changed tensor {n}, which is not compared; list it in inplace_input_indexes")
    return verdict("; ".join(faults), comparisons)


def _comparable_pair(row: Row, data: Data, actual: Any, expected: Any) -> tuple[Array, Array]:
    """Rounds a golden hook's wider floats to the output's type, unless no tensor of the row has that type."""
    is_wider = is_inexact(actual.dtype) and is_inexact(expected.dtype) and expected.itemsize > actual.itemsize
    if is_wider and not data.is_typed and any(x and x.dtype == actual.dtype for x in row.tensors):
        expected = rounded(expected, actual.dtype)
    return np.array(actual), np.array(expected)


def _compare(check: Check, actual: Array, expected: Array) -> Comparison:
    if actual.dtype != expected.dtype:
        return check.compare(actual, expected)
    return check.compare(_as_reals(actual), _as_reals(expected))


def _as_reals(array: Array) -> Array:
    return storable(np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array)


def _weakness_warning(check: Check, expected: Array) -> str:
    """Warns if a constant would pass, as when a fraction is written as a percentage. A constant result is exempt."""
    is_constant = expected.tobytes() == expected.flat[:1].tobytes() * expected.size
    is_telling = bool(expected.item()) if expected.size == 1 else not is_constant
    if not is_telling or (constant := passing_constant(check, _as_reals(expected))) is None:
        return ""
    return f"weak: the constant {constant:.4g} would pass for output {check.name}; tighten the rule, or vary the inputs"


def _precision(comparison: Comparison) -> str:
    """Formats the percentage of correct values, as ops-test-kit reports it."""
    if comparison.tolerance.kind == PLUGIN and comparison.remark:
        return comparison.remark
    share = comparison.cosine if comparison.tolerance.kind == "cosine" else None
    correct = 100 - comparison.percent_incorrect if share is None else 100 * share
    return f"{min(round(correct, 4), 99.9999 if comparison.incorrect else 100.0)}%"


def _is_intact(row: Row, position: int, before: Array, after: Array) -> bool:
    """Whether a storage is unchanged, bit for bit, outside the view that the row says is written."""
    if position in row.written and (tensor := row.tensors[position]):
        tensor.view(gaps := np.ones(after.shape, bool))[...] = False
        before, after = before[gaps], after[gaps]
    return before.tobytes() == after.tobytes()


def _groups(hook: Hook, pairs: list[tuple[Array, Array]]) -> list[list[tuple[Array, Array]]]:
    """Groups the outputs into calls: one each, unless the hook has two parameters for every output."""
    parameters = inspect.signature(hook).parameters.values()
    count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
    return [pairs] if count == 2 * len(pairs) else [[pair] for pair in pairs]


def _call_hook(name: str, hook: Hook, group: list[tuple[Array, Array]], context: CompareContext) -> Any:
    keywords = {"compare_context": context} if "compare_context" in inspect.signature(hook).parameters else {}
    return call(name, hook, *(x for side in zip(*group, strict=True) for x in side), **keywords)


def _pre_compare(hook: Hook, pairs: list[tuple[Array, Array]], context: CompareContext) -> list[tuple[Array, Array]]:
    changed = []
    for group in _groups(hook, pairs):
        if (returned := _call_hook("pre_compare", hook, group, context)) is None:
            changed += group
            continue
        arrays = [as_array(x) for x in returned] if is_sequence(returned) else []
        if len(arrays) != 2 * len(group) or any(x is None for x in arrays):
            raise InputError(f"the hook pre_compare returned {returned!r:.60}; return None, or an array for each given")
        changed += zip(arrays[: len(group)], arrays[len(group) :], strict=True)
    return changed


def _hook_verdicts(hook: Hook, pairs: list[tuple[Array, Array]], context: CompareContext) -> list[Any]:
    answers = []
    for group in _groups(hook, pairs):
        own = flattened(_call_hook("compare", hook, [(a.copy(), e.copy()) for a, e in group], context))
        if len(own) not in (1, len(group)):
            raise InputError(f"the hook compare returned {len(own)} verdicts for {len(group)} output(s)")
        answers += own * (len(group) // len(own))
    return answers


def _constant_check(name: str, answer: Any) -> Check:
    """Returns a check whose verdict is the hook's answer, and which still computes the metrics."""
    return Check(Tolerance(method=PLUGIN), name, lambda *_: answer)
