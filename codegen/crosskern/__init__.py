"""Turn a trained network into a fast C++ library, and prove on the target that it computes the right numbers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from crosskern.errors import CrosskernError, EnvironmentFailure, GeneratedCodeError, InputError
from crosskern.version import __version__ as __version__

if TYPE_CHECKING:
    from crosskern.api import compile, evaluate, verify
    from crosskern.evaluation.results import Accuracy, Evaluation
    from crosskern.network import Network
    from crosskern.plugins.operators import operator
    from crosskern.runtimes.base import Runtime, RuntimeRequest
    from crosskern.verification.results import Result, Results

__all__ = [
    "Accuracy",
    "CrosskernError",
    "EnvironmentFailure",
    "Evaluation",
    "GeneratedCodeError",
    "InputError",
    "Network",
    "Result",
    "Results",
    "Runtime",
    "RuntimeRequest",
    "compile",
    "evaluate",
    "operator",
    "verify",
]

# Imported on first use, which keeps `import crosskern` and `crosskern --help` quick.
_MODULES = {
    "Network": "network",
    "compile": "api",
    "operator": "plugins.operators",
    "Runtime": "runtimes.base",
    "RuntimeRequest": "runtimes.base",
    "verify": "api",
    "Result": "verification.results",
    "Results": "verification.results",
    "evaluate": "api",
    "Accuracy": "evaluation.results",
    "Evaluation": "evaluation.results",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name in ("backend", "pytorch", "testing"):
        return import_module(f"crosskern.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'crosskern' has no attribute {name!r}")
    return getattr(import_module(f"crosskern.{_MODULES[name]}"), name)
