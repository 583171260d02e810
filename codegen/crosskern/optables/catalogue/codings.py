"""The types that values are quantised to, and the rounding to each."""

import math
from dataclasses import dataclass
from typing import Any

from crosskern.optables.catalogue.entries import Declared, Function, Tensor, require
from crosskern.optables.catalogue.scales import exponent, power_of_two
from crosskern.optables.tensors import torch

_ROUNDINGS: dict[str, Function] = {
    "rint": torch.round,
    "round": lambda x: x.trunc() + (2 * x.frac()).nan_to_num().trunc(),  # a tie goes away from zero
    "floor": torch.floor,
    "ceil": torch.ceil,
    "trunc": torch.trunc,
}


@dataclass(frozen=True)
class Coding:
    dtype: Any  # that holds the values
    least: float
    most: float
    fraction_bits: int = 0
    least_exponent: int = 0  # of a normal number
    beyond: float | None = None  # what a larger magnitude becomes, where that does not saturate

    @property
    def top_exponent(self) -> int:
        return math.floor(math.log2(self.most))

    @property
    def is_float4(self) -> bool:
        return bool(self.dtype.is_floating_point) and self.beyond is None

    def encode(self, x: Tensor, mode: str = "rint", saturates: bool = False) -> Tensor:
        """Where it saturates, as it always does in a type without NaN, NaN becomes 0."""
        require(mode in _ROUNDINGS, f"with the round_mode {mode!r}")
        if not self.dtype.is_floating_point:  # the second clamp is for a limit that float32 cannot hold
            whole = _ROUNDINGS[mode](x).nan_to_num().clamp(self.least, self.most).long()
            return whole.clamp(max=self.most).to(self.dtype)
        unit = power_of_two(exponent(x).clamp(min=self.least_exponent) - self.fraction_bits)
        y = _ROUNDINGS[mode](x / unit) * unit
        if saturates or self.beyond is None:
            return y.nan_to_num().clamp(self.least, self.most).to(self.dtype)
        return torch.where(y.abs() > self.most, y * self.beyond, y).to(self.dtype)


CODINGS = {
    "int4": Coding(torch.int8, -8, 7),
    "int8": Coding(torch.int8, -128, 127),
    "uint8": Coding(torch.uint8, 0, 255),
    "int32": Coding(torch.int32, -(2**31), 2**31 - 1),
    "float4_e1m2": Coding(torch.float8_e4m3fn, -1.75, 1.75, 2, 0),
    "float4_e2m1": Coding(torch.float8_e4m3fn, -6, 6, 1, 0),
    "float8_e4m3fn": Coding(torch.float8_e4m3fn, -448, 448, 3, -6, math.nan),
    "float8_e5m2": Coding(torch.float8_e5m2, -57344, 57344, 2, -14, math.inf),
}
_CODES = {2: "int8", 3: "int32", 4: "uint8", 29: "int4", 35: "float8_e5m2", 36: "float8_e4m3fn"}
_CODES |= {40: "float4_e2m1", 41: "float4_e1m2"}


def coding_of(declared: Declared, code: int | str | None) -> Coding:
    """Of the first output, from the row's column or else from an attribute such as 2 or "torch.qint8"."""
    given = next(iter(declared.narrow_outputs), "") or declared.dtype() or code
    name = _CODES.get(given) if isinstance(given, int) else str(given).removeprefix("torch.").removeprefix("q")
    require(name in CODINGS, f"with the output type {given}")
    return CODINGS[str(name)]
