"""Runs many small graphs from one build, since a build costs far more than a graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Literal, TypeAlias

from crosskern.compiler import compile_graph
from crosskern.errors import EnvironmentFailure
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Graph, side_by_side
from crosskern.lowering.plan import Step
from crosskern.network.built import Built, build_project
from crosskern.options.switches import DEFAULTS, Options
from crosskern.runners.channel import Place, retried
from crosskern.targets import Target

Member: TypeAlias = tuple[Graph, Sequence[Array]]  # without states, and with its inputs


@dataclass(frozen=True)
class Attempt:
    members: range
    stage: Literal["build", "run"]
    error: Exception | None = None
    outputs: Sequence[Sequence[Array]] = ()  # for each member
    steps: Sequence[Step] = field(default=(), repr=False)

    @property
    def was_split(self) -> bool:
        """Whether attempts on its halves follow."""
        return len(self.members) > 1 and not isinstance(self.error, EnvironmentFailure | OSError | None)


def attempts(
    members: Sequence[Member],
    target: Target,
    place: Place,
    timeout: float,
    shared_timeout: float,
    options: Options = DEFAULTS,
) -> Iterator[Attempt]:
    """Runs all the graphs in one build. If that fails to compile, crashes or hangs, it bisects to the culprit."""

    def attempt(span: range) -> Attempt:
        graphs, inputs = [members[n][0] for n in span], [array for n in span for array in members[n][1]]
        joined = side_by_side(graphs)
        try:
            place.check(target)
            project = compile_graph(joined, [target], options)
            built = build_project(joined, project)
        except Exception as error:
            return Attempt(span, "build", error)
        try:
            arrays = iter(retried(partial(_run, built, place, inputs, shared_timeout if span[1:] else timeout)))
        except Exception as error:
            return Attempt(span, "run", error)
        return Attempt(span, "run", None, [[*islice(arrays, len(g.outputs))] for g in graphs], project.plans[0].steps)

    waiting = [range(len(members))] if members else []
    while waiting:
        yield (made := attempt(span := waiting.pop()))
        if made.was_split:
            waiting += span[len(span) // 2 :], span[: len(span) // 2]


def _run(built: Built, place: Place, inputs: Sequence[Array], timeout: float) -> list[Array]:
    with built.start(timeout, place) as runner:
        return runner.run(*inputs)
