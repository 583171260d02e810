"""Changes top-level keys of suite.toml, and keeps the user's other lines as they are."""

from collections.abc import Mapping
from pathlib import Path

import tomlkit

from crosskern.system.text import decode
from crosskern.system.validation import encode_toml


def with_keys(path: Path, values: Mapping[str, str | list[str]]) -> bytes:
    """Returns the new content of a file that is valid or absent. New keys go first, so that no comment is displaced."""
    data = path.read_bytes() if path.exists() else b""
    document = tomlkit.parse(text := decode(data))
    changed = {key: value for key, value in values.items() if value != document.get(key, [])}
    if not changed:
        return data
    added = encode_toml({key: value for key, value in changed.items() if key not in document})
    document.update({key: value for key, value in changed.items() if key in document})
    return (added.replace(b"\n", b"\r\n") if "\r\n" in text else added) + encode_toml(document)
