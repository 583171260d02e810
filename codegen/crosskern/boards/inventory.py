"""Reads boards from boards.toml or from an ssh:// address."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import Field

from crosskern.errors import InputError
from crosskern.system.validation import Table, check_version, parse, read_toml
from crosskern.targets import TARGETS, Target

DEFAULT_FILE = Path("boards.toml")
FORMAT_VERSION = 1  # a file that states none is 1
# An SSH config can put both names into a shell's command, so they hold nothing that a shell or a program acts on.
_HOST = re.compile(r"[\w:][\w.:%+=^-]*")
_USER = re.compile(r"[\w.][\w.:%+=^@/#,-]*")
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _BoardSettings(Table):
    host: Annotated[str, Field(min_length=1)]
    targets: list[str]
    user: str | None = None
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    identity_file: str | None = None
    known_hosts: str | None = None
    workdir: str = ""  # crosskern's own folder is made in it; by default in the home folder
    tags: list[str] = []
    launcher: str = ""
    max_size_mb: _Positive = 256
    patience: Annotated[int, Field(ge=1, le=86400)] = 60  # seconds of silence before each side gives the other up


@dataclass(frozen=True, eq=False)
class Board:
    name: str
    keys: _BoardSettings

    @property
    def targets(self) -> list[Target]:
        """Its targets, from least to most preferred. A board that is given by its address lists none."""
        return [target for name, target in TARGETS.items() if name in self.keys.targets]

    def takes(self, target: Target) -> bool:
        return not self.targets or target in self.targets


def read_inventory(path: Path | None) -> list[Board]:
    path = path or DEFAULT_FILE
    if not path.exists():
        raise InputError(f"there is no inventory {path}; write one, name one with --boards, or use --board ssh://HOST")
    tables = read_toml(path)
    check_version(tables.pop("format_version", 1), FORMAT_VERSION, path)
    boards = [_board(name, keys, f"{path}: [{name}]", path.parent) for name, keys in tables.items()]
    if idle := [board.name for board in boards if not board.targets]:
        raise InputError(f"{path}: [{idle[0]}] lists no targets; choose from {', '.join(TARGETS)}")
    return boards


def split_address(text: str) -> tuple[str, str, int | None]:
    """Splits USER@HOST:PORT. `urlsplit` would put the host into lower case, and so miss an alias."""
    user, _, place = text.rpartition("@")
    host, port = re.split(r":(?=\d*$)|$", place, maxsplit=1)
    return user, host.strip("[]"), int(port) if port else None


def board_at(text: str) -> Board:
    """Parses an ssh:// address. No error message repeats it, since it could hold a password."""
    try:
        address = urlsplit(text)
        port = address.port
    except ValueError:
        address, port = urlsplit(""), None
    if address.password is not None:
        raise InputError("a board's address cannot hold a password; use a key or ssh-agent")
    if address.scheme != "ssh" or not address.hostname:
        raise InputError("write a board's address as ssh://USER@HOST:PORT, where USER and PORT are optional")
    options: dict[str, Any] = {
        k: int(v) if k in ("patience", "max_size_mb") and v.isdigit() else v for k, v in parse_qsl(address.query)
    }
    place = {"host": split_address(address.netloc)[1], "user": unquote(address.username or "") or None, "port": port}
    workdir = re.sub("^/$|^/(?=~)", "", unquote(address.path))
    keys = {"workdir": workdir, **options, **place, "targets": []}
    return _board(f"ssh://{address.netloc}", keys, "the board's address", Path())


def _board(name: str, values: Any, origin: str, folder: Path) -> Board:
    if not isinstance(values, dict):
        raise InputError(f"{origin} is not a table; each board is a [name] with its keys below it")
    keys = parse(_BoardSettings, values, origin)
    if unknown := [target for target in keys.targets if target not in TARGETS]:
        raise InputError(f"{origin}: there is no target {unknown[0]!r}; choose from {', '.join(TARGETS)}")
    if not _HOST.fullmatch(keys.host):
        raise InputError(f"{origin}: its host must be a name or an address alone; user and port are keys of their own")
    if keys.user and not _USER.fullmatch(keys.user):
        raise InputError(f"{origin}: its user must be a plain name; set any other with User in your SSH config")
    if any(char in text for text in (keys.workdir, keys.launcher) for char in "\0\n"):
        raise InputError(f"{origin}: its workdir and launcher must each be one line")
    if space := re.search(r"[^\S \t]", keys.launcher):
        raise InputError(f"{origin}: its launcher has {space[0]!a}, which a shell takes for no space; type it again")
    try:
        shlex.split(keys.launcher)
    except ValueError as error:
        raise InputError(f"{origin}: its launcher is not a command ({error})") from None
    # `~` stays, for the machine that connects to expand.
    files = {key: getattr(keys, key) for key in ("identity_file", "known_hosts") if getattr(keys, key)}
    anchored = {
        key: file if file.startswith("~") else os.fspath(folder.absolute() / file) for key, file in files.items()
    }
    return Board(name, keys.model_copy(update=anchored))
