"""Runs a fuzzing campaign: makes graphs in batches of one kind, tries them on each target, and reduces failures."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from crosskern.boards.choice import open_place
from crosskern.compare.overrides import Overrides
from crosskern.errors import EnvironmentFailure, GeneratedCodeError, InputError, TooLarge
from crosskern.fuzzing.draw import OUTLIER, Draw
from crosskern.fuzzing.kinds import KINDS, Kind
from crosskern.fuzzing.reducing.model_case import ModelCase, RuntimePool, make_model_case
from crosskern.fuzzing.reducing.session import first_failure, shrink, symptom
from crosskern.fuzzing.tally import Finding, GraphStatus, Tally
from crosskern.importers import convert
from crosskern.ir.dtypes import Array
from crosskern.network.batch_build import Member, attempts
from crosskern.options import DEFAULTS, SWITCHES, Options
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.suites.suite import read_suite
from crosskern.system.scratch import Scratch, copy_whole
from crosskern.targets import Target
from crosskern.verification.job import Job
from crosskern.verification.plan import model_job
from crosskern.verification.results import Result
from crosskern.verification.run_options import RunOptions

_BATCH = 16  # graphs in a build
_LEAST_SHARED_TIMEOUT = 60.0  # seconds for them together; running out of it counts as a hang
_ONLY_IN_BATCH = "a failure that the graph does not repeat alone"


@dataclass(frozen=True, kw_only=True)
class Campaign:
    targets: Sequence[Target | RuntimeTarget]
    kinds: Sequence[Kind]
    seed: int
    count: int
    out: Path
    options: RunOptions
    varies_switches: bool

    def batches(self) -> Iterator[tuple[Kind, range, Options]]:
        """Yields batches, alternating between the kinds. Each kind numbers its own graphs."""
        totals = [len(range(n, self.count, len(self.kinds))) for n in range(len(self.kinds))]
        for start in range(0, totals[0], _BATCH):
            for kind, total in zip(self.kinds, totals, strict=True):
                if start < total:
                    yield kind, range(start, min(start + _BATCH, total)), self._options(kind, start)

    def _options(self, kind: Kind, start: int) -> Options:
        d = Draw(self.seed, start, *kind.name.encode(), 0)
        flags = {switch.name: d.chance(0.8) == switch.default for switch in SWITCHES if switch.kind is bool}
        drawn = Options(**flags, optimize=d.pick("speed", "speed", "size"), threads=d.pick(1, 1, 2, 3, 4, 7))
        drawn = replace(drawn, banding=d.pick("auto", "auto", "on", "on", "off"))
        return replace(drawn if self.varies_switches else DEFAULTS, **self.options.switches)


def choose_kinds(names: Sequence[str], targets: Sequence[Target | RuntimeTarget]) -> tuple[list[Kind], list[str]]:
    """Returns the kinds to make, and why others are left out. One that was named and cannot be made is an error."""
    if unknown := [name for name in names if name not in KINDS]:
        raise InputError(f"there is no kind {unknown[0]!r}; choose from {', '.join(KINDS)}")
    wanted = [KINDS[name] for name in dict.fromkeys(names or KINDS)]
    wanted = [kind for kind in wanted if names or any(map(kind.suits, targets))]
    if unsuited := [target.name for target in targets if not any(kind.suits(target) for kind in wanted)]:
        files = ", ".join(f"{kind.name} is {kind.file.suffix}" for kind in KINDS.values())
        raise InputError(f"{unsuited[0]} takes none of these graphs ({files}); choose another target or --kind")
    if unused := [kind.name for kind in wanted if not any(map(kind.suits, targets))]:
        raise InputError(f"no target here takes {unused[0]} graphs; leave out --kind {unused[0]}")
    notes = [f"no {kind.name} graphs, since their reference {kind.obstacle}" for kind in wanted if kind.obstacle]
    if notes and (names or len(notes) == len(wanted)):
        raise EnvironmentFailure("\n".join(notes))
    return [kind for kind in wanted if not kind.obstacle], notes


def fuzz(campaign: Campaign, advance: Callable[[object], None], found: Callable[[Finding], None]) -> dict[str, Tally]:
    """Returns each target's tally. `advance` is called for each graph, and `found` for each distinct failure."""
    tallies = {target.name: Tally() for target in campaign.targets}
    timeout = campaign.options.timeout
    with closing(RuntimePool(timeout)) as references, closing(RuntimePool(timeout)) as subjects:
        for kind, numbers, options in campaign.batches():
            with Scratch() as work:
                made = [_make_case(campaign, kind, number, work, references) for number in numbers]
                cases = [x for x in made if isinstance(x, ModelCase)]
                for target in filter(kind.suits, campaign.targets):
                    batch = _BatchRun(campaign, target, options, references, tally := tallies[target.name], found)
                    tally.verdicts.update((kind.name, batch.refused(x)) for x in made if isinstance(x, str))
                    verdicts = (
                        batch.generated(target, cases)
                        if isinstance(target, Target)
                        else batch.on_runtime(target, cases, subjects)
                    )
                    tally.verdicts.update((kind.name, verdict) for verdict in verdicts)
            for number in numbers:
                advance(number)
    return tallies


def _make_case(campaign: Campaign, kind: Kind, number: int, work: Path, references: RuntimePool) -> ModelCase | str:
    """Makes one graph. If its reference gives no outputs it returns the reason, since that must not end a long run."""
    drawn, folder = kind.make(campaign.seed, number), work / f"{kind.name}-{campaign.seed}-{number}"
    folder.mkdir()
    (folder / kind.file).write_bytes(drawn.content)
    try:
        allowed = campaign.options.tolerance
        return make_model_case(folder / kind.file, drawn.inputs, references, allowed, drawn.outputs, None, drawn.sizing)
    except (GeneratedCodeError, InputError) as error:
        return f"{folder.name} has no reference: {error}"


