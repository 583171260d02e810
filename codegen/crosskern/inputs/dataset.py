"""A data set: samples for a model's inputs, which are read a block at a time."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from pathlib import Path

import numpy as np

from crosskern.errors import InputError
from crosskern.importers import Selection, convert
from crosskern.importers.binding import bound_values
from crosskern.inputs.pictures import Preparation
from crosskern.inputs.samples import extremes
from crosskern.inputs.slots import Slot, candidate_shapes
from crosskern.inputs.sources import as_input_type, warn_once
from crosskern.inputs.stacks import Listing, Source, Stack, list_stacks
from crosskern.ir.dtypes import FLOAT32, Array, Shape

_BLOCK_BYTES, _BLOCK_SAMPLES = 4 << 20, 1024
_NO_BATCH = re.compile(r"t|.*(seq|time|len|step|frame|token|height|width).*", re.IGNORECASE)  # an axis' name
_CLIPPED = 0.05  # the share of a block's values beyond which the data cannot be what the model was quantised for


@dataclass(frozen=True)
class Column:
    """The samples of one input. If it has only one, that serves every sample of the data set."""

    slot: Slot
    stacks: Sequence[Stack]
    shapes: Sequence[Shape | None]  # of a sample, in each stack
    starts: Sequence[int]  # the number of each stack's first sample, and then the count

    def __len__(self) -> int:
        return self.starts[-1]

    def stack_of(self, n: int) -> int:
        return bisect_right(self.starts, n % len(self)) - 1

    def read(self, start: int, stop: int) -> list[Array]:
        """Returns those samples as they are stored, in one array for each stretch of one shape and type."""
        if len(self) == 1:
            return [np.repeat(self.stacks[0].read(self.shapes[0], 0, 1), stop - start, axis=0)]
        parts = []
        for k in range(self.stack_of(start), self.stack_of(stop - 1) + 1):
            first, end = self.starts[k : k + 2]
            parts.append(self.stacks[k].read(self.shapes[k], max(start - first, 0), min(stop, end) - first))
        if len(parts) == 1:
            return parts
        return [np.concatenate([*alike]) for _, alike in groupby(parts, lambda x: (x.shape[1:], x.dtype))]


@dataclass(frozen=True)
class Block:
    """Neighbouring samples of one shape. Each input has an array, whose first axis counts the samples."""

    start: int
    arrays: Sequence[Array]

    def __len__(self) -> int:
        return len(self.arrays[0])


@dataclass(frozen=True)
class Dataset:
    columns: Sequence[Column]  # one for each input
    batch: int  # the samples that one run takes; more than 1 only if the model's batch is fixed
    listing: Listing

    def __len__(self) -> int:
        return len(self.main)

    @cached_property
    def main(self) -> Column:
        """The input whose files give the samples their names."""
        return max(self.columns, key=lambda column: (len(column), len(column.stacks)))

    @property
    def slots(self) -> list[Slot]:
        return [column.slot for column in self.columns]

    @cached_property
    def first(self) -> Block:
        return Block(0, [column.read(0, 1)[0] for column in self.columns])

    def name(self, n: int) -> str:
        k, starts = self.main.stack_of(n), self.main.starts
        origin = self.main.stacks[k].origin
        return origin if starts[k + 1] - starts[k] == 1 else f"{origin}[{n - starts[k]}]"

    def blocks(self, output_bytes: int = 0) -> Iterator[Block]:
        """Reads all the samples as they are stored. A block leaves room for so many bytes of results for each."""
        size = sum(x.nbytes for x in self.first.arrays) + output_bytes
        step = max(min(_BLOCK_BYTES // max(size, 1), _BLOCK_SAMPLES) // self.batch, 1) * self.batch
        for start in range(0, len(self), step):
            read = [column.read(start, min(start + step, len(self))) for column in self.columns]
            ends = [[*accumulate(map(len, parts), initial=0)] for parts in read]
            for low, high in pairwise(sorted({end for own in ends for end in own})):
                places = ((parts, own, bisect_right(own, low) - 1) for parts, own in zip(read, ends, strict=True))
                yield Block(start + low, [parts[k][low - own[k] : high - own[k]] for parts, own, k in places])

    def inputs(self, block: Block, slots: Sequence[Slot] | None = None) -> list[Array]:
        """Converts a block to the types of the model's inputs, or to the `slots` of another form of the model."""
        origin = self.name(block.start) + (" or a sample after it" if len(block) > 1 else "")
        slots, names = slots or self.slots, [slot.name for slot in self.slots]
        is_named = {*names} == {slot.name for slot in slots}  # two forms may list their inputs in different orders
        places = [names.index(slot.name) if is_named else n for n, slot in enumerate(slots)]
        return [_converted(block.arrays[n], self.slots[n], slot, origin) for n, slot in zip(places, slots, strict=True)]

    def real(self, block: Block) -> Array:
        """The real values of a block's first input."""
        return _real(block.arrays[0], self.columns[0].slot)

    def runs(self, slots: Sequence[Slot] | None = None) -> Iterator[list[Array]]:
        """Yields the inputs of each run that the data set takes, for the model or for those `slots`."""
        for block in self.blocks():
            stacks = packed(self.inputs(block, slots), slots or self.slots)
            yield from ([stack[n, ...] for stack in stacks] for n in range(len(stacks[0])))


