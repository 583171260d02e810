"""Resolves the names that -t takes into generated targets and runtimes."""

from collections.abc import Sequence
from functools import partial

from crosskern.boards.choice import BoardChoice, open_place
from crosskern.build import host
from crosskern.build.host import NO_TARGETS, Own
from crosskern.errors import InputError
from crosskern.options.running import RunnerOptions
from crosskern.runtimes.registry import RuntimeTarget, choose_runtimes, runtimes
from crosskern.targets import NAMED, Target


def choose_targets(
    names: Sequence[str] | None, board: BoardChoice | None, options: RunnerOptions, own: Own = NO_TARGETS
) -> list[Target | RuntimeTarget]:
    """Keeps the order of the names. The default is the user's `own` or `native`; `all` is every generated target."""
    names = [*own] or ["native"] if names is None else names
    if taken := [name for name in own if name in runtimes()]:
        raise InputError(f"{taken[0]} is the name of a runtime; give your target another")
    foreign = choose_runtimes(names, options)
    if board and foreign:
        raise InputError(f"{next(iter(foreign))} runs on this machine, not on a board; leave --board out")
    if unknown := [name for name in names if name not in (*foreign, *NAMED, *own, "native", "all")]:
        choices = ", ".join(("native", "all", *NAMED, *own, *runtimes()))
        raise InputError(f"there is no target {unknown[0]!r}; choose from {choices}")
    resolve = partial(board.targets if board else host.resolve_targets, own=own)
    chosen = [one for name in names for one in ([foreign[name]] if name in foreign else resolve([name]))]
    return list(dict.fromkeys(chosen or resolve([])))


def one_target(
    name: str | None, board: BoardChoice | None = None, options: RunnerOptions | None = None, own: Own = NO_TARGETS
) -> Target | RuntimeTarget:
    """Resolves the target of a command that runs code, and refuses one that cannot run."""
    if name == "all":
        raise InputError("this takes one target, not all")
    target, *others = choose_targets(None if name is None else [name], board, options or {}, own)
    if others:
        raise InputError(f"this takes one target; choose it with -t: {', '.join(own)}")
    if isinstance(target, Target):
        open_place(board).check(target)
    return target


def generated_targets(
    names: Sequence[str] | None, board: BoardChoice | None = None, to_run: bool = True, own: Own = NO_TARGETS
) -> list[Target]:
    """Like `choose_targets`, for a command that takes no runtime. Unless `to_run`, `all` needs no toolchains."""
    if foreign := [name for name in names or () if name in runtimes()]:
        choices = ", ".join(("native", *NAMED, *own))
        raise InputError(f"{foreign[0]} is a runtime, but only generated code will do here; choose from {choices}")
    names = names or [*own] or ["native"]
    return board.targets(names, own) if board else host.resolve_targets(names, to_run, own)


def require_one_level(target: Target) -> None:
    """Refuses a target that has several levels, for a command that looks at the steps of one."""
    if target.levels:
        choices = ", ".join(level.name for level in target.levels)
        raise InputError(f"each level of {target.name} has steps of its own; choose one with -t: {choices}")


def one_generated_target(name: str | None, board: BoardChoice | None = None, own: Own = NO_TARGETS) -> Target:
    return generated_targets([one_target(name, board, None, own).name], board, own=own)[0]
