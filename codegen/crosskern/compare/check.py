"""Compares two arrays in one pass, and decides the verdict."""

import math
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crosskern.compare import methods
from crosskern.compare.blocks import Array, Box, index, indices, pieces
from crosskern.compare.constants import candidate_constants
from crosskern.compare.defaults import deciding_rule, scaled
from crosskern.compare.distances import absolute_errors, is_float
from crosskern.compare.metrics import Block, Metrics
from crosskern.compare.plots import error_plots
from crosskern.compare.records import Comparison, Index, Mismatch, Pattern
from crosskern.compare.regions import Regions
from crosskern.compare.tolerance import ROUNDING, Tolerance
from crosskern.compare.top_k import as_rows, wrong_rows
from crosskern.compare.transforms import scaling, transposition
from crosskern.errors import InputError
from crosskern.options.tolerance import PLUGIN

_WORST = 5  # how many incorrect values are named
_SUSPECTS = 64  # how many are kept to try a pattern on
_METHODS: dict[str, type[methods.Method]] = {
    "close": methods.Close,
    "exact": methods.Exact,
    "ulp": methods.Ulp,
    "cosine": methods.Cosine,
    "single-benchmark": methods.SingleBenchmark,
    "top-k": methods.NoElementCheck,
    PLUGIN: methods.Close,  # only to count and place the errors
}


def compare(actual: Array, expected: Array, tolerance: Tolerance, name: str = "") -> Comparison:
    return Check(tolerance, name).compare(actual, expected)


@dataclass(frozen=True)
class Check:
    """The name and the tolerance of one output, with the methods that compare it."""

    tolerance: Tolerance
    name: str = ""
    function: Callable[..., object] | None = None  # if the method is a user's

    def compare(self, actual: Array, expected: Array) -> Comparison:
        with np.errstate(all="ignore"):
            if problem := _problem(actual, expected):
                return self._incomparable(actual, expected, problem)
            comparison = self._judge(actual, expected, _Errors(expected.shape))
            assert comparison
            if (comparison.incorrect or not comparison.passed) and _advice_passes_constant(comparison, expected):
                comparison = replace(comparison, would_pass=None)
        return illustrated(comparison, actual, expected) if comparison.patterns or not comparison.passed else comparison

    def passes(self, actual: Array, expected: Array) -> bool:
        """Returns only the verdict, and stops early on a failure. The shapes and types must agree."""
        with np.errstate(all="ignore"), suppress(InputError):  # a user's function that raises has not passed it
            comparison = self._judge(actual, expected, None)
            if comparison and comparison.passed and comparison.incorrect and self.tolerance.has_default_share:
                comparison = self._judge(actual, expected, _Errors(expected.shape))  # to see the patterns
            return bool(comparison and comparison.passed)
        return False

    def _judge(self, actual: Array, expected: Array, errors: "_Errors | None") -> Comparison | None:
        """Compares the values. Without `errors` to fill in, it returns None as soon as a pass is impossible."""
        rule, size, incorrect = scaled(self.tolerance, expected), expected.size, 0
        method, metrics = _METHODS[rule.kind](rule, expected), Metrics(expected)
        for box, a, e in pieces(actual, expected):
            block = metrics.add(box, a.ravel(), e.ravel())
            incorrect += len(wrong := method.wrong(block))
            if errors and len(wrong):
                errors.add(box, block, wrong)
            elif not errors and (not rule.admits(incorrect, size) or (method.gross and rule.has_default_share)):
                return None
        faults, remark = method.faults(metrics), ""
        if rule.kind == "top-k" and size:
            size, found = size // as_rows(expected).shape[-1], list(wrong_rows(actual, expected, rule.top_k))
            incorrect = sum(count for count, _ in found)
            remark = f"the first incorrect row starts at {list(found[0][1])}" if found else ""
        if rule.kind == PLUGIN:
            has_passed, remark = self._call_function(actual, expected)
            if not has_passed:
                faults.append(f"the function {rule.function} does not accept it")
        if rule.kind in ("cosine", "top-k", PLUGIN) and (missing := metrics.unmatched - metrics.non_finite):
            faults.append(f"{missing} value(s) are not the NaN or the infinity that is expected")
        if rule.max_error is not None and metrics.largest[0] > rule.max_error:
            faults.append(f"the largest error, {metrics.largest[0]:.3g}, is above the cap of {rule.max_error:g}")
        is_admitted = rule.admits(incorrect, size) and not metrics.non_finite
        if is_admitted and rule.has_default_share and method.gross:
            faults.append(f"{method.gross} value(s) are too far off to be near misses")
        comparison = Comparison(
            self.name,
            rule,
            size,
            incorrect,
            worst=tuple(errors.worst) if errors else (),
            faults=tuple(faults),
            shape=expected.shape,
            remark=remark,
            **metrics.fields(),
            **method.fields(),
        )
        if not errors:
            return comparison
        patterns = errors.patterns(actual, expected, comparison)
        if patterns and incorrect and rule.has_default_share and comparison.passed:
            comparison = replace(comparison, faults=("the incorrect values form a pattern, which rounding would not",))
        advice = _would_pass(method, metrics, comparison.passed)
        decided = deciding_rule(comparison, method.gross, has_pattern=bool(patterns))
        return replace(comparison, patterns=patterns, would_pass=advice, rule=decided)

    def _call_function(self, actual: Array, expected: Array) -> tuple[bool, str]:
        name = self.tolerance.function
        if not self.function:
            raise InputError(f"the method {self.tolerance.method} is a user's function; name its file with --plugin")
        views = [np.broadcast_to(array, array.shape) for array in (actual, expected)]  # which are read-only
        try:
            answer = self.function(*views, **self.tolerance.arguments)
        except (Exception, SystemExit) as error:
            raise InputError(f"the function {name} raised {error!r}; mend it", traceback.format_exc()) from None
        verdict, remark = (
            (answer.get("pass"), answer.get("precision", "")) if isinstance(answer, Mapping) else (answer, "")
        )
        if not isinstance(verdict, bool | np.bool_):
            raise InputError(
                f"the function {name} returned {answer!r:.80}; return a bool, or a dict with one as 'pass'"
            )
        return bool(verdict), str(remark)

    def _incomparable(self, actual: Array, expected: Array, problem: str) -> Comparison:
        is_rearranged = actual.size == expected.size and actual.shape != expected.shape
        pattern = transposition(actual, expected, np.zeros(0, np.intp)) if is_rearranged else None
        patterns = (pattern,) if pattern else ()
        details: dict[str, Any] = {"problem": problem, "shape": expected.shape, "patterns": patterns}
        comparison = Comparison(
            self.name, self.tolerance, expected.size, expected.size, math.inf, max_relative_error=math.inf, **details
        )
        return replace(comparison, rule=deciding_rule(comparison))


