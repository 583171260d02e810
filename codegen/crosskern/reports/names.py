"""Shortens long names of layers and tensors, keeping the part that tells them apart."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping

NAME_WIDTH = 48
_GAP = "..."
_COUNT = re.compile(r" \+\d{1,4}$")  # of the further layers in a profile's row


def short_names(names: Iterable[str], width: int = NAME_WIDTH) -> dict[str, str]:
    """Maps each name to one of at most `width` characters, which must be 12 or more. Distinct names stay distinct."""
    short = {name: _abbreviate(name, width) for name in names}
    for group in _collisions(short):
        position = _first_difference(min(group), max(group))
        short |= {name: _around(name, position, width) for name in group if len(name) > width}
    for group in _collisions(short):
        short |= {name: _with_checksum(name, width) for name in group if len(name) > width}
    return short


def shorten_quoted(text: str, short: Mapping[str, str]) -> str:
    """Replaces each name that the text quotes with its short form."""
    for name, replacement in short.items():
        if name != replacement:
            text = text.replace(repr(name), repr(replacement))
    return text


def _collisions(short: Mapping[str, str]) -> list[list[str]]:
    groups: dict[str, list[str]] = defaultdict(list)
    for name, abbreviation in short.items():
        groups[abbreviation].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _first_difference(first: str, last: str) -> int:
    return next((n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def _abbreviate(name: str, width: int) -> str:
    """Keeps the end of a path, or the start of a C++ signature, which is how a GPU's kernels are named.

    TFLite joins the names of fused layers with semicolons, and the first of them is the layer's own.
    """
    if len(name) <= width:
        return name
    if re.search(r"\w[<(]", name):
        return name[: width - len(_GAP)] + _GAP
    first, semicolon, _ = name.partition(";")
    more = f";{_GAP}" if semicolon else ""
    if semicolon and (count := _COUNT.search(name)):
        more += count[0]
    return _end_of(first, width - len(more)) + more


def _end_of(name: str, width: int) -> str:
    """Keeps the last whole parts of a path, unless they would fill less than half of the room."""
    if len(name) <= width:
        return name
    end = name[len(_GAP) - width :]
    slash = end.find("/", 0, len(end) // 2)
    return _GAP + end[max(slash, 0) :]


def _around(name: str, position: int, width: int) -> str:
    """Keeps the word in which the name first differs from its neighbours, and then the name's end."""
    room = (width - 2 * len(_GAP)) // 2
    rest_of_word = re.split(r"[/;.]", name[position : position + room // 2 + 1])[0]
    stop = position + max(len(rest_of_word), 1)
    word = re.split(r"[/;](?=.)", name[max(stop - room, 0) : stop])[-1]
    if stop >= len(name) - room:
        return _end_of(name, width)
    return _GAP + word + _end_of(name[stop:], width - len(_GAP) - len(word))


def _with_checksum(name: str, width: int) -> str:
    checksum = f"~{zlib.crc32(name.encode(errors='backslashreplace')):08x}"
    return _abbreviate(name, width - len(checksum))[: width - len(checksum)] + checksum
