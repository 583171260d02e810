"""Finds the files of a data set. Each holds a stack of samples for an input, which is read only in parts."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from crosskern.arrays import copied, holds_numbers, read_archive, read_array, storable
from crosskern.errors import InputError
from crosskern.importers import Model
from crosskern.inputs import pictures, sources
from crosskern.inputs.pictures import Preparation
from crosskern.inputs.slots import Slot
from crosskern.ir.dtypes import FLOAT32, Array, Shape
from crosskern.system.files import is_litter
from crosskern.system.outputs import is_same
from crosskern.system.text import natural_key

# An argument of the command, or from Python also an array, or arrays and paths by the names of their inputs.
Source: TypeAlias = str | os.PathLike[str] | Array | Mapping[str, Any]
LABEL_KEYS = ("labels", "label", "y", "targets", "target")  # of the array that holds the labels in a .npz file


@dataclass(frozen=True, slots=True)
class Stack:
    origin: str
    load: Callable[[], Array]
    shape: Shape | None  # of the whole array; None for a picture
    folder: str = ""  # the class folder that it lies in

    def read(self, shape: Shape | None, start: int, stop: int) -> Array:
        """Copies some of its samples, given the shape of one."""
        array = self.load()
        if shape is None:
            return array[np.newaxis]
        if array.size == math.prod(shape):
            array = array[np.newaxis]
        return copied(array, slice(start, stop)).reshape(stop - start, *shape)


@dataclass(frozen=True)
class Listing:
    stacks: Mapping[str, Sequence[Stack]]  # by input
    folders: Sequence[str]  # the class folders, the empty ones too
    ignored: Sequence[Path]  # files in the folders that are neither arrays nor pictures


def list_stacks(
    data: Sequence[Source], slots: Sequence[Slot], model: Model, preparation: Preparation, labels: Path | None
) -> Listing:
    """`labels` is the file of labels, which may lie among the samples or be one archive with them."""
    named = [pair for source in data for pair in _named(source, slots, model)]
    if len(named) == len(slots) and all(not slot and _is_one_array(x) for slot, x in named):
        named = [(slot, x) for slot, (_, x) in zip(slots, named, strict=True)]  # in order, as `run` takes them
    stacks: dict[str, list[Stack]] = {}
    folders, ignored = set[str](), list[Path]()
    archive = lru_cache(len(slots))(read_archive)  # a large one is unpacked once, and thousands do not stay open

    def stacks_in(file: Path, slot: Slot | None) -> Iterator[tuple[Slot, Stack]]:
        if file.suffix.lower() == ".npz":
            has_labels = labels and is_same(file, labels)
            keys = [key for key in archive(file) if not (has_labels and key in LABEL_KEYS)]
            for key, owner in sources.owners_of(keys, file, slot, slots, model).items():
                origin = f"{file}:{key}" if len(keys) > len(slots) else str(file)
                yield owner, Stack(origin, partial(lambda key: archive(file)[key], key), archive(file)[key].shape)
        elif file.suffix.lower() in sources.ARRAYS:
            load = partial(read_array, file, as_stored=True)
            yield slot or sources.only_input(slots, slots, file), Stack(str(file), load, load().shape)
        else:
            owner = sources.picture_owner(file, slot, slots, preparation)
            yield owner, Stack(str(file), partial(_read_picture, file, owner, preparation), None)

    for slot, source in named:
        if not isinstance(source, Path):
            owner = slot or sources.only_input(slots, slots, "DATA")
            stacks.setdefault(owner.name, []).append(Stack(owner.name, partial(np.asarray, source), source.shape))
            continue
        sources.check_exists(source, slots)
        files = [source]
        if source.is_dir():
            found = [
                file for file in _walk(source) if not (labels and file.name == labels.name and is_same(file, labels))
            ]
            if not (files := [*filter(sources.is_data, found)]):
                raise InputError(f"{source} holds no .npy file, .npz file or picture; name the folder that does")
            ignored += [file for file in found if not sources.is_data(file)]
            folders.update(child.name for child in _children(source) if child.is_dir())
        for file in files:
            parts = file.parts[len(source.parts) :]
            for owner, stack in stacks_in(file, slot):
                stacks.setdefault(owner.name, []).append(replace(stack, folder=parts[0]) if parts[1:] else stack)
    return Listing(stacks, sorted(folders), ignored)


def _named(source: Source, slots: Sequence[Slot], model: Model) -> Iterator[tuple[Slot | None, Path | Array]]:
    if isinstance(source, Mapping):
        for name, value in source.items():
            if not (slot := sources.find_slot(str(name), slots, model)):
                raise InputError(f"there is no input {name!r}; the inputs are {', '.join(repr(x.name) for x in slots)}")
            yield slot, _path_or_array(value)
    elif isinstance(source, str) and not os.path.exists(source):  # noqa: PTH110 - it may be too long for a path
        slot, rest = sources.split_name(source, slots, model)
        yield slot, _path_or_array(rest)
    else:
        yield None, _path_or_array(source)


def _path_or_array(value: Any) -> Path | Array:
    if isinstance(value, str | os.PathLike):
        return Path(value).expanduser()
    if not holds_numbers(array := np.asarray(value)):
        raise InputError(f"the data holds {array.dtype}, not real numbers; give a numeric array or a path")
    return storable(array)


def _is_one_array(source: Path | Array) -> bool:
    return not isinstance(source, Path) or source.suffix.lower() in sources.ARRAYS


def _children(folder: Path) -> list[Path]:
    try:
        found = [path for path in folder.iterdir() if not (path.name.startswith(".") or is_litter(path))]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    return sorted(found, key=lambda path: natural_key(path.name))


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} is a link to a folder that it lies in; remove it")
    for child in _children(folder):
        yield from _walk(child, (*above, real)) if child.is_dir() else [child]


def _read_picture(file: Path, slot: Slot, preparation: Preparation) -> Array:
    """Reads one picture, with a batch of 1. The user's scaling gives real values, which are quantised later."""
    if slot.shape and (pictures.layout_of(slot, preparation) or "").startswith("n"):
        slot = replace(slot, shape=(1, *slot.shape[1:]))
    if slot.scale and (preparation.scale or preparation.mean or preparation.std):
        slot = Slot(slot.name, FLOAT32, slot.shape)
    return pictures.read_picture(file, slot, preparation)
