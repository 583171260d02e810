"""The weak cases of a suite, found without building or running anything."""

from crosskern.compare.overrides import Overrides
from crosskern.suites.model import select_model, tensors_of
from crosskern.suites.rules import Rules
from crosskern.suites.suite import Suite


def audit_suite(suite: Suite) -> dict[str, tuple[str, ...]]:
    """The warnings by the name of each weak case, at the suite's own tolerances. The model gives only names."""
    return Rules(suite, tensors_of(select_model(suite)), "", Overrides()).weak_cases
