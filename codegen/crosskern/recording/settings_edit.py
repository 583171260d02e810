"""Changes top-level keys of suite.toml, and keeps the user's other lines as they are."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from crosskern.system.text import decode
from crosskern.system.validation import encode_toml


def with_keys(path: Path, values: Mapping[str, Any]) -> bytes:
    """Returns the new content of a file that is valid or absent. A table keeps the keys that it is not given.

    New keys go first and new tables last, so that no comment is displaced.
    """
    data = path.read_bytes() if path.exists() else b""
    document = tomlkit.parse(text := decode(data))
    old, tables = document.unwrap(), {key: value for key, value in values.items() if isinstance(value, Mapping)}
    merged = {**values, **{key: old.get(key, {}) | table for key, table in tables.items()}}
    if not (changed := {key: value for key, value in merged.items() if value != old.get(key, [])}):
        return data
    for key in changed.keys() & old.keys():
        if key in tables:
            document[key].update(tables[key])
        else:
            document[key] = changed[key]
    first, last = (
        encode_toml({key: value for key, value in changed.items() if key not in old and (key in tables) == is_table})
        for is_table in (False, True)
    )
    newline = b"\r\n" if "\r\n" in text else b"\n"
    return first.replace(b"\n", newline) + encode_toml(document) + (last and b"\n" + last).replace(b"\n", newline)
