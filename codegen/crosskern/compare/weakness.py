"""Finds the cases that wrong outputs would pass: all zeros, a constant, or another case's expected values."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from crosskern.compare import Check, Tolerance, passing_constant
from crosskern.compare.blocks import Array, at, boxes, sample
from crosskern.compare.top_k import as_rows

Expectations: TypeAlias = Sequence[tuple[Check, Array]]  # for each output
Reader: TypeAlias = Callable[[], tuple[Sequence[Array], Expectations]]  # of a case's inputs, and its expectations

_KEPT = 4096  # bytes: larger outputs are read again when they are needed
_FINGERPRINT, _SAMPLE = 32, 1 << 14  # single values in a fingerprint, and values in its sums
_WINDOW = 64  # neighbours on each side whose fingerprints are looked at
_TRIED = 2  # the nearest of those, which are compared in full
_TIGHTEN = "tighten the tolerance, check an earlier tensor such as the logits too, or choose another input"
_REPLACE = "no tolerance mends that, so choose another input, or check an earlier tensor too"


@dataclass(frozen=True)
class _Case:
    name: str
    inputs: bytes  # a digest
    fingerprint: Array
    expectations: Callable[[], Expectations]
    weak_outputs: Mapping[str, bool]  # the outputs that a constant passes, and whether their values do vary


def find_weak(readers: Mapping[str, Reader]) -> dict[str, tuple[str, ...]]:
    """Returns the warnings of each weak case. A case that cannot be read is skipped; its own run reports that.

    A substitute has to pass in every output, as it would in a run. So that a strong output cannot hide a weak one,
    an output whose values vary, within a case or between them, is also reported if a constant passes for it in every
    case.
    """
    warnings: dict[str, list[str]] = defaultdict(list)
    alike: dict[object, list[_Case]] = defaultdict(list)
    for name, read in readers.items():
        try:
            inputs, outputs = read()
            constants = [passing_constant(*output) for output in outputs]
        except Exception:
            continue
        if warning := _constant_warning(outputs, constants):
            warnings[name].append(warning)
        weak = {c.name: _varies(e) for (c, e), value in zip(outputs, constants, strict=True) if value is not None}
        values = np.concatenate([np.zeros(1), *(_fingerprint(check.tolerance, e) for check, e in outputs)])
        case = _Case(name, _digest(inputs), values, _lazy_expectations(read, outputs), weak)
        alike[tuple((e.shape, e.dtype.newbyteorder("=")) for _, e in outputs)].append(case)
    cases = [case for group in alike.values() for case in group]
    for output in cases[0].weak_outputs if cases else ():
        if all(output in case.weak_outputs for case in cases):
            text = f"weak: in every case a constant would pass for the output {output!r}; tighten its tolerance"
            varies = len({_first_value(case, output) for case in cases}) > 1
            for case in cases:
                if (varies or case.weak_outputs[output]) and len(case.weak_outputs) < len(case.expectations()):
                    warnings[case.name].append(text)
    for group in alike.values():
        for name, warning in _other_case_warnings(group):
            warnings[name].append(warning)
    return {name: tuple(warnings[name]) for name in readers if name in warnings}


def weakness(outputs: Expectations) -> tuple[str, ...]:
    """Returns the warnings for a single case that is in no suite."""
    return find_weak({"": lambda: ((), outputs)}).get("", ())


def _constant_warning(outputs: Expectations, constants: Sequence[float | None]) -> str:
    if None in constants:
        return ""
    if not any(expected.size for _, expected in outputs):
        return "weak: there are no expected values, so nothing is checked; choose another input"
    values = ", ".join(f"{value:.4g}" for value in constants)
    substitute = f"a constant ({values})" if any(constants) else "all zeros"
    if any(_varies(e) or (e.size == 1 and e.item() != 0) for _, e in outputs):
        return f"weak: {substitute} would pass; {_TIGHTEN}"
    return f"weak: {substitute} would pass, as that is just what is expected; {_REPLACE}"


def _first_value(case: _Case, output: str) -> bytes:
    return next(expected.flat[:1].tobytes() for check, expected in case.expectations() if check.name == output)


def _varies(array: Array) -> bool:
    first = array[(0,) * array.ndim] if array.size else 0
    return any((~np.isnan(array[box]) if np.isnan(first) else array[box] != first).any() for box in boxes(array.shape))


def _lazy_expectations(read: Reader, outputs: Expectations) -> Callable[[], Expectations]:
    if sum(expected.nbytes for _, expected in outputs) <= _KEPT:
        return lambda: outputs
    return lambda: _read_again(read)


@lru_cache(maxsize=4)
def _read_again(read: Reader) -> Expectations:
    return read()[1]


def _fingerprint(rule: Tolerance, expected: Array) -> Array:
    """Reduces an array to a few finite numbers, which are near those of any array that would pass for it."""
    if not expected.size:
        return np.zeros(0)
    if rule.kind == "top-k":
        rows = as_rows(expected)
        first = rows[next(boxes(rows.shape))].astype(np.float64)
        leaders = np.argsort(-first.reshape(-1, first.shape[-1])[:_FINGERPRINT], kind="stable")[:, : rule.top_k]
        return np.asarray(np.sin(leaders.ravel()[:_FINGERPRINT] * 1e3))  # so that two orders of them lie far apart
    values = at(expected, sample(expected.size, _FINGERPRINT))
    if expected.size > _FINGERPRINT:  # a sample would miss the one peak of a softmax, so sums of runs join it
        many = np.nan_to_num(at(expected, sample(expected.size, _SAMPLE)), posinf=0, neginf=0).clip(-1e30, 1e30)
        values = np.append(values, np.add.reduceat(many, np.arange(_FINGERPRINT) * len(many) // _FINGERPRINT))
    return np.asarray(np.fmin(np.fmax(values, -1e30), 1e30))


def _digest(inputs: Sequence[Array]) -> bytes:
    """Hashes the inputs' shapes and values, whatever their type and memory layout."""
    digest = hashlib.sha256()
    for array in inputs:
        digest.update(repr(array.shape).encode())
        for box in boxes(array.shape):
            digest.update((array[box].astype(np.float64) + 0.0).tobytes())
    return digest.digest()


