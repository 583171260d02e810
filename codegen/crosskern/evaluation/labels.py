"""Reads a data set's labels from an array, a table or its folders' names, and the names of the classes."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from crosskern.arrays import holds_numbers, read_archive, read_array
from crosskern.errors import InputError
from crosskern.evaluation.label_table import composed, is_number, read_label_table, read_lines
from crosskern.inputs.dataset import Dataset
from crosskern.inputs.stacks import LABEL_KEYS, Stack
from crosskern.ir.dtypes import FLOAT64, Array, Shape

_BLOCK = 1 << 19  # values


@dataclass(frozen=True)
class Labels:
    """Each sample has a text, or else numbers."""

    origin: str  # for messages
    reading: str  # how they were paired with the samples
    count: int
    texts: Sequence[str] = ()
    numbers: Stack | None = None
    folders: Sequence[str] = ()  # if the texts are their names; the empty ones too

    @property
    def shape(self) -> Shape:
        """That of one sample's label, without the axes of 1."""
        return squeezed((self.numbers.shape or ())[1:]) if self.numbers else ()

    def read(self, start: int, stop: int) -> Array:
        """Returns a row of numbers for each of those samples."""
        if not self.numbers:
            return np.array([float(text) for text in self.texts[start:stop]])[:, np.newaxis]
        return self.numbers.read(self.shape, start, stop).reshape(stop - start, -1).astype(FLOAT64)

    def blocks(self) -> Iterator[tuple[int, Array]]:
        step = max(_BLOCK // int(np.prod(self.shape)), 1)
        return ((start, self.read(start, min(start + step, self.count))) for start in range(0, self.count, step))


def squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def read_labels(given: str | os.PathLike[str] | ArrayLike | None, dataset: Dataset) -> Labels | None:
    """Without a file or an array, they are the names of the class folders, if there are any."""
    if given is None:
        return _from_folders(dataset)
    if not isinstance(given, str | os.PathLike):
        return _from_array(np.asarray(given), "the array of labels", dataset)
    path = Path(given)
    if path.suffix.lower() == ".npz":
        arrays = read_archive(path)
        if len(keys := [key for key in arrays if key in LABEL_KEYS or len(arrays) == 1]) != 1:
            raise InputError(f"{path} holds {', '.join(arrays) or 'nothing'}; call the array of labels `labels`")
        return _from_array(arrays[keys[0]], str(path), dataset)
    if path.suffix.lower() in (".npy", ".pb"):
        return _from_array(_read_array(path), str(path), dataset)
    rows, reading = read_label_table(path, dataset)
    if len(rows[0].cells) == 1:
        return Labels(str(path), reading, len(rows), [row.cells[0] for row in rows])
    if found := next(((row.line, cell) for row in rows for cell in row.cells if not is_number(cell)), None):
        raise InputError(f"{path}, line {found[0]}: {found[1]!r} is no number; mend it, or keep one column of labels")
    values = np.array([[*map(float, row.cells)] for row in rows])
    return Labels(str(path), reading, len(rows), numbers=Stack(str(path), lambda: values, values.shape))


def read_classes(given: str | os.PathLike[str] | Sequence[str] | None) -> tuple[str, ...]:
    """Takes the names in the model's order: a list, a text with commas, or a file with a line for each."""
    if given is None:
        return ()
    if not isinstance(given, str | os.PathLike):
        names = [str(name) for name in given]
    elif isinstance(given, str) and "," in given and not os.path.exists(given):  # noqa: PTH110 - it may be too long
        names = given.split(",")
    else:
        names = _classes_in(Path(given))
    names = [composed(name.strip()) for name in names]
    if not (names and all(names)):
        raise InputError(f"class {names.index('') if names else 0} in --classes has no name; give each class one")
    return tuple(names)


def _classes_in(path: Path) -> list[str]:
    text = "".join(read_lines(path)).strip()
    if path.suffix.lower() == ".json":
        with suppress(ValueError, RecursionError):
            if isinstance(names := json.loads(text), list) and all(isinstance(name, str) for name in names):
                return names
        raise InputError(f"{path} is no JSON list of names; write one, or a text file with a name on each line")
    lines = text.split("\n") if "\n" in text else text.split(",")
    numbered = [match for line in lines if (match := re.fullmatch(r"\s*(\d{1,9})[\s:,;]+(\S.*)", line))]
    if sorted(int(match[1]) for match in numbered) == [*range(len(lines))]:
        lines = [match[2] for match in sorted(numbered, key=lambda match: int(match[1]))]
    return [line.strip().strip('"') for line in lines]


def _read_array(path: Path) -> Array:
    with suppress(Exception):  # `read_array` says what is wrong with the file
        if (texts := np.load(path, mmap_mode="r", allow_pickle=False)).dtype.kind in "SU":
            return np.array(texts)
    return read_array(path, as_stored=True)


def _from_array(array: Array, origin: str, dataset: Dataset) -> Labels:
    count, reading = len(dataset), "in the order of the samples"
    if count == 1 and array.shape[:1] != (1,):
        array = array[np.newaxis]
    elif array.shape == (1, count):
        array = array[0]
    if array.shape[:1] != (count,) or not array.size:
        held = f"{len(array):,} labels" if array.ndim == 1 else f"the shape {list(array.shape)}"
        raise InputError(f"{origin} has {held}, but there are {count:,} samples; give one label for each")
    if holds_numbers(array):
        return Labels(origin, reading, count, numbers=Stack(origin, lambda: array, array.shape))
    if array.size != count or array.dtype.kind not in "SUO":
        raise InputError(f"{origin} holds {array.dtype}{list(array.shape)}; give numbers, or one name for each sample")
    return Labels(origin, reading, count, [x.decode() if isinstance(x, bytes) else str(x) for x in array.ravel()])


def _from_folders(dataset: Dataset) -> Labels | None:
    found = None
    for column in (column for column in dataset.columns if len(column) == len(dataset)):
        if not any(stack.folder for stack in column.stacks):
            continue
        if stray := next((stack for stack in column.stacks if not stack.folder), None):
            raise InputError(f"{stray.origin} lies in no class's folder, as the others do; move it, or give --labels")
        counts = np.diff(column.starts).tolist()
        folders = [composed(stack.folder) for stack in column.stacks]
        texts = [folder for folder, count in zip(folders, counts, strict=True) for _ in range(count)]
        if (found := found or texts) != texts:
            raise InputError("the inputs' class folders do not hold the same samples; give them the same files")
    names = sorted(map(composed, dataset.listing.folders))
    return Labels("the folders' names", "", len(found), found, folders=names) if found else None
