"""Accumulates the metrics that every comparison reports: largest errors, cosine, norm ratio and bias."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from crosskern.compare.blocks import BLOCK, Array, Box, index
from crosskern.compare.distances import absolute_errors, is_float
from crosskern.compare.records import Index

_SINGLE = (1e-15, 1e30)  # the sums of squares that float32 holds safely
_DOUBLE = (1e-200, 1e200)


@dataclass(frozen=True)
class Block:
    """One flattened block of both arrays. `errors` and `magnitudes` may be float32, and so be rounded."""

    actual: Array
    expected: Array
    errors: Array
    magnitudes: Array  # of the expected values, and 0 where those are not finite
    max_error: float


class Metrics:
    def __init__(self, expected: Array) -> None:
        self.largest: tuple[float, Index | None] = 0.0, None
        self.relative: tuple[float, Index | None] = 0.0, None
        self.non_finite = 0
        self.unmatched = 0  # pairs that differ, and are not both finite
        self._specials = dict.fromkeys(("actual_nans", "actual_infinities", "expected_nans", "expected_infinities"), 0)
        self._is_float = is_float(expected.dtype)
        self._may_round = self._is_float and expected.itemsize <= 4 and expected.size > BLOCK
        self._finite, self._difference = 0, 0.0
        self._products = [0.0, 0.0, 0.0]  # the sums of a * a, e * e and a * e, in units of `_unit` squared
        self._unit = 0.0

    def add(self, box: Box, actual: Array, expected: Array) -> Block:
        quick = self._add_float32(actual, expected) if self._may_round else None
        errors, magnitudes = quick or self._add_float64(actual, expected)
        worst = int(errors.argmax())
        if errors[worst] > self.largest[0] * (1 - 1e-6) or self.largest[1] is None:
            pair = slice(worst, worst + 1)
            error = absolute_errors(actual[pair], expected[pair])[0] if self._may_round else errors[worst]
            if error > self.largest[0] or self.largest[1] is None:
                self.largest = float(error), index(box, worst)
        ratios = errors / magnitudes
        if not math.isfinite(ratios[position := int(ratios.argmax())]):
            ratios = errors.astype(np.float64) / magnitudes
            ratios[(expected == 0) | (errors == 0)] = 0
            position = int(ratios.argmax())
        if ratios[position] > self.relative[0] or self.relative[1] is None:
            self.relative = float(ratios[position]), index(box, position)
        return Block(actual, expected, errors, magnitudes, float(errors[worst]))

    def _add_float32(self, actual: Array, expected: Array) -> tuple[Array, Array] | None:
        """Adds a block in float32, which halves the time. Returns None if a value is extreme or not finite."""
        a, e = actual.astype(np.float32, copy=False), expected.astype(np.float32, copy=False)
        differences = a - e
        ee, dd, de = float(e @ e), float(differences @ differences), float(differences @ e)
        if not (_SINGLE[0] < ee < _SINGLE[1] and dd < ee / 4):  # a * a then follows from these with no loss
            return None
        self._sum(len(a), float(np.einsum("i->", differences)), 1.0, ee + 2 * de + dd, ee, ee + de)
        return np.abs(differences, out=differences), np.abs(e)

    def _add_float64(self, actual: Array, expected: Array) -> tuple[Array, Array]:
        a, e = actual.astype(np.float64, copy=False), expected.astype(np.float64, copy=False)
        differences, magnitudes = a - e, np.abs(e)
        if math.isfinite(total := float(differences.sum())):
            errors = np.abs(differences, out=differences) if self._is_float else absolute_errors(actual, expected)
        else:
            errors, finite = absolute_errors(actual, expected), np.isfinite(a) & np.isfinite(e)
            for name, found in zip(self._specials, (np.isnan(a), np.isinf(a), np.isnan(e), np.isinf(e)), strict=True):
                self._specials[name] += int(np.count_nonzero(found))
            self.non_finite += int(np.count_nonzero(np.isfinite(e) & ~finite))
            self.unmatched += int(np.count_nonzero(errors[~finite]))
            magnitudes[~np.isfinite(e)] = 0
            a, e, total = a[finite], e[finite], float(differences[finite].sum())
        unit, products = 1.0, _products(a, e)
        if not _DOUBLE[0] < products[0] + products[1] < _DOUBLE[1]:
            unit = float(max(np.abs(a).max(initial=0), np.abs(e).max(initial=0)))
            products = _products(a / unit, e / unit) if unit else products
        self._sum(len(a), total, unit, *products)
        return errors, magnitudes

    def _sum(self, count: int, difference: float, unit: float, *products: float) -> None:
        self._finite += count
        self._difference += difference
        if larger := max(unit, self._unit):
            old, new = (self._unit / larger) ** 2, (unit / larger) ** 2
            self._products = [x * old + y * new for x, y in zip(self._products, products, strict=True)]
            self._unit = larger

    @property
    def cosine(self) -> float:
        """The cosine similarity. It is 1 if both sides are all zeros, and 0 if only one is."""
        aa, ee, ae = self._products
        if not (aa and ee):
            return float(aa == ee and bool(self._finite or not self.unmatched))
        return 1.0 if aa == ee == ae else max(-1.0, min(ae / math.sqrt(aa) / math.sqrt(ee), 1.0))

    @property
    def norm_ratio(self) -> float:
        aa, ee, _ = self._products
        return math.sqrt(aa / ee) if ee else math.inf if aa else 1.0

    def fields(self) -> dict[str, Any]:
        """Returns the metrics as fields of a `Comparison`."""
        return self._specials | {
            "max_error": self.largest[0],
            "max_error_index": self.largest[1],
            "max_relative_error": self.relative[0],
            "max_relative_error_index": self.relative[1],
            "non_finite": self.non_finite,
            "cosine": self.cosine,
            "norm_ratio": self.norm_ratio,
            "bias": self._difference / max(self._finite, 1),
        }


def _products(a: Array, e: Array) -> list[float]:
    """Returns a.a, e.e and a.e. Long ones avoid BLAS, whose threads would cost more than they save."""
    return [float(x @ y if len(x) <= 8192 else np.einsum("i,i", x, y)) for x, y in ((a, a), (e, e), (a, e))]
