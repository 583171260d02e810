"""Compares actual with expected arrays: the verdict, the size of the errors, and where they lie."""

from crosskern.compare.check import Check, compare, illustrated, passing_constant
from crosskern.compare.records import Comparison, HeatMap, Histogram, Mismatch, Pattern
from crosskern.compare.tolerance import Tolerance
from crosskern.compare.verdict import Verdict

__all__ = [
    "Check",
    "Comparison",
    "HeatMap",
    "Histogram",
    "Mismatch",
    "Pattern",
    "Tolerance",
    "Verdict",
    "compare",
    "illustrated",
    "passing_constant",
]
