"""Selects a table's rows and targets, splits the rows into batches, and runs them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeAlias

from crosskern.boards.choice import BoardChoice
from crosskern.build.host import Own
from crosskern.errors import InputError
from crosskern.network import choose_targets
from crosskern.optables import store
from crosskern.optables.hooks import PROVIDER, has_provider, spec_for
from crosskern.optables.outcomes import RowResult, settled
from crosskern.optables.pool import Pool
from crosskern.optables.rows import Row, Table
from crosskern.optables.work import Batch, Settings
from crosskern.plugins import Plugin
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.system.signals import unwinding_on_signals
from crosskern.targets import Target

TargetOrPrepare: TypeAlias = Target | RuntimeTarget | None  # None prepares
_ROWS_IN_A_BUILD, _ROWS_IN_A_BATCH = 250, 50
_VALUES_IN_A_BUILD = 1 << 22  # of the inputs; all of a build's data is in memory at once


@dataclass(frozen=True)
class Selection:
    """Filters for rows. A row must pass every filter that is given, by matching any one of its values."""

    names: Sequence[str] = ()
    operators: Sequence[str] = ()
    priorities: Sequence[str] = ()

    def rows(self, table: Table) -> list[Row]:
        rows = list(table.rows)
        kinds: list[tuple[str, Sequence[str], Callable[[Row, str], bool]]] = [
            ("--case", self.names, lambda row, word: _matches(row.name, word)),
            ("--op", self.operators, lambda row, op: _matches(row.operator, op) or row.operator.endswith(f".{op}")),
            (
                "--priority",
                self.priorities,
                lambda row, word: row.priority is None or row.priority in _range(word),
            ),
        ]
        for option, given, matches in kinds:
            # A name may hold a comma itself.
            words = [
                w for text in given for w in ([text] if any(r.name == text for r in table.rows) else text.split(","))
            ]
            unmatched = [word for word in words if not any(matches(row, word.strip()) for row in table.rows)]
            if unmatched and option != "--priority":
                raise InputError(f"{option} {unmatched[0]!r} matches no row of {table.path}")
            rows = [row for row in rows if not words or any(matches(row, word.strip()) for word in words)]
        if not rows:
            raise InputError(f"no row of {table.path} meets the whole selection")
        return rows


def _matches(text: str, pattern: str) -> bool:
    return text == pattern or fnmatchcase(text, pattern)


def _range(text: str) -> range:
    first, dash, last = text[1:].partition("-")
    with suppress(ValueError):
        return range(int(text[:1] + first), int(last if dash else text) + 1)
    raise InputError(f"--priority {text!r} is neither a number nor a range; write it like 0 or 0-2")


def takes_tables(target: Target | RuntimeTarget) -> bool:
    return isinstance(target, Target) or bool(target.implied)


def choose(names: Sequence[str] | None, board: BoardChoice | None, own: Own) -> list[Target | RuntimeTarget]:
    targets = choose_targets(names, board, {}, own)
    if others := [target.name for target in targets if not takes_tables(target)]:
        raise InputError(f"{others[0]} runs models, and not tables; choose a generated target, torch:DEVICE or aclnn")
    return targets


def check_plugin_is_used(table: Table, plugin: Plugin | None) -> None:
    """Refuses a plug-in with no hook for this table, unless it may be there to register custom operators."""
    operators = {row.operator for row in table.rows}
    is_used = has_provider(plugin) or any(spec_for(plugin, operator) for operator in operators)
    if plugin and not is_used and not any(x.startswith("torch.ops.") and ".aten." not in x for x in operators):
        raise InputError(
            f"the plug-in {plugin.path} has no hooks for an operator of {table.path}, and no {PROVIDER}; "
            'name a class for each operator, like __spec__ = {"torch.add": "Add"}'
        )


def batches(rows: Sequence[Row], target: TargetOrPrepare, workers: int = 1) -> Iterator[Batch]:
    """Splits rows into batches. For a generated target they are sorted by operator, so that they share code."""
    is_built = isinstance(target, Target)
    most = _ROWS_IN_A_BUILD if is_built else _ROWS_IN_A_BATCH
    size = math.ceil(len(rows) / max(math.ceil(len(rows) / most), workers))
    group, values = list[Row](), 0
    for row in sorted(rows, key=lambda row: row.operator) if is_built else rows:
        own = sum(math.prod(x.storage) for x in row.tensors if x)
        if group and (len(group) == size or values + own > _VALUES_IN_A_BUILD):
            yield Batch(tuple(group), target)
            group, values = [], 0
        group.append(row)
        values += own
    if group:
        yield Batch(tuple(group), target)


def run(
    plan: Sequence[tuple[TargetOrPrepare, Sequence[Row]]],
    settings: Settings,
    workers: int,
    on_done: Callable[[RowResult], None],
) -> list[RowResult]:
    """Runs the rows of each target in worker processes, and returns the verdicts in the order of the plan."""
    verdicts: dict[tuple[str, str], RowResult | None] = {}
    waiting: list[Batch] = []
    for target, rows in plan:
        name = Batch((), target).name
        verdicts |= {(row.name, name): settled(row, name) for row in rows}
        waiting += batches([row for row in rows if not verdicts[row.name, name]], target, workers)

    def finish(verdict: RowResult) -> None:
        verdicts[verdict.key] = verdict
        if settings.prepare and verdict.result.exit_status:  # or a replay would take stale data for this row's
            store.discard(settings.prepare, verdict.result.case)
        on_done(verdict)

    for verdict in list(filter(None, verdicts.values())):
        finish(verdict)
    with unwinding_on_signals(), closing(Pool(settings, workers)) as pool:
        for verdict in pool.run(waiting):
            finish(verdict)
    assert all(verdicts.values())
    return list(filter(None, verdicts.values()))
