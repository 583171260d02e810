"""Runs neighbouring steps in turns, a row at a time, so that only a few rows of the tensors between them exist.

All that counts is addresses: each access of a step must be a stride times its row, plus a bounded rest. So
convolutions, padding, concatenation and residual branches need no cases of their own. Each buffer gets a period and a
phase, and is written as late as its readers allow. One that only the chain uses shrinks to a window, which slides up by
a row before each new one is written at its end. So a reader finds its rows at a constant place, and kernels stay as
they are.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from crosskern.ir.expr import Expr, transform
from crosskern.ir.index import Index, as_index, axis
from crosskern.lowering.arena import Lives
from crosskern.lowering.memory import Buffer, address
from crosskern.lowering.plan import Band, Chain, Nest, Overlap, Slide, Step

_LONGEST = 40  # steps
_PERIOD = 2**10 * 3**5 * 5**3 * 7**2  # of the last step, in a unit that the strides before it divide


@dataclass(frozen=True)
class _Access:
    """What a nest touches of a buffer for its row i: `stride * i` plus from `low` to `high`."""

    buffer: Buffer
    stride: int  # 0 if there is no such positive number
    low: int
    high: int
    rows: int  # of the nest
    first_row: int  # of the step's buffer, which the nest writes as its row 0


@dataclass(frozen=True)
class ByRows:
    """A step's nests, each with a `row`. `pitch` is the stride of the rows in the buffer that they write."""

    nests: tuple[Nest, ...]
    pitch: int

    @property
    def buffer(self) -> Buffer:
        written: Buffer = self.nests[0].destination.value
        return written

    def first_row(self, nest: Nest) -> int:
        return address(nest.destination).low // self.pitch

    @cached_property
    def writes(self) -> list[_Access]:
        return [self._access(nest, nest.destination) for nest in self.nests]

    @cached_property
    def reads(self) -> list[_Access]:
        return [self._access(nest, e) for nest in self.nests for e in nest.reads if e.value.space != "weights"]

    @cached_property
    def keeps_to_rows(self) -> bool:
        return all(w.high // self.pitch == w.first_row and (w.stride == self.pitch or w.rows == 1) for w in self.writes)

    def _access(self, nest: Nest, e: Expr) -> _Access:
        assert nest.row is not None
        stride = max(address(e).stride(nest.row) or 0, 0)
        rest = address(e) - nest.row * stride
        return _Access(e.value, stride, rest.low, rest.high, nest.row.extent, self.first_row(nest))


@dataclass(frozen=True)
class _Timing:
    """Row r of a buffer is written at the tick `phase + period * r`."""

    period: int
    phase: int
    pitch: int

    def tick(self, row: int) -> int:
        return self.phase + self.period * row


@dataclass(frozen=True)
class Draft:
    """A chain that could be made, with what it saves."""

    steps: range
    members: Mapping[int, ByRows]
    timings: Mapping[Buffer, _Timing]
    heights: Mapping[Buffer, int]  # of the windows, in rows
    overlap: Overlap | None

    @property
    def saving(self) -> int:
        """Bytes, beside all its buffers being alive at once."""
        windows = sum(b.nbytes - h * self.timings[b].pitch * b.dtype.itemsize for b, h in self.heights.items())
        return windows + (self.overlap.saving if self.overlap else 0)

    def made(self, steps: Sequence[Step]) -> tuple[Chain, list[Step]]:
        unit = math.gcd(*(timing.period for timing in self.timings.values()))
        start = min(timing.phase for timing in self.timings.values())
        timings = {b: _Timing(t.period // unit, (t.phase - start) // unit, t.pitch) for b, t in self.timings.items()}
        members = [self.members[n] for n in self.steps]
        end = max(timings[m.buffer].tick(w.first_row + w.rows - 1) for m in members for w in m.writes)
        windows = {b: Buffer("arena", b.dtype, h * timings[b].pitch) for b, h in self.heights.items()}
        banded, has_slid = [], set[Buffer]()
        for number, member in zip(self.steps, members, strict=True):
            timing, row, slide = timings[member.buffer], axis(end + 2), None
            if self.heights.get(member.buffer, 1) > 1 and member.buffer not in has_slid:
                has_slid.add(member.buffer)
                last = (end - timing.phase) // timing.period
                slide = Slide(windows[member.buffer].at(as_index(0)), timing.pitch, range(1, last + 1))
            nests = tuple(_banded(nest, row, member, timings, windows) for nest in member.nests)
            band = Band(row, timing.period, timing.phase, timing.pitch, steps[number].usual_nests, slide)
            banded.append(replace(steps[number], nests=nests, band=band))
        return Chain(self.steps, end + 1, windows, self.overlap), banded


def _banded(
    nest: Nest, row: Index, member: ByRows, timings: Mapping[Buffer, _Timing], windows: Mapping[Buffer, Buffer]
) -> Nest:
    """Lets a nest compute only the step's row, and moves its accesses into the windows."""
    own, first_row = nest.row, member.first_row(nest)
    assert own is not None

    def in_window(e: Expr) -> Expr | None:
        if e.op != "load" or not (window := windows.get(e.value)):
            return None
        timing = timings[e.value]
        newest = (timings[member.buffer].tick(first_row) - timing.phase) // timing.period
        rest = address(e) - own * (address(e).stride(own) or 0)
        return window.at(rest + window.size - (newest + 1) * timing.pitch)

    def moved(root: Expr) -> Expr:
        return transform(root, in_window)

    kernel = nest.kernel and replace(
        nest.kernel,
        operands=tuple(map(moved, nest.kernel.operands)),
        reads=tuple(map(moved, nest.kernel.reads)),
        fetched=(),
        ahead=None,
    )
    loops = sorted(
        (replace(x, only=row - first_row) if x.axis is own else x for x in nest.loops), key=lambda x: x.only is None
    )
    return replace(
        nest, loops=tuple(loops), destination=moved(nest.destination), value=moved(nest.value), kernel=kernel
    )


def drafts(members: Mapping[int, ByRows], last: int, lives: Lives) -> Iterator[Draft]:
    """Yields the chains that end with a step, from the shortest to the longest."""
    timings: dict[Buffer, _Timing] = {}
    readers: dict[Buffer, list[tuple[_Access, _Timing]]] = defaultdict(list)  # each with the timing of its own step
    heights: dict[Buffer, int] = {}
    for first in range(last, last - _LONGEST, -1):
        if not (member := members.get(first)) or not member.keeps_to_rows:
            return
        buffer = member.buffer
        timing = timings.get(buffer) or _latest(readers[buffer], member.pitch, is_last=first == last)
        if not timing or timing.pitch != member.pitch:
            return
        timings[buffer] = timing
        for access in member.reads:
            readers[access.buffer].append((access, timing))
            # A later step writes another part of it, so its timing is fixed already.
            if (fixed := timings.get(access.buffer)) and not _serves(fixed, access, timing):
                return
        if buffer in lives and lives[buffer][0] == first and lives[buffer][1] <= last and readers[buffer]:
            height = max(
                (own.tick(x.first_row) - timing.phase) // timing.period - x.low // timing.pitch + 1
                for x, own in readers[buffer]
            )
            if height * timing.pitch < buffer.size:
                heights[buffer] = height
        steps = range(first, last + 1)
        overlap = _best_overlap(members, steps, timings, lives)
        yield Draft(steps, members, dict(timings), dict(heights), overlap)


def _latest(readers: Sequence[tuple[_Access, _Timing]], pitch: int, is_last: bool) -> _Timing | None:
    """The latest timing of a buffer that serves all its readers, if there is any."""
    if is_last:
        return _Timing(_PERIOD, 0, pitch)
    if not readers or not readers[0][0].stride:
        return None
    period = readers[0][1].period * pitch // readers[0][0].stride
    timing = _Timing(period, min(own.tick(x.first_row) - period * (x.high // pitch) for x, own in readers), pitch)
    return timing if all(_serves(timing, *reader) for reader in readers) else None


def _serves(timing: _Timing, access: _Access, reader: _Timing) -> bool:
    """Whether a buffer's rows come at the rate at which they are read, and in time."""
    rows, rest = divmod(access.stride, timing.pitch)
    is_in_step = not rest and rows * timing.period == reader.period
    return is_in_step and timing.tick(access.high // timing.pitch) <= reader.tick(access.first_row)


def _best_overlap(
    members: Mapping[int, ByRows], steps: range, timings: Mapping[Buffer, _Timing], lives: Lives
) -> Overlap | None:
    """Lets the chain's result take the place of the largest tensor that it uses up."""
    result = members[steps[-1]].buffer
    read = (x.buffer for n in steps for x in members[n].reads if x.buffer in lives and x.buffer not in timings)
    operand = max((b for b in read if lives[b][1] in steps), key=lambda b: b.nbytes, default=None)
    if not operand or result not in lives or lives[result][0] not in steps:
        return None
    gap = -operand.nbytes
    for writer in (n for n in steps if members[n].buffer is result):
        for written in members[writer].writes:
            rows = np.arange(written.rows)
            ticks = timings[result].tick(written.first_row) + timings[result].period * rows
            ends = (written.stride * rows + written.high + 1) * result.dtype.itemsize
            for reader, x in ((n, x) for n in steps for x in members[n].reads if x.buffer is operand):
                own = timings[members[reader].buffer]
                # Within a tick, a step that comes earlier has read its row already.
                unread = np.maximum(-((own.tick(x.first_row) - ticks - (reader < writer)) // own.period), 0)
                starts = (x.stride * unread + x.low) * operand.dtype.itemsize
                gap = int((ends - starts)[unread < x.rows].max(initial=gap))
    overlap = Overlap(result, operand, gap)
    return overlap if overlap.saving > 0 else None
