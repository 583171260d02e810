"""The user's choices of how code is generated."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Options:
    hard_quantize: bool = True  # layers with binary weights and quantised activations run in integers
    threshold_skipping: bool = True  # what lies between such a layer and the next quantiser becomes thresholds
    fuse_qdq: bool = True  # layers whose data and weights are both dequantised run in integers
    winograd: bool = True  # small dense windows take fewer multiplications, and larger weights
    optimize: Literal["speed", "size"] = "speed"
    threads: int = 1


DEFAULTS = Options()
