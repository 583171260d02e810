"""Updates states, and what loops carry, in place.

An update is first lowered into a buffer of its own, which a last step copies. Where no step could tell, the two buffers
become one, and the copies between them vanish. So a token writes only its own slot of a cache.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from crosskern.ir.expr import Expr, walk
from crosskern.lowering.loops import same_place
from crosskern.lowering.memory import Buffer
from crosskern.lowering.plan import Nest, Step, redirected, repeats


@dataclass(frozen=True)
class Update:
    new: Buffer
    old: Buffer
    copy: int  # the step that copies the one to the other
    appends: bool = False  # it changes nothing that is part of the state until its length changes too


def in_place(steps: Sequence[Step], updates: Sequence[Update]) -> tuple[list[Step], dict[Buffer, Buffer]]:
    """Returns the steps, of which some now have no nests, and the buffer that stands for each one that is gone."""
    steps, loops, merged = list(steps), repeats(steps), dict[Buffer, Buffer]()
    users: dict[Buffer, list[int]] = defaultdict(list)
    for n, step in enumerate(steps):
        for buffer in step.buffers:
            users[buffer].append(n)
    last_check = max((n for n, step in enumerate(steps) if step.check is not None), default=-1)
    for update in updates:
        own = users[update.new]
        first = min([own[0], *(loop.start for loop in loops if own[0] in loop and update.copy not in loop)])
        if update.old.space == "state" and (
            (first <= last_check and not update.appends) or any(steps[n].unit.has_hvx for n in own)
        ):
            continue  # a failed check leaves the state as it was, and HVX reads only the arena
        if any(steps[n].unit.has_device and steps[n].is_offloaded for n in own):
            continue  # a kernel's tiles overlap, so it would read what it has written
        pair = {update.new: update.old}
        if all(_reads_in_time(steps[n], pair) for n in users[update.old] if first <= n < update.copy):
            for n in own:
                steps[n] = _merged(steps[n], pair)
            merged |= pair
    return steps, merged


def _is_idle(nest: Nest) -> bool:
    return not nest.kernel and nest.table is None and same_place(nest.destination, nest.value)


def _merged(step: Step, pair: Mapping[Buffer, Buffer]) -> Step:
    nests = (nest.redirected(pair) for nest in step.nests)
    guards = tuple(redirected(guard, pair) for guard in step.guards)
    return replace(step, nests=tuple(nest for nest in nests if not _is_idle(nest)), guards=guards)


def _reads_in_time(step: Step, pair: Mapping[Buffer, Buffer]) -> bool:
    """Whether it reads an old element only to compute the new one in the same place, which is written just once."""
    (old,) = pair.values()

    def reads(*roots: Expr) -> list[Expr]:
        return [e for e in walk(*roots) if e.op == "load" and e.value is old]

    for nest in step.nests:
        if not reads(*nest.expressions) or _is_idle(nest.redirected(pair)):
            continue
        place, others = redirected(nest.destination, pair), replace(nest, value=nest.destination).expressions
        if len(step.nests) > 1 or reads(*others) or not all(same_place(place, e) for e in reads(nest.value)):
            return False
    return not reads(*step.guards)
