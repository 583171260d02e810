"""For hand-written tests. It works with any test runner."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from crosskern.arrays import read_array
from crosskern.errors import InputError
from crosskern.reports.text import describe_comparison
from crosskern.verification.compare import compare
from crosskern.verification.settings import overrides, tolerances

__all__ = ["assert_matches"]

_Tensor: TypeAlias = NDArray[Any] | np.generic | str | PathLike[str]


def assert_matches(
    actual: _Tensor | Sequence[_Tensor],
    expected: _Tensor | Sequence[_Tensor],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_incorrect_percent: float | None = None,
    max_steps: int | None = None,
    method: str | None = None,
) -> None:
    """Raise AssertionError unless the arrays match by the rule of `crosskern verify`.

    Each side is an array, the path of one, or a list of those, such as what a network's `run` returns.
    """
    __tracebackhide__ = True
    got, wanted = _arrays(actual, "actual"), _arrays(expected, "expected")
    if not wanted:
        raise InputError("`expected` holds no arrays, so nothing would be checked")
    if len(got) != len(wanted):
        raise AssertionError(f"there are {len(got)} output(s), but {len(wanted)} expected")
    flags = overrides(
        rtol=rtol, atol=atol, max_incorrect_percent=max_incorrect_percent, max_steps=max_steps, method=method
    )
    rules = tolerances([array.dtype for array in wanted], [], [None] * len(wanted), flags)
    comparisons = enumerate(map(compare, got, wanted, rules))
    if wrong := [f"output {n}: {describe_comparison(c)}" for n, c in comparisons if not c.passed]:
        raise AssertionError("\n".join(wrong))


def _arrays(given: object, side: str) -> list[NDArray[Any]]:
    return [_array(one, side) for one in (given if isinstance(given, list | tuple) else [given])]


def _array(given: object, side: str) -> NDArray[Any]:
    if isinstance(given, str | PathLike):
        return read_array(Path(given))
    if not hasattr(given, "__array__"):  # a list of numbers has no type, and would be taken for a list of outputs
        raise InputError(f"`{side}` holds a {type(given).__name__}; give a typed array, as np.float32([1, 2]) makes")
    if (array := np.asarray(given)).dtype.kind not in "biuf":
        raise InputError(f"`{side}` holds {array.dtype}, not real numbers")
    return np.asarray(array, array.dtype.newbyteorder("="))
