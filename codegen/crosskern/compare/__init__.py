"""Whether an array is right, by how much it is not, and where. It knows arrays and nothing else."""

from crosskern.compare.check import Check, compare, illustrated, passing_constant
from crosskern.compare.impostors import sketch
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
    "sketch",
]
