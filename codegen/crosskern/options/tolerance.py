"""The methods of comparison, and their parameters."""

from dataclasses import dataclass
from typing import Literal

from crosskern.options.declaration import declared, option

PLUGIN = "plugin"  # or plugin:FUNCTION
# The parameters that each method reads, beside `max_error`.
PARAMETERS = {
    "close": ("rtol", "atol", "max_steps", "max_incorrect_percent"),
    "exact": (),
    "ulp": ("max_ulps", "max_incorrect_percent"),
    "cosine": ("min_cosine", "max_norm_error"),
    "single-benchmark": ("precision",),
    "top-k": ("top_k", "max_incorrect_percent"),
    PLUGIN: ("arguments",),
}
_METHODS = f"{', '.join(name for name in PARAMETERS if name != PLUGIN)} or {PLUGIN}:FUNCTION"


def _is_method(name: str) -> bool:
    kind, _, function = name.partition(":")
    return name in PARAMETERS or (kind == PLUGIN and function.isidentifier())


@dataclass(frozen=True)
class ToleranceOptions:
    rtol: float = option(1e-4, "Relative tolerance.")
    atol: float = option(1e-4, "Absolute tolerance.")
    max_incorrect_percent: float = option(
        0.1,
        "The share of incorrect values must be below this.",
        flags=("--max-incorrect",),
        metavar="PERCENT",
        most=100,
    )
    method: str = option("close", f"{_METHODS}.", metavar="NAME", accepts=_is_method, advice=f"choose {_METHODS}")
    max_steps: int | None = option(None, "For quantised outputs: how many steps a value may be off.")
    max_error: float | None = option(None, "A cap on the largest absolute error, under any method.")
    max_ulps: int = option(4, "For ulp: units in the last place.")
    min_cosine: float = option(0.99, "For cosine: the least similarity.", least=-1, most=1)
    max_norm_error: float = option(0.05, "For cosine: how far the ratio of the norms may be from 1.")
    precision: Literal["normal", "high"] = option("normal", "For single-benchmark.")
    top_k: int = option(1, "For top-k: how many ranks must agree.", least=1)


TOLERANCE = declared(ToleranceOptions, "Comparison", overrides_suite=True)
