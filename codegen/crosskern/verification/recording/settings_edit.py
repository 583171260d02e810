"""Changes top-level keys of suite.toml, and keeps the user's other lines as they are."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def with_keys(path: Path, values: Mapping[str, str | list[str]]) -> bytes:
    """The new content of a file that is valid or absent."""
    data = path.read_bytes() if path.exists() else b""
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    old, end = tomllib.loads(text), "\r\n" if "\r\n" in text else "\n"
    lines = {
        key: f"{key} = {json.dumps(value, ensure_ascii=False)}{end}".replace("\x7f", r"\u007f")
        for key, value in values.items()
        if value != old.get(key, [])
    }
    if not lines:
        return data
    kept, statement, rest = [], "", text
    while rest and (statement or not rest.lstrip(" \t").startswith("[")):  # up to the first table
        line, newline, rest = rest.partition("\n")
        statement += line + newline
        with suppress(tomllib.TOMLDecodeError):  # it goes on in the next line
            kept.append(lines.pop(next(iter(tomllib.loads(statement)), ""), statement))
            statement = ""
    return "".join([*lines.values(), *kept, rest]).encode()
