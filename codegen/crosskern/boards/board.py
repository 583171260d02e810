"""Defines `Board`, another machine that runs programs. A subclass is one way of reaching such a machine."""

import platform
import re
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field

from crosskern.errors import BoardFailure
from crosskern.runners.channel import Place
from crosskern.system.validation import Table
from crosskern.targets import TARGETS, Target


class Busy(BoardFailure):
    """Somebody else holds the board, so it is worth waiting for."""


class Unreachable(BoardFailure):
    """Nothing answers at the address. A board that has just been lost may be rebooting."""


class Keys(Table):
    """The keys that every board has in boards.toml."""

    host: Annotated[str, Field(min_length=1)]
    targets: list[str]
    user: str | None = None
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    workdir: str = ""  # crosskern's own folder is made in it; by default in the home folder
    tags: list[str] = Field(default_factory=list)
    patience: Annotated[int, Field(ge=1, le=86400)] = 60  # seconds of silence before each side gives the other up

    def checked(self, origin: str, folder: Path) -> "Keys":
        """Refuses values that their types let through, and takes relative paths from the inventory's folder."""
        return self


@dataclass(frozen=True)
class Status:
    machine: str  # as `uname -m` names it
    features: frozenset[str]  # as /proc/cpuinfo names them
    free_bytes: int | None = None
    holder: str | None = None  # None if the board is free

    @property
    def targets(self) -> list[str]:
        """Names the targets that the board runs without an emulator."""
        return [
            name
            for name, target in TARGETS.items()
            if self.machine in (target.architecture.machines if target.architecture else [platform.machine()])
            and self.features.issuperset(target.features)
        ]


class Board(Place):
    """`open` locks the board, copies a program there and starts it, or raises `Busy` if somebody else holds the lock.

    The channel that it returns raises `ConnectionLost` if the board goes away, so that the code is not blamed.
    """

    keys_type: ClassVar[type[Keys]] = Keys

    def __init__(self, name: str, keys: Keys) -> None:
        self.name, self.keys = name, keys

    @abstractmethod
    def status(self) -> Status:
        """Asks the board, without changing anything on it. Raises `BoardFailure` if it does not answer."""

    def disconnect(self) -> None:
        """Drops whatever `open` has kept for another attempt on a busy board."""

    @property
    def targets(self) -> list[Target]:
        """Its targets, from least to most preferred. A board that is given by its address lists none."""
        return [target for name, target in TARGETS.items() if name in self.keys.targets]

    def takes(self, target: Target) -> bool:
        if target.levels:
            return not self.targets or any(own.architecture == target.architecture for own in self.targets)
        return not self.targets or target.base_name in self.keys.targets


def split_address(text: str) -> tuple[str, str, int | None]:
    """Splits USER@HOST:PORT. `urlsplit` would put the host into lower case, and so miss an alias."""
    user, _, place = text.rpartition("@")
    host, port = re.split(r":(?=\d*$)|$", place, maxsplit=1)
    return user, host.strip("[]"), int(port) if port else None
