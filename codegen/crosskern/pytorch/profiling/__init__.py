"""One interface over torch_npu's profiler and PyTorch's own. docs/profile.md describes it."""

from crosskern.pytorch.profiling.analysis import analyse
from crosskern.pytorch.profiling.schedules import schedule
from crosskern.pytorch.profiling.session import profile

__all__ = ["analyse", "profile", "schedule"]
