"""Reads boards from boards.toml or from an address."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from crosskern.boards.board import Board, split_address
from crosskern.boards.ssh.board import SshBoard
from crosskern.errors import InputError
from crosskern.system.validation import check_version, parse, read_toml
from crosskern.targets import ANY_LEVEL, TARGETS

DEFAULT_FILE = Path("boards.toml")
FORMAT_VERSION = 1  # a file that states none is 1
# The ways of reaching a board, by the scheme of its address. In an inventory, a host with no scheme is an SSH one.
KINDS: dict[str, type[Board]] = {"ssh": SshBoard}
_ON_LINUX = [name for name, target in TARGETS.items() if target.platform.is_linux]


def read_inventory(path: Path | None) -> list[Board]:
    path = path or DEFAULT_FILE
    if not path.exists():
        raise InputError(f"there is no inventory {path}; write one, name one with --boards, or use --board ssh://HOST")
    tables = read_toml(path)
    check_version(tables.pop("format_version", 1), FORMAT_VERSION, path)
    boards = [_board(name, keys, f"{path}: [{name}]", path.parent) for name, keys in tables.items()]
    if idle := [board.name for board in boards if not board.targets]:
        raise InputError(f"{path}: [{idle[0]}] lists no targets; choose from {', '.join(_ON_LINUX)}")
    return boards


def board_at(text: str) -> Board:
    """Parses an address such as ssh://pi@lab. No error message repeats it, since it could hold a password."""
    try:
        address = urlsplit(text)
        port = address.port
    except ValueError:
        address, port = urlsplit(""), None
    if address.password is not None:
        raise InputError("a board's address cannot hold a password; use a key or ssh-agent")
    if address.scheme not in KINDS or not address.hostname:
        forms = " or ".join(f"{scheme}://USER@HOST:PORT" for scheme in KINDS)
        raise InputError(f"write a board's address as {forms}, where USER and PORT are optional")
    fields = KINDS[address.scheme].keys_type.model_fields
    numeric = [key for key, field in fields.items() if field.annotation in (int, float)]
    options = {
        key: int(text) if key in numeric and text.isdecimal() else text for key, text in parse_qsl(address.query)
    }
    workdir = re.sub("^/$|^/(?=~)", "", unquote(address.path))
    host, user = f"{address.scheme}://{split_address(address.netloc)[1]}", unquote(address.username or "")
    parts: dict[str, Any] = {
        "workdir": workdir or None,
        **options,
        "host": host,
        "user": user or None,
        "port": port,
        "targets": [],
    }
    keys = {key: value for key, value in parts.items() if value is not None}
    return _board(f"{address.scheme}://{address.netloc}", keys, "the board's address", Path())


def _board(name: str, values: Any, origin: str, folder: Path) -> Board:
    if not isinstance(values, dict):
        raise InputError(f"{origin} is not a table; each board is a [name] with its keys below it")
    kind = KINDS["ssh"]
    if address := re.fullmatch(r"(\w+)://(.*)", str(values.get("host"))):
        if address[1] not in KINDS:
            raise InputError(f"{origin}: no board is reached by {address[1]}://; choose from {', '.join(KINDS)}")
        kind, values = KINDS[address[1]], values | {"host": address[2]}
    keys = parse(kind.keys_type, values, origin)
    if several := [target for target in keys.targets if target in ANY_LEVEL]:
        raise InputError(f"{origin}: list the levels that the board has in place of {several[0]}, which it then takes")
    if unknown := [target for target in keys.targets if target not in _ON_LINUX]:
        raise InputError(f"{origin}: there is no target {unknown[0]!r} for a board; choose from {', '.join(_ON_LINUX)}")
    return kind(name, keys.checked(origin, folder))
