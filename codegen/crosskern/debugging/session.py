"""Debugs the cases of one suite on one target."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from crosskern.compare import Tolerance
from crosskern.compare.overrides import Overrides
from crosskern.compiler.layer_map import LayerMap
from crosskern.debugging.differences import Allowance
from crosskern.debugging.dump import Dump
from crosskern.debugging.findings import FAULTS, Diagnosis
from crosskern.debugging.kernels import Tracer
from crosskern.debugging.layers import Examination
from crosskern.debugging.moments import Moment, moments
from crosskern.debugging.references import References
from crosskern.debugging.stepping import Stepper
from crosskern.debugging.verdict import Conclusion, conclude, first_non_finite
from crosskern.errors import CrosskernError, EnvironmentFailure, GeneratedCodeError, InputError
from crosskern.importers import Binder
from crosskern.ir.dtypes import Array
from crosskern.network import Built, require_one_level
from crosskern.runners.channel import retried
from crosskern.runners.dims import inputs_for
from crosskern.suites.rules import Rules
from crosskern.suites.settings import is_named
from crosskern.suites.suite import Case, read_suite
from crosskern.system.shelf import Shelf
from crosskern.verification.job import Job
from crosskern.verification.results import Result
from crosskern.verification.subjects.generated import ModelChecker

_MOST_FUSED = 2**25  # values. They get no verdicts, and the scores of attention would fill the memory.
_ERRORS: dict[int, type[CrosskernError]] = {1: GeneratedCodeError, 2: InputError, 3: EnvironmentFailure}


@dataclass(frozen=True)
class Request:
    against: str | None = None
    cases: Sequence[str] = ()  # names or patterns; by default every failing case, or else the first
    dump: Dump | None = None


@dataclass(frozen=True)
class _Found:
    """What the examination of one run has found."""

    moment: Moment
    seen: Examination
    conclusion: Conclusion


def _best(examined: Iterable[_Found]) -> _Found:
    """The first fault explains a sequence best, then the first difference that has a layer, and then its last step."""
    best: _Found | None = None
    for found in examined:
        if found.conclusion.verdict in FAULTS:
            return found
        if not (best and best.conclusion.verdict in ("boundary flip", "reference differs")):
            best = found
    assert best
    return best


def debug(job: Job, request: Request) -> Iterator[Diagnosis]:
    """Yields a diagnosis for each case, as soon as it is made."""
    with ExitStack() as resources:
        session = _Session(job, request, resources)
        for case, result in session.chosen():
            with closing(Shelf()) as shelf:
                yield retried(partial(session.diagnose, case, result, shelf))


class _Session:
    def __init__(self, job: Job, request: Request, resources: ExitStack) -> None:
        if not (target := job.compiles_for):
            raise InputError(
                f"only generated code can be stepped; to compare with it, give --against {job.target.name}"
            )
        require_one_level(target)
        self._job, self._target, self._request, self._resources = job, target, request, resources
        self._suite = suite = read_suite(job.folder)
        self._selection, self._options = (
            job.options.select(suite),
            suite.settings.options(job.options.switches),
        )
        self._checker, self._place = ModelChecker(job, suite, target), job.place()
        self._rules = Rules(
            suite, self._checker.tensors, job.settings_name, job.options.tolerance, job.options.plugin_source
        )
        self._binder = Binder(self._selection)
        self._current: tuple[Hashable, LayerMap, References] | None = None

    def chosen(self) -> list[tuple[Case, Result]]:
        """Verifies the cases that were asked for, and returns those to debug with their results."""
        cases, patterns = self._suite.cases, self._request.cases
        if unknown := [p for p in patterns if not any(is_named(case.path.name, p) for case in cases)]:
            names = ", ".join(case.path.name for case in cases[:10]) + (", ..." if len(cases) > 10 else "")
            raise InputError(f"{self._suite.folder} has no case {unknown[0]!r}; it has {names}")
        if not cases:
            raise InputError(f"{self._suite.folder} has no cases to debug")
        wanted = [case for case in cases if not patterns or any(is_named(case.path.name, p) for p in patterns)]
        self._mapped(self._rules.inputs(wanted[0]).arrays)  # bad usage shows before the build
        try:
            results = [(case, self._checked(case)) for case in self._checker.ordered(wanted)]
        finally:
            self._checker.stop()
        return results if patterns else [pair for pair in results if not _passed(pair[1])] or results[:1]

    def diagnose(self, case: Case, result: Result, shelf: Shelf) -> Diagnosis:
        prepared = self._checker.prepare(case)
        assert not isinstance(prepared, Result)
        built, (given, _) = prepared
        layers, references = self._mapped(given.arrays)
        examine = partial(self._examine, case, result, built, references, shelf)
        chosen = self._moments(case, result, built, layers, references)
        found = _best(examine(moment, _failing(result) if moment is chosen[-1] else ()) for moment in chosen)
        seen, conclusion = found.seen, found.conclusion
        if result.stage == "run" and not seen.faults:
            raise GeneratedCodeError(f"{case.path}: {result.message}, but not when it ran step by step", result.log)
        reference, culprit = seen.reference, conclusion.culprit
        findings = seen.findings | ({culprit.tensor: culprit} if culprit else {})
        if self._request.dump:
            self._request.dump.write(case.path.name, layers, findings, seen.actual, reference.values)
        warnings = (f"Warning: {warning}" for warning in given.warnings)
        return Diagnosis(
            suite=self._job.name,
            case=case.path.name,
            target=self._target.name,
            board=self._place.board,
            emulated=self._place.is_emulated,
            reference=reference.title,
            verdict=conclusion.verdict,
            culprit=culprit,
            first_non_finite=first_non_finite(seen),
            layers=tuple(findings.values()),
            outputs=result.outputs,
            case_passed=_passed(result),
            notes=tuple(filter(None, (*conclusion.notes, reference.note, *warnings))),
            sequence_step=found.moment.step,
            sequence=result.sequence,
        )

    def _moments(
        self, case: Case, result: Result, built: Built, layers: LayerMap, references: References
    ) -> list[Moment]:
        earlier = partial(self._rules.each_step, case)
        first = Moment(layers, inputs_for(layers.graph, next(earlier())))
        if not (history := result.sequence):
            return [first]
        names = [name for name in layers.tensors if name in self._selection.updates.values()]
        with closing(self._references(layers, names)) as others, self._start(built, case, first) as stepper:

            def updates(moment: Moment) -> Mapping[str, Array]:
                with closing(Shelf()) as shelf:
                    found = None if references.is_peer else others.of(case, moment, earlier, shelf)
                return found.values if found and not found.is_recomputed else {}

            return moments(layers, stepper, earlier(), history, updates, self._allowance(layers))

    def _examine(
        self,
        case: Case,
        result: Result,
        built: Built,
        references: References,
        shelf: Shelf,
        moment: Moment,
        failing: Sequence[str],
    ) -> _Found:
        layers, inputs, (given, expected) = moment.layers, moment.inputs, self._rules.arrays(case, moment.step or 0)
        reference = references.of(case, moment, partial(self._rules.each_step, case), shelf)
        start = partial(self._start, built, case, moment)

        def passes(outputs: Sequence[Array]) -> bool:
            pairs = zip(outputs, self._rules.fitted(case, given, expected, outputs)[0], strict=True)
            return all(check.compare(output, wanted).passed for output, (check, wanted) in pairs)

        theirs = [reference.values[name] for name in self._selection.outputs if name in reference.values]
        if _passed(result) and len(theirs) == len(expected) and not passes(theirs):
            reference = replace(reference, is_doubted=True, note="The reference itself fails this case.")
        flags = Allowance(self._job.options.tolerance.rtol or 0.0, self._job.options.tolerance.atol or 0.0)
        tracer = Tracer(layers, start, inputs, flags, self._allowance(layers), shelf)
        seen = Examination(layers, tracer, inputs, reference, references.names)
        return _Found(moment, seen, conclude(layers, seen, start, inputs, failing, passes))

    def _checked(self, case: Case) -> Result:
        """Only wrong values, a crash and a hang have a layer to look for."""
        result = self._checker.check(case)
        if not (result.outputs or (result.stage == "run" and result.exit_status == 1)):
            raise _ERRORS[result.exit_status](f"{case.path}: {result.message}", result.log)
        return result

    def _mapped(self, inputs: Sequence[Array]) -> tuple[LayerMap, References]:
        if not self._current or self._current[0] != self._binder.key(inputs):
            self._resources.close()
            pins = self._binder.shapes(inputs)
            layers = self._binder.attempt(inputs, lambda bound: LayerMap(bound, pins, self._target, self._options))
            self._binder.note_open_axes(layers.graph)
            references = self._references(layers, self._examined(layers))
            self._current = self._binder.key(inputs), layers, self._resources.enter_context(closing(references))
        return self._current[1:]

    def _references(self, layers: LayerMap, names: Sequence[str]) -> References:
        run = self._job.options
        return References(self._request.against, layers, names, self._options, run.runner_options or {}, run.timeout)

    def _examined(self, layers: LayerMap) -> list[str]:
        """The tensors to compare: those that are stored or dumped, and the fused ones unless they are too many."""
        dump = self._request.dump
        dumped = (dump.named(layers) if dump.names or dump.only_failures else layers.tensors) if dump else ()
        fused = {name: x.node.capacity for name, x in layers.tensors.items() if name not in layers.sites}
        wanted = {
            *layers.sites,
            *dumped,
            *self._selection.outputs,
            *self._selection.state.values(),
            *(fused if sum(fused.values()) <= _MOST_FUSED else ()),
        }
        return [name for name in layers.tensors if name in wanted]

    @contextmanager
    def _start(self, built: Built, case: Case, moment: Moment) -> Iterator[Stepper]:
        """The earlier steps of a sequence are run too, since faulty code may remember more than its state."""
        with built.start(self._job.options.timeout, self._place) as runner:
            for inputs in islice(self._rules.each_step(case), moment.step or 0):
                runner.run(*inputs)
            yield Stepper(runner, moment.layers, moment.inputs)

    def _allowance(self, layers: LayerMap) -> Allowance:
        """As for outputs, an `atol` is meant for integers only where no output is a float."""
        table, default = self._suite.settings.tolerance, Tolerance()
        given = (
            table.given
            | table.targets.get(self._target.base_name, Overrides()).given
            | self._job.options.tolerance.given
        )
        has_floats = any(port.node.dtype.kind == "f" for port in layers.graph.outputs)
        steps = given.get("max_steps", 0 if has_floats else given.get("atol", 0))
        return Allowance(given.get("rtol", default.rtol), given.get("atol", default.atol), steps)


def _passed(result: Result) -> bool:
    """Whether the values passed. A missed budget is nothing to debug."""
    return bool(result.outputs) and all(output.passed for output in result.outputs)


def _failing(result: Result) -> list[str]:
    return [output.name for output in result.outputs if not output.passed]
