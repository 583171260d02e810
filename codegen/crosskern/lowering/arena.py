"""The memory planner: scratch buffers share the arena, and weights and states lie end to end."""

import hashlib
import io
from collections.abc import Sequence

import numpy as np

from crosskern.lowering.memory import Buffer
from crosskern.lowering.plan import Step

ALIGNMENT = 64  # a cache line: the least that any target asks for


def aligned(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
    """The first and the last step that touch each buffer of the arena."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, step in enumerate(steps):
        for buffer in step.buffers:
            if buffer.space == "arena":
                lives[buffer] = lives.get(buffer, (time,))[0], time
    return lives


def peaks(steps: Sequence[Step]) -> tuple[int, int]:
    """The most bytes that are alive at once: of tensors, and of the steps' own scratch."""
    changes = np.zeros((2, len(steps) + 1), np.int64)
    for buffer, (born, dies) in _lifetimes(steps).items():
        changes[1 if buffer.is_scratch else 0, [born, dies + 1]] += buffer.nbytes, -buffer.nbytes
    tensors, scratch = changes.cumsum(1).max(1).tolist()
    return tensors, scratch


def plan_arena(steps: Sequence[Step], alignment: int = ALIGNMENT) -> tuple[dict[Buffer, int], int]:
    """Offsets and the total size. The largest buffer goes first, into the tightest gap among those alive with it."""
    lives = _lifetimes(steps)
    buffers = sorted(lives, key=lambda buffer: -buffer.nbytes)
    first, last, start, end = placed = np.zeros((4, len(buffers)), np.int64)
    for n, buffer in enumerate(buffers):
        (born, dies), size = lives[buffer], aligned(buffer.nbytes, alignment)
        overlapping = np.flatnonzero((first[:n] <= dies) & (last[:n] >= born))
        overlapping = overlapping[np.argsort(start[overlapping], kind="stable")]
        floors = np.maximum.accumulate(np.append(0, end[overlapping]))
        gaps = np.append(start[overlapping], np.iinfo(np.int64).max) - floors
        fitting = np.flatnonzero(gaps >= size)
        offset = floors[fitting[np.argmin(gaps[fitting])]]
        placed[:, n] = born, dies, offset, offset + size
    return dict(zip(buffers, start.tolist(), strict=True)), int(end.max(initial=0))


def pack(steps: Sequence[Step], space: str, alignment: int = ALIGNMENT) -> tuple[dict[Buffer, int], bytes]:
    """Offsets and bytes of the weights or the first state, in order of use. Equal weights are stored once."""
    offsets: dict[Buffer, int] = {}
    shared: dict[bytes, int] = {}
    content = io.BytesIO()  # it hands over its bytes without a copy
    for buffer in dict.fromkeys(buffer for step in steps for buffer in step.buffers if buffer.space == space):
        chunk, end = buffer.data.view(np.uint8).data, content.tell()
        offsets[buffer] = shared.setdefault(hashlib.sha256(chunk).digest(), end) if space == "weights" else end
        if offsets[buffer] == end:
            content.writelines((chunk, bytes(-buffer.nbytes % alignment)))
    return offsets, content.getvalue()