@dataclass(frozen=True)
class _BatchRun:
    """Runs one batch on one target. A quick trial clears most graphs, and any other is verified alone, as a suite."""

    campaign: Campaign
    target: Target | RuntimeTarget
    options: Options
    references: RuntimePool
    tally: Tally
    found: Callable[[Finding], None]

    def refused(self, reason: str) -> GraphStatus:
        self.tally.refusal = self.tally.refusal or reason
        return "refused"

    def on_runtime(
        self, target: RuntimeTarget, cases: Sequence[ModelCase], subjects: RuntimePool
    ) -> Iterator[GraphStatus]:
        for x in cases:
            try:
                (outputs,) = subjects.run(target, x.selection, x.inputs)
            except InputError as error:
                yield self.refused(str(error))
            except GeneratedCodeError as error:
                yield self._failed(x, self._job(x).fault("case0", "run", error))
            else:
                self.tally.is_emulated |= subjects.is_emulated(target)
                yield self._judge(x, outputs)

    def generated(self, target: Target, cases: Sequence[ModelCase]) -> Iterator[GraphStatus]:
        members, own, place = list[Member](), list[ModelCase](), open_place(self.campaign.options.board_choice)
        for x in cases:
            try:
                members.append((convert(x.selection, {}), x.inputs))
                own.append(x)
            except Exception as error:
                yield self._failed(x, self._job(x).fault("case0", "import", error))
        verdicts, parted = dict[int, GraphStatus](), []
        timeout = self.campaign.options.timeout
        for attempt in attempts(members, target, place, timeout, max(timeout, _LEAST_SHARED_TIMEOUT), self.options):
            self.tally.note(attempt.steps)
            self.tally.is_emulated |= place.is_emulated
            if isinstance(attempt.error, TooLarge):
                verdicts |= {} if attempt.was_split else {attempt.members[0]: self.refused(str(attempt.error))}
            elif attempt.was_split:
                parted.append(attempt)
            elif attempt.error:
                for n in attempt.members:
                    verdicts[n] = self._failed(own[n], self._job(own[n]).fault("case0", attempt.stage, attempt.error))
            else:
                verdicts |= {n: self._judge(own[n], y) for n, y in zip(attempt.members, attempt.outputs, strict=True)}
        for attempt in reversed(parted):  # a build that fails is a fault even if its halves do not
            if attempt.error and all(verdicts[n] != "failed" for n in attempt.members):
                first, *others = (own[n] for n in attempt.members)
                fault = self._job(first).fault("case0", attempt.stage, attempt.error)
                message = f"{fault.message}\nin one build with {', '.join(x.folder.name for x in others)}"
                verdicts[attempt.members[0]] = self._failed(first, replace(fault, message=message))
        yield from verdicts.values()

    def _job(self, x: ModelCase) -> Job:
        return model_job(x.folder, self.target, replace(self.campaign.options, tolerance=Overrides(), switches={}))

    def _judge(self, x: ModelCase, outputs: Sequence[Array]) -> GraphStatus:
        comparisons = x.judge(outputs)
        if all(comparison.passed for comparison in comparisons):
            return "passed"
        if x.is_rounding(comparisons, self.references) and self._confines_outliers(x, outputs):
            return "ill-conditioned"
        return self._failed(x, self._job(x).result("case0", "compare", 1, outputs=tuple(comparisons)))

    def _confines_outliers(self, x: ModelCase, outputs: Sequence[Array]) -> bool:
        """Whether the values that no outlier changes are right, since an outlier excuses errors only where it acts."""
        inputs = [np.where(np.abs(values) >= OUTLIER, 0, values).astype(values.dtype) for values in x.inputs]
        plain = replace(x, inputs=inputs, expected=self.references.expected(x.selection, inputs)[0])
        unchanged = [
            np.where(y == z, actual, z) for actual, y, z in zip(outputs, x.expected, plain.expected, strict=True)
        ]
        return plain.is_rounding(plain.judge(unchanged), self.references)

    def _failed(self, x: ModelCase, result: Result) -> GraphStatus:
        """Reduces and records a failure, unless it has the symptom and all the operators of an earlier finding."""
        sign, operators = symptom(result, x.selection.model.path), Counter(layer.op for layer in x.selection.layers)
        known = (f for f in self.tally.findings if f.symptom == sign and f.operators)
        if earlier := next((f for f in known if not Counter(f.operators) - operators), None):
            earlier.graphs.append(x.folder.name)
            return "failed"
        x.save(self.options)
        job, suite = self._job(x), read_suite(x.folder)
        stem = self.campaign.out / f"{self.target.name.replace(':', '-')}-{x.folder.name}"
        folder = next(path for n in count() if not (path := Path(f"{stem}.{n}") if n else stem).exists())
        finding = Finding(_ONLY_IN_BATCH, result, folder, (), [x.folder.name])
        try:
            if alone := first_failure(job, suite, suite.cases):
                finding.symptom = sign
                reduced = shrink(job, suite, *alone, self.references, folder)
                finding.result, finding.operators = reduced.result, reduced.operators
        except InputError:  # it fails only now and then
            finding.symptom = _ONLY_IN_BATCH
        finally:
            if not finding.operators:
                copy_whole(x.folder, folder)
        self.tally.findings.append(finding)
        self.found(finding)
        return "failed"