def _other_case_warnings(group: Sequence[_Case]) -> Iterator[tuple[str, str]]:
    """Finds cases that another's expected outputs pass. Only the nearest few are tried, so the work is linear."""
    copies: dict[tuple[bytes, bytes], list[_Case]] = defaultdict(list)
    for case in group:
        copies[case.inputs, case.fingerprint.tobytes()].append(case)
    if len(copies) < 2:
        return
    families = list(copies.values())
    fingerprints = np.array([family[0].fingerprint for family in families])
    order = np.argsort(fingerprints @ np.random.default_rng(0).uniform(1, 2, fingerprints.shape[1]), kind="stable")
    families, fingerprints = [families[n] for n in order], fingerprints[order]
    inputs = np.unique([family[0].inputs.hex() for family in families], return_inverse=True)[1]
    for n, family in enumerate(families):
        start, stop = max(n - _WINDOW, 0), n + _WINDOW + 1
        distances = np.abs(fingerprints[start:stop] - fingerprints[n]).sum(axis=1)
        nearest = start + np.argsort(distances, kind="stable")
        others = [families[m][0] for m in nearest[inputs[nearest] != inputs[n]][:_TRIED]]
        for case in family:
            if warning := next(filter(None, (_other_case_warning(case, other) for other in others)), ""):
                yield case.name, warning
    _read_again.cache_clear()


def _other_case_warning(case: _Case, other: _Case) -> str:
    pairs = list(zip(case.expectations(), (array for _, array in other.expectations()), strict=True))
    if not all(check.passes(theirs, expected) for (check, expected), theirs in pairs):
        return ""
    are_same = all((a[box] == b[box]).all() for (_, a), b in pairs for box in boxes(a.shape))
    mend = f"they are the same, and {_REPLACE}" if are_same else _TIGHTEN
    return f"weak: the expected outputs of {other.name}, which has other inputs, would pass; {mend}"
