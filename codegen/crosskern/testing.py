"""For hand-written tests. It works with any test runner."""

import warnings
from collections.abc import Callable
from os import PathLike

from crosskern.compare.overrides import overrides_among
from crosskern.compare.plugin import read_plugin
from crosskern.compare.standalone import compare_nested
from crosskern.errors import InputError
from crosskern.reports.text import describe_comparison

__all__ = ["ComparisonWarning", "assert_matches"]


class ComparisonWarning(UserWarning):
    """A pass that should not be trusted: the case is weak, or its errors have a pattern."""


def assert_matches(
    actual: object,
    expected: object,
    *,
    method: str | Callable[..., object] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_incorrect_percent: float | None = None,
    max_steps: int | None = None,
    max_ulps: int | None = None,
    min_cosine: float | None = None,
    max_norm_error: float | None = None,
    precision: str | None = None,
    top_k: int | None = None,
    max_error: float | None = None,
    plugin: str | PathLike[str] | None = None,
    strict: bool = False,
) -> None:
    """Raise AssertionError unless the arrays match as they must for `crosskern verify`.

    Each side is an array, the path of one or of a .npz file, or lists and dicts of those, such as what a network's
    `run` returns. `method` may be a function of the two arrays. With `strict`, a ComparisonWarning is a failure.
    """
    __tracebackhide__ = True
    if callable(method) and plugin is not None:
        raise InputError("`method` is a function already; leave `plugin` out")
    flags = overrides_among(locals() | {"method": "plugin" if callable(method) else method})
    verdict = compare_nested(actual, expected, flags, method if callable(method) else read_plugin(plugin))
    wrong = [f"output {c.name}: {describe_comparison(c)}" for c in verdict.comparisons if not c.passed]
    if verdict.problem or wrong:
        raise AssertionError(verdict.problem or "\n".join(wrong))
    if strict and verdict.warnings:
        raise AssertionError("\n".join(verdict.warnings))
    for warning in verdict.warnings:
        warnings.warn(warning, ComparisonWarning, stacklevel=2)
