"""Defines the interface of a runtime. docs/targets.md describes it for those who add one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import ArrayLike, NDArray

from crosskern.arrays import TensorInfo
from crosskern.errors import InputError


@dataclass(frozen=True, kw_only=True)
class RuntimeRequest:
    """The model for a runtime to load. Tensors are named as in the model, and may be intermediate ones."""

    model: Path
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[str, ...]
    options: Mapping[str, str]  # the runtime's defaults, with the user's over them


def chosen_option(request: RuntimeRequest, option: str, values: Mapping[str, Any]) -> Any:
    """Looks an option's text up in `values`, and refuses any other text."""
    if (text := request.options[option]) not in values:
        raise InputError(f"its option {option} cannot be {text!r}; choose from {', '.join(values)}")
    return values[text]


def counted_option(request: RuntimeRequest, option: str) -> int:
    """Parses an option that is a positive whole number."""
    if not (text := request.options[option]).isdecimal() or not int(text):
        raise InputError(f"its option {option} cannot be {text!r}; give a whole number, from 1 up")
    return int(text)


class Runtime(ABC):
    """Loads the request's model when it is made. A model that keeps state is loaded again for each case."""

    formats: ClassVar[Sequence[str]] = ()  # the suffixes that it takes; by default all that crosskern reads
    options: ClassVar[Mapping[str, str] | None] = {}  # each with its default; None takes any
    title = ""  # its name and version, for reports
    is_emulated = False  # it stands in for hardware
    takes_open_axes: ClassVar[bool] = False  # an extent that changes from run to run is then None in its request

    def __init__(self, request: RuntimeRequest) -> None:
        self.request = request

    @abstractmethod
    def run(self, *arrays: NDArray[Any]) -> Sequence[ArrayLike]:
        """Runs the model, and returns one array for each of the request's outputs."""
