"""The methods of comparison, and their parameters."""

from dataclasses import dataclass, field
from typing import Any, Literal

PLUGIN = "plugin"  # or plugin:FUNCTION
ROUNDING = 1 / 64  # of a quantisation step: a dequantised value is not exactly a multiple of it
# What each method reads, beside `max_error`.
PARAMETERS = {
    "close": ("rtol", "atol", "max_steps", "max_incorrect_percent"),
    "exact": (),
    "ulp": ("max_ulps", "max_incorrect_percent"),
    "cosine": ("min_cosine", "max_norm_error"),
    "single-benchmark": ("precision",),
    "top-k": ("top_k", "max_incorrect_percent"),
    PLUGIN: ("arguments",),
}


@dataclass(frozen=True)
class Tolerance:
    rtol: float = 1e-4
    atol: float = 1e-4
    max_incorrect_percent: float = 0.1
    method: str = "close"
    max_steps: int | None = None  # in quantisation steps; `rtol` and `atol` then follow from it
    max_error: float | None = None  # a cap on the largest absolute error, under any method
    max_ulps: int = 4
    min_cosine: float = 0.99
    max_norm_error: float = 0.05  # of the ratio of the norms from 1
    precision: Literal["normal", "high"] = "normal"
    top_k: int = 1
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)  # keywords for a user's function
    # These tell the defaults from what a user gave. Reports do not keep them.
    origin: Literal["given", "default", "recorded"] = field(default="given", compare=False)  # of `rtol` and `atol`
    scales_atol: bool = field(default=False, compare=False)  # it is lowered for an array of small values
    has_default_share: bool = field(default=False, compare=False)  # which excuses only scattered near misses
    step: float = field(default=0.0, compare=False)  # of a quantised output

    @property
    def kind(self) -> str:
        """Its key in `PARAMETERS`."""
        return self.method.partition(":")[0]

    @property
    def function(self) -> str:
        """The name of the user's function, if the method is one."""
        return (self.method.partition(":")[2] or "compare") if self.kind == PLUGIN else ""

    @property
    def in_force(self) -> dict[str, Any]:
        """Without what the method ignores."""
        return {name: getattr(self, name) for name in ("method", *PARAMETERS[self.kind], "max_error")}

    def admits(self, incorrect: int, size: int) -> bool:
        """Whether so many incorrect values leave a pass possible."""
        if not incorrect or self.kind in ("cosine", PLUGIN):  # these count them only to tell of them
            return True
        has_share = "max_incorrect_percent" in PARAMETERS[self.kind]
        return has_share and 100 * incorrect / size < self.max_incorrect_percent
