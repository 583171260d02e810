"""The user's choices of how code is generated."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from crosskern.errors import InputError

MAX_THREADS = 64


@dataclass(frozen=True)
class Options:
    hard_quantize: bool = True  # layers with binary weights and quantised activations run in integers
    threshold_skipping: bool = True  # what lies between such a layer and the next quantiser becomes thresholds
    fuse_qdq: bool = True  # layers whose data and weights are both dequantised run in integers
    winograd: bool = True  # small dense windows take fewer multiplications, and larger weights
    optimize: str = "speed"  # or size
    threads: int = 1

    def __post_init__(self) -> None:
        if self.optimize not in ("speed", "size"):
            raise InputError(f"optimize cannot be {self.optimize!r}; choose speed or size")
        if type(self.threads) is not int or not 1 <= self.threads <= MAX_THREADS:
            raise InputError(f"threads cannot be {self.threads!r}; give a whole number from 1 to {MAX_THREADS}")


DEFAULTS = Options()


class Switches(NamedTuple):
    """Those of the options that the user has given."""

    hard_quantize: bool | None = None
    threshold_skipping: bool | None = None
    fuse_qdq: bool | None = None
    winograd: bool | None = None
    optimize: str | None = None
    threads: int | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def over(self, options: Options = DEFAULTS) -> Options:
        return replace(options, **self.given)


NO_SWITCHES = Switches()


def switches_among(arguments: Mapping[str, Any]) -> Switches:
    """From a function's `locals()`. A bad value is refused here."""
    switches = Switches(*map(arguments.get, Switches._fields))
    switches.over()
    return switches
