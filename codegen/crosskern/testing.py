"""For hand-written tests. It works with any test runner."""

import warnings
from collections.abc import Callable
from typing import Any

from crosskern.compare.overrides import overrides
from crosskern.compare.standalone import compare_nested
from crosskern.errors import InputError
from crosskern.options import JUDGING, TOLERANCE, Judging, given, keywords, only
from crosskern.plugins import read_plugin
from crosskern.reports.text import describe_comparison

__all__ = ["ComparisonWarning", "assert_matches"]


class ComparisonWarning(UserWarning):
    """A pass that should not be trusted: the case is weak, or its errors have a pattern."""


@keywords(*TOLERANCE, *only(JUDGING, "plugin", "strict"), overrides=True)
def assert_matches(
    actual: object, expected: object, *, method: str | Callable[..., object] | None = None, **values: Any
) -> None:
    """Raise AssertionError unless the arrays match as they must for `crosskern verify`.

    Each side is an array, the path of one or of a .npz file, or lists and dicts of those, such as what a network's
    `run` returns. `method` may be a function of the two arrays. With `strict`, a ComparisonWarning is a failure.
    """
    __tracebackhide__ = True
    judging = Judging(**given(JUDGING, values))
    if callable(method) and judging.plugin is not None:
        raise InputError("`method` is a function already; leave `plugin` out")
    flags = overrides(method="plugin" if callable(method) else method, **values)
    verdict = compare_nested(actual, expected, flags, method if callable(method) else read_plugin(judging.plugin))
    wrong = [f"output {c.name}: {describe_comparison(c)}" for c in verdict.comparisons if not c.passed]
    if verdict.problem or wrong:
        raise AssertionError(verdict.problem or "\n".join(wrong))
    if judging.strict and verdict.warnings:
        raise AssertionError("\n".join(verdict.warnings))
    for warning in verdict.warnings:
        warnings.warn(warning, ComparisonWarning, stacklevel=3)
