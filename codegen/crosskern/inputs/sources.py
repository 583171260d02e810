"""Reads the user's files as the values of inputs, case by case."""

import logging
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crosskern.arrays import TensorInfo, as_inputs, copied, read_archive, read_array
from crosskern.errors import InputError
from crosskern.importers import Model
from crosskern.inputs import pictures
from crosskern.inputs.pictures import Preparation
from crosskern.inputs.samples import extremes
from crosskern.inputs.slots import Slot
from crosskern.ir.dtypes import Array
from crosskern.system.text import natural_key

ARRAYS = (".npy", ".pb")
_SUFFIXES = (".npy", ".npz", *pictures.SUFFIXES)


@dataclass(frozen=True)
class Given:
    """An input's value in one case. It is read when it is needed, since there may be thousands."""

    origin: str
    read: Callable[[], Array]
    is_picture: bool = False
    row: int | None = None  # its place in a stack of values, if it is part of one


class _Part(NamedTuple):
    """The values that one array or picture gives."""

    size: int
    value: Callable[[int], Given]


class _Values(Sequence[Given]):
    """It makes each value on demand, since a stack may have a million rows."""

    def __init__(self, parts: Sequence[_Part]) -> None:
        self._parts, self._starts = parts, [*accumulate((part.size for part in parts), initial=0)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, n: Any) -> Any:
        if isinstance(place := range(len(self))[n], range):
            return [self[one] for one in place]
        k = bisect_right(self._starts, place) - 1
        return self._parts[k].value(place - self._starts[k])


def find_slot(key: str, slots: Sequence[Slot], model: Model) -> Slot | None:
    """Finds an input by its name or its position."""
    by_position = {f"{prefix}{n}": slot for n, slot in enumerate(slots) for prefix in ("", "arr_", "input_")}
    return next((slot for slot in slots if slot.name in (key, model.full_name(key))), by_position.get(key))


def split_name(argument: str, slots: Sequence[Slot], model: Model) -> tuple[Slot | None, str]:
    """Splits `NAME=REST` or `REST` into the input and the rest. Either part may hold an equals sign."""
    for equals in re.finditer("=", argument):
        if slot := find_slot(argument[: equals.start()], slots, model):
            return slot, argument[equals.end() :]
    return None, argument


def gather(
    arguments: Sequence[str], slots: Sequence[Slot], model: Model, preparation: Preparation
) -> dict[str, Sequence[Given]]:
    """Maps each input that has files to its values: one for each case, or one for all cases."""
    named = [(None, text) if Path(text).exists() else split_name(text, slots, model) for text in arguments]
    files = [(slot, file) for slot, text in named for file in _files(Path(text).expanduser(), slots)]
    if len(files) == len(slots) and all(not slot and file.suffix.lower() in ARRAYS for slot, file in files):
        files = [(slot, file) for slot, (_, file) in zip(slots, files, strict=True)]  # in order, as `run` takes them
    parts: dict[str, list[_Part]] = defaultdict(list)
    arrays_in = lru_cache(len(slots))(_arrays_in)  # thousands of mappings would use up the descriptors
    for slot, file in files:
        for owner, part in _parts(file, slot, slots, model, preparation, partial(arrays_in, file)):
            parts[owner.name].append(part)
    given = {name: _Values(own) for name, own in parts.items()}
    if len({len(values) for values in given.values()} - {1}) > 1:
        counts = ", ".join(f"{len(values)} for {name!r}" for name, values in given.items())
        raise InputError(f"the files hold cases in different numbers ({counts}); give each input as many, or one")
    return dict(given)


def check_exists(path: Path, slots: Sequence[Slot]) -> None:
    if not path.exists():
        names = f"; the inputs are {', '.join(repr(slot.name) for slot in slots)}" if "=" in str(path) else ""
        raise InputError(f"{path} does not exist{names}")


def is_data(file: Path) -> bool:
    """Whether a file that lies in a folder counts as one of its arrays or pictures."""
    return file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")


def _files(path: Path, slots: Sequence[Slot]) -> list[Path]:
    check_exists(path, slots)
    if not path.is_dir():
        return [path]
    files = [*filter(is_data, path.iterdir())]
    if not files:
        raise InputError(f"{path} holds no .npy file, .npz file or picture; name the folder that does")
    return sorted(files, key=lambda file: natural_key(file.name))


def _arrays_in(file: Path) -> dict[str, Array]:
    return read_archive(file) if file.suffix.lower() == ".npz" else {"": read_array(file, as_stored=True)}