def packed(stacks: Sequence[Array], slots: Sequence[Slot]) -> Sequence[Array]:
    """Joins samples into runs, for a model whose batch is fixed. The last sample is repeated to fill the last run."""
    if slots[0].takes(stacks[0].shape[1:]):
        return stacks
    batch, count = int((slots[0].shape or ())[0]), len(stacks[0])
    chosen = np.minimum(np.arange(math.ceil(count / batch) * batch), count - 1)
    return [stack[chosen].reshape(-1, batch, *stack.shape[2:]) for stack in stacks]


def read_dataset(
    data: Sequence[Source],
    selection: Selection,
    slots: Sequence[Slot],
    preparation: Preparation,
    labels: Path | None = None,
) -> Dataset:
    """Lists the samples, and checks the shapes of the arrays. `labels` is a file that holds no samples."""
    bound = bound_values(selection, {slot.name: slot.shape for slot in slots if not slot.is_open})
    free = [slot for slot in slots if slot.name not in bound]
    if not free:
        raise InputError(f"{selection.model.path} has no input to give samples to")
    listing = list_stacks(data, free, selection.model, preparation, labels)
    if missing := [slot for slot in free if slot.name not in listing.stacks]:
        raise InputError(
            f"there is no data for the input {missing[0]}; give it as NAME=FILE, or use --bind or --state. "
            "A file with one value serves every sample"
        )
    if preparation != Preparation() and all(x.shape is not None for own in listing.stacks.values() for x in own):
        raise InputError("--resize, --scale, --mean, --std, --channels and --layout are for pictures; none was given")
    batch = fixed_batch(selection, slots)
    if not all(x.shape is None or _samples(x.shape, _single(s)) for s in free for x in listing.stacks[s.name]):
        batch = 1
    columns = [
        _constant(slot, bound[slot.name])
        if slot.name in bound
        else _column(slot, listing.stacks[slot.name], [_single(slot)] if batch > 1 else _readings(slot))
        for slot in slots
    ]
    if len({*map(len, columns)} - {1}) > 1:
        counts = ", ".join(f"{len(column)} for {column.slot.name!r}" for column in columns)
        raise InputError(f"the files hold samples in different numbers ({counts}); give each input as many, or one")
    return Dataset(columns, batch, listing)


def fixed_batch(selection: Selection, slots: Sequence[Slot]) -> int:
    """The first extent of all the inputs and outputs, if they share a fixed one, and otherwise 1."""
    extents = {slot.shape[0] if slot.shape and slot.shape[1:] else 1 for slot in slots}
    if selection.bound or len(extents) > 1 or not isinstance(batch := extents.pop(), int) or batch < 2:
        return 1
    shapes = [x.shape for name in selection.outputs if (x := selection.model.declared.get(name))]
    with suppress(InputError):
        shapes = [port.node.shape for port in convert(selection, candidate_shapes(slots, {})[0]).outputs]
    return batch if all(x is None or (x and (x[0] == batch or isinstance(x[0], str))) for x in shapes) else 1


def _single(slot: Slot) -> Slot:
    return replace(slot, shape=(1, *(slot.shape or ())[1:]))