def passing_constant(check: Check, expected: Array) -> float | None:
    """Finds a constant that passes in place of every value, preferring 0. For a single value only 0 is tried."""
    dtype = expected.dtype.newbyteorder("=")
    with np.errstate(all="ignore"):
        for value in candidate_constants(scaled(check.tolerance, expected), expected):
            constant = np.asarray(value if is_float(dtype) else np.rint(value)).astype(dtype)
            if check.passes(np.broadcast_to(constant, expected.shape), expected):
                return float(constant)
            if expected.size == 1:
                break
    return None


def _advice_passes_constant(comparison: Comparison, expected: Array) -> bool:
    """Whether the tolerance in `would_pass` is so loose that a constant would pass too."""
    if not (changes := comparison.would_pass):
        return False
    old = comparison.tolerance
    if (steps := changes.get("max_steps")) is not None and old.max_steps is not None:
        changes = changes | {"atol": old.atol * (steps + ROUNDING) / (old.max_steps + ROUNDING)}
    if "method" in changes:
        old = Tolerance(max_error=old.max_error, has_default_share=True)
    return passing_constant(Check(replace(old, scales_atol=False, **changes)), expected) is not None


def illustrated(comparison: Comparison, actual: Array, expected: Array) -> Comparison:
    """Adds the histogram and the heat map to a comparison, if its arrays are comparable and not empty."""
    if comparison.histogram or comparison.problem or not expected.size:
        return comparison
    with np.errstate(all="ignore"):
        histogram, heat_map = error_plots(actual, expected, comparison)
    return replace(comparison, histogram=histogram, heat_map=heat_map)


def _problem(actual: Array, expected: Array) -> str:
    if actual.shape != expected.shape:
        return f"its shape is {list(actual.shape)}, but {list(expected.shape)} is expected"
    got, wanted = (x.dtype if x.dtype.isnative else x.dtype.newbyteorder("=") for x in (actual, expected))
    return f"its type is {got}, but {wanted} is expected" if got != wanted else ""


def _would_pass(method: methods.Method, metrics: Metrics, has_passed: bool) -> dict[str, Any] | None:
    rule, largest = method.tolerance, metrics.largest[0]
    if largest > 1e308:
        return {} if has_passed else None
    changes = None if rule.kind == PLUGIN else method.would_pass(metrics)
    if changes is None:
        changes = {} if has_passed else {"method": "close", "rtol": 0.0, "atol": methods.rounded_up(largest)}
    is_capped = rule.max_error is not None and largest > rule.max_error
    return changes | ({"max_error": methods.rounded_up(largest)} if is_capped else {})


class _Errors:
    """Collects the worst of the incorrect values, and the positions that are needed to find a pattern."""

    def __init__(self, shape: Index) -> None:
        self.worst: list[Mismatch] = []
        self._shape, self._suspects = shape, np.zeros(0, np.intp)
        self._regions: Regions | None = None

    def add(self, box: Box, block: Block, wrong: Array) -> None:
        self._regions = self._regions or Regions(self._shape)
        self._regions.add(where := indices(box, wrong))
        if box and len(self._suspects) < _SUSPECTS:
            some = np.ravel_multi_index([along[:_SUSPECTS] for along in where], self._shape)
            self._suspects = np.append(self._suspects, some)
        if len(self.worst) < _WORST or block.max_error > self.worst[-1].error:
            errors = absolute_errors(block.actual[wrong], block.expected[wrong])
            for n in np.argsort(-errors, kind="stable")[:_WORST]:
                values = block.actual[wrong[n]].item(), block.expected[wrong[n]].item()
                self.worst.append(Mismatch(index(box, int(wrong[n])), *values, float(errors[n])))
            self.worst = sorted(self.worst, key=lambda mismatch: -mismatch.error)[:_WORST]

    def patterns(self, actual: Array, expected: Array, comparison: Comparison) -> tuple[Pattern, ...]:
        """Finds a pattern in the errors. Errors within tolerance are ignored, except a wrong scale under cosine."""
        kind, is_wrong = comparison.tolerance.kind, not comparison.passed
        if kind == PLUGIN and not is_wrong:
            return ()
        is_scaled = kind == "cosine" and abs((comparison.norm_ratio or 0) - 1) > 1e-3
        found = None
        if comparison.incorrect or is_wrong or is_scaled:
            found = scaling(actual, expected, self._suspects) or transposition(actual, expected, self._suspects)
        found = found or (self._regions.pattern() if self._regions else None)
        return (found,) if found else ()
