"""Finds the cases that wrong outputs would pass: all zeros, a constant, or another case's expected values."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from crosskern.compare import Check, passing_constant, sketch
from crosskern.compare.blocks import Array, boxes

Expectations: TypeAlias = Sequence[tuple[Check, Array]]  # for each output
Reader: TypeAlias = Callable[[], tuple[Sequence[Array], Expectations]]  # of a case's inputs, and its expectations

_KEPT = 4096  # bytes: larger outputs are read again when they are needed
_WINDOW = 64  # neighbours on each side whose sketches are looked at
_TRIED = 2  # the nearest of those, which are compared in full
_TIGHTEN = "tighten the tolerance, check an earlier tensor such as the logits too, or choose another input"
_REPLACE = "no tolerance mends that, so choose another input, or check an earlier tensor too"


@dataclass(frozen=True)
class _Case:
    name: str
    inputs: bytes  # a digest
    sketch: Array
    expectations: Callable[[], Expectations]
    idle: Mapping[str, bool]  # the outputs that a constant passes, and whether their values do vary


def find_weak(readers: Mapping[str, Reader]) -> dict[str, tuple[str, ...]]:
    """The warnings of each weak case. One that cannot be read or judged is left to whoever runs it.

    An impostor has to pass in every output, as it would in a run. So that a strong output cannot hide a weak one,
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
        if warning := _of_constants(outputs, constants):
            warnings[name].append(warning)
        idle = {c.name: _varies(e) for (c, e), value in zip(outputs, constants, strict=True) if value is not None}
        values = np.concatenate([np.zeros(1), *(sketch(check.tolerance, e) for check, e in outputs)])
        case = _Case(name, _digest(inputs), values, _recall(read, outputs), idle)
        alike[tuple((e.shape, e.dtype.newbyteorder("=")) for _, e in outputs)].append(case)
    cases = [case for group in alike.values() for case in group]
    for output in cases[0].idle if cases else ():
        if all(output in case.idle for case in cases):
            text = f"weak: in every case a constant would pass for the output {output!r}; tighten its tolerance"
            varies = len({_first(case, output) for case in cases}) > 1
            for case in cases:
                if (varies or case.idle[output]) and len(case.idle) < len(case.expectations()):
                    warnings[case.name].append(text)
    for group in alike.values():
        for name, warning in _of_other_cases(group):
            warnings[name].append(warning)
    return {name: tuple(warnings[name]) for name in readers if name in warnings}


def weakness(outputs: Expectations) -> tuple[str, ...]:
    """Of a case that stands alone."""
    return find_weak({"": lambda: ((), outputs)}).get("", ())


def _of_constants(outputs: Expectations, constants: Sequence[float | None]) -> str:
    if None in constants:
        return ""
    if not any(expected.size for _, expected in outputs):
        return "weak: there are no expected values, so nothing is checked; choose another input"
    values = ", ".join(f"{value:.4g}" for value in constants)
    impostor = f"a constant ({values})" if any(constants) else "all zeros"
    if any(_varies(e) or (e.size == 1 and e.item() != 0) for _, e in outputs):
        return f"weak: {impostor} would pass; {_TIGHTEN}"
    return f"weak: {impostor} would pass, as that is just what is expected; {_REPLACE}"


def _first(case: _Case, output: str) -> bytes:
    return next(expected.flat[:1].tobytes() for check, expected in case.expectations() if check.name == output)


def _varies(array: Array) -> bool:
    first = array[(0,) * array.ndim] if array.size else 0
    return any((~np.isnan(array[box]) if np.isnan(first) else array[box] != first).any() for box in boxes(array.shape))


def _recall(read: Reader, outputs: Expectations) -> Callable[[], Expectations]:
    if sum(expected.nbytes for _, expected in outputs) <= _KEPT:
        return lambda: outputs
    return lambda: _read_again(read)


@lru_cache(maxsize=4)
def _read_again(read: Reader) -> Expectations:
    return read()[1]


def _digest(inputs: Sequence[Array]) -> bytes:
    """Of the values, however they are stored."""
    digest = hashlib.sha256()
    for array in inputs:
        digest.update(repr(array.shape).encode())
        for box in boxes(array.shape):
            digest.update((array[box].astype(np.float64) + 0.0).tobytes())
    return digest.digest()


def _of_other_cases(group: Sequence[_Case]) -> Iterator[tuple[str, str]]:
    """Each case is tried against a fixed number of others, which keeps the work linear."""
    copies: dict[tuple[bytes, bytes], list[_Case]] = defaultdict(list)
    for case in group:
        copies[case.inputs, case.sketch.tobytes()].append(case)
    if len(copies) < 2:
        return
    families = list(copies.values())
    sketches = np.array([family[0].sketch for family in families])
    order = np.argsort(sketches @ np.random.default_rng(0).uniform(1, 2, sketches.shape[1]), kind="stable")
    families, sketches = [families[n] for n in order], sketches[order]
    inputs = np.unique([family[0].inputs.hex() for family in families], return_inverse=True)[1]
    for n, family in enumerate(families):
        start, stop = max(n - _WINDOW, 0), n + _WINDOW + 1
        distances = np.abs(sketches[start:stop] - sketches[n]).sum(axis=1)
        nearest = start + np.argsort(distances, kind="stable")
        others = [families[m][0] for m in nearest[inputs[nearest] != inputs[n]][:_TRIED]]
        for case in family:
            if warning := next(filter(None, (_of_other_case(case, other) for other in others)), ""):
                yield case.name, warning
    _read_again.cache_clear()


def _of_other_case(case: _Case, other: _Case) -> str:
    pairs = list(zip(case.expectations(), (array for _, array in other.expectations()), strict=True))
    if not all(check.passes(impostor, expected) for (check, expected), impostor in pairs):
        return ""
    are_same = all((a[box] == b[box]).all() for (_, a), b in pairs for box in boxes(a.shape))
    mend = f"they are the same, and {_REPLACE}" if are_same else _TIGHTEN
    return f"weak: the expected outputs of {other.name}, which has other inputs, would pass; {mend}"
