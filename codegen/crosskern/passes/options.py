"""The user's choices among the rewrites."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    hard_quantize: bool = True  # layers with binary weights and quantised activations run in integers
    threshold_skipping: bool = True  # what lies between such a layer and the next quantiser becomes thresholds
    fuse_qdq: bool = True  # layers whose data and weights are both dequantised run in integers


DEFAULTS = Options()
