"""What the other runtimes have in common. Each is set up to be at its fastest on one thread."""

import importlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from crosskern.arrays import TensorInfo
from crosskern.errors import EnvironmentFailure, InputError
from crosskern.runners.base import Runner


class Peer(Runner):
    module: ClassVar[str]
    extra: ClassVar[str]  # the one of crosskern's that installs it
    title: str

    def __init__(self, path: Path, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        try:
            runtime = importlib.import_module(self.module)
        except ImportError:
            raise EnvironmentFailure(f"{self.module} is missing; install crosskern's `{self.extra}` extra") from None
        try:
            self._load(runtime, path)
        except Exception as error:  # they have no base classes of their own
            raise InputError(f"{self.module} cannot load {path}: {error}") from None

    @abstractmethod
    def _load(self, runtime: Any, path: Path) -> None:
        """Also sets the title."""

    def reset(self) -> None:
        """Most formats keep no state."""

    def close(self) -> None:
        """Its memory goes with the object."""
