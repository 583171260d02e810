"""Verifies the code that is generated from a suite's model."""

import shlex
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from crosskern.compiler import compile_graph
from crosskern.compiler.layer_map import LayerMap
from crosskern.errors import EnvironmentFailure
from crosskern.importers import Binder
from crosskern.ir.dtypes import Array
from crosskern.ir.seeds import seed_of
from crosskern.network import Built, build_project
from crosskern.options import JUDGING, RUNNING, SWITCHES, TOLERANCE, command_line
from crosskern.options.running import DEFAULT_TIMEOUT
from crosskern.runners.dims import inputs_for
from crosskern.sensitivity import chance
from crosskern.suites.model import tensors_of
from crosskern.suites.suite import Case, Suite, ties_of
from crosskern.suites.ties import read_ties
from crosskern.targets import TARGETS, Target
from crosskern.verification.checker import ShapedChecker
from crosskern.verification.expected_refusal import check_refusal
from crosskern.verification.job import CodeJob, Job
from crosskern.verification.pinning import Pin, locate
from crosskern.verification.results import Result
from crosskern.verification.trial import toolchain

_LUCK = 100  # by how many times one pair of draws may lie closer than another


@dataclass(frozen=True, eq=False)
class GeneratedJob(CodeJob):
    origin: str = field(default="", kw_only=True)  # its folder as the user named it, since it may run in a copy

    checks_generator = True

    def open(self, suite: Suite) -> "ModelChecker":
        return ModelChecker(self, suite, self.target)

    @property
    def compiles_for(self) -> Target:
        return self.target

    def check_whole(self, suite: Suite) -> Result:
        return self.skipped(suite, "") or check_refusal(self, suite)

    def debug_command(self, case: str, target: str) -> str:
        if not self.origin:
            return ""
        options, suite = self.options, f"./{self.origin}" if self.origin.startswith("-") else self.origin
        timeout = None if options.timeout == DEFAULT_TIMEOUT else options.timeout
        values = {**options.switches, **options.tolerance.given, "timeout": timeout, "plugin": options.plugin}
        words = command_line((*SWITCHES, *TOLERANCE, *RUNNING, *JUDGING), values)
        words += options.sizing.arguments + options.board_arguments
        return shlex.join(("crosskern", "debug", suite, "-t", target, "--case", case, *words))


class ModelChecker(ShapedChecker[Built]):
    def __init__(self, job: Job, suite: Suite, target: Target) -> None:
        self._target, self._selection = target, job.options.select(suite)
        super().__init__(job, suite, tensors_of(self._selection))
        self._binder, self._options = Binder(self._selection), suite.settings.options(job.options.switches)
        self._mapped: tuple[Built, dict[str, LayerMap]] | None = None  # by level

    def pins(self, ready: Built, case: Case, inputs: Sequence[Array], level: str) -> list[Pin]:
        if not (ties := ties_of(case)):
            return []
        if not self._mapped or self._mapped[0] is not ready:
            self._mapped = ready, {}
        if level not in (maps := self._mapped[1]):
            shapes, target = self._binder.shapes(inputs), TARGETS[level] if level else self._target
            maps[level] = self._binder.attempt(inputs, lambda bound: LayerMap(bound, shapes, target, self._options))
        return locate(read_ties(ties), maps[level], inputs)

    def check(self, case: Case) -> Result:
        try:
            self._job.place().check(self._target)
        except EnvironmentFailure as error:
            return self.trial.fault(case, "run", error)
        result = super().check(case)
        return self._with_chance(result, case) if any(not output.passed for output in result.outputs) else result

    def _with_chance(self, result: Result, case: Case) -> Result:
        """Says so if random numbers can explain why an output fails. The case has failed all the same."""
        if isinstance(prepared := self.prepare(case), Result) or not seed_of(graph := prepared[0].graph):
            return result
        errors = {output.name: output.max_error for output in result.outputs if not output.passed}
        nodes = {port.name: port.node for port in graph.outputs if port.name in errors}
        spreads = chance.spreads(graph, inputs_for(graph, prepared[1][0].arrays), nodes)
        if not (names := [name for name, spread in spreads.items() if spread * _LUCK >= errors[name]]):
            return result
        note = f"random numbers change the output {', '.join(map(repr, names))}, and no two runtimes draw the same ones"
        return replace(result, message=f"{note}, so this failure says nothing of the code. {chance.ADVICE}")

    def _key(self, inputs: Sequence[Array]) -> Hashable:
        return self._binder.key(inputs)

    def _prepare(self, inputs: Sequence[Array]) -> Built:
        graph = self._binder.convert(inputs)
        self._stage = "generate"
        project = compile_graph(graph, [self._target], self._options)
        self._stage = "build"
        self.trial.toolchain = self.trial.toolchain or toolchain(self._target)
        return build_project(graph, project)
