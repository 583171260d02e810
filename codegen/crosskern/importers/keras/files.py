"""Keras' two containers: an HDF5 file, and a zip archive that holds one. Only JSON and arrays are taken from them."""

import io
import json
import math
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np

from crosskern.errors import InputError
from crosskern.importers.isolation import isolated
from crosskern.importers.limits import Zip, check_unpacked
from crosskern.ir.dtypes import Array

_PATIENCE, _SLOWEST = 10, 1e6  # seconds of computing, and bytes a second: slower than that, HDF5 is in a loop
# The parts of a composite layer, in the order of its weights.
_PARTS = ("cell", "layer", "forward_layer", "backward_layer", "query_dense", "key_dense", "value_dense", "output_dense")

Version: TypeAlias = tuple[int, ...]  # of Keras: the major, minor and patch numbers


class Step(NamedTuple):
    """One step of the path from the outermost model to a layer."""

    name: str
    kind: str
    number: int  # among the model's layers of that kind
    last: int  # the highest such number
    is_wrapped: bool = False  # it is the `layer` of a wrapper, and not one of a model's


class _Contents:
    """The arrays and attributes of an HDF5 file, by path. A file that refers to another is refused."""

    def __init__(self, file: Any, origin: Path) -> None:
        self._origin, self._size = origin, 0
        self.arrays: dict[str, Array] = {}
        self.groups: dict[str, dict[str, Any]] = {}
        if link := file.visititems_links(lambda path, link: path if isinstance(link, h5py.ExternalLink) else None):
            raise InputError(f"it keeps {link!r} in another file; save the model again")
        file.visititems(self._add)

    def _add(self, path: str, item: Any) -> None:
        if isinstance(item, h5py.Group):
            self.groups[path] = dict(item.attrs)
        elif item.external or item.is_virtual:
            raise InputError(f"it keeps {path!r} in another file; save the model again")
        elif not path.startswith("optimizer"):
            self._size += math.prod(item.shape) * item.dtype.itemsize
            check_unpacked(self._size, self._origin)
            self.arrays[path] = np.asarray(item[()])


@dataclass(frozen=True)
class Saved:
    config: Any
    version: Version  # that wrote it
    contents: _Contents
    is_archive: bool

    def weights(self, place: Sequence[Step], config: Any) -> list[Array]:
        """Returns the weights of the layer at the end of this path, which has these settings."""
        return self._below(self._by_position(place), config) if self.is_archive else self._by_name(place)

    def _by_name(self, place: Sequence[Step]) -> list[Array]:
        """Finds weights in an .h5 file, where a nested model has one list for all its layers, in no reliable order."""
        group = f"model_weights/{place[0].name}"
        stated = self.contents.groups.get(group, {})
        pieces = ["weight_names", *takewhile(stated.__contains__, (f"weight_names{n}" for n in count()))]
        names = [_text(name) for piece in pieces for name in stated.get(piece, ())]
        if len(place) > 1:
            names = [name for name in names if f"/{place[-1].name}/" in f"/{name}"]
        return [self.contents.arrays[f"{group}/{name}"] for name in names]

    def _by_position(self, place: Sequence[Step]) -> str:
        """Finds a layer's folder in an archive.

        A layer that two models share is stored with the first, which may renumber others.
        """
        groups, name = self.contents.groups, place[-1].name
        path = _folder(place)
        if _text(groups.get(f"{path}/vars", {}).get("name")) == name:
            return path
        if len(found := [key for key, stated in groups.items() if _text(stated.get("name")) == name]) == 1:
            return found[0].removesuffix("/vars")
        lasts = [_folder([*place[:n], step._replace(number=step.last)]) for n, step in enumerate(place)]
        if found or not all(key in groups for key in (path, *lasts)):
            raise InputError("its weights cannot be told from those of a layer that models share; save it as .h5")
        return path

    def _below(self, path: str, config: Any) -> list[Array]:
        own = takewhile(self.contents.arrays.__contains__, (f"{path}/vars/{n}" for n in count()))
        parts = {
            f"{path}/{start}{part}": config.get(part) or config.get("layer") for part in _PARTS for start in ("", "_")
        }
        kinds = Counter[str]()
        for cell in config.get("cells", ()):
            parts[f"{path}/cells/{_numbered(cell['class_name'], kinds[cell['class_name']])}"] = cell
            kinds[cell["class_name"]] += 1
        inner = [
            self._below(key, (part or {}).get("config", {}))
            for key, part in parts.items()
            if key in self.contents.groups
        ]
        return [*(self.contents.arrays[key] for key in own), *(x for arrays in inner for x in arrays)]


def _folder(place: Sequence[Step]) -> str:
    return "/".join("layer" if step.is_wrapped else f"layers/{_numbered(step.kind, step.number)}" for step in place)


def _numbered(kind: str, number: int) -> str:
    return f"{_snake_case(kind)}_{number}" if number else _snake_case(kind)


def _snake_case(name: str) -> str:
    return re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", name)).lower()


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def load(path: Path) -> Saved | None:
    """Reads a Keras file in a child process. Returns None if it is neither HDF5 nor a Keras archive, or is damaged."""
    return isolated(partial(_load, path), _PATIENCE + path.stat().st_size / _SLOWEST)


def _load(path: Path) -> Saved | None:
    try:
        return _hdf5(path) if h5py.is_hdf5(path) else _archive(path)
    except (OSError, EOFError, KeyError, RuntimeError, TypeError, ValueError, zipfile.BadZipFile, zlib.error):
        return None
    except SystemError:  # how h5py reports an error that arises while it walks a damaged file
        return None


def _hdf5(path: Path) -> Saved:
    with h5py.File(path, "r", locking=False) as file:
        if "model_config" not in file.attrs:
            raise InputError("it is an HDF5 file without a model, perhaps only weights; write it with model.save()")
        config, version = (_text(file.attrs[key]) for key in ("model_config", "keras_version"))
        return Saved(json.loads(config), _version(version), _Contents(file, path), is_archive=False)


def _archive(path: Path) -> Saved:
    with Zip(path) as archive:
        config, metadata = (json.loads(archive.read(name)) for name in ("config.json", "metadata.json"))
        if "model.weights.h5" not in archive.namelist():
            raise InputError("its weights are not in one model.weights.h5; save it again with model.save()'s defaults")
        with h5py.File(io.BytesIO(archive.read("model.weights.h5")), "r") as file:
            return Saved(config, _version(metadata["keras_version"]), _Contents(file, path), is_archive=True)


def _version(version: str) -> Version:
    major, *others = map(int, re.findall(r"\d+", version)[:3])
    if major not in (2, 3):
        raise InputError(f"Keras {version} wrote it, and only Keras 2 and 3 are supported")
    return major, *others
