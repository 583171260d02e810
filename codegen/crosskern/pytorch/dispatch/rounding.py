"""Judges a call at the precision of a short format, by how far rounding its factors moves each value on the CPU."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch

from crosskern.compare.blocks import Array
from crosskern.pytorch.dispatch.records import ShortFormat, Tensor
from crosskern.pytorch.dispatch.reference import Reference
from crosskern.pytorch.dispatch.tensors import as_reals, random_signs

_TRIALS = 16  # with fewer, some among millions of values get too small a spread by chance
_MARGIN = 6  # spreads. A trial moves each factor by the most that rounding can, so this is about 14 standard errors
_SUMMING = 2.0**-14  # what float32 sums may lose besides: the limit of single-benchmark at high precision
_FLOAT32_BITS = 23


class Rounding:
    """Each value has an allowance of its own, so that large values do not hide a fault among small ones."""

    def __init__(self, reference: Reference, short: ShortFormat) -> None:
        self._reference, self.short = reference, short

    def fault(self, name: str, actual: Tensor, expected: Tensor) -> str:
        """Why rounding does not explain this output; empty if it does."""
        if name not in self._spreads:
            return f"the CPU could not repeat it as {self.short.name} rounds"
        got, wanted, limits = _doubles(actual), _doubles(expected), torch.finfo(expected.dtype)
        is_finite = np.isfinite(wanted)
        if not np.array_equal(got[~is_finite], wanted[~is_finite], equal_nan=True):
            return f"{self.short.name} does not explain its NaNs and infinities"
        sizes, errors = np.abs(wanted)[is_finite], np.abs(got - wanted)[is_finite]
        shift, spread = (np.nan_to_num(x[name][is_finite], posinf=0) for x in (self._shifts, self._spreads))
        scales = np.maximum(sizes, min(sizes.max(initial=0), 1))
        certain = shift + limits.eps * (sizes + limits.tiny) + _SUMMING * scales
        if count := np.count_nonzero(~(errors <= certain + _MARGIN * spread)):
            return f"{count} of {wanted.size} values are further off than {self.short.name} explains"
        if errors.size and np.mean(errors / (certain + spread)) > 1 + _MARGIN / math.sqrt(errors.size):
            return f"on average its values are further off than {self.short.name} explains"
        return ""

    @cached_property
    def _exact(self) -> dict[str, Array]:
        return self._run(torch.clone)

    @cached_property
    def _shifts(self) -> dict[str, Array]:
        """The most that rounding or truncating the factors does. It covers errors that add up, as equal ones do."""
        shifts = {name: np.zeros_like(x) for name, x in self._exact.items()}
        for bits in self.short.fraction_bits:
            for to_nearest in (True, False):
                for name, x in self._run(partial(_shortened, bits, to_nearest)).items():
                    shifts[name] = np.fmax(shifts[name], np.abs(x - self._exact[name]))
        return shifts

    @cached_property
    def _spreads(self) -> dict[str, Array]:
        """The root mean square of what random errors do. It covers a kernel that rounds other values than these."""
        generator = torch.Generator().manual_seed(0)  # the user's is left alone

        def moved(x: Tensor) -> Tensor:
            return x * (1 + self.short.error * random_signs(x.shape, generator))

        squares = {name: np.zeros_like(x) for name, x in self._exact.items()}
        for _ in range(_TRIALS):
            for name, x in self._run(moved).items():
                squares[name] += np.square(x - self._exact[name])
        return {name: np.sqrt(total / _TRIALS) for name, total in squares.items()}

    def _run(self, change: Callable[[Tensor], Tensor]) -> dict[str, Array]:
        outputs = self._reference.with_changed(self.short.factors, change)
        return {name: _doubles(x) for name, x in outputs.items() if x is not None}


def _shortened(bits: int, to_nearest: bool, x: Tensor) -> Tensor:
    if x.is_complex():
        return torch.complex(*(_shortened(bits, to_nearest, part) for part in (x.real, x.imag)))
    step, codes = 1 << (_FLOAT32_BITS - bits), x.view(torch.int32)
    if to_nearest:
        codes = codes + step // 2
    return torch.where(x.isfinite(), (codes & -step).view(torch.float32), x)


def _doubles(tensor: Tensor) -> Array:
    return np.atleast_1d(as_reals(tensor)).astype(np.float64)