def _parts(
    file: Path,
    slot: Slot | None,
    slots: Sequence[Slot],
    model: Model,
    preparation: Preparation,
    arrays: Callable[[], dict[str, Array]],
) -> Iterator[tuple[Slot, _Part]]:
    if file.suffix.lower() == ".npz" and (one := _series_owner(file, arrays(), slot, slots, model)):
        parts = [_cases(arrays, key, one, f"{file}:{key}") for key in arrays()]
        if all(part.size == 1 for part in parts):  # which is how a suite keeps steps of several shapes
            yield one, _Part(len(parts), lambda row: replace(parts[row].value(0), row=row))
        else:
            yield from ((one, part) for part in parts)
    elif file.suffix.lower() == ".npz":
        for key, owner in owners_of(arrays(), file, slot, slots, model).items():
            yield owner, _cases(arrays, key, owner, f"{file}:{key}")
    elif file.suffix.lower() in ARRAYS:
        owner = slot or only_input(slots, slots, file)
        yield owner, _cases(arrays, "", owner, str(file))
    else:
        owner = picture_owner(file, slot, slots, preparation)
        picture = Given(str(file), partial(pictures.read_picture, file, owner, preparation), is_picture=True)
        yield owner, _Part(1, lambda _: picture)


def _series_owner(
    file: Path, keys: Collection[str], slot: Slot | None, slots: Sequence[Slot], model: Model
) -> Slot | None:
    """The one input that an archive is for, if its arrays have no names and outnumber the inputs."""
    if len(keys) <= len(slots) or not all(re.fullmatch(r"arr_\d+", key) for key in keys):
        return None
    return slot or (slots[0] if len(slots) == 1 else find_slot(file.stem, slots, model))


def owners_of(
    keys: Collection[str], archive: Path, slot: Slot | None, slots: Sequence[Slot], model: Model
) -> dict[str, Slot]:
    """Finds the inputs that an archive's arrays are for. `slot` is the one that the user named for it, if any."""
    only = slot or (slots[0] if len(slots) == 1 else None)
    owners = {key: owner for key in keys if (owner := find_slot(key, slots, model)) and slot in (None, owner)}
    if one := (len(keys) == 1 and only) or _series_owner(archive, keys, slot, slots, model):
        return dict.fromkeys(keys, one)
    if not owners or (len(owners) < len(keys) and len(owners) < (1 if slot else len(slots))):
        wanted = ", ".join(repr(one.name) for one in slots)
        raise InputError(f"{archive} holds {', '.join(keys) or 'nothing'}; name its arrays as the inputs: {wanted}")
    return owners


def picture_owner(file: Path, slot: Slot | None, slots: Sequence[Slot], preparation: Preparation) -> Slot:
    likely = [one for one in slots if len(one.shape or ()) > 2 and pictures.layout_of(one, preparation)]
    return slot or only_input(likely or slots, slots, file)


def only_input(likely: Sequence[Slot], slots: Sequence[Slot], file: object) -> Slot:
    if len(likely) != 1:
        names = ", ".join(repr(slot.name) for slot in slots) or "none"
        raise InputError(f"say which input {file} is for, as NAME={file}; the inputs are {names}")
    return likely[0]


def _cases(arrays: Callable[[], dict[str, Array]], key: str, slot: Slot, origin: str) -> _Part:
    """Takes an array as one case, or as a stack of cases along its first axis. A batch axis of 1 may be left out."""

    def value(shape: Sequence[int], row: int | None) -> Given:
        name, index = (origin, ...) if row is None else (f"{origin}[{row}]", (row, ...))
        return Given(name, lambda: as_input_type(copied(arrays()[key], index).reshape(shape), slot, name), row=row)

    whole = arrays()[key].shape
    for shape in (whole, (1, *whole)):
        if slot.takes(shape):
            return _Part(1, partial(lambda shape, _: value(shape, None), shape))
    for shape in (whole[1:], (1, *whole[1:])):
        if whole and whole[0] and slot.takes(shape):
            return _Part(whole[0], partial(value, shape))
    raise InputError(f"{origin} has the shape {list(whole)}, which input {slot} does not take; reshape it")


@cache
def warn_once(warning: str) -> None:
    """Logs a warning once, however many cases cause it."""
    logging.getLogger("crosskern").warning("warning: %s", warning)


def as_input_type(array: Array, slot: Slot, origin: str) -> Array:
    """Converts to the input's type. Floats may be rounded, so that the suite holds what the runtime really got."""
    if array.dtype.kind == slot.kind == "f":
        finite = array[np.isfinite(array)]
        if not finite.size or float(np.abs(finite).max()) <= extremes(slot.dtype)[1]:
            array, saved = array.astype(slot.dtype), array
            if not np.array_equal(array.astype(saved.dtype), saved, equal_nan=True):
                warn_once(f"rounded: values for the input {slot.name!r} are {saved.dtype}, and change as {slot.dtype}")
    try:
        return np.array(as_inputs([TensorInfo(slot.name, slot.dtype, array.shape)], [array])[0])
    except InputError as error:
        codes = f", after dividing by its scale {slot.scale:.9g}, adding {slot.zero_point} and rounding"
        raise InputError(f"{origin}: {error}{codes if slot.scale else ''}") from None
