"""Reads and writes TOML, checks a stored file's format version, and validates settings against a pydantic model."""

import difflib
import re
import sys
import typing
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from crosskern.errors import InputError
from crosskern.system.files import read_file
from crosskern.system.text import decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


T = TypeVar("T", bound=Table)


def check_version(version: object, latest: int, path: Path) -> None:
    """Call it before any other check, or a later format's additions would be reported as damage or as typos."""
    if type(version) is not int or version < 1:
        raise InputError(f"{path}: format_version = {version!r} names no format; the latest is {latest}")
    if version > latest:
        raise InputError(f"{path} has format_version {version}, but only {latest} is known; upgrade crosskern")


def encode_toml(table: Mapping[str, Any]) -> bytes:
    """Writes a table, or a tomlkit document with its comments and layout, as UTF-8."""
    import tomlkit  # few commands write TOML

    text = tomlkit.dumps(table)
    for name in text.split('"'):
        if re.search("[\ud800-\udfff]", name):  # how Python reads a file name that is not UTF-8
            raise InputError(f"the name {name!a} is not UTF-8, which TOML needs; rename it")
    return text.encode()


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return dict(tomllib.loads(text := decode(read_file(path))))
    except UnicodeDecodeError:
        raise InputError(f"{path} is damaged, or in an unknown encoding; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path} is not valid: its lists or tables are nested too deeply") from None
    except ValueError as error:  # not only TOMLDecodeError: a number may have too many digits
        raise InputError(f"{path} is not valid TOML: {error}{_odd_character(text, str(error))}") from None


def _odd_character(text: str, message: str) -> str:
    """Names a look-alike or invisible character at the error. The line is not quoted: it could hold a password."""
    if not (place := re.search(r"at line (\d+), column (\d+)", message)):
        return ""
    char = text.replace("\r\n", "\n").split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    if char.isascii() and char.isprintable():
        return ""
    name = "a lone carriage return" if char == "\r" else unicodedata.name(char, ascii(char))
    return f"; the character there is {name}, so type that part again"


def parse(table: type[T], values: Any, origin: object) -> T:
    try:
        return table.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{origin}: {'; '.join(_explain(table, fault) for fault in error.errors())}") from None


def _explain(table: type[Table], fault: Any) -> str:
    """Describes a validation error. The value of an unknown key is never shown, since it could be a password."""
    location = [str(part) for part in fault["loc"]]
    path = ".".join(location)
    if fault["type"] == "missing":
        return f"{path} is missing"
    if fault["type"] != "extra_forbidden":
        return f"{path} = {fault['input']!r}: {fault['msg'].replace('Input', 'it', 1)}"
    for part in location[:-1]:
        table = _inner(table.model_fields[part].annotation) if part in table.model_fields else table
    close = difflib.get_close_matches(location[-1], table.model_fields, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the keys there are {', '.join(table.model_fields)}"
    return f"unknown key {path!r}; {hint}"


def _inner(annotation: Any) -> Any:
    """The table in an annotation such as `dict[str, Table]`, or None."""
    if not typing.get_args(annotation):
        return annotation if isinstance(annotation, type) and issubclass(annotation, Table) else None
    return next(filter(None, map(_inner, typing.get_args(annotation))), None)