def _readings(slot: Slot) -> list[Slot]:
    """The forms that a sample may have, the likeliest first. An open first axis is the batch, unless it is named so."""
    if slot.shape is None:
        return [slot]
    shape = tuple(1 if "batch" in str(extent).lower() else extent for extent in slot.shape)
    slot = replace(slot, shape=shape)
    return (
        [_single(slot), slot] if shape and isinstance(shape[0], str) and not _NO_BATCH.fullmatch(shape[0]) else [slot]
    )


def _samples(shape: Shape, slot: Slot) -> tuple[int, Shape] | None:
    """Counts the samples in an array of this shape, and gives their own. A batch axis of 1 may be left out."""
    if slot.shape is None:
        return (shape[0], (1, *shape[1:])) if shape else (1, ())
    forms = [(1, shape), (shape[0], (1, *shape[1:])), (shape[0], shape[1:])] if shape else [(1, shape)]
    return next(((count, own) for count, own in (*forms, (1, (1, *shape))) if slot.takes(own)), None)


def _column(slot: Slot, stacks: Sequence[Stack], readings: Sequence[Slot]) -> Column:
    counts, shapes = list[int](), list[Shape | None]()
    for stack in stacks:
        found: tuple[int, Shape | None] | None = 1, None
        if (whole := stack.shape) is not None:
            found = next(filter(None, (_samples(whole, reading) for reading in readings)), None)
            if not found:
                raise InputError(
                    f"{stack.origin} has the shape {list(whole)}, which is no sample for the input {slot} and no stack "
                    "of them; reshape it"
                )
            if not math.prod(whole):
                raise InputError(f"{stack.origin} has the shape {list(whole)}, so it holds no sample; save it again")
        assert found
        counts.append(found[0])
        shapes.append(found[1])
    return Column(slot, stacks, shapes, [*accumulate(counts, initial=0)])


def _constant(slot: Slot, value: Array) -> Column:
    return Column(slot, [Stack("--bind", lambda: value, value.shape)], [value.shape], [0, 1])


def _converted(array: Array, own: Slot, wanted: Slot, origin: str) -> Array:
    """For a quantised input, integers are its codes and floats are real values."""
    if wanted != own:
        array = _real(_rearranged(array, wanted), own)
    if wanted.scale and wanted.kind != "f" and array.dtype.kind not in "biu":
        return _quantised(array, wanted, origin)
    if array.dtype == wanted.dtype:
        return array
    return as_input_type(array, wanted, origin)


def _real(array: Array, slot: Slot) -> Array:
    if slot.scale and array.dtype.kind in "iu":
        return ((array.astype(np.int64) - slot.zero_point) * slot.scale).astype(FLOAT32)
    return array


def _rearranged(array: Array, slot: Slot) -> Array:
    """Fits samples to an input that has its channels at the other end, or other axes of 1."""
    readings = [*_readings(slot), _single(slot)] if slot.shape else [slot]
    moved = [np.moveaxis(array, -1, 2), np.moveaxis(array, 2, -1)] if array.ndim > 3 else []
    for form in (array, *moved):
        if any(reading.takes(form.shape[1:]) for reading in readings):
            return form
    for shape in (reading.shape for reading in readings if reading.shape):
        if [n for n in shape if n != 1] == [n for n in array.shape[1:] if n != 1]:
            return array.reshape(len(array), *map(int, shape))
    raise InputError(f"the other model's input {slot} does not take samples of the shape {list(array.shape[1:])}")


def _quantised(real: Array, slot: Slot, origin: str) -> Array:
    (low, high), codes = extremes(slot.dtype), np.rint(real / FLOAT32.type(slot.scale)) + slot.zero_point
    least, most = codes.min(), codes.max()
    if np.isnan(least):
        raise InputError(f"{origin} holds NaN, which the quantised input {slot} cannot take; mend the data")
    if least < low or most > high:
        if np.count_nonzero((codes < low - 1) | (codes > high + 1)) > _CLIPPED * codes.size:
            ends = " to ".join(f"{(end - slot.zero_point) * slot.scale:.4g}" for end in (low, high))
            warn_once(
                f"clipped: many values lie outside {ends}, the range of the input {slot.name!r}; "
                f"check their scaling, or save them as {slot.dtype} if they are codes already"
            )
        np.clip(codes, low, high, out=codes)
    return np.asarray(codes, slot.dtype)
