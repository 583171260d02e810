"""Finds the files in which a model keeps its weights."""

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# The protobuf entry by which an ONNX tensor names its file, up to that name: the key, a tag and a length.
_LOCATION = re.compile(rb"\x0a\x08location\x12(?:([\x00-\x7f])|([\x80-\xff])([\x00-\x7f]))")
SAVED_MODEL = "saved_model.pb"


def model_file(path: Path) -> Path:
    """Returns the saved_model.pb of a SavedModel's folder, and any other path unchanged."""
    return path / SAVED_MODEL if os.path.lexists(path / SAVED_MODEL) else path


def is_inside(name: str, folder: Path) -> bool:
    """Whether a relative path stays in the folder, both as it is written and through its links."""
    is_plain = not name.startswith("/") and not os.path.normpath(name).startswith("../")
    return is_plain and Path(os.path.realpath(folder / name)).is_relative_to(folder.resolve())


def external_data(model: Path) -> Iterator[Path]:
    """Yields a model's data files, without parsing the model. As in ONNX, none may lie outside the model's folder."""
    if model.name == SAVED_MODEL:
        yield from sorted(path for path in model.parent.glob("variables/variables.*") if path.is_file())
    if model.suffix.lower() != ".onnx" or not model.stat().st_size:
        return
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        names = set()
        for match in _LOCATION.finditer(data):
            length = match[1][0] if match[1] else match[2][0] - 0x80 + (match[3][0] << 7)
            names.add(os.fsdecode(data[match.end() : match.end() + length]))
    for name in sorted(names):
        path = model.parent / os.path.normpath(name)
        with suppress(OSError, ValueError):
            if is_inside(name, model.parent) and path.is_file():
                yield path
