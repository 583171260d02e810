"""Defines `Runner`, the interface of every way to run a network."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TypeVar

from numpy.typing import ArrayLike

from crosskern.arrays import TensorInfo
from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Port

Self = TypeVar("Self", bound="Runner")


class Runner(ABC):
    """A network that is ready to run. As a context manager it closes itself. Threads that share one take turns."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    has_state = False  # as far as it is known without the model

    @abstractmethod
    def run(self, *arrays: ArrayLike) -> list[Array]:
        """Runs the network on one array for each input, and returns the outputs as new arrays."""

    @abstractmethod
    def reset(self) -> None:
        """Resets a stateful model to its initial state."""

    def seed(self, seed: int) -> None:
        """Starts the model's random numbers again from this seed, until the next reset."""
        raise InputError("only generated code that runs in this process takes a seed")

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def tensor_infos(ports: Iterable[Port]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(port.name, port.node.dtype, port.node.shape) for port in ports)
