"""Checks of a PyTorch device: each operator against the CPU, and where the time goes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from crosskern.errors import EnvironmentFailure

if TYPE_CHECKING:
    from crosskern.pytorch.dispatch.session import compare_dispatch
    from crosskern.pytorch.profiling.analysis import analyse
    from crosskern.pytorch.profiling.schedules import schedule
    from crosskern.pytorch.profiling.session import profile

__all__ = ["analyse", "compare_dispatch", "profile", "schedule"]

# Imported on first use, since PyTorch is an extra.
_MODULES = {
    "analyse": "profiling.analysis",
    "compare_dispatch": "dispatch.session",
    "profile": "profiling.session",
    "schedule": "profiling.schedules",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise EnvironmentFailure(f"{name} needs the package torch; run: pip install 'crosskern[torch]'") from None
