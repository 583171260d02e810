"""The memory planner: scratch buffers share the arena, and weights and states lie end to end."""

import hashlib
import io
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from crosskern.lowering.memory import Buffer
from crosskern.lowering.plan import Chain, Overlap, Step, repeats

ALIGNMENT = 64  # a cache line

Lives: TypeAlias = dict[Buffer, tuple[int, int]]


def aligned(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def lifetimes(steps: Sequence[Step], chains: Sequence[Chain] = ()) -> Lives:
    """The first and the last step that need each buffer of the arena. What a chain touches, all its steps need.

    So do those of a loop, if a step outside it touches the buffer too.
    """
    spans = {step: chain.steps for chain in chains for step in chain.steps}
    lives: Lives = {}
    for time, step in enumerate(steps):
        span = spans.get(time, [time])
        for buffer in step.buffers:
            if buffer.space == "arena":
                lives[buffer] = lives.get(buffer, span)[0], span[-1]
    for loop in repeats(steps):
        for buffer in {buffer for n in loop for buffer in steps[n].buffers if buffer in lives}:
            if (life := lives[buffer])[0] not in loop or life[1] not in loop:
                lives[buffer] = min(life[0], loop[0]), max(life[1], loop[-1])
    return lives


def peaks(steps: Sequence[Step], chains: Sequence[Chain] = ()) -> tuple[int, int]:
    """The most bytes that are alive at once: of tensors, and of the steps' own scratch."""
    changes = np.zeros((2, len(steps) + 1), np.int64)
    for buffer, (born, dies) in lifetimes(steps, chains).items():
        changes[1 if buffer.is_scratch else 0, [born, dies + 1]] += buffer.nbytes, -buffer.nbytes
    for chain in chains:
        if chain.overlap:
            changes[0, [chain.steps.start, chain.steps.stop]] += -chain.overlap.saving, chain.overlap.saving
    tensors, scratch = changes.cumsum(1).max(1).tolist()
    return tensors, scratch


def plan_arena(
    steps: Sequence[Step], alignment: int = ALIGNMENT, chains: Sequence[Chain] = ()
) -> tuple[dict[Buffer, int], int]:
    """Offsets and the total size. The largest buffer goes first, into the tightest gap among those alive with it.

    A result can lie over its operand only from below. So with chains, it also tries placing the later buffers first.
    """
    lives, overlaps = lifetimes(steps, chains), [chain.overlap for chain in chains if chain.overlap]
    orders = [sorted(lives, key=lambda buffer: -buffer.nbytes)]
    if overlaps:
        paired = dict.fromkeys(buffer for one in reversed(overlaps) for buffer in (one.result, one.operand))
        orders.append([*paired, *(buffer for buffer in orders[0] if buffer not in paired)])
    return min((_placed(order, lives, overlaps, alignment) for order in orders), key=lambda placed: placed[1])


def _placed(
    buffers: Sequence[Buffer], lives: Lives, overlaps: Sequence[Overlap], alignment: int
) -> tuple[dict[Buffer, int], int]:
    first, last, start, end = placed = np.zeros((4, len(buffers)), np.int64)
    numbers = {buffer: n for n, buffer in enumerate(buffers)}
    for n, buffer in enumerate(buffers):
        (born, dies), size = lives[buffer], aligned(buffer.nbytes, alignment)
        lows, highs = start[:n].copy(), end[:n].copy()  # of what each of the others forbids
        for overlap in overlaps:
            gap = aligned(overlap.gap, alignment)
            if buffer is overlap.result and (other := numbers[overlap.operand]) < n:
                lows[other] += max(size - gap, 0)
            elif buffer is overlap.operand and (other := numbers[overlap.result]) < n:
                highs[other] = min(start[other] + gap, end[other])
        alive = np.flatnonzero((first[:n] <= dies) & (last[:n] >= born))
        alive = alive[np.argsort(lows[alive], kind="stable")]
        floors = np.maximum.accumulate(np.append(0, highs[alive]))
        gaps = np.append(lows[alive], np.iinfo(np.int64).max) - floors
        fitting = np.flatnonzero(gaps >= size)
        offset = floors[fitting[np.argmin(gaps[fitting])]]
        placed[:, n] = born, dies, offset, offset + size
    return dict(zip(buffers, start.tolist(), strict=True)), int(end.max(initial=0))


def pack(steps: Sequence[Step], alignment: int = ALIGNMENT) -> tuple[dict[Buffer, int], bytes]:
    """Offsets and bytes of the weights, in order of use. Equal weights are stored once."""
    offsets: dict[Buffer, int] = {}
    shared: dict[bytes, int] = {}
    content = io.BytesIO()  # it hands over its bytes without a copy
    for buffer in dict.fromkeys(buffer for step in steps for buffer in step.buffers if buffer.space == "weights"):
        chunk, end = buffer.data.view(np.uint8).data, content.tell()
        offsets[buffer] = shared.setdefault(hashlib.sha256(chunk).digest(), end)
        if offsets[buffer] == end:
            content.writelines((chunk, bytes(-buffer.nbytes % alignment)))
    return offsets, content.getvalue()


def plan_state(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], bytes, int, int]:
    """Offsets, the first bytes, how many a reset sets, and the size. Values come first, and empty tensors last."""
    has_values = {
        buffer: bool(buffer.make and buffer.make().view(f"u{buffer.dtype.itemsize}").any()) for buffer in buffers
    }
    offsets, content, cleared, size = {}, b"", 0, 0
    for buffer in sorted(buffers, key=lambda buffer: (not buffer.make, not has_values[buffer])):
        offsets[buffer], size = size, size + aligned(buffer.nbytes, ALIGNMENT)
        cleared = size if buffer.make else cleared
        if has_values[buffer]:
            content = content.ljust(offsets[buffer], b"\0") + buffer.data.tobytes()
    return offsets, content, cleared, size
