"""Finds the weak cases of a suite, without building or running anything."""

from crosskern.compare.overrides import Overrides
from crosskern.suites.model import select_model, tensors_of
from crosskern.suites.rules import Rules
from crosskern.suites.suite import Suite


def audit_suite(suite: Suite) -> dict[str, tuple[str, ...]]:
    """Returns the warnings of each weak case by its name, at the suite's own tolerances."""
    return Rules(suite, tensors_of(select_model(suite)), "", Overrides()).weak_cases
