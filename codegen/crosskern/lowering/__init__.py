"""Graph to plan, for one target: kernels, tiles, packed weights and the place of every tensor in memory."""

from crosskern.lowering.plan import Plan
from crosskern.lowering.schedule import lower

__all__ = ["Plan", "lower"]
