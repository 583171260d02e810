"""Changes top-level keys of suite.toml, and keeps the user's other lines as they are."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from crosskern.system.text import decode
from crosskern.system.validation import toml_lines, tomllib


def with_keys(path: Path, values: Mapping[str, str | list[str]]) -> bytes:
    """The new content of a file that is valid or absent."""
    data = path.read_bytes() if path.exists() else b""
    text = decode(data)
    old, end = tomllib.loads(text), "\r\n" if "\r\n" in text else "\n"
    lines = {key: toml_lines({key: value})[0] + end for key, value in values.items() if value != old.get(key, [])}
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
