"""Compares a device's call with the CPU's, output by output."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from crosskern.compare import Comparison, Tolerance, compare
from crosskern.compare.blocks import Array
from crosskern.pytorch.dispatch.dumps import Dumps
from crosskern.pytorch.dispatch.operators import unspecified, with_defaults
from crosskern.pytorch.dispatch.records import USUAL_RULE, Call, CallStatus, Finding, Output, Place, Tensor
from crosskern.pytorch.dispatch.reference import Outputs, Reference, brief
from crosskern.pytorch.dispatch.rounding import Rounding
from crosskern.pytorch.dispatch.tensors import as_reals, dtype_name, statistics
from crosskern.pytorch.dispatch.ties import in_order, is_tie

_NOISE_MARGIN = 8


@dataclass(frozen=True)
class Task:
    place: Place
    call: Call
    tolerance: Tolerance
    dumps: Dumps

    def run(self) -> Finding:
        try:
            with torch.no_grad(), np.errstate(all="ignore"):
                finding, actual, expected = self._judge()
                return replace(finding, listings=self.dumps.write(finding, self.call, actual, expected))
        except Exception as error:
            return Finding(self.place, "error", f"comparing or dumping it raised {brief(error)}")

    def _judge(self) -> tuple[Finding, Outputs, Outputs]:
        reference, place = Reference(self.call), self.place
        has_run = bool(reference.same or (not self.call.raised and reference.wider))
        if self.call.raised:
            message = f"the device raised {self.call.raised}" + ("" if has_run else f"; {reference.refusal}")
            return Finding(place, "failed" if has_run else "not compared", message), {}, reference.same
        judge = _Judge(reference, self.call, self.tolerance)
        if not has_run:
            message = reference.refusal or "it has no output"
            outputs = (Output(name, "not compared", message, _statistics(x)) for name, x in judge.actual.items())
            return Finding(place, "not compared", message, tuple(outputs)), judge.actual, {}
        judged = {name: judge.output(name) for name in {**judge.actual, **judge.first}}
        found = tuple(output for output, _ in judged.values())
        if faults := [f"{x.name}: {x.message}" for x in found if x.verdict == "failed"]:
            finding = Finding(place, "failed", faults[0], found)
        elif any(x.verdict == "passed" and x.comparison for x in found):
            finding = Finding(place, "passed", "", found)
        else:
            finding = Finding(place, "not compared", "none of its outputs is specified", found)
        return finding, judge.actual, {name: expected for name, (_, expected) in judged.items()}


class _Judge:
    def __init__(self, reference: Reference, call: Call, tolerance: Tolerance) -> None:
        self._reference, self._tolerance = reference, tolerance
        self._arguments = with_defaults(reference.op, call.arguments)
        self._unspecified = unspecified(reference.op, call.arguments)
        self._rounding = call.short_format and Rounding(reference, call.short_format)
        self.actual, self.first = self._ordered(reference.actual), self._ordered(reference.same or reference.wider)

    def output(self, name: str) -> tuple[Output, Tensor | None]:
        """Judges an output, and also returns its expected values. It may match the CPU in its own or a wider type."""
        actual, expected = self.actual.get(name), self.first.get(name)
        if name in self._unspecified or (actual is None and expected is None):
            return Output(name, "unspecified", "", _statistics(actual), _statistics(expected)), None
        if actual is None or expected is None:
            message = f"only the {'CPU' if actual is None else 'device'} gives it"
            sides = _statistics(actual), _statistics(expected)
            return Output(name, "failed", message, *sides, rule=USUAL_RULE), expected
        if not self._reference.same:
            return self._against_wider(name, actual, expected)
        output = self._against(name, actual, expected)
        # Back ends differ in the type of what they save for the backward pass: float32, or that of the input.
        is_saved = name[len("output.") :].isdigit() and name != "output.0" and actual.dtype == torch.float32
        if output.verdict == "failed" and (actual.dtype == expected.dtype or (is_saved and expected.itemsize == 2)):
            wide = self._ordered(self._reference.wider).get(name)
            if wide is not None and (second := self._against_wider(name, actual, wide))[0].verdict == "passed":
                return second
        if output.verdict == "failed" and output.comparison and re.fullmatch(r"output(\.\d+)?", name):
            output = self._in_short_format(output, actual, expected)
        return output, expected

    def _in_short_format(self, output: Output, actual: Tensor, expected: Tensor) -> Output:
        """Judges a failed output again, if the call was allowed to round its factors."""
        if not (self._rounding and (expected.is_floating_point() or expected.is_complex())):
            return output
        rule = self._rounding.short.name
        if fault := self._rounding.fault(output.name, actual, expected):
            return replace(output, message=f"{fault}; as {dtype_name(expected.dtype)}, {output.message}", rule=rule)
        return replace(output, verdict="passed", message=f"the rounding of {rule} explains its errors", rule=rule)

    def _against_wider(self, name: str, actual: Tensor, wide: Tensor) -> tuple[Output, Tensor]:
        is_alike = all(x.is_floating_point() for x in (actual, wide)) or all(x.is_complex() for x in (actual, wide))
        expected = wide.to(actual.dtype) if is_alike else wide
        output = self._against(name, actual, expected)
        message = "; ".join(filter(None, [output.message, "the CPU used a wider type"]))
        rule = "wider type" if output.rule == USUAL_RULE else output.rule
        return replace(output, message=message, rule=rule), expected

    def _against(self, name: str, actual: Tensor, expected: Tensor) -> Output:
        sides = statistics(actual), statistics(expected)
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            got, wanted = (f"{side.dtype} {list(side.shape)}" for side in sides)
            return Output(name, "failed", f"it is {got}, but the CPU gives {wanted}", *sides, rule=USUAL_RULE)
        is_byte_float = expected.is_floating_point() and expected.itemsize == 1
        tolerance, rule = (Tolerance(0, 0, 0), "exact") if is_byte_float else (self._tolerance, USUAL_RULE)
        comparison = compare(_comparable(actual), _comparable(expected), tolerance, name)
        verdict: CallStatus = "passed"
        if comparison.passed:
            if message := self._small_values_error(name, expected, comparison):
                verdict, rule = "failed", "small values"
            if comparison.expected_nans == comparison.size > 0:
                message = "every value is NaN on both sides"
        elif is_tie(self._reference.op, self._arguments, name, actual, expected):
            message, rule = "its indices are other ones of equal values", "ties"
        else:
            verdict, message = "failed", _explanation(comparison)
        return Output(name, verdict, message, *sides, replace(comparison, histogram=None, heat_map=None), rule)

    def _small_values_error(self, name: str, expected: Tensor, comparison: Comparison) -> str:
        """Describes an error that is large beside the largest value, since below 1 the usual limit is absolute.

        Without this, zeros would pass for most gradients. Rounding noise, as in a sum that cancels, is allowed for.
        """
        if not (comparison.max_error and comparison.error_limit):
            return ""
        values, limits = as_reals(expected), torch.finfo(expected.dtype)
        peak = _largest(values)
        underflow = 4 * limits.tiny * limits.eps if expected.dtype == torch.float16 else limits.tiny
        if comparison.max_error <= (allowed := comparison.error_limit * peak + underflow):
            return ""
        others = (self._ordered(run).get(name) for run in (self._reference.wider, *self._reference.nudged))
        arrays = (as_reals(x) for x in others if x is not None and x.shape == expected.shape)
        noise = max((_largest(np.subtract(x, values, dtype=np.float64)) for x in arrays), default=0)
        if comparison.max_error <= allowed + _NOISE_MARGIN * noise:
            return ""
        return f"it is off by {comparison.max_error:.3g}, where no value is larger than {peak:.3g}"

    def _ordered(self, outputs: Outputs) -> Outputs:
        return in_order(self._reference.op, self._arguments, outputs)


def _largest(values: Array) -> float:
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=0))


def _statistics(tensor: Tensor | None) -> Any:
    return None if tensor is None else statistics(tensor)


def _comparable(tensor: Tensor) -> Array:
    if tensor.dtype != torch.bfloat16:
        return as_reals(tensor)
    import ml_dtypes  # the limits go by the array's type

    return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))


def _explanation(comparison: Comparison) -> str:
    parts = []
    if comparison.non_finite:
        parts.append(f"{comparison.non_finite} NaN or infinite where the CPU's values are finite")
    if comparison.worst:
        worst = comparison.worst[0]
        parts.append(
            f"{comparison.incorrect} of {comparison.size} values are incorrect, "
            f"the worst {worst.actual:.7g} for {worst.expected:.7g} at {list(worst.index)}"
        )
    return "; ".join([*parts, *comparison.faults, *(pattern.description for pattern in comparison.patterns)])
