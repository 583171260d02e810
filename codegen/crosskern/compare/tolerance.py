"""The tolerance that one output is held to."""

from dataclasses import dataclass, field
from typing import Any, Literal

from crosskern.options.tolerance import PARAMETERS, PLUGIN, ToleranceOptions

ROUNDING = 1 / 64  # of a quantisation step: a dequantised value is not exactly a multiple of it


@dataclass(frozen=True)
class Tolerance(ToleranceOptions):
    """The resolved tolerance of one output. If `max_steps` is set, `rtol` and `atol` are derived from it."""

    arguments: dict[str, Any] = field(default_factory=dict, hash=False)  # keywords for a user's function
    # These tell the defaults from what a user gave. Reports do not keep them.
    origin: Literal["given", "default", "recorded"] = field(default="given", compare=False)  # of `rtol` and `atol`
    scales_atol: bool = field(default=False, compare=False)  # it is lowered for an array of small values
    has_default_share: bool = field(default=False, compare=False)  # which excuses only scattered near misses
    step: float = field(default=0.0, compare=False)  # of a quantised output

    @property
    def kind(self) -> str:
        """The method without a function's name, which is its key in `PARAMETERS`."""
        return self.method.partition(":")[0]

    @property
    def function(self) -> str:
        """The name of the user's function, if the method is one."""
        return (self.method.partition(":")[2] or "compare") if self.kind == PLUGIN else ""

    @property
    def in_force(self) -> dict[str, Any]:
        """The settings that the method reads."""
        return {name: getattr(self, name) for name in ("method", *PARAMETERS[self.kind], "max_error")}

    def admits(self, incorrect: int, size: int) -> bool:
        """Whether so many incorrect values leave a pass possible."""
        if not incorrect or self.kind in ("cosine", PLUGIN):  # these count them only to tell of them
            return True
        has_share = "max_incorrect_percent" in PARAMETERS[self.kind]
        return has_share and 100 * incorrect / size < self.max_incorrect_percent
