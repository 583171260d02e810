"""Scales the default `atol` to an output, and describes the rule that decided a verdict."""

from dataclasses import replace

import numpy as np

from crosskern.compare.blocks import Array, boxes
from crosskern.compare.records import Comparison
from crosskern.compare.tolerance import Tolerance
from crosskern.options.tolerance import PARAMETERS

NEAR_MISS = 10  # times the tolerance
_OF_SCALE = 1e-3  # of the largest expected magnitude
# A runtime that computes a sigmoid or a cosine distance as a difference from 1 gives multiples of this, however small.
_LAST_BIT = 2.0**-25
_LAST_BITS = 8


def scaled(tolerance: Tolerance, expected: Array) -> Tolerance:
    """Returns the tolerance with its default `atol` scaled to this array."""
    if not tolerance.scales_atol or (atol := scaled_atol(tolerance.atol, expected)) == tolerance.atol:
        return tolerance
    return replace(tolerance, atol=atol, scales_atol=False)


def scaled_atol(atol: float, expected: Array) -> float:
    """Caps `atol` at a thousandth of the largest finite magnitude. An array of zeros leaves it unchanged."""
    if expected.size and atol <= _OF_SCALE * abs(float(expected.flat[0])) < np.inf:  # the usual case, quickly
        return atol
    largest, is_coarse = 0.0, True
    for box in boxes(expected.shape):
        magnitudes = np.abs(expected[box], dtype=np.float64)
        if not (most := float(magnitudes.max())) < np.inf:
            most = float((magnitudes := magnitudes[np.isfinite(magnitudes)]).max(initial=0))
        if (largest := max(largest, most)) * _OF_SCALE >= atol:
            return atol
        is_coarse = is_coarse and not (magnitudes % _LAST_BIT).any()
    floor = _LAST_BITS * _LAST_BIT if is_coarse else 0
    return min(atol, max(float(f"{largest * _OF_SCALE:.2g}"), floor)) if largest else atol


def deciding_rule(comparison: Comparison, gross: int = 0, has_pattern: bool = False) -> str:
    """Names the rule that decided the verdict. `gross` counts the incorrect values that are not near misses."""
    tolerance = comparison.tolerance
    if comparison.problem:
        return "shapes and types must agree"
    if comparison.non_finite:
        return "a finite value must stay finite"
    if "max_incorrect_percent" not in PARAMETERS[tolerance.kind]:
        return f"the method {tolerance.method}"
    allowed = f"the {tolerance.origin} tolerance" if tolerance.kind == "close" else f"the method {tolerance.kind}"
    if not tolerance.admits(comparison.incorrect, comparison.size):
        return f"too many values are outside {allowed}"
    if tolerance.has_default_share and gross:
        return "the default share excuses only near misses"
    if tolerance.has_default_share and comparison.incorrect and has_pattern:
        return "the default share excuses no pattern"
    if comparison.faults:
        return "the cap on the largest error" if tolerance.max_error is not None else allowed
    if not comparison.incorrect:
        return f"every value is within {allowed}"
    if tolerance.has_default_share:
        return f"the default share excuses scattered near misses of {allowed}"
    return f"the share excuses the values outside {allowed}"
